"""`train`: from a model and an objective to a run with its checkpoints and report."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from phasetrace.console import amount, counted, log
from phasetrace.data.order import seed_of
from phasetrace.errors import InputError, warn
from phasetrace.measures.measure import Measure
from phasetrace.measures.milestones import milestones
from phasetrace.measures.preparing import alone, existing_run, load_options_of, prepared
from phasetrace.measures.recorder import Recorder
from phasetrace.models.lm import LM
from phasetrace.models.options import LoadOptions
from phasetrace.models.scratch import Scratch
from phasetrace.models.series import Model
from phasetrace.runs.inputs import Inputs
from phasetrace.runs.lineage import before_start, parent_record
from phasetrace.runs.records import digest
from phasetrace.runs.run import Run, entries, open_or_create, training_of
from phasetrace.settings import build, plain_values, refuse_unknown
from phasetrace.training import resuming
from phasetrace.training.adapters import keep_base
from phasetrace.training.identity import check_same, leak_warnings, training_id
from phasetrace.training.loop import Loop
from phasetrace.training.objective import Feed, Objective, Session
from phasetrace.training.options import Options
from phasetrace.training.reference import Reference, trainable
from phasetrace.training.start import Start, note_trained, starting
from phasetrace.training.updating import Updater, default_precision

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
    trained in place. docs/training.md lists the settings; those of `LM.load` are taken too.
    """
    return train_recording(model, objective, Path(out).expanduser(), measures, settings, None)


def train_recording(
    model: Model | LM | Scratch,
    objective: Objective,
    out: Path,
    measures: Measure | Sequence[Measure],
    settings: Mapping[str, Any],
    config: Mapping[str, Any] | None,
) -> Run:
    """`config` is the content of the file that these came from, for the run to keep."""
    if not hasattr(objective, "start") or isinstance(objective, type):
        raise InputError(f"The objective is an NTP, SFT, DPO, STaR, REINFORCE or GRPO; not {objective!r:.60}.")
    refuse_unknown(settings, SETTINGS, "train")
    options = build(Options, {name: settings[name] for name in _OWN if name in settings}, "train")
    load = load_options_of({name: settings[name] for name in _LOADING if name in settings})
    if (run := existing_run(out)) and entries(run) and "objective" not in training_of(run):
        raise InputError(f"{out} holds measurements of other models. Name a new run for the training.")
    for spacing in ("save_at", "measure_at"):
        milestones(getattr(options, spacing) or [], 1, spacing)

    start = starting(model, objective, options, load, out)
    lm, inputs = start.lm, Inputs(run)
    watched = prepared(measures, inputs, str(lm.model.dtype).removeprefix("torch."))
    session = Session(lm, Reference(lm.model, out / resuming.REFERENCE_FILE), options.seed)
    feed = objective.start(session)
    # The default depends on the device, which may change when a training resumes.
    options.precision = options.precision or (training_of(run).get("settings", {}).get("precision") if run else None)
    options = _resolved(options, objective, start, feed)
    session.steps, session.micro_batch_size = options.steps or 0, options.micro_batch_size
    session.measured = milestones(options.measure_at or [], session.steps, "measure_at")
    saved = milestones(options.save_at, session.steps, "save_at")
    updater = Updater(lm, options)
    training = _record(start, objective, options, load, config)

    run = open_or_create(out)
    with alone(run, "training"):
        _identify(run, training)
        if _is_finished_without_state(run, training):
            log.info("%s is finished, and its resume state has been deleted, so it is left as it is.", out)
            return run
        position = _resumed(run, training, updater, trained_in_place=start.identity is None)
        inputs.save(run)
        recorder, parent = Recorder(run, watched), parent_record(start.parent, out) if start.parent else None
        recorder.begin(training, parent, position.step if position else None)
        # With its parent's stream, a branch would begin on the very examples that the parent began on.
        if earlier := before_start(run)["step"]:
            session.seed = seed_of("branch", options.seed, earlier)
        _announce(lm, training, position)
        for caution in leak_warnings(run, [series for series, _ in watched]):
            warn(caution)
        note_trained(lm, out)
        loop = Loop(session, feed, updater, recorder, training["settings"], saved, position or resuming.Position())
        modes = {module: module.training for module in lm.model.modules()}
        try:
            if start.needs_base:
                keep_base(lm, out)
            lm.model.train(objective.defaults.dropout)
            stopped = loop.run(resumed=position is not None)
        except BaseException:
            recorder.abandon()
            raise
        finally:
            for module, mode in modes.items():
                module.training = mode
        recorder.end()
    if isinstance(model, LM):
        note_trained(lm, out, run.checkpoints()[-1])
    if stopped:
        raise KeyboardInterrupt
    if (steps := run.steps()) and all("note" in step for step in steps):
        warn(f"No step had anything to learn from: {steps[-1]['note']}")
    return run


def _resolved(options: Options, objective: Objective, start: Start, feed: Feed) -> Options:
    model, defaults = start.lm.model, objective.defaults
    if options.epochs and not feed.steps_an_epoch:
        raise InputError("An endless training set has no epochs. Give steps, or set the task's train_size.")
    small = start.from_scratch or sum(weight.numel() for weight in model.parameters()) < _SMALL_MODEL
    rate = defaults.small_rate if small else defaults.large_rate * (10 if hasattr(model, "peft_config") else 1)
    return dataclasses.replace(
        options,
        steps=options.steps or math.ceil((options.epochs or 0) * (feed.steps_an_epoch or 0) - 1e-9) or 1,
        epochs=None,
        learning_rate=options.learning_rate or rate,
        schedule=options.schedule or defaults.schedule,  # type: ignore[arg-type]
        precision=options.precision or default_precision(model.device),  # type: ignore[arg-type]
        measure_at=defaults.measure_at if options.measure_at is None else options.measure_at,
        stage=options.stage or objective.name,
    )


def _record(
    start: Start, objective: Objective, options: Options, load: LoadOptions, config: Mapping[str, Any] | None
) -> dict[str, Any]:
    settings = plain_values(options, "epochs", "rank_penalty") | {"lora": options.lora and plain_values(options.lora)}
    # Only if it is used, so that a training stored without it keeps its identity.
    settings |= {"rank_penalty": plain_values(options.rank_penalty)} if options.rank_penalty else {}
    settings["chat_template"] = options.chat_template and digest(start.lm.tokenizer.chat_template)
    record = {
        "stage": options.stage,
        "from_scratch": start.from_scratch,
        "model": start.identity,
        "objective": {"name": objective.name, **objective.describe()},
        "settings": settings,
        "loading": dataclasses.asdict(load) | {"device": str(start.lm.model.device)},
        "config": config,
    }
    return dict(json.loads(json.dumps(record, default=str)))


def _identify(run: Run, training: dict[str, Any]) -> None:
    training["model"] = training["model"] or training_of(run).get("model")
    training["id"] = training_id(training)


def _is_finished_without_state(run: Run, training: dict[str, Any]) -> bool:
    done = max((entry.checkpoint.step or 0 for entry in entries(run) if entry.saved), default=0)
    if not done or (run.path / resuming.STATE_FILE).exists():
        return False
    check_same(training_of(run), training, done, run.path)
    return bool(done == training["settings"]["steps"])


def _resumed(
    run: Run, training: dict[str, Any], updater: Updater, *, trained_in_place: bool
) -> resuming.Position | None:
    """None for a new start. A run with nothing saved or measured after step 0 may start anew, with any settings."""
    stored, last = training_of(run), max((entry.checkpoint.step or 0 for entry in entries(run)), default=0)
    if not last and not (run.path / resuming.STATE_FILE).exists():
        resuming.forget_start(run.path)
        return None
    position = resuming.read_position(run.path)
    if not (last or position.step) and stored.get("id") != training["id"]:
        if trained_in_place:
            resuming.restore(run.path, updater)
        resuming.forget_start(run.path)
        return None
    check_same(stored, training, position.step, run.path)
    training["stage"] = training["settings"]["stage"] = stored["stage"]
    resuming.restore(run.path, updater)
    return position


def _announce(lm: LM, training: Mapping[str, Any], position: resuming.Position | None) -> None:
    settings = training["settings"]
    weights = sum(weight.numel() for weight in trainable(lm.model).values())
    log.info(
        "%s: %s of %s weights at a rate of %g, in %s on %s.%s",
        training["stage"],
        counted(settings["steps"], "step"),
        amount(weights),
        settings["learning_rate"],
        settings["precision"],
        lm.model.device,
        f" Resuming from step {position.step:,}." if position else "",
    )
