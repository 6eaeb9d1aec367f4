"""Build the measures of a settings file: geometry, accuracy and loss by default, and those of its [measures] tables."""

import inspect
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from phasetrace.errors import InputError
from phasetrace.measures.behaviour.accuracy import Accuracy
from phasetrace.measures.behaviour.forecast import Forecast
from phasetrace.measures.behaviour.intervention import Ablation, Intervention
from phasetrace.measures.behaviour.loss import Loss
from phasetrace.measures.behaviour.win_rate import WinRate
from phasetrace.measures.change.change import Change
from phasetrace.measures.corpus.alignment import Alignment
from phasetrace.measures.corpus.copying import Copying
from phasetrace.measures.geometry.geometry import GEOMETRY_SETTINGS, Geometry
from phasetrace.measures.stored_probe import stored_probe
from phasetrace.ngram.index import NgramIndex
from phasetrace.runs.lineage import series_in_training
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.settings import build, refuse_unknown
from phasetrace.tasks.builtin.registry import BUILTIN_TASKS
from phasetrace.tasks.load_task import load_task
from phasetrace.tasks.splits import is_same_task
from phasetrace.tasks.task import Task
from phasetrace.training.job import MeasureChoices
from phasetrace.user_code.imports import import_object

Table = dict[str, Any]

_TASK_MEASURES: Table = {"ablation": Ablation, "intervention": Intervention, "forecast": Forecast}


class DefaultMeasure(NamedTuple):
    """How to build one of the three measures that a settings file gets without asking.

    Attributes:
        measure_class: `Geometry`, `Accuracy` or `Loss`.
        data_key: The name of its first argument.
        data: The default for that argument, or None if the training has nothing suitable.
        keywords: The defaults for its other arguments.
    """

    measure_class: Any
    data_key: str
    data: Any
    keywords: Table


def require_table(value: Any, name: str) -> Table:
    """Return the value of the key `name`, which must be a table."""
    if not isinstance(value, dict):
        raise InputError(f"{name} is a table: write [{name}] on a line of its own, and its settings below.")
    return value


def default_measures(task: Task | None, held_out: Any, max_new_tokens: int | None, ancestors: Inputs) -> Table:
    """Return a `DefaultMeasure` for each of the three by name. A branch takes its parent's probe and settings."""
    parent = {series.measure: series.settings for run in ancestors.trainings[:1] for series in series_in_training(run)}
    if (
        task
        and "task" in parent.get("accuracy", {})
        and is_same_task(parent["accuracy"]["task"], task.recorded_settings())
    ):
        max_new_tokens = parent["accuracy"]["max_new_tokens"]
    texts = task.probe() if task else held_out.texts() if held_out else []
    geometry = DefaultMeasure(Geometry, "texts", texts if len(texts) > 1 else None, {})
    if "probe" in parent.get("geometry", {}) and (probe := stored_probe(ancestors, "geometry probe")):
        geometry = DefaultMeasure(Geometry, "texts", probe, {key: parent["geometry"][key] for key in GEOMETRY_SETTINGS})
    has_answers = task and task.test_problems and task.test_problems[0].answer is not None
    accuracy = DefaultMeasure(Accuracy, "task", task if has_answers else None, {"max_new_tokens": max_new_tokens})
    return {"geometry": geometry, "accuracy": accuracy, "loss": DefaultMeasure(Loss, "data", held_out, {})}


def measure_choices(tables: Table, defaults: Mapping[str, DefaultMeasure]) -> MeasureChoices:
    """Return which measures the [measures] tables turn off, and which default ones keep their default examples."""
    choices: MeasureChoices = {name: "off" for name, table in tables.items() if table is False}
    for name, default in defaults.items():
        if (table := tables.get(name, True)) is True:
            choices[name] = "default"
        elif isinstance(table, dict) and not table.keys() & {default.data_key, "kind"}:
            choices[name] = "adjusted"
    return choices


def build_measures(tables: Table, defaults: Mapping[str, DefaultMeasure], task: Task | None, folder: Path) -> list[Any]:
    """Return each default measure that has data and is not set to false, and one for every other table."""
    measures = []
    for name, value in (dict.fromkeys(defaults, True) | tables).items():
        if value is False:
            continue
        table, where = require_table({} if value is True else value, f"measures.{name}"), f"[measures.{name}]"
        kind = str(table.pop("kind", name))
        if ":" not in kind and {"index", "index_tokenizer"} <= table.keys():
            table["index"] = NgramIndex.open(table["index"], tokenizer=table.pop("index_tokenizer"))
        if ":" in kind:
            measures.append(_user_measure(import_object(kind, folder), name, table, where))
        elif default := defaults.get(kind):
            data = default.data if kind == "accuracy" else table.pop(default.data_key, default.data)
            if data is not None:
                measures.append(build(default.measure_class, {"name": name, **default.keywords, **table}, where, data))
            elif name in tables:
                remedy = f"Give it {default.data_key}, or hold some rows or problems out."
                raise InputError(f"{where} has nothing to measure on. {remedy}")
        else:
            others = ("alignment", "change", "copying", "win-rate")
            refuse_unknown([kind], [*defaults, *BUILTIN_TASKS, *_TASK_MEASURES, *others], "[measures]")
            measures.append(_other_measure(kind, {"name": name, **table}, where, task))
    return measures


def _user_measure(target: Any, name: str, table: Table, where: str) -> Any:
    """Give a user's class or function the table's keys as arguments, and the table's `name` if it has none."""
    measure: Any = build(target, table, where) if inspect.isclass(target) else partial(target, **table)
    if not hasattr(measure, "name"):
        measure.name = name
    return measure


def _other_measure(kind: str, table: Table, where: str, training_task: Task | None) -> Any:
    """Build a built-in measure that is not a default one. Its table holds its keywords and its task's side by side."""
    if kind == "win-rate":
        return build(WinRate, table, where)
    if kind == "change":
        return build(Change, table, where, table.pop("texts", None))
    if kind in ("alignment", "copying"):
        return build(Alignment if kind == "alignment" else Copying, table, where)
    measure_class = _TASK_MEASURES.get(kind, Accuracy)
    task_name = table.pop("task", None) if kind in _TASK_MEASURES else kind
    keywords = {key: table.pop(key) for key in inspect.signature(measure_class).parameters if key in table}
    if task_name is None and (training_task is None or table):
        raise InputError(f'{where} needs a task. Name one, as in task = "gsm8k".')
    return build(measure_class, keywords, where, load_task(str(task_name), **table) if task_name else training_task)
