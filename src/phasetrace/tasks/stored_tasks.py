"""A measured task, kept in a training's run so that its branches can be measured on it too."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

from phasetrace.credentials import HIDDEN
from phasetrace.data.examples import digest_of
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.tasks.builtin import questions
from phasetrace.tasks.builtin.problem_file import Problems
from phasetrace.tasks.code_fingerprint import code_fingerprint, has_changed
from phasetrace.tasks.problem import Problem
from phasetrace.tasks.task import Task


def keep_task(inputs: Inputs, task: Task) -> None:
    lines = "".join(json.dumps(vars(problem), default=str) + "\n" for problem in task.test_problems)
    about = {"class": type(task).__name__, "max_new_tokens": task.max_new_tokens}
    inputs.put(f"test problems {digest_of(task.test_problems)}", lines.encode(), about)


def stored_task(inputs: Inputs, record: Mapping[str, Any]) -> Task | None:
    """The task that a series' settings describe, to measure on. None if its class or its problems are not at hand.

    A user's class counts only if this process has already loaded it, since a run never makes code run.
    """
    content, about = inputs.get(f"test problems {record['test_problems']}") or (b"", {"class": record["name"]})
    problems = [Problem(**json.loads(line)) for line in content.splitlines()]
    named = [kind for kind in _kinds(Task) if kind.__name__ == about["class"]]
    kind = next((kind for kind in reversed(named) if not has_changed(record.get("code"), code_fingerprint(kind))), None)
    if kind is None:
        return None
    if issubclass(kind, Problems | questions.Questions):
        return kind._of_tests(problems, record, about["max_new_tokens"]) if problems else None
    if HIDDEN in str(record):
        return None
    fields = {field.name for field in dataclasses.fields(kind) if field.init}
    settings = {name: record[name] for name in fields & record.keys()}
    try:
        task = kind(**settings | {"seed": record.get("test_seed", record["seed"]), "test_size": record["tests"]})
    except TypeError:
        # Its constructor takes what a run does not record.
        return None
    return (
        task._with(test_problems=problems)
        if problems and digest_of(task.test_problems) != digest_of(problems)
        else task
    )


def _kinds(base: type[Task]) -> Iterator[type[Task]]:
    for kind in base.__subclasses__():
        yield kind
        yield from _kinds(kind)
