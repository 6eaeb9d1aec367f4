"""Recording a task in a run, and rebuilding it from that record so that a branch is measured on the same problems."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

from phasetrace.credentials import MASK_PREFIX
from phasetrace.data.examples import digest_of
from phasetrace.errors import InputError
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.tasks.builtin.problem_file import Problems
from phasetrace.tasks.builtin.questions import Questions
from phasetrace.tasks.builtin.registry import BUILTIN_TASKS, GeneratedTask, import_task_class
from phasetrace.tasks.problem import Problem
from phasetrace.tasks.task import Task
from phasetrace.user_code.fingerprint import code_fingerprint, has_changed


def describe_task(task: Task, *, training: bool) -> dict[str, Any]:
    """Return what a run records of a task so that a change is noticed: its settings and digests of its problems.

    Without `training`, as for a measure, the training problems are left out.
    """
    if not isinstance(task, Task):
        raise InputError(f"A task is load_task(name), Problems(file) or your own Task; not {task!r:.60}.")
    record = task.recorded_settings() | {"test_problems": digest_of(task.test_problems)}
    record |= {"seed": task.seed, "tests": len(task.test_problems)}
    record |= {} if task.parent_test_seed in (None, task.seed) else {"test_seed": task.parent_test_seed}
    return record | {"problems": task.training_problems_digest(), "train_size": task.train_size} if training else record


def store_task(inputs: Inputs, task: Task) -> None:
    """Store a task's test problems among a run's inputs."""
    lines = "".join(json.dumps(vars(problem), default=str) + "\n" for problem in task.test_problems)
    about = {"class": type(task).__name__, "max_new_tokens": task.max_new_tokens}
    inputs.put(f"test problems {digest_of(task.test_problems)}", lines.encode(), about)


def rebuild_task(inputs: Inputs, record: Mapping[str, Any]) -> Task | None:
    """Rebuild the task that `describe_task` recorded, for measuring. Returns None without its class or its problems.

    A user's class counts only if this process has already loaded it, since a run never makes code run.
    """
    content, about = inputs.get(f"test problems {record['test_problems']}") or (b"", {"class": record["name"]})
    problems = [Problem(**json.loads(line)) for line in content.splitlines()]
    classes = dict.fromkeys([*map(import_task_class, BUILTIN_TASKS.values()), *_subclasses(Task)])
    named = [kind for kind in reversed(classes) if kind.__name__ == about["class"]]
    kind = next((kind for kind in named if not has_changed(record.get("code"), code_fingerprint(kind))), None)
    if kind is not None and issubclass(kind, Problems | Questions):
        return kind.from_test_problems(problems, record, about["max_new_tokens"]) if problems else None
    task = _construct(kind, record) if kind else None
    if task and problems and digest_of(task.test_problems) != digest_of(problems):
        return task.copy_with_attributes(test_problems=problems)
    return task


def rebuild_generated_task(record: Mapping[str, Any]) -> Task | None:
    """Rebuild a built-in generated task from its record alone. Returns None unless it has the same test problems."""
    classes = [import_task_class(entry) for entry in BUILTIN_TASKS.values() if isinstance(entry, GeneratedTask)]
    kind = next((kind for kind in classes if kind.__name__ == record["name"] and not record.get("code")), None)
    task = _construct(kind, record) if kind else None
    return task if task and digest_of(task.test_problems) == record["test_problems"] else None


def _construct(kind: type[Task], record: Mapping[str, Any]) -> Task | None:
    """Call a task's class with the recorded settings, or return None if the record does not have all that it needs."""
    if MASK_PREFIX in str(record):
        return None
    fields = {field.name for field in dataclasses.fields(kind) if field.init}
    settings = {name: record[name] for name in fields & record.keys()}
    try:
        return kind(**settings | {"seed": record.get("test_seed", record["seed"]), "test_size": record["tests"]})
    except TypeError:
        return None


def _subclasses(base: type[Task]) -> Iterator[type[Task]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
