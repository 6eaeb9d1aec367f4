"""The model that a training starts from: load or build it, make it ready to train, and find where it came from."""

import os
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.model_files import locate
from phasetrace.checkpoints.series import ModelSource, checkpoints, one_checkpoint
from phasetrace.console import log
from phasetrace.errors import CheckpointError, InputError
from phasetrace.models.from_files import load_checkpoint
from phasetrace.models.from_scratch import Scratch, new_model, new_tokenizer
from phasetrace.models.lm import LM
from phasetrace.models.loading.device_map import choose_device
from phasetrace.models.tokenization import tokens
from phasetrace.models.weight_fingerprint import fingerprint_weights
from phasetrace.runs.lineage import ancestor_trainings, parent_of, tasks_saved_with
from phasetrace.runs.records import Checkpoint, digest
from phasetrace.runs.run import Run
from phasetrace.runs.storage.manifest import is_run
from phasetrace.settings import plain_values
from phasetrace.training.job import TrainingJob
from phasetrace.training.objectives.reference_model import trainable_weights
from phasetrace.training.objectives.training_data import fixed_vocabulary, tokenizer_texts
from phasetrace.training.setup.chat_format import choose_chat_format, set_chat_template
from phasetrace.training.setup.lora import set_up_adapter

# For each model in memory that has been trained: its run, its last checkpoint, and its weights' fingerprint then.
_TRAINED_IN_PLACE: "weakref.WeakKeyDictionary[LM, tuple[Path, Checkpoint | None, str]]" = weakref.WeakKeyDictionary()


@dataclass
class InitialModel:
    """A model that is ready for its first step.

    Attributes:
        lm: The model with its tokenizer.
        identity: What tells it from any other start. It is None for an `LM` that this same run has already changed.
        parent: The checkpoint that it was loaded from, if any.
        from_scratch: Whether its weights are newly initialised.
        base_is_unsaved: Whether it is an adapter whose base model exists only in memory.
    """

    lm: LM
    identity: dict[str, Any] | None
    parent: Checkpoint | None = None
    from_scratch: bool = False
    base_is_unsaved: bool = False


def load_initial_model(job: TrainingJob) -> InitialModel:
    """Return the job's model with its chat format and its adapter, and with its trainable weights in float32."""
    if isinstance(job.model, Scratch):
        initial = _from_scratch(job)
    elif isinstance(job.model, LM):
        initial = _from_memory(job)
    elif isinstance(job.model, str | os.PathLike | Checkpoint):
        initial = _from_checkpoint(job)
    else:
        raise InputError(f"Train a folder, a hub name, a Scratch(...) or LM(model, tokenizer); not {job.model!r:.60}.")
    lm = initial.lm
    set_chat_template(lm.tokenizer, job.options.chat_template)
    choose_chat_format(lm, job, from_scratch=initial.from_scratch)
    initial.base_is_unsaved = set_up_adapter(lm, job, initial.parent)
    if not (weights := trainable_weights(lm.model).values()):
        raise InputError("Nothing can train: every weight is frozen. Load an adapter with is_trainable=True.")
    if any(weight.element_size() < 4 for weight in weights):
        # In bfloat16, an update of 1e-6 rounds to nothing.
        for weight in weights if hasattr(lm.model, "peft_config") else lm.model.parameters():
            weight.data = weight.data.float()
    return initial


def starting_checkpoint(model: ModelSource) -> Checkpoint:
    """Return the checkpoint that a folder or a hub name means. A run means its last one."""
    if not _names_a_run(model):
        return one_checkpoint(model)
    last = checkpoints(model)[-1]
    log.info("Starting from the last checkpoint of %s: %s.", model, Path(last.source).name)
    return last


def tasks_of_checkpoint(model: Any) -> list[dict[str, Any]]:
    """Return the tasks that a checkpoint was trained on, as its folder records them even outside its run."""
    if isinstance(model, str | os.PathLike):
        model = Checkpoint(str(Path(model).expanduser().resolve()))
    return tasks_saved_with([model]) if isinstance(model, Checkpoint) else []


def ancestors_of(model: Any, out: Path) -> list[Run]:
    """Return the trainings that led to `model`, from which the training at `out` starts. The nearest is first."""
    if isinstance(model, LM):
        run, last, fingerprint = _TRAINED_IN_PLACE.get(model, (None, None, ""))
        if run == out.resolve() and is_run(out):
            parent = parent_of(Run.open(out), [])
            return ancestor_trainings(parent.checkpoints()[:1]) if parent else []
        return (
            ancestor_trainings([last]) if last and fingerprint_weights(model.model).fingerprint == fingerprint else []
        )
    if not isinstance(model, str | os.PathLike | Checkpoint):
        return []
    return ancestor_trainings(checkpoints(model)[-1:] if _names_a_run(model) else [one_checkpoint(model)])


def remember_trained_in_place(lm: LM, run: Path, last: Checkpoint | None = None) -> None:
    """Note that `run` is changing this model, or has ended at `last`, so that a later training resumes or branches."""
    _TRAINED_IN_PLACE[lm] = run.resolve(), last, fingerprint_weights(lm.model).fingerprint if last else ""


def _from_scratch(job: TrainingJob) -> InitialModel:
    load_options, data = job.load_options, job.objective.data
    _refuse_load_options(load_options, "a model from scratch", "device", "batch_tokens")
    tokenizer = new_tokenizer(job.model, fixed_vocabulary(data), lambda: tokenizer_texts(data))
    set_chat_template(tokenizer, job.options.chat_template)
    model = new_model(job.model, tokenizer, job.objective.context_length(tokenizer), job.options.seed)
    lm = LM(model.to(choose_device(load_options.device)), tokenizer, batch_tokens=load_options.batch_tokens)
    identity = {**plain_values(job.model), "tokens": digest(tokens.tokenizer_digest(tokenizer))}
    return InitialModel(lm, identity, from_scratch=True)


def _from_memory(job: TrainingJob) -> InitialModel:
    lm = job.model
    _refuse_load_options(job.load_options, "a model that is already loaded", "base")
    if len({weight.device for weight in lm.model.parameters()}) > 1:
        raise InputError("A model that is spread or offloaded cannot train. Load it on one device, and use FSDP.")
    # Dropout is off here, so the kernels would be those for inference, of which some have no backward pass.
    if getattr(lm.model, "use_kernels", False):
        if not hasattr(lm.model, "reset_kernels"):
            raise InputError("This model's kernels from the hub cannot train here. Load it with use_kernels=False.")
        lm.model.reset_kernels()
        log.info("The model's kernels from the hub are switched off for the training.")
    run, last, fingerprint = _TRAINED_IN_PLACE.get(lm, (None, None, ""))
    if run == job.out.resolve() and is_run(job.out):
        return InitialModel(lm, None)
    identity = _identity(lm)
    return InitialModel(lm, identity, last if identity["weights"] == fingerprint else None)


def _from_checkpoint(job: TrainingJob) -> InitialModel:
    load_options, lora, parent = job.load_options, job.options.lora, starting_checkpoint(job.model)
    if load_options.weights_dtype != "float32" and not lora:
        # If the checkpoint cannot be found, loading it will say why.
        with suppress(CheckpointError):
            if lora is False or not locate(parent, load_options).adapted:
                raise InputError("dtype is that of LoRA's frozen base. To compute in half precision, set precision.")
    if load_options.memory:
        raise InputError("memory is for measuring. A model that trains cannot be offloaded: use LoRA, or FSDP.")
    lm = load_checkpoint(parent, load_options, to_train=True)
    return InitialModel(lm, _identity(lm), parent)


def _refuse_load_options(given: LoadOptions, model_kind: str, *allowed: str) -> None:
    defaults = plain_values(LoadOptions(dtype=given.dtype if given.weights_dtype == "float32" else "auto"))
    if changed := [name for name, value in plain_values(given, *allowed).items() if value != defaults[name]]:
        raise InputError(f"{changed[0]} says how to load a checkpoint, and does not apply to {model_kind}.")


def _names_a_run(model: ModelSource) -> bool:
    return not isinstance(model, Checkpoint) and is_run(Path(model).expanduser())


def _identity(lm: LM) -> dict[str, Any]:
    return {"weights": fingerprint_weights(lm.model).fingerprint, "vocabulary": digest(lm.tokenizer.get_vocab())}
