"""The model that a training starts from, made ready to train."""

import os
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.model_files import locate
from phasetrace.checkpoints.series import Model, checkpoints, one_checkpoint
from phasetrace.console import log
from phasetrace.errors import CheckpointError, InputError
from phasetrace.models.from_scratch import Scratch, new_model, new_tokenizer
from phasetrace.models.lm import LM, load_checkpoint
from phasetrace.models.loading.loader import choose_device
from phasetrace.models.tokenization import tokens
from phasetrace.models.tokenization.chat_template import PLAIN_TEMPLATE
from phasetrace.models.weight_fingerprint import weights_in_memory
from phasetrace.runs.lineage import parent_of, tasks_carried, trainings_behind
from phasetrace.runs.records import Checkpoint, digest
from phasetrace.runs.run import Run, is_run
from phasetrace.settings import plain_values
from phasetrace.training.objectives.base import Objective
from phasetrace.training.objectives.reference_model import trainable
from phasetrace.training.options import Options
from phasetrace.training.setup.chat_format import choose_format
from phasetrace.training.setup.lora import adapt

# Each model in memory that was trained in place: its run, and its last checkpoint with that one's fingerprint.
_TRAINED: "weakref.WeakKeyDictionary[LM, tuple[Path, Checkpoint | None, str]]" = weakref.WeakKeyDictionary()


@dataclass
class Start:
    """`identity` tells this start from any other. It is None for a model that has since been trained in this run."""

    lm: LM
    identity: dict[str, Any] | None
    parent: Checkpoint | None = None
    from_scratch: bool = False
    needs_base: bool = False


def starting(
    model: Model | LM | Scratch, objective: Objective, options: Options, load: LoadOptions, out: Path
) -> Start:
    if isinstance(model, Scratch):
        _refuse_unused(load, ("device", "batch_tokens"), "a model from scratch")
        start = _from_scratch(model, objective, options, load)
    elif isinstance(model, LM):
        _refuse_unused(load, ("base",), "a model that is already loaded")
        if len({weight.device for weight in model.model.parameters()}) > 1:
            raise InputError("A model that is spread or offloaded cannot train. Load it on one device, and use FSDP.")
        if getattr(model.model, "use_kernels", False):
            # Dropout is off here, so they would be those for inference, of which some have no backward pass.
            _switch_kernels_off(model.model)
        start = _in_memory(model, out)
    elif isinstance(model, str | os.PathLike | Checkpoint):
        parent = chosen(model)
        _check_dtype(parent, options, load)
        if load.memory:
            raise InputError("memory is for measuring. A model that trains cannot be offloaded: use LoRA, or FSDP.")
        lm = load_checkpoint(parent, load, to_train=True)
        start = Start(lm, _identity(lm), parent)
    else:
        raise InputError(f"Train a folder, a hub name, a Scratch(...) or LM(model, tokenizer); not {model!r:.60}.")
    set_template(start.lm.tokenizer, options.chat_template)
    choose_format(start.lm, objective, options, out, from_scratch=start.from_scratch)
    start.needs_base = adapt(start.lm, options, start.parent, load, out)
    weights = trainable(start.lm.model)
    if not weights:
        raise InputError("Nothing can train: every weight is frozen. Load an adapter with is_trainable=True.")
    if any(weight.element_size() < 4 for weight in weights.values()):
        # In bfloat16, an update of 1e-6 rounds to nothing.
        masters = weights.values() if hasattr(start.lm.model, "peft_config") else start.lm.model.parameters()
        for weight in masters:
            weight.data = weight.data.float()
    return start


def _switch_kernels_off(model: Any) -> None:
    if not hasattr(model, "reset_kernels"):
        raise InputError(
            "This model runs kernels from the hub, which cannot train here. Load it with use_kernels=False."
        )
    model.reset_kernels()
    log.info("The model's kernels from the hub are switched off for the training.")


def tasks_behind(model: Any) -> list[dict[str, Any]]:
    """The tasks that a checkpoint was trained on, if it has been copied out of its run."""
    if isinstance(model, str | os.PathLike):
        model = Checkpoint(str(Path(model).expanduser().resolve()))
    return tasks_carried([model]) if isinstance(model, Checkpoint) else []


def ancestors_of(model: Any, out: Path) -> list[Run]:
    """The trainings that led to the model which the training at `out` starts from, nearest first."""
    if isinstance(model, LM):
        run, last, fingerprint = _TRAINED.get(model, (None, None, ""))
        if run == out.resolve() and is_run(out):
            parent = parent_of(Run.open(out), [])
            return trainings_behind(parent.checkpoints()[:1]) if parent else []
        return trainings_behind([last]) if last and weights_in_memory(model.model).fingerprint == fingerprint else []
    if not isinstance(model, str | os.PathLike | Checkpoint):
        return []
    is_training = not isinstance(model, Checkpoint) and is_run(Path(model).expanduser())
    return trainings_behind(checkpoints(model)[-1:] if is_training else [one_checkpoint(model)])


def note_trained(lm: LM, run: Path, last: Checkpoint | None = None) -> None:
    _TRAINED[lm] = run.resolve(), last, weights_in_memory(lm.model).fingerprint if last else ""


def _refuse_unused(load: LoadOptions, used: tuple[str, ...], kind: str) -> None:
    usual = plain_values(LoadOptions(dtype=load.dtype if load.weights_dtype == "float32" else "auto"))
    if given := [name for name, value in plain_values(load, *used).items() if value != usual[name]]:
        raise InputError(f"{given[0]} says how to load a checkpoint, and does not apply to {kind}.")


def _check_dtype(checkpoint: Checkpoint, options: Options, load: LoadOptions) -> None:
    if load.weights_dtype != "float32" and not options.lora:
        # Loading says what is wrong with a checkpoint that cannot be found.
        with suppress(CheckpointError):
            if options.lora is False or not locate(checkpoint, load).adapted:
                raise InputError("dtype is that of LoRA's frozen base. To compute in half precision, set precision.")


def chosen(model: Model) -> Checkpoint:
    if isinstance(model, Checkpoint) or not is_run(Path(model).expanduser()):
        return one_checkpoint(model)
    last = checkpoints(model)[-1]
    log.info("Starting from the last checkpoint of %s: %s.", model, Path(last.source).name)
    return last


def _identity(lm: LM) -> dict[str, Any]:
    return {"weights": weights_in_memory(lm.model).fingerprint, "vocabulary": digest(lm.tokenizer.get_vocab())}


def _from_scratch(scratch: Scratch, objective: Objective, options: Options, load: LoadOptions) -> Start:
    material = objective.material()
    tokenizer = new_tokenizer(scratch, material.words, material.texts)
    set_template(tokenizer, options.chat_template)
    built = new_model(scratch, tokenizer, material.context(tokenizer), options.seed).to(choose_device(load.device))
    identity = {**plain_values(scratch), "tokens": digest(tokens.identity(tokenizer))}
    return Start(LM(built, tokenizer, batch_tokens=load.batch_tokens), identity, from_scratch=True)


def _in_memory(lm: LM, out: Path) -> Start:
    run, last, fingerprint = _TRAINED.get(lm, (None, None, ""))
    if run == out.resolve() and is_run(out):
        return Start(lm, None)
    identity = _identity(lm)
    return Start(lm, identity, last if identity["weights"] == fingerprint else None)


def set_template(tokenizer: Any, template: str | None) -> None:
    if template == "plain":
        tokenizer.chat_template = PLAIN_TEMPLATE
    elif template is not None:
        try:
            tokenizer.chat_template = Path(template).expanduser().read_text("utf-8-sig")
        except (OSError, ValueError):
            raise InputError(
                f'chat_template is "plain" or a Jinja file, and {template!r:.80} cannot be read.'
            ) from None
