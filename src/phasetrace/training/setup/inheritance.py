"""The test split and the measures that a branch inherits from earlier trainings, and passes on to later ones."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, count
from typing import Any

from phasetrace.console import join_and, log
from phasetrace.data.examples import Examples
from phasetrace.errors import warn
from phasetrace.measures.base import Measure, measured_task
from phasetrace.measures.behaviour.loss import Loss
from phasetrace.measures.rebuild_from_run import keep_examples, measure_from_settings
from phasetrace.models.lm import LM
from phasetrace.runs.lineage import series_in_training
from phasetrace.runs.records import Series
from phasetrace.runs.run import Run
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.runs.storage.manifest import read_entries, training_of
from phasetrace.sweep.setup import dtype_in_training, prepare_measures
from phasetrace.tasks.demonstrations import Demonstrations
from phasetrace.tasks.seen_prompts import (
    HELD_OUT_BY_PARENT,
    SeenPrompts,
    prompt_digests,
    store_held_out_prompts,
    store_trained_prompts,
)
from phasetrace.tasks.splits import task_for_training
from phasetrace.tasks.stored_tasks import store_task
from phasetrace.tasks.task import Task
from phasetrace.training.job import TrainingJob
from phasetrace.training.objectives.training_data import TrainingData, describe_data, task_of
from phasetrace.training.setup.initial_model import ancestors_of, tasks_of_checkpoint

PreparedMeasures = list[tuple[Series, Measure]]


def may_inherit(run: Run | None) -> bool:
    """Return False for a run that began without inheriting. With it, it would be another training, and not resume."""
    if run is None or not any(entry.checkpoint.step for entry in read_entries(run)):
        return True
    return bool(training_of(run).get("settings", {}).get("inherit"))


def inherit_test_split(job: TrainingJob, run: Run | None) -> Inputs:
    """Return the inputs of the job's run and of its ancestors, and make the job train on nothing that they held out.

    The job gets a copy of its objective for that, so the caller's is unchanged.
    """
    job.options.inherit = job.options.inherit and may_inherit(run)
    inputs = Inputs(run, ancestors_of(job.model, job.out) if job.options.inherit else [])
    inputs.tasks_carried = tasks_of_checkpoint(job.model) if job.options.inherit else []
    if inputs.trainings or inputs.tasks_carried:
        job.objective = copy.copy(job.objective)
        job.objective.data = _without_held_out(job.objective.data, inputs)
    return inputs


def prepare_training_measures(job: TrainingJob, lm: LM, inputs: Inputs, run: Run | None) -> PreparedMeasures:
    """Return the measures of the job's parent, and then its own. What its branches will need is stored in `inputs`."""
    dtype = dtype_in_training(job.load_options.dtype, lm.model, run, inputs.trainings)
    data, task = job.objective.data, task_of(job.objective.data)
    # A task that draws its problems lists none. Its record says what it may have trained on.
    trained: Sequence[Any] = (
        data.rows if isinstance(data, Examples) else task.listed_training_problems() if task else []
    )
    # Before the measures are prepared, since they leave out whatever is trained on.
    store_trained_prompts(inputs, trained)
    inputs.chat, inputs.task_in_training = bool(lm.uses_chat_template), describe_data(data).get("task")
    measures = prepare_measures(job.measures, inputs, dtype)
    if inputs.trainings:
        measures = _add_parents_measures(measures, job, inputs, dtype)
    held_out: list[Any] = list(task.test_problems) if task else []
    for _, measure in measures:
        if isinstance(measure, Loss):
            keep_examples(inputs, measure.rows)
            held_out += measure.rows
        elif test_task := measured_task(measure):
            store_task(inputs, test_task)
            held_out += test_task.test_problems
    store_held_out_prompts(inputs, held_out, trained)
    return measures


def _without_held_out(data: TrainingData, inputs: Inputs) -> TrainingData:
    if isinstance(data, Task):
        return task_for_training(data, inputs)
    if isinstance(data, Demonstrations):
        return replace(data, task=task_for_training(data.task, inputs))
    held_out = SeenPrompts(inputs).held_out
    return (
        data.without_matching(lambda row: not held_out.isdisjoint(prompt_digests(row)), HELD_OUT_BY_PARENT)
        if held_out
        else data
    )


def _add_parents_measures(measures: PreparedMeasures, job: TrainingJob, inputs: Inputs, dtype: str) -> PreparedMeasures:
    """Return the parent's measures, and then the branch's.

    One of the branch's replaces the parent's of that name if both are about the same examples. Otherwise both are
    measured, and one gets its stage added to its name: the branch's if it is a default measure, else the parent's.
    """
    parent, choices = inputs.trainings[0], job.measure_choices
    by_name = {series.measure: (series, measure) for series, measure in measures}
    parent_series = [series for series in series_in_training(parent) if choices.get(series.measure) != "off"]
    taken, inherited, missing = {*by_name, *(series.measure for series in parent_series)}, PreparedMeasures(), []
    for series in parent_series:
        name, rebuilt = series.measure, measure_from_settings(series, Inputs(None, [parent]))
        same_class = [other for other, measure in by_name.values() if type(measure) is type(rebuilt)]
        alike = [other.measure for other in same_class if _examples_of(other) == _examples_of(series)]
        by_name = {key: pair for key, pair in by_name.items() if not (key in alike and choices.get(key) == "default")}
        if rebuilt is None and name not in by_name:
            missing.append(name)
        if rebuilt is None or (name in alike and name in by_name):
            continue
        if name in by_name and name in choices:
            displaced, measure = by_name.pop(name)
            new_name = _claim_name(f"{name}-{job.options.stage or job.objective.name}", taken)
            by_name[new_name] = Series(new_name, displaced.settings), measure
        elif name in by_name:
            name = _claim_name(f"{name}-{training_of(parent)['stage']}", taken)
        rebuilt.name = name
        inherited += prepare_measures(rebuilt, inputs, dtype)
    if inherited:
        log.info("Measured as in the parent: %s.", join_and([series.measure for series, _ in inherited], 12))
    if missing:
        warn(
            f"The parent's {join_and(missing)} needs code, a judge, an index or examples that its run does not hold. "
            "To go on measuring it, name it among this training's measures."
        )
    return [*inherited, *by_name.values()]


def _examples_of(series: Series) -> tuple[Any, ...]:
    """Return the digests of whatever a built-in measure's series was measured on: problems, rows or a probe."""
    settings = series.settings
    return settings.get("task", {}).get("test_problems"), settings.get("data"), settings.get("probe")


def _claim_name(name: str, taken: set[str]) -> str:
    """Return the first of `name`, `name-2`, `name-3` and so on that is not `taken`, and add it to those."""
    candidates = chain([name], (f"{name}-{number}" for number in count(2)))
    taken.add(free := next(candidate for candidate in candidates if candidate not in taken))
    return free
