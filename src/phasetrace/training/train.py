"""`train`: prepare the model, the data and the measures, fill in the defaults, and hand over to the runner."""

import dataclasses
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from phasetrace.checkpoints.series import ModelSource
from phasetrace.credentials import without_credentials
from phasetrace.distributed import process_group
from phasetrace.errors import InputError
from phasetrace.measures.base import Measure
from phasetrace.models.distributed_init import join_process_group
from phasetrace.models.from_scratch import Scratch
from phasetrace.models.lm import LM
from phasetrace.runs.records import digest
from phasetrace.runs.run import Run
from phasetrace.runs.storage.manifest import read_entries, training_of
from phasetrace.settings import plain_values
from phasetrace.sweep.setup import existing_run
from phasetrace.sweep.step_schedule import scheduled_steps
from phasetrace.training.job import TrainingJob
from phasetrace.training.objectives.base import Objective, TrainingContext
from phasetrace.training.objectives.reference_model import ReferenceModel
from phasetrace.training.objectives.training_data import describe_data, task_of
from phasetrace.training.optimizer import default_precision, explain_out_of_memory
from phasetrace.training.options import TrainingOptions
from phasetrace.training.resume_state import REFERENCE_FILE
from phasetrace.training.runner import TrainingRunner
from phasetrace.training.setup import inheritance
from phasetrace.training.setup.initial_model import InitialModel, load_initial_model
from phasetrace.user_code.fingerprint import code_fingerprint

_SMALL_MODEL_WEIGHTS = 10_000_000


def train(
    model: ModelSource | LM | Scratch,
    objective: Objective,
    *,
    out: str | os.PathLike[str],
    measures: Measure | Sequence[Measure] = (),
    **settings: Any,
) -> Run:
    """Train a model, saving and measuring it along the way. Called again with the same arguments, it resumes exactly.

    A training that starts from another's checkpoint keeps that one's test split, and goes on with its measures.

    Args:
        model: A folder, a hub name, a `Checkpoint`, a run (its last checkpoint), a `Scratch`, or an `LM`. An `LM` is
            trained in place.
        objective: What to learn, and from which data: `SFT(rows)`, `GRPO(task)` and so on, or your own `Objective`.
        out: The folder of the run to create or resume.
        measures: What to measure as it trains: one measure or several. A plain function of an `LM` will do.
        **settings: Either `steps` or `epochs`, and others of docs/reference/training.md, such as `learning_rate`,
            `lora` and `save_at`. The options of `LM.load` are taken too.

    Returns:
        The run, which holds the checkpoints, the measurements, the log of steps and the report.
    """
    return run_job(TrainingJob(model, objective, Path(out).expanduser(), measures, settings))


def run_job(job: TrainingJob) -> Run:
    """Carry out a training job. Whatever can be refused is checked before the run's folder is made."""
    stored = training_of(run) if (run := existing_run(job.out)) else {}
    if run and read_entries(run) and "objective" not in stored:
        raise InputError(f"{job.out} holds measurements of other models. Name a new run for the training.")
    with join_process_group(bool(job.options.distributed)), explain_out_of_memory():
        inputs = inheritance.inherit_test_split(job, run)
        initial = load_initial_model(job)
        measures = inheritance.prepare_training_measures(job, initial.lm, inputs, run)
        reference = ReferenceModel(initial.lm.model, job.out / REFERENCE_FILE)
        context = TrainingContext(initial.lm, reference, job.options.seed)
        batches = job.objective.start(context)
        # The default depends on the device, which may change when a training resumes.
        job.options.precision = job.options.precision or stored.get("settings", {}).get("precision")
        job.options = _with_defaults(job, initial, batches.steps_per_epoch)
        record = _training_record(job, initial)
        shared = [record["model"], record["objective"], record["settings"], [series.id for series, _ in measures]]
        process_group().require_same("model, data or settings", shared)
        return TrainingRunner(job, initial, context, batches, record).run(inputs, measures)


def _with_defaults(job: TrainingJob, initial: InitialModel, steps_per_epoch: float | None) -> TrainingOptions:
    """Return the job's options with epochs turned into steps, and a default for each one that was left out."""
    options, model, defaults = job.options, initial.lm.model, job.objective.defaults
    if options.epochs and not steps_per_epoch:
        raise InputError("An endless training set has no epochs. Give steps, or set the task's train_size.")
    learning_rate = defaults.large_model_rate * (10 if hasattr(model, "peft_config") else 1)
    if initial.from_scratch or sum(weight.numel() for weight in model.parameters()) < _SMALL_MODEL_WEIGHTS:
        learning_rate = defaults.small_model_rate
    steps = options.steps or math.ceil((options.epochs or 0) * (steps_per_epoch or 0) - 1e-9) or 1
    measure_at = defaults.measure_at if options.measure_at is None else options.measure_at
    if options.measure_at is None and options.save_at == TrainingOptions.save_at:
        # So that tracing the saved checkpoints afterwards gives points of the same curve.
        saved_steps = scheduled_steps(options.save_at, steps, "save_at")
        measure_at = sorted(scheduled_steps(measure_at, steps, "measure_at") | saved_steps)
    return dataclasses.replace(
        options,
        steps=steps,
        epochs=None,
        learning_rate=options.learning_rate or learning_rate,
        schedule=options.schedule or defaults.schedule,
        precision=options.precision or default_precision(model.device),
        measure_at=measure_at,
        stage=options.stage or job.objective.name,
    )


def _training_record(job: TrainingJob, initial: InitialModel) -> dict[str, Any]:
    """Return what `run.json` holds under `training`. A run resumes only if this matches what it has stored."""
    options, objective, lm = job.options, job.objective, initial.lm
    settings = plain_values(options, "epochs", "rank_penalty") | {"lora": options.lora and plain_values(options.lora)}
    settings["chat_template"] = options.chat_template and digest(lm.tokenizer.chat_template)
    # These keys are present only where they apply, so that a training stored without them keeps its identity.
    if options.rank_penalty:
        settings["rank_penalty"] = plain_values(options.rank_penalty)
    if lm.uses_chat_template and (task := task_of(objective.data)) and task.has_chat_prompts:
        settings["problems_in_chat"] = True
    description = {"name": objective.name, **objective.describe(), **describe_data(objective.data)}
    if user_code := code_fingerprint(type(objective)):
        description["code"] = user_code + (description.get("code") or "")
    record = {
        "stage": options.stage,
        "from_scratch": initial.from_scratch,
        "chat": lm.uses_chat_template,
        "model": initial.identity,
        "objective": description,
        "settings": settings,
        "loading": dataclasses.asdict(job.load_options) | {"device": str(lm.model.device)},
        "config": without_credentials(job.config),
    }
    return dict(json.loads(json.dumps(record, default=str)))
