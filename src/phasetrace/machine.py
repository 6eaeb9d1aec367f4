"""Ask the operating system about cores, memory, file locks and the launcher that started this process."""

import ctypes
import os
import platform
import re
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import IO, TypeVar

import psutil

T = TypeVar("T")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def machine_memory() -> int:
    """Return the machine's total main memory, in bytes."""
    return int(psutil.virtual_memory().total)


def process_memory() -> int:
    """Return the bytes that this process holds, without mapped files, whose pages the system can take back."""
    usage = psutil.Process().memory_info()
    return int(usage.rss - getattr(usage, "shared", 0))


def run_in_background(work: Callable[[], T]) -> Future[T]:
    """Start the work in a thread, and return the future of its result.

    The thread is a daemon and not a pool's, so that Ctrl-C does not wait for a download or a server.
    """
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def launch_rank() -> int | None:
    """Return this process's rank if torchrun or `accelerate launch` started it with others, and otherwise None."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if not (rank.isdecimal() and size.isdecimal() and int(size) > 1 and {"MASTER_ADDR", "LOCAL_RANK"} <= {*os.environ}):
        return None
    # A command that a training script runs inherits these variables, and has no partners to wait for.
    for parent in psutil.Process().parents():
        with suppress(psutil.Error):
            if "LOCAL_RANK" in parent.environ() and "python" in Path(parent.exe()).name.lower():
                return None
    return int(rank)


def local_rank_and_size() -> tuple[int, int] | None:
    """Return this process's local rank and the number of its launch's processes on this machine, if launched."""
    if launch_rank() is None:
        return None
    return int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def can_lock(file: Path) -> bool:
    """Return whether the file supports `flock`. If not, filelock falls back to locks that outlive their process."""
    if sys.platform == "win32":
        return True
    import fcntl

    with file.open("a") as stream, suppress(OSError):
        fcntl.flock(stream, fcntl.LOCK_UN)
        return True
    return False


def hold_lock(stream: IO[bytes], *, wait: bool) -> bool:
    """Lock an open file until it is closed. Return False if another process has it, or the system has no locks."""
    if sys.platform == "win32":
        return False
    import fcntl

    with suppress(OSError):
        fcntl.flock(stream, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        return True
    return False


def local_lock_option(path: Path) -> str | None:
    """Return the mount option, if any, that hides a lock on this path from other machines."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(mount.mountpoint)]
    options = max(mounts, key=lambda mount: len(mount.mountpoint)).opts if mounts else ""
    match = re.search(r"\b(localflock|nolock|local_lock=(all|flock))\b", options)
    return match[0] if match else None


def keep_freed_pages() -> None:
    """Tell glibc to keep freed memory, so that a training step's tensors are not faulted in anew each time.

    This affects the whole process, so it is only for processes that phasetrace starts.
    """
    if platform.system() == "Linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**28)


def return_freed_pages() -> None:
    """Make glibc return freed memory to the system, so that long work does not keep growing."""
    if platform.system() == "Linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
