"""The options that name a task and say how its problems are put to a model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import phasetrace
from phasetrace.cli.options import parse_pairs, task_option, unescape_newlines
from phasetrace.errors import InputError

TASK_HELP = (
    "sciq, triviaqa, gsm8k, math, amc23, parity[:BITS] or multiplication[:DIGITS]; multiple-choice, short-answer or "
    "math-answer for your own --data; or your own task, as file.py:Class."
)
Columns = Annotated[
    list[str] | None, task_option("--column OURS=YOURS", "Name a column, as in question=query. May be repeated.")
]
SamplingSeed = Annotated[int, task_option("--seed N", "The random seed for sampling answers.")]
ScoresName = Annotated[
    str | None, task_option("--name NAME", "Store the scores under this name, beside the task's earlier ones.")
]


@dataclass(kw_only=True)
class TaskOptions:
    """The options that apply to every task that a command names: how many problems to ask, and in what prompt."""

    limit: Annotated[int | None, task_option("--limit N", "Use only the first N problems.")] = None
    max_new_tokens: Annotated[
        int | None, task_option("--max-new-tokens N", "The most tokens to generate for an answer. Default: the task's.")
    ] = None
    shots: Annotated[int, task_option("--shots N", "Put N solved examples before each question (few-shot).")] = 0
    train: Annotated[
        str | None,
        task_option(
            "--train SOURCE", "The few-shot examples. Default: the hub's training split, or --data's last rows."
        ),
    ] = None
    chat: Annotated[
        bool | None, task_option("--chat/--no-chat", "Use the chat template, or plain text. Default: by the model.")
    ] = None
    prompt: Annotated[
        str | None, task_option("--prompt TEXT", r"The prompt template. Default: 'Question: {question}\nAnswer:'.")
    ] = None
    stop: Annotated[list[str] | None, task_option("--stop TEXT", r"A stop string, as in '\n'. May be repeated.")] = None
    columns: Columns = None

    def limits(self) -> dict[str, Any]:
        """Return the keywords that limit how many problems a measure asks, and how long its answers may be."""
        return {"limit": self.limit, "max_new_tokens": self.max_new_tokens}

    def load(self, name: str, data: str | None) -> "phasetrace.Task":
        """Load the task that --task and --data name.

        Only the options that were given are passed on, so that a task which does not take one can say so.
        """
        from phasetrace.tasks.load_task import load_user_task

        settings: dict[str, Any] = {"limit": self.limit, "shots": self.shots, "train": self.train, "chat": self.chat}
        settings["prompt"] = self.prompt and unescape_newlines(self.prompt)
        settings["stop"] = [unescape_newlines(text) for text in self.stop or []]
        settings["columns"] = parse_pairs(self.columns, "--column", "question=query")
        given = {key: value for key, value in settings.items() if value or value is False}
        if ".py:" in name:
            if data or given.keys() - {"limit"}:
                raise InputError("A task of your own makes its own prompts. Of the task options, give only --limit.")
            return load_user_task(name, {}, Path())
        if name.lower().startswith(("parity", "multiplication")):
            given.pop("limit", None)
        return phasetrace.load_task(name, data, **given)


@dataclass(kw_only=True)
class SingleTaskOptions(TaskOptions):
    """The task options of a command that takes exactly one task."""

    task: Annotated[str, task_option("--task NAME", TASK_HELP)]
    data: Annotated[str | None, task_option("--data SOURCE", "The test problems. Default: the hub's data set.")] = None

    def measure(self, kind: Any, name: str | None = None, *, name_suffix: str = "", **settings: Any) -> Any:
        """Load the task, and return a measure of the class `kind` on it, with these settings.

        Unless it is given a `name`, the measure is named after its class and the task, as in "ablation-sciq".
        """
        task = self.load(self.task, self.data)
        return kind(task, name=name or f"{kind.name}-{task.name}{name_suffix}", **self.limits(), **settings)
