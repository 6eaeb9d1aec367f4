"""What a branch takes over from the trainings before it: their test split and their measures."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, Literal

from phasetrace.console import listed, log
from phasetrace.data.examples import Examples
from phasetrace.data.row_shapes import Example
from phasetrace.errors import warn
from phasetrace.measures.base import Measure
from phasetrace.measures.behaviour.loss import Loss
from phasetrace.measures.from_settings import keep_examples, measure_from_settings
from phasetrace.runs.lineage import series_in_training
from phasetrace.runs.records import Series
from phasetrace.runs.run import Run, read_entries, training_of
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.tasks.demonstrations import Demonstrations
from phasetrace.tasks.problem import Problem
from phasetrace.tasks.seen_prompts import PARENTS_SETS, SeenPrompts, keep_held_out, keep_trained, prompt_digests
from phasetrace.tasks.splits import for_training
from phasetrace.tasks.stored_tasks import keep_task
from phasetrace.tasks.task import Task
from phasetrace.training.objectives.base import Objective

Watched = list[tuple[Series, Measure]]

# By name, the measures whose examples a settings file did not choose: left as usual, adjusted, or turned off.
Defaults = Mapping[str, Literal["usual", "adjusted", "off"]]


def applies(wanted: bool, run: Run | None) -> bool:
    """A training that began without inheriting would be another one with it, and could not resume."""
    if run is None or not any(entry.checkpoint.step for entry in read_entries(run)):
        return wanted
    return wanted and bool(training_of(run).get("settings", {}).get("inherit"))


def keeping_the_split(objective: Objective, inputs: Inputs) -> Objective:
    """A copy of the objective that trains on nothing that the trainings before it held out."""
    own: Any = copy.copy(objective)
    data, held_out = getattr(own, "data", None), SeenPrompts(inputs).held_out
    if isinstance(getattr(own, "task", None), Task):
        own.task = for_training(own.task, inputs)
    elif isinstance(data, Demonstrations):
        own.data = replace(data, task=for_training(data.task, inputs))
    elif isinstance(data, Examples) and held_out:
        own.data = data._without(lambda row: not held_out.isdisjoint(prompt_digests(row)), PARENTS_SETS)
    kept: Objective = own
    return kept


def note_trained(objective: Objective, inputs: Inputs) -> None:
    """Before the measures are prepared, which leave out what is trained on."""
    keep_trained(inputs, _training_rows(objective))
    inputs.task_in_training = objective.describe().get("task")


def keep_for_branches(objective: Objective, watched: Watched, inputs: Inputs) -> None:
    held_out: list[Problem | Example] = list(task.test_problems) if (task := task_of(objective)) else []
    for _, measure in watched:
        if isinstance(measure, Loss):
            keep_examples(inputs, measure._rows)
            held_out += measure._rows
        elif isinstance(task := getattr(measure, "task", None), Task):
            keep_task(inputs, task)
            held_out += task.test_problems
    keep_held_out(inputs, held_out, _training_rows(objective))


def with_inherited(own: Watched, inputs: Inputs, stage: str, dtype: str, defaults: Defaults) -> Watched:
    """The parent's measures, and then the branch's `own`.

    One of its own takes the place of the parent's of that name if both are about the same examples. Otherwise both are
    measured, and one gets its stage added to its name: the branch's if it is among the `defaults`, else the parent's.
    """
    parent, mine = inputs.trainings[0], {series.measure: (series, measure) for series, measure in own}
    earlier = [series for series in series_in_training(parent) if defaults.get(series.measure) != "off"]
    taken, inherited, lacking = {*mine, *(series.measure for series in earlier)}, Watched(), list[str]()
    for series in earlier:
        name, measure = series.measure, measure_from_settings(series, Inputs(None, [parent]))
        alike = [key for key, one in mine.items() if type(one[1]) is type(measure) and _is_alike(one[0], series)]
        for key in alike:
            if defaults.get(key) == "usual":
                del mine[key]
        if measure is None or (name in alike and name in mine):
            lacking += [name] * (name not in mine)
            continue
        if name in mine and name in defaults:
            displaced, its_measure = mine.pop(name)
            other = _unused(f"{name}-{stage}", taken)
            mine[other] = Series(other, displaced.settings), its_measure
        elif name in mine:
            name = _unused(f"{name}-{training_of(parent)['stage']}", taken)
        inherited.append((Series(name, {**measure.prepare(inputs.of(name)), "dtype": dtype}), measure))
    if inherited:
        log.info("Measured as in the parent: %s.", listed([series.measure for series, _ in inherited], 12))
    if lacking:
        warn(
            f"The parent's {listed(lacking)} needs code, a judge, an index or examples that its run does not hold. "
            "To go on measuring it, name it among this training's measures."
        )
    return [*inherited, *mine.values()]


def _is_alike(first: Series, second: Series) -> bool:
    """Whether two series are about the same examples."""
    examples = [
        (settings.get("task", {}).get("test_problems"), settings.get("data"), settings.get("probe"))
        for settings in (first.settings, second.settings)
    ]
    return examples[0] == examples[1]


def _unused(name: str, taken: set[str]) -> str:
    found = next(one for one in (name + f"-{at}" * (at > 1) for at in count(1)) if one not in taken)
    taken.add(found)
    return found


def task_of(objective: Objective) -> Task | None:
    data = getattr(objective, "data", None)
    task = data.task if isinstance(data, Demonstrations) else getattr(objective, "task", None)
    return task if isinstance(task, Task) else None


def _training_rows(objective: Objective) -> Sequence[Problem | Example]:
    """Nothing for a task that draws its problems, whose record says what it may have trained on."""
    if task := task_of(objective):
        return task._listed_training_problems()
    return data.rows if isinstance(data := getattr(objective, "data", None), Examples) else []
