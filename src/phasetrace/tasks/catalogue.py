"""Tasks by name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from phasetrace.data.examples import name_of
from phasetrace.errors import InputError
from phasetrace.settings import build
from phasetrace.tasks.builtin.multiplication import Multiplication
from phasetrace.tasks.builtin.parity import Parity
from phasetrace.tasks.builtin.questions import Asking, Mathematics, MultipleChoice, Questions, ShortAnswer
from phasetrace.tasks.task import Task


@dataclass(frozen=True)
class _Named:
    kind: type[Questions]
    max_new_tokens: int
    test: str | None = None
    train: str | None = None


TRIVIAQA = "mandarjoshi/trivia_qa:rc.nocontext:validation"
_QUESTIONS = {
    "sciq": _Named(MultipleChoice, 32, "allenai/sciq::test", "allenai/sciq::train"),
    "triviaqa": _Named(ShortAnswer, 32, TRIVIAQA, TRIVIAQA.replace("validation", "train")),
    "gsm8k": _Named(Mathematics, 512, "openai/gsm8k:main:test", "openai/gsm8k:main:train"),
    "math": _Named(
        Mathematics, 1024, *(f"DigitalLearningGmbH/MATH-lighteval:default:{one}" for one in ("test", "train"))
    ),
    "amc23": _Named(Mathematics, 1024, "math-ai/amc23::test"),
    "multiple-choice": _Named(MultipleChoice, 32),
    "short-answer": _Named(ShortAnswer, 32),
    "math-answer": _Named(Mathematics, 512),
}
_GENERATED = {"parity": (Parity, "bits"), "multiplication": (Multiplication, "digits")}
TASK_NAMES = (*_QUESTIONS, *_GENERATED)


def load_task(name: str, data: Any = None, **settings: Any) -> Task:
    """A task by name. `data` is a file, a folder, a hub data set or rows; left out, it is the task's own on the hub.

    `parity:25` and `multiplication:5` give their size. docs/evaluation.md lists the tasks and their settings.
    """
    kind, _, size = name.lower().partition(":")
    if kind in _GENERATED and (not size or size.isdecimal()):
        make, size_name = _GENERATED[kind]
        if data is not None:
            raise InputError(f"{kind} makes its own problems, and takes no data.")
        task: Task = build(make, settings | ({size_name: int(size)} if size else {}), kind)
        return task
    if (named := _QUESTIONS.get(name.lower())) is None:
        raise InputError(f"There is no task {name!r:.60}. Choose one of: {', '.join(TASK_NAMES)}.")
    if data is None and named.test is None:
        raise InputError(f"{kind} is for questions of your own. Name their file with --data.")
    # The hub's training set goes with the hub's test set only: whoever names a file may have no network.
    asking = build(Asking, {"train": named.train if data is None else None} | settings, kind)
    label = kind if named.test or name_of(data) == name_of([]) else Path(name_of(data)).name.partition(".")[0] or kind
    return named.kind(label, named.test if data is None else data, asking, named.max_new_tokens)


def grader_of(name: str) -> type[Questions]:
    if name.lower() not in _QUESTIONS:
        raise InputError(f"There is no grader {name!r:.60}. Choose one of: {', '.join(_QUESTIONS)}.")
    return _QUESTIONS[name.lower()].kind
