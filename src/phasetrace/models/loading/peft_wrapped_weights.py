"""Split weights that were saved from inside peft's wrapper into a base model and a LoRA adapter.

verl saves its `hf_model` like this in a LoRA training.
"""

import re
from pathlib import Path

from safetensors.torch import save_file

from phasetrace.errors import CheckpointError
from phasetrace.models.loading.weight_files import StoredTensors, save_model_copy
from phasetrace.runs.storage.atomic_files import explain_write_errors, read_json, write_json

_WRAPPER = "base_model.model."
_FIRST_FACTOR = re.compile(r"\.lora_(embedding_)?A\b")


def lora_factor_names(stored: StoredTensors) -> list[str]:
    """Return the names of the LoRA factors among a model's whole weights. A plain model has none."""
    return [name for name in stored if name.startswith(_WRAPPER) and ".lora_" in name]


def split_wrapped_weights(stored: StoredTensors, settings_file: Path, target: Path) -> tuple[StoredTensors, Path]:
    """Write the base model and the adapter under `target`, and return the base's tensors and the adapter's folder.

    `settings_file` is a JSON file with the `lora_alpha` that the factors were trained with.
    """
    factors = {name.replace(".default", ""): stored[name].clone() for name in lora_factor_names(stored)}
    saved = read_json(settings_file) if settings_file.exists() else {}
    if not saved.get("lora_alpha"):
        raise CheckpointError(
            "Its weights hold LoRA's factors, but nothing gives their lora_alpha. Put verl's lora_train_meta.json, "
            'such as {"lora_alpha": 32}, in its folder or the one above.'
        )
    if any(".experts.lora_" in name or ".experts.base_layer.lora_" in name for name in factors):
        raise CheckpointError(
            "Its LoRA factors are on fused experts, and the file does not say on which. Save the adapter with peft."
        )
    base, adapter = target / "model", target / "adapter"
    kept = [name for name in stored if name.replace(".default", "") not in factors and ".original_module." not in name]
    save_model_copy(stored.folder, base, ((_plain_name(name), stored[name]) for name in kept))
    first_factors = filter(_FIRST_FACTOR.search, factors)
    ranks = {name.removeprefix(_WRAPPER).partition(".lora_")[0]: len(factors[name]) for name in first_factors}
    config = {name: saved[name] for name in ("lora_alpha", "alpha_pattern", "use_rslora", "use_dora") if name in saved}
    config |= {"peft_type": "LORA", "r": max(ranks.values()), "target_modules": list(ranks), "rank_pattern": ranks}
    write_json(adapter / "adapter_config.json", config)
    with explain_write_errors(adapter):
        save_file(factors, adapter / "adapter_model.safetensors")
    return StoredTensors(base), adapter


def _plain_name(name: str) -> str:
    return name.removeprefix(_WRAPPER).replace(".base_layer", "").replace(".modules_to_save.default", "")
