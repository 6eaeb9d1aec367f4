"""From a settings file to a call of `train`. Each table holds the keywords of one Python class."""

import copy
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from phasetrace.console import log
from phasetrace.data.examples import Examples
from phasetrace.errors import InputError
from phasetrace.measures.ablation import Ablation
from phasetrace.measures.accuracy import Accuracy
from phasetrace.measures.alignment import Alignment
from phasetrace.measures.forecast import Forecast
from phasetrace.measures.geometry import Geometry
from phasetrace.measures.intervention import Intervention
from phasetrace.measures.loss import Loss
from phasetrace.measures.measure import Measure
from phasetrace.measures.win_rate import WinRate
from phasetrace.models.scratch import Scratch
from phasetrace.ngram.index import NgramIndex
from phasetrace.runs.run import Run
from phasetrace.settings import build, refuse_unknown
from phasetrace.tasks.catalogue import TASK_NAMES, load_task
from phasetrace.tasks.demonstrations import Demonstrations
from phasetrace.tasks.problem_file import Problems
from phasetrace.tasks.task import Task
from phasetrace.tasks.user_code import named_object, near, own_task
from phasetrace.training.dpo import DPO
from phasetrace.training.options import LoRA
from phasetrace.training.policy_gradient import GRPO, REINFORCE
from phasetrace.training.rank_penalty import RankPenalty
from phasetrace.training.star import STaR
from phasetrace.training.supervised import NTP, SFT
from phasetrace.training.training import SETTINGS, train_recording

Table = dict[str, Any]

_TABLES = ("model", "objective", "task", "data", "measures")
_OBJECTIVES: dict[str, Any] = {kind.name: kind for kind in (NTP, SFT, DPO, STaR, REINFORCE, GRPO)}
_ON_A_TASK: dict[str, Any] = {"ablation": Ablation, "intervention": Intervention, "forecast": Forecast}
_SOURCES = ("source", "test", "held_out", "data", "train", "prompts", "index")
_PATHS = (*_SOURCES, "texts", "against", "judge", "tokenizer", "index_tokenizer", "base", "chat_template")
_MOST_HELD_OUT = 500


def train_from(config: Table, path: Path, out: Path, start: str | None) -> Run:
    refuse_unknown(config, [*_TABLES, *SETTINGS], str(path))
    settings = _located(copy.deepcopy(config), path.parent)
    model, objective, task, data, measures = (_table(settings.pop(name, {}), name) for name in _TABLES)
    if bool(task) == bool(data):
        raise InputError(
            f"{path} needs either a [task] or a [data] table, {'not both' if task else 'and has neither'}."
        )
    for name, made in (("lora", LoRA), ("rank_penalty", RankPenalty)):
        if isinstance(settings.get(name), dict):
            settings[name] = build(made, settings[name], f"[{name}]")
    kind = _OBJECTIVES.get(str(objective.pop("name", "")).lower())
    if kind is None:
        raise InputError(f"[objective] needs a name, one of: {', '.join(_OBJECTIVES)}.")
    source = _model(model, start)
    the_task = _task(task, path.parent) if task else None
    material, held_out = _demonstrations(kind, the_task, objective, path.parent) if the_task else _examples(kind, data)
    if "reward" in objective:
        named = objective["reward"] if isinstance(objective["reward"], list) else [objective["reward"]]
        objective["reward"] = [named_object(one, path.parent) if ":" in str(one) else one for one in named]
    built = build(kind, objective, "[objective]", material)
    watched = _measures(measures, the_task, held_out, getattr(built, "max_new_tokens", None), path.parent)
    return train_recording(source, built, out.expanduser(), watched, settings, config)


def _table(value: Any, name: str) -> Table:
    if not isinstance(value, dict):
        raise InputError(f"{name} is a table: write [{name}] on a line of its own, and its settings below.")
    return value


def _located(table: Table, folder: Path) -> Table:
    found = dict(table)
    for key, value in table.items():
        if isinstance(value, dict) and key != "columns":
            found[key] = _located(value, folder)
        elif key in _SOURCES and isinstance(value, list):
            found[key] = [Path(str(near(one, folder))) for one in value]
        elif key in _PATHS:
            found[key] = near(value, folder)
    return found


def _model(table: Table, start: str | None) -> Any:
    if start:
        return start
    if not table:
        raise InputError("Name the model: with --from, or in [model] with a source or the shape of one from scratch.")
    if "source" not in table:
        return build(Scratch, table, "[model]")
    refuse_unknown(table, ["source"], "[model] with a source")
    return str(table["source"])


def _task(table: Table, folder: Path) -> Task:
    name = str(table.pop("name", ""))
    if not name and "source" in table:
        return build(Problems, table, "[task]")
    if name.lower().partition(":")[0] in TASK_NAMES:
        return load_task(name, **table)
    if ":" not in name:
        raise InputError(f"[task] needs a source, or a name: {', '.join(TASK_NAMES)}, or file.py:Class for your own.")
    return own_task(name, table, folder)


def _demonstrations(kind: Any, task: Task, objective: Table, folder: Path) -> tuple[Any, Demonstrations | None]:
    if kind is DPO:
        raise InputError("DPO learns from pairs, so it needs [data] and not [task].")
    if kind not in (NTP, SFT):
        return task, None
    shares: Table = {
        name: objective.pop(name) for name in inspect.signature(task.demonstrations).parameters if name in objective
    }
    if "other_task" in shares:
        shares["other_task"] = _task(_table(shares["other_task"], "objective.other_task"), folder)
    shown = build(task.demonstrations, shares, "[objective]")
    return shown, shown if task.test_problems else None


def _examples(kind: Any, table: Table) -> tuple[Examples, Examples | None]:
    if kind not in (NTP, SFT, DPO):
        raise InputError(f"{kind.__name__} samples answers to problems, so it needs [task] and not [data].")
    refuse_unknown(table, ["source", "limit", "columns", "held_out"], "[data]")
    held_out = table.pop("held_out", None)
    examples = build(Examples, table, "[data]")
    if isinstance(held_out, str | list):
        given = Examples(held_out, columns=table.get("columns"))
        return examples.without(given), given
    held_out = min(len(examples) // 10, _MOST_HELD_OUT) if held_out is None else held_out
    if not isinstance(held_out, int):
        raise InputError(f"[data]: held_out is a number of rows or a file; not {held_out!r:.60}.")
    training, held = examples.split(held_out) if held_out else (examples, None)
    log.info("Data: %s rows to train on, %s held out.", f"{len(training):,}", f"{len(held or ()):,}")
    return training, held


def _measures(
    tables: Table, task: Task | None, held_out: Any, max_new_tokens: int | None, folder: Path
) -> list[Measure]:
    """Each of the three that the data allow, unless it is set to false; and any other table, which names its class."""
    tests = task.test_problems if task else []
    probe = task.probe() if task else held_out.texts() if held_out else []
    # The measure's class, its first argument's name, and that argument's default.
    usual: dict[str, tuple[Callable[..., Measure], str, Any]] = {
        "geometry": (Geometry, "texts", probe if len(probe) > 1 else None),
        "accuracy": (Accuracy, "task", task if tests and tests[0].answer is not None else None),
        "loss": (Loss, "data", held_out),
    }
    found = []
    for name in dict.fromkeys([*usual, *tables]):
        if tables.get(name) is False:
            continue
        table, where = (
            _table({} if tables.get(name, True) is True else tables[name], f"measures.{name}"),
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
        make, first, default = usual[kind]
        subject = table.pop(first, default) if first != "task" else default
        if subject is None and name in tables:
            raise InputError(f"{where} has nothing to measure on. Give it {first}, or hold some rows or problems out.")
        if subject is not None:
            inherited = {"max_new_tokens": max_new_tokens} if make is Accuracy else {}
            found.append(build(make, {"name": name, **inherited, **table}, where, subject))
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
