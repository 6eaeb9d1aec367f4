"""How a command line names tasks and their data."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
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
Name = Annotated[str, task_option(metavar="NAME", help=TASK_HELP)]
Data = Annotated[str | None, task_option(metavar="SOURCE", help="The test problems. Default: the hub's.")]
Columns = Annotated[list[str] | None, task_option("--column", metavar="OURS=YOURS", help="As in question=query.")]


@dataclass(kw_only=True)
class TaskOptions:
    limit: Annotated[int | None, task_option(metavar="N", help="Use the first N problems.")] = None
    max_new_tokens: Annotated[int | None, task_option(metavar="N", help="The longest answer. Default: by task.")] = None
    shots: Annotated[int, task_option(metavar="N", help="Put N solved examples before each question.")] = 0
    train: Annotated[
        str | None, task_option(metavar="SOURCE", help="Where those come from. Default: see the manual.")
    ] = None
    chat: Annotated[
        bool | None,
        task_option("--chat/--no-chat", help="Ask in the chat template, or in plain text. Default: by the model."),
    ] = None
    prompt: Annotated[str | None, task_option(metavar="TEXT", help=r"Default: 'Question: {question}\nAnswer:'.")] = None
    stop: Annotated[
        list[str] | None, task_option(metavar="TEXT", help=r"End an answer here, as in '\n'. May be repeated.")
    ] = None
    columns: Columns = None

    def sizes(self) -> dict[str, Any]:
        """For a measure."""
        return {"limit": self.limit, "max_new_tokens": self.max_new_tokens}

    def task(self, name: str, data: str | None) -> "Task":
        """Only the settings that were given are passed on, so that a task which takes none of them can say so."""
        from phasetrace.tasks.catalogue import load_task
        from phasetrace.tasks.user_imports import own_task

        settings = asdict(self) | {"prompt": self.prompt and unescaped(self.prompt), "max_new_tokens": None}
        settings["stop"] = [unescaped(one) for one in self.stop or []]
        settings["columns"] = pairs_of(self.columns or [], "--column", "question=query")
        given = {key: value for key, value in settings.items() if value or value is False}
        if ".py:" in name:
            if data or given.keys() - {"limit"}:
                raise InputError(
                    "A task of your own makes its own prompts, so of the task's options only --limit applies."
                )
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
