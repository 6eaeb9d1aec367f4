"""Keeping a task's test problems apart from all that the trainings behind a model trained on."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from phasetrace.console import join_and, log, plural
from phasetrace.credentials import without_credentials
from phasetrace.data.examples import digest_of
from phasetrace.data.seeded_random import seed_of
from phasetrace.errors import InputError, warn
from phasetrace.runs.records import digest
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.runs.storage.manifest import read_entries, training_of
from phasetrace.tasks.builtin.problem_file import Problems
from phasetrace.tasks.seen_prompts import HELD_OUT_BY_PARENT, SeenPrompts
from phasetrace.tasks.task import Task

# The keys of a task's record that may differ between two uses of the same task.
_KEYS_THAT_MAY_DIFFER = ("seed", "test_seed", "tests", "test_problems", "train_size", "problems", "code")
# A task with this many times more problems than were trained on needs no split.
_AMPLE = 1000
# The number of sequences assumed for a training that is still running.
_LONG_TRAINING = 1_000_000


@dataclass(frozen=True)
class _TrainingSplit:
    """One training's name, the number of sequences that it trained on, and the task with its test problems."""

    name: str
    sequences: int
    task: Task


def task_for_measuring(task: Task, inputs: Inputs) -> Task:
    """Return the task, or a copy whose test problems none of the trainings behind the model can have trained on."""
    if splits := _earlier_splits(task, inputs):
        task = _within_splits(task, splits)
    seen = SeenPrompts(inputs)
    unseen = [problem for problem in task.test_problems if not seen.trained_on(problem)]
    if len(unseen) == len(task.test_problems):
        return task
    if isinstance(task, Problems) and (split := task.split_again(seen)):
        log.info("%s: the test problems are taken from those that were held out in training.", task.name)
        return split
    if not unseen:
        warn(f"{task.name}: every test problem was trained on, so the scores say nothing about new problems.")
        return task
    warn(f"{task.name}: {plural(len(task.test_problems) - len(unseen), 'test problem')} left out as trained on.")
    return task.copy_with_attributes(test_problems=unseen)


def task_for_training(task: Task, inputs: Inputs) -> Task:
    """Return the task, or a copy that does not train on what the earlier trainings of the model held out."""
    seen = SeenPrompts(inputs)
    split = next((split.task for split in _earlier_splits(task, inputs) if split.task.test_problems), task)
    if (tests := split.test_problems) != task.test_problems:
        log.info("%s: the %s of the parent stay held out.", task.name, plural(len(tests), "test problem"))
        task = task.copy_with_attributes(test_size=split.test_size, parent_test_seed=split.seed)
    elif isinstance(task, Problems) and any(map(seen.trained_on, task.test_problems)):
        task = task.split_again(seen) or task
    if not seen.held_out:
        return task
    kept = task.copy_with_attributes(test_problems=task.test_problems, parent_held_out_digests=seen.held_out)
    if count := len(task.listed_training_problems()) - len(kept.listed_training_problems()):
        warn(f"{plural(count, 'problem')} of {task.name} also in {HELD_OUT_BY_PARENT}, and left out of training.")
    return kept


def is_same_task(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two records describe the same task, apart from its code and the choice of its problems."""
    first, second = without_credentials(first), without_credentials(second)
    return all(first.get(name) == second.get(name) for name in {*first, *second} - {*_KEYS_THAT_MAY_DIFFER})


def _earlier_splits(task: Task, inputs: Inputs) -> list[_TrainingSplit]:
    """Return the splits of the trainings that drew their problems from this same task, the latest first."""
    splits, tasks = [], dict[str, Task]()
    for name, sequences, record, is_recorded in _trainings(inputs):
        if not record or not is_same_task(record, task.recorded_settings()):
            continue
        if task.draws_its_problems():
            if (held_out := record["test_problems"]) not in tasks:
                seed = record.get("test_seed", record["seed"])
                tasks[held_out] = task.copy_with_attributes(seed=seed, parent_test_seed=None, test_size=record["tests"])
            if digest_of(tasks[held_out].test_problems) == held_out:
                splits.append(_TrainingSplit(name, sequences, tasks[held_out]))
                continue
        if not is_recorded and record["test_problems"] != digest_of(task.test_problems):
            warn(f"{name} held out other problems of {task.name}, and there is no record of those that it trained on.")
    return splits


def _trainings(inputs: Inputs) -> Iterator[tuple[str, int, Mapping[str, Any] | None, bool]]:
    """Yield each training's name, number of sequences and task, and whether its run lists the prompts it trained on."""
    yield "this training", _LONG_TRAINING, inputs.task_in_training, True
    for run in inputs.trainings:
        about, sequences = training_of(run), max((entry.sequences or 0 for entry in read_entries(run)), default=0)
        yield run.path.name, sequences, (about.get("objective") or {}).get("task"), "inherit" in about["settings"]
    by_sequences = sorted(inputs.tasks_carried, key=lambda carried: carried["sequences"])
    # The checkpoints of one training each carry its task, and the last has seen the most.
    for carried in {(item["stage"], digest(item["task"])): item for item in by_sequences}.values():
        yield carried["stage"], carried["sequences"], carried["task"], False


def _within_splits(task: Task, splits: Sequence[_TrainingSplit]) -> Task:
    """Return the task with test problems that all these trainings held out, unless its problems are ample."""
    shared = set.intersection(*(split.task.test_prompt_reprs for split in splits))
    if task.test_prompt_reprs <= shared:
        return task
    if fitting := [split for split in splits if split.task.test_prompt_reprs == shared and shared]:
        count = plural(len(shared), "test problem")
        log.info("%s: using the %s that %s held out.", task.name, count, fitting[-1].name)
        return fitting[-1].task
    if _has_ample_problems(task, sum(split.sequences for split in splits)):
        return task
    names = join_and([split.name for split in splits])
    if not shared:
        raise InputError(
            f"No problem of {task.name} was held out throughout {names}, so any may have been trained on. Train "
            "with a test_size, or measure runs with different splits one at a time."
        )
    warn(f"{task.name}: {names} held out different problems, so only the {len(shared):,} that they share are used.")
    first = splits[0].task
    problems = [problem for problem in first.test_problems if repr(problem.prompt) in shared]
    return first.copy_with_attributes(test_problems=problems)


def _has_ample_problems(task: Task, trained: int) -> bool:
    """Whether the task has `_AMPLE` times more problems than were `trained` on, judged by drawing until one repeats.

    Among N equally likely problems, √(6N) draws repeat one with a chance of 95%.
    """
    draws, rng = math.ceil(math.sqrt(6 * _AMPLE * max(trained, 1))), random.Random(seed_of("repeats"))
    return len({repr(task.draw(rng).prompt) for _ in range(draws)}) == draws
