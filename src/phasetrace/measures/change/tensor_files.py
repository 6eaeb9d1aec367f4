"""Keep a reference's tensors on disk, a file each, so that they are written and read one at a time."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from phasetrace.runs.records import digest


def narrowest_dtype(values: Tensor) -> torch.dtype:
    """Return the narrowest type that holds these floats exactly, which is the one that they were stored in."""
    # Most tensors that need a wider type show it in their first values.
    flat = values.reshape(-1)
    parts = [flat[:1024], *flat.split(2**24)]
    narrower = (dtype for dtype in (torch.bfloat16, torch.float16, torch.float32) if dtype.itemsize < flat.itemsize)
    return next((dtype for dtype in narrower if all(part.to(dtype).to(part).equal(part) for part in parts)), flat.dtype)


def save_tensor(folder: Path, name: str, values: Tensor) -> None:
    """Write a tensor under a name. Floats take no more room than they need."""
    dtype = narrowest_dtype(values) if values.is_floating_point() else values.dtype
    save_file({"values": values.to(dtype).cpu().contiguous()}, folder / f"{digest(name)}.safetensors")


def load_tensor(folder: Path, name: str) -> Tensor | None:
    """Return the tensor that was saved under a name, if any, on the CPU and in the type that it was written in."""
    path = folder / f"{digest(name)}.safetensors"
    return load_file(path)["values"] if path.exists() else None
