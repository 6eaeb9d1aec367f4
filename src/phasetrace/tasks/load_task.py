"""Loading a task, or its grader, by name. The table of built-in names is in `builtin/registry.py`."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from phasetrace.data.sources import name_of
from phasetrace.errors import InputError
from phasetrace.settings import build
from phasetrace.tasks.builtin.questions import Questions, QuestionSettings
from phasetrace.tasks.builtin.registry import BUILTIN_TASKS, GeneratedTask, QuestionTask, import_task_class
from phasetrace.tasks.task import Task
from phasetrace.user_code.imports import import_object


def load_task(name: str, data: Any = None, **settings: Any) -> Task:
    """Load a built-in task by its name. docs/guides/behaviour.md lists the tasks.

    Args:
        name: A benchmark such as `gsm8k`; a generated task with an optional size, such as `parity:25`; or
            `multiple-choice`, `short-answer` or `math-answer` for questions of your own.
        data: The test questions: a file, a folder, a hub data set, or rows. By default a benchmark's own on the hub.
        **settings: For questions: `train`, `limit`, `columns`, `shots`, `chat`, `prompt`, `stop` and `seed`. For a
            generated task, the arguments of its class.

    Returns:
        The task, for measures such as `Accuracy` and for training.
    """
    key, _, size = name.lower().partition(":")
    entry = BUILTIN_TASKS.get(key)
    if isinstance(entry, GeneratedTask) and (not size or (size.isdecimal() and entry.size_setting)):
        if data is not None:
            raise InputError(f"{key} makes its own problems, and takes no data.")
        settings |= {str(entry.size_setting): int(size)} if size else {}
        return cast(Task, build(import_task_class(entry), settings, key))
    if not isinstance(entry, QuestionTask) or ":" in name:
        raise InputError(f"There is no task {name!r:.60}. Choose one of: {', '.join(BUILTIN_TASKS)}.")
    if data is None and entry.test is None:
        raise InputError(f"{key} is for questions of your own. Name their file with --data.")
    # The hub's training set goes with the hub's test set only: whoever names a file may have no network.
    checked = build(QuestionSettings, {"train": entry.train if data is None else None} | settings, key)
    # A user's own questions are named after their file.
    label = key if entry.test or name_of(data) == name_of([]) else Path(name_of(data)).name.partition(".")[0] or key
    return grader_class(key)(label, entry.test if data is None else data, checked, entry.max_new_tokens)


def grader_class(name: str) -> type[Questions]:
    """Return the class that grades the task of this name, such as `Mathematics` for `gsm8k` or `math-answer`."""
    graders = {key: entry for key, entry in BUILTIN_TASKS.items() if isinstance(entry, QuestionTask)}
    if name.lower() not in graders:
        raise InputError(f"There is no grader {name!r:.60}. Choose one of: {', '.join(graders)}.")
    return cast(type[Questions], import_task_class(graders[name.lower()]))


def load_user_task(reference: str, settings: Mapping[str, Any], folder: Path) -> Task:
    """Make a user's task from a reference such as `file.py:Class`, with these settings as its arguments."""
    task_class = import_object(reference, folder)
    if not (inspect.isclass(task_class) and issubclass(task_class, Task)):
        raise InputError(f"{reference} is not a subclass of Task.")
    return build(task_class, settings, reference)
