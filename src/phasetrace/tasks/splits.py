"""Keeping a task's test problems apart from all that the trainings behind a model have seen."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from phasetrace.console import counted, listed, log
from phasetrace.credentials import without_credentials
from phasetrace.data.examples import digest_of
from phasetrace.data.seeding import seed_of
from phasetrace.errors import InputError, warn
from phasetrace.runs.records import digest
from phasetrace.runs.run import read_entries, training_of
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.tasks.builtin.problem_file import Problems
from phasetrace.tasks.seen_prompts import PARENTS_SETS, SeenPrompts
from phasetrace.tasks.task import Task

_OF_THE_SETS = ("seed", "test_seed", "tests", "test_problems", "train_size", "problems", "code")
# A task with this many times more problems than were trained on needs no split.
_AMPLE = 1000
_LONG_TRAINING = 1_000_000


@dataclass(frozen=True)
class _Split:
    """A task with the test problems of one training, which saw this many sequences."""

    name: str
    sequences: int
    task: Task


def for_measuring(task: Task, inputs: Inputs) -> Task:
    """The task itself, or a copy whose test problems none of the trainings can have trained on."""
    if splits := _splits_in(task, inputs):
        task = _within_splits(task, splits)
    seen = SeenPrompts(inputs)
    unseen = [problem for problem in task.test_problems if not seen.trained_on(problem)]
    if len(unseen) == len(task.test_problems):
        return task
    if isinstance(task, Problems) and (split := task._split_anew(seen)):
        log.info("%s: the test problems are taken from those that were held out in training.", task.name)
        return split
    if not unseen:
        warn(f"{task.name}: every test problem was trained on, so the scores say nothing about new problems.")
        return task
    warn(f"{task.name}: {counted(len(task.test_problems) - len(unseen), 'test problem')} left out as trained on.")
    return task._with(test_problems=unseen)


def for_training(task: Task, inputs: Inputs) -> Task:
    """The task itself, or a copy that holds out what the trainings before it did."""
    seen = SeenPrompts(inputs)
    split = next((split.task for split in _splits_in(task, inputs) if split.task.test_problems), task)
    if split.test_problems != task.test_problems:
        log.info(
            "%s: the %s of the parent stay held out.", task.name, counted(len(split.test_problems), "test problem")
        )
        task = task._with(test_size=split.test_size, _test_seed=split.seed)
    elif isinstance(task, Problems) and any(map(seen.trained_on, task.test_problems)):
        task = task._split_anew(seen) or task
    if not seen.held_out:
        return task
    kept = task._with(test_problems=task.test_problems, _kept_out=seen.held_out)
    if count := len(task._listed_training_problems()) - len(kept._listed_training_problems()):
        warn(f"{counted(count, 'problem')} of {task.name} also in {PARENTS_SETS}, and left out of training.")
    return kept


def is_same_kind(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two records of tasks differ in nothing but the choice of their problems."""
    first, second = without_credentials(first), without_credentials(second)
    return all(first.get(name) == second.get(name) for name in {*first, *second} - {*_OF_THE_SETS})


def _splits_in(task: Task, inputs: Inputs) -> list[_Split]:
    """Those of the trainings that drew their problems from the same generator, nearest first."""
    found, tasks = [], dict[str, Task]()
    for name, sequences, record, is_recorded in _trainings(inputs):
        if not record or not is_same_kind(record, task._described()):
            continue
        if task._is_drawn():
            if (held_out := record["test_problems"]) not in tasks:
                seed = record.get("test_seed", record["seed"])
                tasks[held_out] = task._with(seed=seed, _test_seed=None, test_size=record["tests"])
            if digest_of(tasks[held_out].test_problems) == held_out:
                found.append(_Split(name, sequences, tasks[held_out]))
                continue
        if not is_recorded and record["test_problems"] != digest_of(task.test_problems):
            warn(f"{name} held out other problems of {task.name}, and there is no record of those that it trained on.")
    return found


def _trainings(inputs: Inputs) -> Iterator[tuple[str, int, Mapping[str, Any] | None, bool]]:
    """Each one's name, sequences and task, and whether the prompts that it trained on are on record."""
    yield "this training", _LONG_TRAINING, inputs.task_in_training, True
    for run in inputs.trainings:
        about, sequences = training_of(run), max((entry.sequences or 0 for entry in read_entries(run)), default=0)
        yield run.path.name, sequences, (about.get("objective") or {}).get("task"), "inherit" in about["settings"]
    by_sequences = sorted(inputs.tasks_carried, key=lambda carried: carried["sequences"])
    # The checkpoints of one training each carry its task, and the last has seen the most.
    for carried in {(one["stage"], digest(one["task"])): one for one in by_sequences}.values():
        yield carried["stage"], carried["sequences"], carried["task"], False


def _within_splits(task: Task, splits: Sequence[_Split]) -> Task:
    shared = set.intersection(*(split.task._test_prompts for split in splits))
    if task._test_prompts <= shared:
        return task
    if fitting := [split for split in splits if split.task._test_prompts == shared and shared]:
        log.info(
            "%s: using the %s that %s held out.", task.name, counted(len(shared), "test problem"), fitting[-1].name
        )
        return fitting[-1].task
    if _has_ample_problems(task, sum(split.sequences for split in splits)):
        return task
    names = listed([split.name for split in splits])
    if not shared:
        raise InputError(
            f"No problem of {task.name} was held out throughout {names}, so any may have been trained on. Train "
            "with a test_size, or measure runs with different splits one at a time."
        )
    warn(f"{task.name}: {names} held out different problems, so only the {len(shared):,} that they share are used.")
    first = splits[0].task
    return first._with(test_problems=[one for one in first.test_problems if repr(one.prompt) in shared])


def _has_ample_problems(task: Task, trained: int) -> bool:
    """Among N equally likely problems, √(6N) draws repeat one with a chance of 95%."""
    draws, rng = math.ceil(math.sqrt(6 * _AMPLE * max(trained, 1))), random.Random(seed_of("repeats"))
    return len({repr(task.draw(rng).prompt) for _ in range(draws)}) == draws
