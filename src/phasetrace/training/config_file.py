"""From a settings file to a call of `train`. Each table holds the keywords of one Python class."""

import copy
import inspect
import tempfile
from pathlib import Path
from typing import Any

from phasetrace.console import counted, log
from phasetrace.data.examples import Examples, held_out_examples
from phasetrace.errors import InputError
from phasetrace.models.from_scratch import Scratch
from phasetrace.runs.run import Run
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.settings import build, refuse_unknown
from phasetrace.sweep.prompt_preview import Preview
from phasetrace.sweep.setup import existing_run
from phasetrace.tasks.builtin.problem_file import Problems
from phasetrace.tasks.catalogue import TASK_NAMES, load_task
from phasetrace.tasks.seen_prompts import SeenPrompts
from phasetrace.tasks.task import Task
from phasetrace.tasks.user_imports import named_object, near, own_task
from phasetrace.training.config_measures import Table, defaults_in, measures_in, table_of, usual_measures
from phasetrace.training.objectives.dpo import DPO
from phasetrace.training.objectives.policy_gradient import GRPO, REINFORCE
from phasetrace.training.objectives.rank_penalty import RankPenalty
from phasetrace.training.objectives.star import STaR
from phasetrace.training.objectives.supervised import NTP, SFT
from phasetrace.training.options import LoRA
from phasetrace.training.setup import inheritance
from phasetrace.training.setup.dry_run import preview_of_training
from phasetrace.training.setup.initial_model import ancestors_of
from phasetrace.training.train import SETTINGS, options_in, train_recording

_TABLES = ("model", "objective", "task", "data", "measures")
_OBJECTIVES: dict[str, Any] = {kind.name: kind for kind in (NTP, SFT, DPO, STaR, REINFORCE, GRPO)}
_SOURCES = ("source", "test", "held_out", "data", "train", "prompts", "index")
_PATHS = (*_SOURCES, "texts", "against", "judge", "tokenizer", "index_tokenizer", "base", "chat_template")
_MOST_HELD_OUT = 500


def train_from(config: Table, path: Path, out: Path, start: str | None) -> Run:
    source, objective, watched, settings, defaults = _built(config, path, out := out.expanduser(), start)
    return train_recording(source, objective, out, watched, settings, config, defaults)


def preview_from(config: Table, path: Path, out: Path | None, start: str | None) -> Preview:
    with tempfile.TemporaryDirectory() as empty:
        source, objective, _, settings, _ = _built(config, path, out := (out or Path(empty)).expanduser(), start)
        return preview_of_training(source, objective, *options_in(settings), out)


def _built(
    config: Table, path: Path, out: Path, start: str | None
) -> tuple[Any, Any, list[Any], Table, inheritance.Defaults]:
    """The model, the objective, the measures, the other settings, and what the file left open."""
    refuse_unknown(config, [*_TABLES, *SETTINGS], str(path))
    settings = _located(copy.deepcopy(config), path.parent)
    model, objective, task, data, measures = (table_of(settings.pop(name, {}), name) for name in _TABLES)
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
    inherits = inheritance.applies(settings.get("inherit") is not False, existing_run(out))
    earlier = Inputs(None, ancestors_of(source, out) if inherits else [])
    the_task = _task(task, path.parent) if task else None
    if the_task:
        material, held_out = _demonstrations(kind, the_task, objective, path.parent)
    else:
        material, held_out = _examples(kind, data, SeenPrompts(earlier))
    if "reward" in objective:
        named = objective["reward"] if isinstance(objective["reward"], list) else [objective["reward"]]
        objective["reward"] = [named_object(one, path.parent) if ":" in str(one) else one for one in named]
    built = build(kind, objective, "[objective]", material)
    usual = usual_measures(the_task, held_out, getattr(built, "max_new_tokens", None), earlier)
    defaults = defaults_in(measures, usual)
    watched = measures_in(measures, usual, the_task, path.parent)
    return source, built, watched, settings, defaults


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


def _demonstrations(kind: Any, task: Task, objective: Table, folder: Path) -> tuple[Any, Any]:
    if kind is DPO:
        raise InputError("DPO learns from pairs, so it needs [data] and not [task].")
    if kind not in (NTP, SFT):
        return task, None
    shares: Table = {
        name: objective.pop(name) for name in inspect.signature(task.demonstrations).parameters if name in objective
    }
    if "other_task" in shares:
        shares["other_task"] = _task(table_of(shares["other_task"], "objective.other_task"), folder)
    shown = build(task.demonstrations, shares, "[objective]")
    return shown, shown if task.test_problems else None


def _examples(kind: Any, table: Table, seen: SeenPrompts) -> tuple[Any, Any]:
    if kind not in (NTP, SFT, DPO):
        raise InputError(f"{kind.__name__} samples answers to problems, so it needs [task] and not [data].")
    refuse_unknown(table, ["source", "limit", "columns", "held_out"], "[data]")
    held_out = table.pop("held_out", None)
    examples = build(Examples, table, "[data]")
    if isinstance(held_out, str | list):
        given = held_out_examples(held_out, columns=table.get("columns"))
        return examples.without(given), given
    held_out = min(len(examples) // 10, _MOST_HELD_OUT) if held_out is None else held_out
    if not isinstance(held_out, int):
        raise InputError(f"[data]: held_out is a number of rows or a file; not {held_out!r:.60}.")
    training, held = examples.split(held_out) if held_out else (examples, None)
    unseen = [row for row in examples.rows if not seen.trained_on(row)]
    if held and unseen and any(map(seen.trained_on, held.rows)):
        held = Examples._of(unseen, examples.source)
        held = held.split(held_out)[1] if len({repr(row.prompt) for row in unseen}) > held_out else held
        prompts = {repr(row.prompt) for row in held.rows}
        training.rows = [row for row in examples.rows if repr(row.prompt) not in prompts]
    log.info("Data: %s to train on, %s held out.", counted(len(training), "row"), f"{len(held or ()):,}")
    return training, held
