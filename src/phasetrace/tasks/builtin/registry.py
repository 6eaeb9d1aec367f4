"""The table of built-in tasks by name.

To add a task, write a `Task` in a new file of this folder, and give it a row in `BUILTIN_TASKS`. `load_task`, `--task`,
settings files, branches and `grade` then know it. Classes are named as text, so that reading the table is quick enough
for the command line's help.
"""

import pkgutil
from typing import Any, NamedTuple


class GeneratedTask(NamedTuple):
    """A built-in task that draws its own problems.

    Attributes:
        path: Its class, as `file:Class` within this folder. Its settings are the fields of that dataclass.
        size_setting: The setting that a number after its name gives, as in `parity:25`; or None if it takes none.
    """

    path: str
    size_setting: str | None = None


class QuestionTask(NamedTuple):
    """A built-in task that reads its questions from a data set.

    Attributes:
        path: Its subclass of `Questions`, as `file:Class` within this folder.
        max_new_tokens: The longest answer, unless a measure or an objective says otherwise.
        test: The hub data set with its test questions, or None if the user must name a file.
        train: The hub data set with its training questions, if there is one.
    """

    path: str
    max_new_tokens: int
    test: str | None = None
    train: str | None = None


TRIVIAQA = "mandarjoshi/trivia_qa:rc.nocontext:validation"
_MATH = "DigitalLearningGmbH/MATH-lighteval:default"

BUILTIN_TASKS: dict[str, GeneratedTask | QuestionTask] = {
    "sciq": QuestionTask("questions:MultipleChoice", 32, "allenai/sciq::test", "allenai/sciq::train"),
    "triviaqa": QuestionTask("questions:ShortAnswer", 32, TRIVIAQA, TRIVIAQA.replace("validation", "train")),
    "gsm8k": QuestionTask("questions:Mathematics", 512, "openai/gsm8k:main:test", "openai/gsm8k:main:train"),
    "math": QuestionTask("questions:Mathematics", 1024, f"{_MATH}:test", f"{_MATH}:train"),
    "amc23": QuestionTask("questions:Mathematics", 1024, "math-ai/amc23::test"),
    "multiple-choice": QuestionTask("questions:MultipleChoice", 32),
    "short-answer": QuestionTask("questions:ShortAnswer", 32),
    "math-answer": QuestionTask("questions:Mathematics", 512),
    "parity": GeneratedTask("parity:Parity", "bits"),
    "multiplication": GeneratedTask("multiplication:Multiplication", "digits"),
}


def import_task_class(entry: GeneratedTask | QuestionTask) -> Any:
    """Import and return the class of an entry in the table."""
    return pkgutil.resolve_name(f"{__package__}.{entry.path}")


def is_generated_task(name: str) -> bool:
    """Whether a name such as `parity:25` is that of a built-in task that draws its own problems, and reads no file."""
    return isinstance(BUILTIN_TASKS.get(name.lower().partition(":")[0]), GeneratedTask)


def task_names_for_help() -> str:
    """List the built-in tasks that need no file of the user's, as in `gsm8k, parity[:BITS]`."""
    names = []
    for name, entry in BUILTIN_TASKS.items():
        if isinstance(entry, GeneratedTask):
            names.append(f"{name}[:{entry.size_setting.upper()}]" if entry.size_setting else name)
        elif entry.test:
            names.append(name)
    return ", ".join(names)
