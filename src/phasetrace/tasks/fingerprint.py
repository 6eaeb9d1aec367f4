"""What a run records of a task, so that a change in it is noticed."""

from typing import Any

from phasetrace.data.examples import digest_of
from phasetrace.errors import InputError
from phasetrace.tasks.task import Task


def describe_task(task: Task, *, training: bool) -> dict[str, Any]:
    """What a run records of a task. A measure's record leaves out what only training depends on."""
    if not isinstance(task, Task):
        raise InputError(f"A task is load_task(name), Problems(file) or your own Task; not {task!r:.60}.")
    about = task._described() | {"test_problems": digest_of(task.test_problems)}
    about |= {"seed": task.seed, "tests": len(task.test_problems)}
    about |= {} if task._test_seed in (None, task.seed) else {"test_seed": task._test_seed}
    return {**about, "problems": task._training_digest(), "train_size": task.train_size} if training else about
