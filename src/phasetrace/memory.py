"""The system's memory."""

import ctypes
import platform

import psutil


def machine_memory() -> int:
    return int(psutil.virtual_memory().total)


def return_freed_pages() -> None:
    """glibc keeps them, so that long work would creep upwards."""
    if platform.system() == "Linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
