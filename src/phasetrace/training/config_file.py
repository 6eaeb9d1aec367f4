"""Turn a training's settings file into a job. Each of its tables holds the keywords of one Python class."""

import copy
import inspect
import tempfile
from pathlib import Path
from typing import Any

from phasetrace.console import log, plural
from phasetrace.data.examples import Examples, held_out_examples
from phasetrace.errors import InputError
from phasetrace.models.from_scratch import Scratch
from phasetrace.runs.run import Run
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.settings import build, refuse_unknown
from phasetrace.sweep.prompt_preview import Preview
from phasetrace.sweep.setup import existing_run
from phasetrace.tasks.builtin.problem_file import Problems
from phasetrace.tasks.builtin.registry import BUILTIN_TASKS
from phasetrace.tasks.demonstrations import Demonstrations
from phasetrace.tasks.load_task import load_task, load_user_task
from phasetrace.tasks.seen_prompts import SeenPrompts
from phasetrace.tasks.task import Task
from phasetrace.training.config_measures import Table, build_measures, default_measures, measure_choices, require_table
from phasetrace.training.job import SETTINGS, TrainingJob
from phasetrace.training.objectives.rank_penalty import RankPenalty
from phasetrace.training.objectives.registry import find_objective
from phasetrace.training.options import LoRA
from phasetrace.training.setup.dry_run import preview_job
from phasetrace.training.setup.inheritance import may_inherit
from phasetrace.training.setup.initial_model import ancestors_of
from phasetrace.training.train import run_job
from phasetrace.user_code.imports import import_object, resolve_in_folder

_TABLES = ("model", "objective", "task", "data", "measures")
# The keys whose values may be a list of paths, and all whose values may be a path.
_PATH_LIST_KEYS = ("source", "test", "held_out", "data", "train", "prompts", "index")
_PATH_KEYS = (*_PATH_LIST_KEYS, "texts", "against", "judge", "tokenizer", "index_tokenizer", "base", "chat_template")
_MAX_HELD_OUT = 500


def train_from_config(config: Table, path: Path, out: Path, start: str | None) -> Run:
    """Train into `out` as `config` says, which was read from `path`. `start` replaces its [model] table."""
    return run_job(_read_job(config, path, out.expanduser(), start))


def preview_from_config(config: Table, path: Path, out: Path | None, start: str | None) -> Preview:
    """Return one row as `train_from_config` would give it to the model."""
    with tempfile.TemporaryDirectory() as empty:
        return preview_job(_read_job(config, path, (out or Path(empty)).expanduser(), start))


def _read_job(config: Table, path: Path, out: Path, start: str | None) -> TrainingJob:
    refuse_unknown(config, [*_TABLES, *SETTINGS], str(path))
    settings, folder = _resolve_paths(copy.deepcopy(config), path.parent), path.parent
    tables = {name: require_table(settings.pop(name, {}), name) for name in _TABLES}
    if bool(tables["task"]) == bool(tables["data"]):
        problem = "not both" if tables["task"] else "and has neither"
        raise InputError(f"{path} needs either a [task] or a [data] table, {problem}.")
    for name, settings_class in (("lora", LoRA), ("rank_penalty", RankPenalty)):
        if isinstance(settings.get(name), dict):
            settings[name] = build(settings_class, settings[name], f"[{name}]")
    keywords = tables["objective"]
    objective_class = find_objective(str(keywords.pop("name", "")), folder)
    model = start or _read_model(tables["model"])
    inherits = settings.get("inherit") is not False and may_inherit(existing_run(out))
    ancestors = Inputs(None, ancestors_of(model, out) if inherits else [])
    task = _read_task(tables["task"], folder) if tables["task"] else None
    if task:
        data, held_out = _task_data(objective_class, task, keywords, folder)
    else:
        data, held_out = _read_rows(objective_class, tables["data"], SeenPrompts(ancestors))
    if "reward" in keywords:
        rewards = keywords["reward"] if isinstance(keywords["reward"], list) else [keywords["reward"]]
        keywords["reward"] = [import_object(reward, folder) if ":" in str(reward) else reward for reward in rewards]
    objective = build(objective_class, keywords, "[objective]", data)
    defaults = default_measures(task, held_out, objective.max_new_tokens, ancestors)
    choices = measure_choices(tables["measures"], defaults)
    measures = build_measures(tables["measures"], defaults, task, folder)
    return TrainingJob(model, objective, out, measures, settings, config, choices)


def _resolve_paths(table: Table, folder: Path) -> Table:
    """Point each path in the table, at any depth, to the file of that name in `folder`, if there is one."""
    for key, value in table.items():
        if isinstance(value, dict) and key != "columns":
            _resolve_paths(value, folder)
        elif key in _PATH_LIST_KEYS and isinstance(value, list):
            table[key] = [Path(str(resolve_in_folder(name, folder))) for name in value]
        elif key in _PATH_KEYS:
            table[key] = resolve_in_folder(value, folder)
    return table


def _read_model(table: Table) -> str | Scratch:
    if not table:
        raise InputError("Name the model: with --from, or in [model] with a source or the shape of one from scratch.")
    if "source" not in table:
        return build(Scratch, table, "[model]")
    refuse_unknown(table, ["source"], "[model] with a source")
    return str(table["source"])


def _read_task(table: Table, folder: Path) -> Task:
    name = str(table.pop("name", ""))
    if not name and "source" in table:
        return build(Problems, table, "[task]")
    if name.lower().partition(":")[0] in BUILTIN_TASKS:
        return load_task(name, **table)
    if ":" not in name:
        raise InputError(
            f"[task] needs a source, or a name: {', '.join(BUILTIN_TASKS)}, or file.py:Class for your own."
        )
    return load_user_task(name, table, folder)


def _task_data(objective_class: Any, task: Task, keywords: Table, folder: Path) -> tuple[Any, Any]:
    """Return what the objective learns from, and the data for a held-out loss, if any.

    The settings of demonstrations are taken out of the objective's `keywords`.
    """
    if Task in objective_class.learns_from:
        return task, None
    if Demonstrations not in objective_class.learns_from:
        raise InputError(f"{objective_class.__name__} learns from rows of data, so it needs [data] and not [task].")
    names = inspect.signature(task.demonstrations).parameters
    settings = {name: keywords.pop(name) for name in names if name in keywords}
    if "other_task" in settings:
        settings["other_task"] = _read_task(require_table(settings["other_task"], "objective.other_task"), folder)
    demonstrations = build(task.demonstrations, settings, "[objective]")
    return demonstrations, demonstrations if task.test_problems else None


def _read_rows(objective_class: Any, table: Table, seen: SeenPrompts) -> tuple[Any, Any]:
    """Return the [data] table's training rows and its held-out rows, if any. `seen` is what ancestors have used."""
    if Examples not in objective_class.learns_from:
        raise InputError(
            f"{objective_class.__name__} learns from a task's problems, so it needs [task] and not [data]."
        )
    refuse_unknown(table, ["source", "limit", "columns", "held_out"], "[data]")
    wanted = table.pop("held_out", None)
    examples = build(Examples, table, "[data]")
    if isinstance(wanted, str | list):
        from_file = held_out_examples(wanted, columns=table.get("columns"))
        return examples.without(from_file), from_file
    count = min(len(examples) // 10, _MAX_HELD_OUT) if wanted is None else wanted
    if not isinstance(count, int):
        raise InputError(f"[data]: held_out must be a number of rows or a file; not {count!r:.60}.")
    training, held_out = examples.split(count) if count else (examples, None)
    unseen = [row for row in examples.rows if not seen.trained_on(row)]
    if held_out and unseen and any(map(seen.trained_on, held_out.rows)):
        # An ancestor has trained on some of those, so choose again among the rows that none has seen.
        held_out = Examples.from_rows(unseen, examples.source)
        held_out = held_out.split(count)[1] if len({repr(row.prompt) for row in unseen}) > count else held_out
        prompts = {repr(row.prompt) for row in held_out.rows}
        training.rows = [row for row in examples.rows if repr(row.prompt) not in prompts]
    log.info("Data: %s to train on, %s held out.", plural(len(training), "row"), f"{len(held_out or ()):,}")
    return training, held_out
