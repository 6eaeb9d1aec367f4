"""Whole weights that were saved from inside peft's wrapper, as verl's `hf_model` is for a LoRA training."""

import re
from collections.abc import Callable
from pathlib import Path

from safetensors.torch import save_file

from phasetrace.errors import CheckpointError
from phasetrace.models.loading.weight_files import StoredTensors
from phasetrace.runs.storage.atomic_files import read_json, write_json, writing

_WRAPPER = "base_model.model."
_FIRST = re.compile(r"\.lora_(embedding_)?A\b")
_BYTES_A_SHARD = 2**31


def is_wrapped(whole: Path) -> bool:
    return bool(_factors(StoredTensors(whole)))


def _factors(stored: StoredTensors) -> list[str]:
    return [name for name in stored if name.startswith(_WRAPPER) and ".lora_" in name]


def unwrapped(whole: Path, settings: Path, scratch: Callable[[], Path]) -> tuple[Path, Path] | None:
    """The base and the adapter as two folders, or None if the weights are plain. `settings` has LoRA's alpha."""
    if not (factors := _factors(stored := StoredTensors(whole))):
        return None
    given = read_json(settings) if settings.exists() else {}
    if not given.get("lora_alpha"):
        raise CheckpointError(
            "Its weights hold LoRA's factors, but nothing gives their lora_alpha. Put verl's lora_train_meta.json, "
            'such as {"lora_alpha": 32}, in its folder or the one above.'
        )
    if any(".experts.lora_" in name or ".experts.base_layer.lora_" in name for name in factors):
        raise CheckpointError(
            "Its LoRA factors are on fused experts, and the file does not say on which. Save the adapter with peft."
        )
    base, adapter = (root := scratch()) / "model", root / "adapter"
    with writing(root):
        base.mkdir(parents=True)
        adapter.mkdir()
        for file in (one for one in whole.iterdir() if one not in stored.files and ".index." not in one.name):
            (base / file.name).write_bytes(file.read_bytes())
        _save_base(stored, [name for name in stored if name not in factors and ".original_module." not in name], base)
        own = {name.replace(".default", ""): stored[name].clone() for name in factors}
        save_file(own, adapter / "adapter_model.safetensors")
    ranks = {
        name.removeprefix(_WRAPPER).partition(".lora_")[0]: len(one) for name, one in own.items() if _FIRST.search(name)
    }
    config = {name: given[name] for name in ("lora_alpha", "alpha_pattern", "use_rslora", "use_dora") if name in given}
    config |= {"peft_type": "LORA", "r": max(ranks.values()), "target_modules": list(ranks), "rank_pattern": ranks}
    write_json(adapter / "adapter_config.json", config)
    return base, adapter


def _save_base(stored: StoredTensors, names: list[str], folder: Path) -> None:
    """A shard at a time, so that the model is never in memory twice."""
    places, shard = dict[str, str](), {}
    for name in names:
        shard[name.removeprefix(_WRAPPER).replace(".base_layer", "").replace(".modules_to_save.default", "")] = stored[
            name
        ].clone()
        if name == names[-1] or sum(one.nbytes for one in shard.values()) > _BYTES_A_SHARD:
            save_file(shard, folder / (file := f"model-{len(places)}.safetensors"), {"format": "pt"})
            places, shard = places | dict.fromkeys(shard, file), {}
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": places})
