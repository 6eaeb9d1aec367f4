"""Compare a model's weights with a reference's: the update's relative size, its stable rank, and what is unchanged."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from phasetrace import keys
from phasetrace.console import join_and
from phasetrace.measures.change.tensor_files import load_tensor, narrowest_dtype, save_tensor
from phasetrace.models.effective_weights import NamedWeight, effective_weights
from phasetrace.models.lm import LM
from phasetrace.runs.records import Measurement

_UNCHANGED = 1e-5
_VALUES_AT_ONCE = 2**22


@dataclass(frozen=True)
class _Update:
    """Sums over one tensor. `squares` is ‖ΔW‖², and `stable_rank` is None for a vector or an update of 0."""

    squares: float
    reference_squares: float
    unchanged: int
    size: int
    stable_rank: float | None


def save_weights(lm: LM, folder: Path) -> dict[str, str]:
    """Write a reference's weights into a folder. Return by each one's name the name that it is saved under."""
    names = {}
    for weight in _weights_of(lm):
        if not weight.tied_to:
            save_tensor(folder, weight.name, weight.values)
        names[weight.name] = weight.tied_to or weight.name
    return names


def add_weight_change(result: Measurement, lm: LM, folder: Path, names: dict[str, str]) -> None:
    """Add the rows for the whole model, each block and each kind of matrix, and an array for each tensor.

    `names` are those that `save_weights` returned for the folder.
    """
    groups, sizes, unmatched = defaultdict[str, list[_Update]](list), defaultdict[str, int](int), dict.fromkeys(names)
    arrays, total = {}, 0
    for weight in _weights_of(lm):
        unmatched.pop(weight.name, None)
        # What both models tie counts once.
        if weight.tied_to and names.get(weight.name) == weight.tied_to:
            continue
        total += weight.values.numel()
        if not (pair := _comparable(load_tensor(folder, names.get(weight.name, "")), weight)):
            unmatched[weight.name] = None
            continue
        update, variants = _update(*pair), [keys.ALL]
        variants += [keys.block_variant(weight.block)] if weight.block else []
        variants += [keys.kind_variant(weight.kind)] if weight.values.ndim > 1 or not weight.block else []
        for variant in variants:
            groups[variant].append(update)
        arrays[f"weights/{weight.name}"] = np.array([*_metrics([update]).values()], float)
        sizes[str(narrowest_dtype(weight.values)).removeprefix("torch.")] += update.size
    if 2 * sum(sizes.values()) < total:
        result.notes.append("Most weights are quantised, or have other names or shapes, so none are compared.")
        return
    if unmatched:
        result.notes.append(f"Left out, for lack of a counterpart of the same shape: {join_and(list(unmatched), 3)}.")
    if lm.model.dtype.itemsize < 4 and any(update.squares for update in groups[keys.ALL]):
        result.notes.append(
            "Its weights are compared in half precision. If its files have more, that rounding spoils weight_change, "
            "update_rank and unchanged_share, so measure those with --dtype float32."
        )
    result.arrays |= arrays
    result.details |= {"weights_dtype": max(sizes, key=sizes.__getitem__), "weights_left_out": len(unmatched)}
    for variant in sorted(groups, key=lambda name: (name != keys.ALL, keys.is_breakdown(name))):
        count = sum(update.size for update in groups[variant])
        values = {metric: value for metric, value in _metrics(groups[variant]).items() if value is not None}
        result.rows += [{"variant": variant, "metric": name, "value": values[name], "n": count} for name in values]


def _weights_of(lm: LM) -> Iterator[NamedWeight]:
    return (weight for weight in effective_weights(lm.model, lm.extractor.blocks) if weight.values.numel())


def _comparable(reference: Tensor | None, weight: NamedWeight) -> tuple[Tensor, Tensor] | None:
    """Return the parts of a weight and its reference that correspond, or None if none do or they are quantised."""
    values = weight.values
    if reference is None or not all(each.is_floating_point() and each.itemsize > 1 for each in (reference, values)):
        return None
    # Added tokens add rows to the embeddings and the head.
    if not weight.block and reference.ndim == 2 == values.ndim:
        reference, values = reference[: len(values)], values[: len(reference)]
    return (reference, values) if reference.shape == values.shape else None


def _metrics(updates: list[_Update]) -> dict[str, float | None]:
    """Return the three metrics of some tensors together. A matrix's stable rank weighs as much as its update."""
    squares, reference = (sum(getattr(each, name) for each in updates) for name in ("squares", "reference_squares"))
    ranked = [(each.stable_rank, each.squares) for each in updates if each.stable_rank]
    return {
        "weight_change": (squares / reference) ** 0.5 if reference else None,
        "update_rank": float(np.average(np.array(ranked)[:, 0], weights=np.array(ranked)[:, 1])) if ranked else None,
        "unchanged_share": sum(each.unchanged for each in updates) / sum(each.size for each in updates),
    }


def _update(reference: Tensor, values: Tensor) -> _Update:
    """Return the sums over a tensor. One of more than two axes, as of fused experts, is a stack of matrices."""
    shape = values.shape[-2:] if values.ndim > 1 else (values.numel(), 1)
    shape = shape if min(shape) > 1 else (values.numel(), 1)
    # MPS has neither float64 nor eigenvalues.
    device = torch.device("cpu") if values.device.type == "mps" else values.device
    dtype, parts = torch.promote_types(values.dtype, torch.float32), []
    for before, after in zip(reference.reshape(-1, *shape), values.reshape(-1, *shape), strict=True):
        before, after = (before, after) if shape[0] >= shape[1] else (before.T, after.T)
        gram = torch.zeros(min(shape), min(shape), dtype=torch.float64, device=device)
        sums, rows = gram.new_zeros(2), max(1, _VALUES_AT_ONCE // min(shape))
        for old, new in zip(before.split(rows), after.split(rows), strict=True):
            old = old.to(device, dtype)
            delta = new.to(device, dtype) - old
            gram += delta.T @ delta
            sums += torch.stack([old.square().sum().double(), (delta.abs() <= _UNCHANGED).sum().double()])
        parts.append([float(gram.trace()), *sums.tolist(), float(torch.linalg.eigvalsh(gram.nan_to_num())[-1])])
    squares, reference_squares, unchanged, largest = np.array(parts).T
    moved = largest > 0
    has_rank = min(shape) > 1 and moved.any()
    rank = float(np.average(squares[moved] / largest[moved], weights=squares[moved])) if has_rank else None
    return _Update(float(squares.sum()), float(reference_squares.sum()), int(unchanged.sum()), values.numel(), rank)
