"""Whether the whole weights beside an adapter are its base, or have it merged in already."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from phasetrace.checkpoints.model_files import HOW_TO_CHOOSE
from phasetrace.errors import CheckpointError
from phasetrace.models.loading.weight_checks import is_harmless
from phasetrace.models.loading.weight_files import StoredTensors, counterpart, is_tied_copy, same_values
from phasetrace.runs.storage.atomic_files import read_json

_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?A(?:\.weight)?")


class _Adapter:
    """What an adapter does to each weight, by the weight's name in the model."""

    def __init__(self, folder: Path) -> None:
        self._config = read_json(folder / "adapter_config.json")
        tensors = {name.removeprefix("base_model.model."): one for name, one in StoredTensors(folder).items()}
        self._tensors = tensors
        self.first_factors = {f"{found[1]}.weight": name for name in tensors if (found := _FACTOR.fullmatch(name))}
        self.replacing = {name.replace(".base_layer", ""): one for name, one in tensors.items() if ".lora_" not in name}

    def update(self, name: str, shape: torch.Size) -> Tensor | None:
        """LoRA's scaled product, or None if it does not fit a weight of this shape."""
        module, key = name.removesuffix(".weight"), self.first_factors[name]
        second_key = module + key.removeprefix(module).replace("_A", "_B")
        if second_key not in self._tensors or self._tensors[key].ndim != 2:
            return None
        first, second = self._tensors[key].float(), self._tensors[second_key].float()
        patterns = self._config.get("alpha_pattern") or {}
        matching = [alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module)]
        rank = math.sqrt(len(first)) if self._config.get("use_rslora") else len(first)
        update: Tensor = second @ first * ([*matching, self._config["lora_alpha"]][0] / rank)
        # peft sets fan_in_fan_out for GPT-2's layers, and its head has no such layout.
        flipped = ".lora_embedding_" in key or (self._config.get("fan_in_fan_out") and update.T.shape == shape)
        update = update.T if flipped or update.shape != shape else update
        return update if update.shape == shape else None

    def gives(self, name: str, base: Tensor, saved: Tensor) -> bool:
        """Whether merging turns `base` into `saved`, but for rounding."""
        if (update := self.update(name, base.shape)) is None or saved.shape != base.shape:
            return False
        merged = base.float() + update
        if (magnitude := self._tensors.get(name.removesuffix("weight") + "lora_magnitude_vector")) is not None:
            axis = 0 if self._config.get("fan_in_fan_out") else 1
            merged = merged * magnitude.float().unsqueeze(axis) / merged.norm(dim=axis, keepdim=True)
        # The product may have been taken in half precision, whatever type the result was saved in.
        rounding = max(torch.finfo(saved.dtype).eps, 1e-6) * (base.float().abs() + merged.abs()) + 1e-7
        return bool(((saved.float() - merged).abs() <= rounding + 0.02 * update.abs().max()).all())


def includes_adapter(whole: Path, original: Path, adapter_folder: Path, prefix: str) -> bool:
    """`original` holds the base that the adapter names, if that is another. Weights that are neither are an error."""
    saved, base, adapter = StoredTensors(whole), StoredTensors(original), _Adapter(adapter_folder)
    if not base:
        _require_no_trace(saved, adapter, prefix)
        return False
    is_base = is_merged = True
    for name in (one for one in saved if not is_harmless(one)):
        tensor, in_base = saved[name], counterpart(name, base, prefix)
        replaced, adapted = (counterpart(name, part, prefix) for part in (adapter.replacing, adapter.first_factors))
        if replaced:
            before = adapter.replacing[replaced]
        elif in_base:
            # Rows for added tokens have nothing to be compared with.
            rows = min(len(tensor), len(before := base[in_base])) if tensor.ndim else None
            tensor, before = (tensor[:rows], before[:rows]) if rows else (tensor, before)
        elif is_tied_copy(name, saved):
            continue
        else:
            raise _neither(name)
        unchanged = same_values(tensor, before)
        is_base &= unchanged or bool(replaced)
        is_merged = is_merged and (adapter.gives(adapted, before, tensor) if adapted else unchanged)
        if not (is_base or is_merged):
            raise _neither(name)
    return not is_base


def _neither(name: str) -> CheckpointError:
    return CheckpointError(
        "It holds whole weights and an adapter. Those weights are not the adapter's base, and cannot be shown to "
        f"be that base with the adapter merged in: see {name}. {HOW_TO_CHOOSE}"
    )


def _require_no_trace(saved: Mapping[str, Tensor], adapter: _Adapter, prefix: str) -> None:
    """Regresses the weights on the adapter's updates. The slope is near 1 if they were merged in, and else near 0."""
    products = update_squares = variance = 0.0
    for name in adapter.first_factors:
        if (key := counterpart(name, saved, prefix)) is None:
            continue
        weight = saved[key].float()
        if (update := adapter.update(name, weight.shape)) is not None:
            products += float((weight * update).sum())
            update_squares += (squares := float(update.square().sum()))
            variance += squares * float(weight.square().mean())
    if products > max(update_squares / 2, 3 * math.sqrt(variance)):
        raise CheckpointError(
            f"It holds an adapter, and whole weights that seem to have it merged in already. {HOW_TO_CHOOSE}"
        )
