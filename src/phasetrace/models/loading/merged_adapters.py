"""Decide whether the whole weights saved beside an adapter are its base, or already have it merged in."""

import math
import re
from collections.abc import Mapping
from itertools import filterfalse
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
    """A saved adapter's effect on each weight, by the weight's name in the model.

    `first_factors` maps each weight that LoRA adapts to the name of its factor A. `replacements` holds the tensors that
    take a weight's place.
    """

    def __init__(self, folder: Path) -> None:
        self._config = read_json(folder / "adapter_config.json")
        tensors = {name.removeprefix("base_model.model."): tensor for name, tensor in StoredTensors(folder).items()}
        self._tensors = tensors
        self.first_factors = {f"{match[1]}.weight": name for name in tensors if (match := _FACTOR.fullmatch(name))}
        self.replacements = {name.replace(".base_layer", ""): tensors[name] for name in tensors if ".lora_" not in name}

    def update(self, name: str, shape: torch.Size) -> Tensor | None:
        """Return LoRA's update to a weight, B @ A * alpha / rank, or None if it does not fit this shape."""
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

    def merges_to(self, name: str, base: Tensor, saved: Tensor) -> bool:
        """Return whether merging the adapter turns the weight `base` into `saved`, up to rounding."""
        if (update := self.update(name, base.shape)) is None or saved.shape != base.shape:
            return False
        merged = base.float() + update
        if (magnitude := self._tensors.get(name.removesuffix("weight") + "lora_magnitude_vector")) is not None:
            axis = 0 if self._config.get("fan_in_fan_out") else 1
            merged = merged * magnitude.float().unsqueeze(axis) / merged.norm(dim=axis, keepdim=True)
        # The product may have been taken in half precision, whatever type the result was saved in.
        rounding = max(torch.finfo(saved.dtype).eps, 1e-6) * (base.float().abs() + merged.abs()) + 1e-7
        return bool(((saved.float() - merged).abs() <= rounding + 0.02 * update.abs().max()).all())


def includes_adapter(saved: StoredTensors, original: Path, adapter_folder: Path, prefix: str) -> bool:
    """Return True if the `saved` weights have the adapter merged in, and False if they are its base.

    `original` holds the weights of the base that the adapter names, or none if it names no other model. `prefix` is the
    model's `base_model_prefix`. Weights that are neither raise `CheckpointError`.
    """
    base, adapter = StoredTensors(original), _Adapter(adapter_folder)
    if not base:
        _require_unmerged(saved, adapter, prefix)
        return False
    is_base = is_merged = True
    for name in filterfalse(is_harmless, saved):
        tensor, in_base = saved[name], counterpart(name, base, prefix)
        replaced, adapted = (counterpart(name, part, prefix) for part in (adapter.replacements, adapter.first_factors))
        if replaced:
            before = adapter.replacements[replaced]
        elif in_base:
            # Rows for added tokens have nothing to be compared with.
            rows = min(len(tensor), len(before := base[in_base])) if tensor.ndim else None
            tensor, before = (tensor[:rows], before[:rows]) if rows else (tensor, before)
        elif is_tied_copy(name, saved):
            continue
        else:
            raise _mismatch_error(name)
        unchanged = same_values(tensor, before)
        is_base &= unchanged or bool(replaced)
        is_merged = is_merged and (adapter.merges_to(adapted, before, tensor) if adapted else unchanged)
        if not (is_base or is_merged):
            raise _mismatch_error(name)
    return not is_base


def _mismatch_error(name: str) -> CheckpointError:
    return CheckpointError(
        "It holds whole weights and an adapter. Those weights are not the adapter's base, and cannot be shown to "
        f"be that base with the adapter merged in: see {name}. {HOW_TO_CHOOSE}"
    )


def _require_unmerged(saved: Mapping[str, Tensor], adapter: _Adapter, prefix: str) -> None:
    """Refuse weights that seem to contain the adapter's updates, where there is no base to compare them with.

    The weights are regressed on the updates. The slope is near 1 if those were merged in, and else near 0.
    """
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
