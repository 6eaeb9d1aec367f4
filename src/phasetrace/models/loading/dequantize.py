"""Quantised weights: FP8 ones are multiplied by their scales, and none is ever read as plain numbers."""

import json
import math
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.quantizers import AutoHfQuantizer

from phasetrace.console import listed
from phasetrace.errors import CheckpointError
from phasetrace.models.loading.weight_files import StoredTensors
from phasetrace.runs.storage.atomic_files import writing

# Each of them multiplies the stored weight, whatever its name suggests.
_SCALES = ("_scale", "_scale_inv")
# These round what passes through a layer, and leave its weights alone.
_ACTIVATION_SCALES = (".input_scale", ".activation_scale", ".input_scale_ub", ".k_scale", ".v_scale", ".kv_scale")
_USUAL_BLOCK = 128
# Scaling stretches a tensor to the top of its type's range, which is 240 or more. Trained matrices stay far below.
_STRETCHED = 200
_SHARD_BYTES = 2**28


def dequantized(
    folder: Path, stored: StoredTensors, config: Any, dtype: torch.dtype, scratch: Callable[[], Path]
) -> tuple[Path, list[str]]:
    """The folder to load, and notes for the user. FP8 weights go to a new one in `scratch`, and `config` is amended.

    Other formats are left to transformers, if the config declares one that it knows.
    """
    holders = [one for one in (config, config.get_text_config()) if getattr(one, "quantization_config", None)]
    declared = holders[0].quantization_config if holders else {}
    method = declared.get("quant_method")
    integers = [name for name in stored.integers() if name.endswith(("weight", "weight_packed"))]
    float8 = [name for name in stored.float8() if not name.endswith(_SCALES)]
    # transformers' own FP8 layers compute in another way on each kind of device, and miss a scale that is absent.
    is_plain_fp8 = method == "fp8" and float8 and not integers
    if declared and not is_plain_fp8 and AutoHfQuantizer.supports_quant_method(declared):
        return folder, [f"It is quantised ({method or 'bitsandbytes'}), and is measured so."]
    if integers:
        reason = f"transformers does not know its method, {method}" if method else "its config.json does not say how"
        raise CheckpointError(
            f"{listed(integers, 2)} are quantised to integers, but {reason}. Use the weights from before quantisation."
        )
    if not float8:
        return folder, []
    if method not in (None, "fp8", "modelopt"):
        raise CheckpointError(f"Its FP8 weights are quantised by {method}, a method that transformers does not know.")
    plain = scratch() / "dequantized"
    with writing(plain):
        _write(plain, folder, _scaled(stored, float8, declared.get("weight_block_size"), dtype))
    for holder in holders:
        vars(holder).pop("quantization_config", None)
    return plain, ["Its weights are quantised to FP8. They are measured dequantised, and activations are not rounded."]


def _scaled(
    stored: StoredTensors, float8: list[str], block: list[int] | None, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    scales = {name: next((name + end for end in _SCALES if name + end in stored), None) for name in float8}
    used = set(filter(None, scales.values()))
    for name in stored:
        if name in used or name.endswith(_ACTIVATION_SCALES):
            continue
        if name not in scales:
            # A copy, since safetensors saves no two tensors that share memory.
            yield name, stored[name].clone()
            continue
        weight = stored[name].float()
        if scale := scales[name]:
            weight *= _spread(name, stored[scale], weight.shape, block)
        elif used or weight.abs().max() > _STRETCHED:
            raise CheckpointError(f"{name} is quantised to FP8, but its scale is missing.")
        yield name, weight.to(dtype)


def _spread(name: str, scale: Tensor, shape: torch.Size, block: list[int] | None) -> Tensor:
    """A scale for the whole tensor, for each row or for each block, in a shape that multiplies the weight."""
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
        lengths = [block[axis - len(shape)]] if block and axis >= len(shape) - len(block) else [_USUAL_BLOCK, *even]
        if not (fitting := [length for length in lengths if math.ceil(size / length) == count]):
            raise unknown
        factors = factors.repeat_interleave(fitting[0], axis).narrow(axis, 0, size)
    return factors


def _write(folder: Path, staged: Path, tensors: Iterator[tuple[str, Tensor]]) -> None:
    """Shard by shard, so that a model larger than the memory can still be offloaded."""
    folder.mkdir(parents=True)
    for path in staged.iterdir():
        if not path.name.endswith((".safetensors", ".bin", ".index.json")):
            shutil.copyfile(path, folder / path.name)
    weight_map: dict[str, str] = {}
    for at, shard in enumerate(_shards(tensors)):
        save_file(shard, folder / (name := f"model-{at}.safetensors"), {"format": "pt"})
        weight_map |= dict.fromkeys(shard, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _shards(tensors: Iterator[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if size > _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name], size = tensor.contiguous(), size + tensor.nbytes
    yield shard
