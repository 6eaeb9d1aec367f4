"""Manage a device's memory: see what is free, recognise running out of it, copy to it, and release it."""

import gc
from typing import Any

import torch

from phasetrace.machine import return_freed_pages


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error means that memory ran out, on a CPU, CUDA or MPS."""
    words = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "invalid buffer size")
    says_so = isinstance(error, RuntimeError) and any(word in str(error).lower() for word in words)
    return says_so or isinstance(error, MemoryError | torch.OutOfMemoryError)


def free_bytes(device: torch.device) -> int:
    """Return a GPU's free memory, counting what torch has reserved there but does not use."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def to_device(device: torch.device, values: Any) -> torch.Tensor:
    """Return values as a tensor on a device. Unlike a plain copy, it does not wait for a GPU's queued work."""
    return torch.as_tensor(values).to(device, non_blocking=device.type == "cuda")


def release_memory() -> None:
    """Collect garbage, and give freed memory back to the GPU and the operating system."""
    # Models hold reference cycles, and two of them may not fit at once.
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    return_freed_pages()
