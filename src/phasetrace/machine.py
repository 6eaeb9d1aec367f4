"""The machine's cores and memory."""

import ctypes
import os
import platform

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def machine_memory() -> int:
    return int(psutil.virtual_memory().total)


def keep_freed_pages() -> None:
    """For a process of our own that trains. glibc would hand a step's tensors back and fault them in again."""
    if platform.system() == "Linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**28)


def return_freed_pages() -> None:
    """glibc keeps them, so that long work would creep upwards."""
    if platform.system() == "Linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
