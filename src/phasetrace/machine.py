"""The machine's cores and memory."""

import ctypes
import os
import platform

import psutil


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def machine_memory() -> int:
    return int(psutil.virtual_memory().total)


def return_freed_pages() -> None:
    """glibc keeps them, so that long work would creep upwards."""
    if platform.system() == "Linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
