"""A device's memory: what is free, running out of it, and giving it back."""

import gc
from typing import Any

import torch

from phasetrace.machine import return_freed_pages


def is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "invalid buffer size")
    worded = isinstance(error, RuntimeError) and any(word in str(error).lower() for word in words)
    return worded or isinstance(error, MemoryError | torch.OutOfMemoryError)


def free_bytes(device: torch.device) -> int:
    """Of a GPU, with what torch holds there and does not use."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def sent_to(device: torch.device, values: Any) -> torch.Tensor:
    """A copy on the device. A plain copy would first wait for all that a GPU has yet to do."""
    return torch.as_tensor(values).to(device, non_blocking=device.type == "cuda")


def release_memory() -> None:
    # Models hold reference cycles, and two of them may not fit at once.
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    return_freed_pages()
