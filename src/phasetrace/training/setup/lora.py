"""Prepare LoRA for a training: add an adapter, go on with the one that the model has, or merge it into the weights."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.model_files import locate, small_json
from phasetrace.checkpoints.series import one_checkpoint
from phasetrace.console import join_and
from phasetrace.errors import CheckpointError, InputError, first_line
from phasetrace.models.lm import LM
from phasetrace.models.loading.adapters import keep_embeddings, merge_adapter
from phasetrace.models.loading.loader import quiet_transformers
from phasetrace.models.temporary_modes import fork_random_state
from phasetrace.runs.records import Checkpoint
from phasetrace.training.checkpoint_files import write_checkpoint
from phasetrace.training.job import TrainingJob
from phasetrace.training.objectives.reference_model import trainable_weights
from phasetrace.training.options import LoRA


def set_up_adapter(lm: LM, job: TrainingJob, parent: Checkpoint | None) -> bool:
    """Add, keep or merge an adapter, as the job's `lora` says. Return whether its base model exists only in memory."""
    lora, adapters = job.options.lora, getattr(lm.model, "peft_config", None)
    if adapters and (list(adapters) != ["default"] or not hasattr(lm.model, "get_base_model")):
        raise InputError("An adapter to train must be a PeftModel's only one, with the name `default`.")
    if adapters and lora is not False:
        base = _continue_adapter(lm.model, lora, job.load_options.base)
        return base in (None, "", str(job.out.resolve() / "base"))
    if adapters:
        with quiet_transformers():
            lm.replace_model(merge_adapter(lm.model).requires_grad_(True))
    elif lora:
        lm.replace_model(_add_adapter(lm.model, lora, job.options.seed))
        config = lm.model.peft_config["default"]
        config.base_model_name_or_path, config.revision = (parent.source, parent.revision) if parent else (None, None)
    return bool(lora) and parent is None


def save_base_model(lm: LM, run: Path) -> None:
    """Save an adapter's base model in the run, and point the adapter at it, since its checkpoints need one on disk."""
    folder, base = run.resolve() / "base", lm.model.get_base_model()
    if not folder.exists():
        weights = {
            name.replace(".base_layer", "").replace(".original_module", ""): tensor
            for name, tensor in base.state_dict().items()
            if "lora_" not in name and "modules_to_save" not in name
        }
        write_checkpoint(folder, base, lm.tokenizer, state_dict=weights)
    lm.model.peft_config["default"].base_model_name_or_path = str(folder)


def _add_adapter(model: Any, lora: LoRA, seed: int) -> Any:
    import peft

    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,  # type: ignore[arg-type, unused-ignore]
        lora_dropout=lora.dropout,
        target_modules=lora.targets or "all-linear",
        task_type="CAUSAL_LM",
    )
    try:
        with fork_random_state(torch.device("cpu"), seed), quiet_transformers():
            return peft.get_peft_model(model, config)
    except ValueError as error:
        raise InputError(f"LoRA cannot be added: {first_line(error)}") from error


def _continue_adapter(model: Any, lora: LoRA | None, base: str | None) -> str | None:
    """Check that the model's adapter can go on training and be saved, and return the name of its base model."""
    import peft

    config = model.peft_config["default"]
    if (base := base or config.base_model_name_or_path) and Path(base).expanduser().is_dir():
        base = str(Path(base).expanduser().resolve())
    config.base_model_name_or_path = base
    if lora and config.peft_type != "LORA":
        raise InputError(f"The model is an adapter of the kind {config.peft_type.value}. Leave lora out.")
    if lora and (lora.rank, lora.alpha or config.lora_alpha) != (config.r, config.lora_alpha):
        raise InputError(
            f"The model is an adapter of rank {config.r} and alpha {config.lora_alpha:g}, which goes on training "
            "as it is. Leave lora out, or set it to false to merge the adapter and train the whole model."
        )
    saved = {
        tensor.data_ptr() for tensor in peft.get_peft_model_state_dict(model, save_embedding_layers=False).values()
    }
    if unsaved := [name for name, weight in trainable_weights(model).items() if weight.data_ptr() not in saved]:
        raise InputError(
            f"{join_and(unsaved, 2)} would train, but an adapter's checkpoint would not hold them. Freeze them, or "
            "name their modules in the adapter's modules_to_save."
        )
    # If tokens were added since the base was loaded, the checkpoints need the larger embeddings.
    if base and _vocabulary_size(base) not in (None, model.config.get_text_config().vocab_size):
        keep_embeddings(model)
    return base


def _vocabulary_size(name: str) -> Any:
    """Return the vocabulary size in the config of the model with this name, or None if that cannot be read."""
    with suppress(CheckpointError, InputError):
        config = small_json(locate(one_checkpoint(name), LoadOptions()).files["model/config.json"])
        return config.get("text_config", config).get("vocab_size")
