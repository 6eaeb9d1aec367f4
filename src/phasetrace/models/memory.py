"""Running out of memory, and giving it back."""

import gc

import torch

from phasetrace.machine import return_freed_pages


def is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "invalid buffer size")
    worded = isinstance(error, RuntimeError) and any(word in str(error).lower() for word in words)
    return worded or isinstance(error, MemoryError | torch.OutOfMemoryError)


def release_memory() -> None:
    # Models hold reference cycles, and two of them may not fit at once.
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    return_freed_pages()
