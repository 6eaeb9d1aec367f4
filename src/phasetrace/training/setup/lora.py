"""LoRA: adding an adapter, going on with one, or merging it."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.model_files import locate, small_json
from phasetrace.checkpoints.series import one_checkpoint
from phasetrace.console import listed
from phasetrace.errors import CheckpointError, InputError, first_line
from phasetrace.models.lm import LM
from phasetrace.models.loading.adapters import keep_embeddings, merged
from phasetrace.models.loading.loader import quiet
from phasetrace.models.modes import own_random_state
from phasetrace.runs.records import Checkpoint
from phasetrace.training.checkpoint_files import write_checkpoint
from phasetrace.training.objectives.reference_model import trainable
from phasetrace.training.options import LoRA, Options


def adapt(lm: LM, options: Options, parent: Checkpoint | None, load: LoadOptions, run: Path) -> bool:
    """Add, keep or merge an adapter. Returns whether its base exists only in memory."""
    model, lora, adapters = lm.model, options.lora, getattr(lm.model, "peft_config", None)
    if adapters and (list(adapters) != ["default"] or not hasattr(model, "get_base_model")):
        raise InputError("An adapter to train must be a PeftModel's only one, with the name `default`.")
    if adapters and lora is False:
        with quiet():
            model = merged(model).requires_grad_(True)
    elif adapters:
        config = adapters["default"]
        config.base_model_name_or_path = _absolute(load.base or config.base_model_name_or_path)
        if lora and config.peft_type != "LORA":
            raise InputError(f"The model is an adapter of the kind {config.peft_type.value}. Leave lora out.")
        if lora and (lora.rank, lora.alpha or config.lora_alpha) != (config.r, config.lora_alpha):
            raise InputError(
                f"The model is an adapter of rank {config.r} and alpha {config.lora_alpha:g}, which goes on training "
                "as it is. Leave lora out, or set it to false to merge the adapter and train the whole model."
            )
        _require_savable(model)
        if _has_grown(model, config.base_model_name_or_path):
            keep_embeddings(model)
        return config.base_model_name_or_path in (None, "", str(run.resolve() / "base"))
    elif lora:
        model = _with_lora(model, lora, options.seed)
        config = model.peft_config["default"]
        config.base_model_name_or_path, config.revision = (parent.source, parent.revision) if parent else (None, None)
    if model is not lm.model:
        lm.replace_model(model)
    return bool(lora) and parent is None


def _has_grown(model: Any, base: str | None) -> bool:
    """Whether tokens were added since the base was loaded."""
    with suppress(CheckpointError, InputError):
        if base:
            config = small_json(locate(one_checkpoint(base), LoadOptions()).files["model/config.json"])
            size = config.get("text_config", config).get("vocab_size")
            return size not in (None, model.config.get_text_config().vocab_size)
    return False


def _absolute(name: str | None) -> str | None:
    return str(Path(name).expanduser().resolve()) if name and Path(name).expanduser().is_dir() else name


def _with_lora(model: Any, lora: LoRA, seed: int) -> Any:
    import peft

    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,  # type: ignore[arg-type, unused-ignore]
        lora_dropout=lora.dropout,
        target_modules=lora.targets or "all-linear",
        task_type="CAUSAL_LM",
    )
    try:
        with own_random_state(torch.device("cpu"), seed), quiet():
            return peft.get_peft_model(model, config)
    except ValueError as error:
        raise InputError(f"LoRA cannot be added: {first_line(error)}") from error


def _require_savable(model: Any) -> None:
    import peft

    saved = {one.data_ptr() for one in peft.get_peft_model_state_dict(model, save_embedding_layers=False).values()}
    if lost := [name for name, weight in trainable(model).items() if weight.data_ptr() not in saved]:
        raise InputError(
            f"{listed(lost, 2)} would train, but an adapter's checkpoint would not hold them. Freeze them, or name "
            "their modules in the adapter's modules_to_save."
        )


def keep_base(lm: LM, run: Path) -> None:
    """An adapter's checkpoints need its base on disk."""
    folder, base = run.resolve() / "base", lm.model.get_base_model()
    if not folder.exists():
        own = {
            name: one
            for name, one in base.state_dict().items()
            if "lora_" not in name and "modules_to_save" not in name
        }
        plain = {name.replace(".base_layer", "").replace(".original_module", ""): one for name, one in own.items()}
        write_checkpoint(folder, base, lm.tokenizer, state_dict=plain)
    lm.model.peft_config["default"].base_model_name_or_path = str(folder)
