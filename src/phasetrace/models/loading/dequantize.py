"""Multiply FP8 weights by their scales, and refuse quantised weights that would be read as plain numbers."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers import AutoHfQuantizer

from phasetrace.console import join_and
from phasetrace.errors import CheckpointError
from phasetrace.models.loading.weight_files import StoredTensors, save_model_copy

# Each of them multiplies the stored weight, whatever its name suggests.
_SCALES = ("_scale", "_scale_inv")
# These round what passes through a layer, and leave its weights alone.
_ACTIVATION_SCALES = (".input_scale", ".activation_scale", ".input_scale_ub", ".k_scale", ".v_scale", ".kv_scale")
_DEFAULT_BLOCK = 128
# Scaling stretches a tensor to the top of its type's range, which is 240 or more. Trained matrices stay far below.
_LARGEST_UNSCALED = 200


def dequantize(
    stored: StoredTensors, config: Any, dtype: torch.dtype, scratch: Callable[[], Path]
) -> tuple[Path, list[str]]:
    """Return the folder to load the model from, and notes for the user.

    FP8 weights are converted to `dtype` in a new folder from `scratch`, and their quantisation is removed from
    `config`. Other formats are left to transformers if the config declares one that it knows, and else refused.
    """
    configs = [part for part in (config, config.get_text_config()) if getattr(part, "quantization_config", None)]
    declared = configs[0].quantization_config if configs else {}
    method = declared.get("quant_method")
    integers = [name for name in stored.integer_names() if name.endswith(("weight", "weight_packed"))]
    float8 = [name for name in stored.float8_names() if not name.endswith(_SCALES)]
    # transformers' own FP8 layers compute in another way on each kind of device, and miss a scale that is absent.
    is_plain_fp8 = method == "fp8" and float8 and not integers
    if declared and not is_plain_fp8 and AutoHfQuantizer.supports_quant_method(declared):
        return stored.folder, [f"It is quantised ({method or 'bitsandbytes'}), and is measured so."]
    if integers:
        reason = f"transformers does not know its method, {method}" if method else "its config.json does not say how"
        raise CheckpointError(
            f"{join_and(integers, 2)} are quantised to integers, but {reason}. Use the unquantised weights."
        )
    if not float8:
        return stored.folder, []
    if method not in (None, "fp8", "modelopt"):
        raise CheckpointError(f"Its FP8 weights are quantised by {method}, a method that transformers does not know.")
    plain = scratch() / "dequantized"
    save_model_copy(stored.folder, plain, _apply_scales(stored, float8, declared.get("weight_block_size"), dtype))
    for part in configs:
        vars(part).pop("quantization_config", None)
    return plain, ["Its weights are quantised to FP8. They are measured dequantised, and activations are not rounded."]


def _apply_scales(
    stored: StoredTensors, float8: list[str], block: list[int] | None, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Yield the model's tensors by name, with each FP8 weight multiplied by its scale and the scales left out."""
    scales = {name: next((name + suffix for suffix in _SCALES if name + suffix in stored), None) for name in float8}
    used = set(filter(None, scales.values()))
    for name in stored:
        if name in used or name.endswith(_ACTIVATION_SCALES):
            continue
        if name not in scales:
            yield name, stored[name]
            continue
        weight = stored[name].float()
        if scale := scales[name]:
            weight *= _broadcast_scale(name, stored[scale], weight.shape, block)
        elif used or weight.abs().max() > _LARGEST_UNSCALED:
            raise CheckpointError(f"{name} is quantised to FP8, but its scale is missing.")
        yield name, weight.to(dtype)


def _broadcast_scale(name: str, scale: Tensor, shape: torch.Size, block: list[int] | None) -> Tensor:
    """Expand a per-tensor, per-row or per-block scale, so that it broadcasts against a weight of this shape."""
    unknown = CheckpointError(
        f"{name} is quantised to FP8 with scales of shape {list(scale.shape)} and type {scale.dtype}, and it is "
        f"not known how those apply to its shape of {list(shape)}."
    )
    if not scale.is_floating_point():
        raise unknown
    factors = scale.float()
    if scale.numel() == 1:
        return factors.reshape(())
    if len(shape) == 2 and scale.shape == shape[:1]:
        return factors[:, None]
    if scale.ndim != len(shape):
        raise unknown
    for axis, (count, size) in enumerate(zip(scale.shape, shape, strict=True)):
        if count in (1, size):
            continue
        # The last block may be short, so the count alone does not give the blocks' length.
        even = [size // count] if size % count == 0 and (size // count).bit_count() == 1 else []
        lengths = [block[axis - len(shape)]] if block and axis >= len(shape) - len(block) else [_DEFAULT_BLOCK, *even]
        if not (fitting := [length for length in lengths if math.ceil(size / length) == count]):
            raise unknown
        factors = factors.repeat_interleave(fitting[0], axis).narrow(axis, 0, size)
    return factors
