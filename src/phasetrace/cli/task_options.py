"""How a command line names tasks and their data."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from phasetrace.cli.options import task_option
from phasetrace.errors import InputError

if TYPE_CHECKING:
    from phasetrace.tasks.task import Task

TASK_HELP = (
    "sciq, triviaqa, gsm8k, math, amc23, parity[:BITS], multiplication[:DIGITS]; multiple-choice, short-answer or "
    "math-answer for a file of your own; or file.py:Class."
)
Limit = Annotated[int | None, task_option(metavar="N", help="Use the first N problems.")]
Shots = Annotated[int, task_option(metavar="N", help="Put N solved examples before each question.")]
Train = Annotated[str | None, task_option(metavar="SOURCE", help="Where those come from. Default: see the manual.")]
Chat = Annotated[bool, task_option("--chat", help="Ask in each model's chat template.")]
Prompt = Annotated[str | None, task_option(metavar="TEXT", help=r"Default: 'Question: {question}\nAnswer:'.")]
Stop = Annotated[
    list[str] | None, task_option(metavar="TEXT", help=r"End an answer here, as in '\n'. May be repeated.")
]
Columns = Annotated[list[str] | None, task_option("--column", metavar="OURS=YOURS", help="As in question=query.")]
MaxNewTokens = Annotated[int | None, task_option(metavar="N", help="The longest answer. Default: by task.")]


def named_task(name: str, data: str | None, *, prompt: str | None, stop: list[str] | None, **settings: Any) -> "Task":
    """Only the settings that were given are passed on, so that a task which takes none of them can say so."""
    from phasetrace.tasks.catalogue import load_task
    from phasetrace.tasks.user_code import own_task

    settings |= {"prompt": prompt and unescaped(prompt), "stop": stop and [unescaped(one) for one in stop]}
    settings["columns"] = pairs_of(settings.get("columns") or [], "--column", "question=query")
    given = {key: value for key, value in settings.items() if value}
    if ".py:" in name:
        if data or given.keys() - {"limit"}:
            raise InputError("A task of your own makes its own prompts, so of the task's options only --limit applies.")
        return own_task(name, {}, Path())
    if name.lower().startswith(("parity", "multiplication")):
        given.pop("limit", None)
    return load_task(name, data, **given)


def pairs_of(texts: Sequence[str], flag: str, example: str) -> dict[str, str]:
    pairs = {name: value for name, _, value in (text.partition("=") for text in texts)}
    if len(pairs) < len(texts) or not all([*pairs, *pairs.values()]):
        raise InputError(f"{flag} takes a name of its own and a value each time, as in {example}.")
    return pairs


def unescaped(text: str) -> str:
    r"""A shell passes `\n` as two characters. LaTeX's commands are left alone."""
    return re.sub(r"\\n(?!(?:eq?|abla|ot|otin|u|eg|mid)\b)", "\n", text)
