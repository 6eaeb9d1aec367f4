"""The measures of a settings file: the three usual ones, and those of its [measures] tables."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from phasetrace.errors import InputError
from phasetrace.measures.base import Measure
from phasetrace.measures.behaviour.ablation import Ablation
from phasetrace.measures.behaviour.accuracy import Accuracy
from phasetrace.measures.behaviour.forecast import Forecast
from phasetrace.measures.behaviour.intervention import Intervention
from phasetrace.measures.behaviour.loss import Loss
from phasetrace.measures.behaviour.win_rate import WinRate
from phasetrace.measures.corpus.alignment import Alignment
from phasetrace.measures.from_settings import GEOMETRY_SETTINGS
from phasetrace.measures.geometry.geometry import Geometry
from phasetrace.measures.stored_probe import stored_probe
from phasetrace.ngram.index import NgramIndex
from phasetrace.runs.lineage import series_in_training
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.settings import build, refuse_unknown
from phasetrace.tasks.catalogue import TASK_NAMES, load_task
from phasetrace.tasks.splits import is_same_kind
from phasetrace.tasks.task import Task
from phasetrace.tasks.user_imports import named_object
from phasetrace.training.setup.inheritance import Defaults

Table = dict[str, Any]

_ON_A_TASK: dict[str, Any] = {"ablation": Ablation, "intervention": Intervention, "forecast": Forecast}


def table_of(value: Any, name: str) -> Table:
    if not isinstance(value, dict):
        raise InputError(f"{name} is a table: write [{name}] on a line of its own, and its settings below.")
    return value


@dataclass
class Usual:
    """A measure's class, the name of its first argument, and the defaults for that and for its keywords."""

    make: Callable[..., Measure]
    first: str
    subject: Any
    keywords: Table = field(default_factory=dict)


def usual_measures(task: Task | None, held_out: Any, max_new_tokens: int | None, earlier: Inputs) -> dict[str, Usual]:
    """A branch's go by its parent's, where that has them."""
    parents = {one.measure: one.settings for run in earlier.trainings[:1] for one in series_in_training(run)}
    tests = task.test_problems if task else []
    asked = parents.get("accuracy", {})
    if task and "task" in asked and is_same_kind(asked["task"], task._described()):
        max_new_tokens = asked["max_new_tokens"]
    probe, shape = (task.probe() if task else held_out.texts() if held_out else []), {}
    if kept := "probe" in parents.get("geometry", {}) and stored_probe(earlier, "geometry probe"):
        shape = {name: parents["geometry"][name] for name in GEOMETRY_SETTINGS}
    return {
        "geometry": Usual(Geometry, "texts", kept or (probe if len(probe) > 1 else None), shape),
        "accuracy": Usual(
            Accuracy,
            "task",
            task if tests and tests[0].answer is not None else None,
            {"max_new_tokens": max_new_tokens},
        ),
        "loss": Usual(Loss, "data", held_out),
    }


def defaults_in(tables: Table, usual: Mapping[str, Usual]) -> Defaults:
    found: dict[str, Any] = {name: "off" for name, table in tables.items() if table is False}
    for name in usual.keys() - found.keys():
        if (table := tables.get(name, True)) is True:
            found[name] = "usual"
        elif isinstance(table, dict) and not table.keys() & {usual[name].first, "kind"}:
            found[name] = "adjusted"
    return found


def measures_in(tables: Table, usual: Mapping[str, Usual], task: Task | None, folder: Path) -> list[Measure]:
    """Each of the three that the data allow, unless it is set to false; and any other table, which names its class."""
    found = []
    for name in dict.fromkeys([*usual, *tables]):
        if tables.get(name) is False:
            continue
        table, where = (
            table_of({} if tables.get(name, True) is True else tables[name], f"measures.{name}"),
            f"[measures.{name}]",
        )
        kind = str(table.pop("kind", name))
        if ":" in kind:
            found.append(build(named_object(kind, folder), table, where))
            continue
        refuse_unknown([kind], [*usual, *TASK_NAMES, *_ON_A_TASK, "alignment", "win-rate"], "[measures]")
        if kind not in usual:
            found.append(_benchmark(kind, {"name": name, **table}, where, task))
            continue
        first, own = usual[kind].first, {"name": name, **usual[kind].keywords}
        subject = table.pop(first, usual[kind].subject) if first != "task" else usual[kind].subject
        if subject is None and name in tables:
            raise InputError(f"{where} has nothing to measure on. Give it {first}, or hold some rows or problems out.")
        if subject is not None:
            found.append(build(usual[kind].make, own | table, where, subject))
    return found


def _benchmark(kind: str, table: Table, where: str, trained_on: Task | None) -> Measure:
    """A table holds the measure's keywords and its task's side by side."""
    if kind == "win-rate":
        return build(WinRate, table, where)
    if kind == "alignment":
        if "index_tokenizer" in table and "index" in table:
            table["index"] = NgramIndex.open(table["index"], tokenizer=table.pop("index_tokenizer"))
        return build(Alignment, table, where)
    make: Any
    make, named = (_ON_A_TASK[kind], table.pop("task", None)) if kind in _ON_A_TASK else (Accuracy, kind)
    own = {key: table.pop(key) for key in inspect.signature(make).parameters if key in table}
    if named is None and (trained_on is None or table):
        raise InputError(f"{where} needs a task, by its name.")
    measure: Measure = build(make, own, where, load_task(str(named), **table) if named else trained_on)
    return measure
