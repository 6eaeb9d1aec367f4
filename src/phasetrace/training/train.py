"""`train`: from a model and an objective to a run with its checkpoints and report."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.series import Model
from phasetrace.credentials import without_credentials
from phasetrace.distributed import process_group
from phasetrace.errors import InputError
from phasetrace.measures.base import Measure
from phasetrace.models.distributed_init import join_process_group
from phasetrace.models.from_scratch import Scratch
from phasetrace.models.lm import LM
from phasetrace.runs.records import digest
from phasetrace.runs.run import Run, read_entries, training_of
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.settings import build, plain_values, refuse_unknown
from phasetrace.sweep.setup import dtype_in_training, existing_run, parse_load_options, prepare_measures
from phasetrace.sweep.step_schedule import scheduled_steps
from phasetrace.training import resume_state
from phasetrace.training.objectives.base import BatchSource, Objective, TrainingContext
from phasetrace.training.objectives.reference_model import Reference
from phasetrace.training.optimizer import default_precision, explaining_memory
from phasetrace.training.options import Options
from phasetrace.training.runner import TrainingRunner
from phasetrace.training.setup import inheritance
from phasetrace.training.setup.chat_format import wraps_problems
from phasetrace.training.setup.initial_model import Start, ancestors_of, starting, tasks_behind

_SMALL_MODEL = 10_000_000
_OWN, _LOADING = ([one.name for one in dataclasses.fields(kind)] for kind in (Options, LoadOptions))
SETTINGS = (*_OWN, *_LOADING)


def train(
    model: Model | LM | Scratch,
    objective: Objective,
    *,
    out: str | os.PathLike[str],
    measures: Measure | Sequence[Measure] = (),
    **settings: Any,
) -> Run:
    """Train for `steps` or `epochs`, saving and measuring along the way. Called again, it resumes exactly.

    `model` is a folder, a hub name, a `Checkpoint`, a run (its last checkpoint), a `Scratch`, or an `LM`, which is
    trained in place. A branch from another training keeps that one's test split, and goes on with its measures.
    docs/training.md lists the settings; those of `LM.load` are taken too.
    """
    return train_recording(model, objective, Path(out).expanduser(), measures, settings, None)


def train_recording(
    model: Model | LM | Scratch,
    objective: Objective,
    out: Path,
    measures: Measure | Sequence[Measure],
    settings: Mapping[str, Any],
    config: Mapping[str, Any] | None,
    defaults: inheritance.Defaults | None = None,
) -> Run:
    """`config` is the file that these came from, for the run to keep, and `defaults` are what it left open."""
    if not hasattr(objective, "start") or isinstance(objective, type):
        raise InputError(f"The objective is an NTP, SFT, DPO, STaR, REINFORCE or GRPO; not {objective!r:.60}.")
    refuse_unknown(settings, SETTINGS, "train")
    options = build(Options, {name: settings[name] for name in _OWN if name in settings}, "train")
    if (run := existing_run(out)) and read_entries(run) and "objective" not in training_of(run):
        raise InputError(f"{out} holds measurements of other models. Name a new run for the training.")
    for spacing in ("save_at", "measure_at"):
        scheduled_steps(getattr(options, spacing) or [], 1, spacing)

    with join_process_group(bool(options.distributed)), explaining_memory():
        load = parse_load_options({name: settings[name] for name in _LOADING if name in settings})
        options.inherit = inheritance.applies(options.inherit, run)
        inputs = Inputs(run, ancestors_of(model, out) if options.inherit else [])
        inputs.tasks_carried = tasks_behind(model) if options.inherit else []
        if inputs.trainings or inputs.tasks_carried:
            objective = inheritance.keeping_the_split(objective, inputs)
        start = starting(model, objective, options, load, out)
        dtype = dtype_in_training(load.dtype, start.lm.model, run, inputs.trainings)
        inputs.chat = bool(start.lm.uses_chat_template)
        inheritance.note_trained(objective, inputs)
        watched = prepare_measures(measures, inputs, dtype)
        if inputs.trainings:
            watched = inheritance.with_inherited(
                watched, inputs, options.stage or objective.name, dtype, defaults or {}
            )
        inheritance.keep_for_branches(objective, watched, inputs)
        session = TrainingContext(start.lm, Reference(start.lm.model, out / resume_state.REFERENCE_FILE), options.seed)
        feed = objective.start(session)
        # The default depends on the device, which may change when a training resumes.
        stored = training_of(run).get("settings", {}) if run else {}
        options.precision = options.precision or stored.get("precision")
        options = _resolved(options, objective, start, feed)
        training = _record(start, objective, options, load, config)
        same = [training["model"], training["objective"], training["settings"], [series.id for series, _ in watched]]
        process_group().require_same("model, data or settings", same)
        return TrainingRunner(start, options, session, feed, training).run(
            out, inputs, watched, dropout=objective.defaults.dropout, in_place=isinstance(model, LM)
        )


def options_in(settings: Mapping[str, Any]) -> tuple[Options, LoadOptions]:
    options = build(Options, {name: settings[name] for name in _OWN if name in settings}, "train")
    return options, parse_load_options({name: settings[name] for name in _LOADING if name in settings})


def _resolved(options: Options, objective: Objective, start: Start, feed: BatchSource) -> Options:
    model, defaults = start.lm.model, objective.defaults
    if options.epochs and not feed.steps_an_epoch:
        raise InputError("An endless training set has no epochs. Give steps, or set the task's train_size.")
    small = start.from_scratch or sum(weight.numel() for weight in model.parameters()) < _SMALL_MODEL
    rate = defaults.small_rate if small else defaults.large_rate * (10 if hasattr(model, "peft_config") else 1)
    steps = options.steps or math.ceil((options.epochs or 0) * (feed.steps_an_epoch or 0) - 1e-9) or 1
    measure_at = defaults.measure_at if options.measure_at is None else options.measure_at
    if options.measure_at is None and options.save_at == Options.save_at:
        # So that tracing the saved checkpoints afterwards gives points of the same curve.
        measure_at = sorted(
            scheduled_steps(measure_at, steps, "measure_at") | scheduled_steps(options.save_at, steps, "save_at")
        )
    return dataclasses.replace(
        options,
        steps=steps,
        epochs=None,
        learning_rate=options.learning_rate or rate,
        schedule=options.schedule or defaults.schedule,  # type: ignore[arg-type]
        precision=options.precision or default_precision(model.device),  # type: ignore[arg-type]
        measure_at=measure_at,
        stage=options.stage or objective.name,
    )


def _record(
    start: Start, objective: Objective, options: Options, load: LoadOptions, config: Mapping[str, Any] | None
) -> dict[str, Any]:
    settings = plain_values(options, "epochs", "rank_penalty") | {"lora": options.lora and plain_values(options.lora)}
    # Only if it is used, so that a training stored without it keeps its identity.
    settings |= {"rank_penalty": plain_values(options.rank_penalty)} if options.rank_penalty else {}
    settings["chat_template"] = options.chat_template and digest(start.lm.tokenizer.chat_template)
    settings |= {"problems_in_chat": True} if wraps_problems(start.lm, objective) else {}
    record = {
        "stage": options.stage,
        "from_scratch": start.from_scratch,
        "chat": start.lm.uses_chat_template,
        "model": start.identity,
        "objective": {"name": objective.name, **objective.describe()},
        "settings": settings,
        "loading": dataclasses.asdict(load) | {"device": str(start.lm.model.device)},
        "config": without_credentials(config),
    }
    return dict(json.loads(json.dumps(record, default=str)))
