"""The errors and warnings that users see."""

import errno
import os
import warnings

from phasetrace.credentials import without_logins


class PhasetraceError(Exception):
    """The base class of phasetrace's errors. Its message says what went wrong and how to fix it."""


class InputError(PhasetraceError, ValueError):
    """The arguments or the input files are wrong."""


class CheckpointError(PhasetraceError):
    """One checkpoint cannot be fetched, loaded or measured. A sweep goes on without it."""


class DiskFullError(PhasetraceError):
    """There is no room on the disk to write. Everything that was finished so far is kept."""


class PhasetraceWarning(UserWarning):
    """The class of phasetrace's warnings. The result stands, but something about it needs attention."""


def warn(message: str) -> None:
    """Issue a `PhasetraceWarning` that points at the code which called the current function."""
    warnings.warn(message, PhasetraceWarning, stacklevel=3)


def is_disk_full(error: BaseException) -> bool:
    """Return whether an error means that a disk, a quota or a limit on file sizes is exhausted."""
    codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    # Libraries written in Rust pass on the system's words but not its code.
    in_message = any(os.strerror(code) in str(error) for code in codes)
    return in_message or (isinstance(error, OSError) and error.errno in codes)


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, shortened and without logins, to quote in a message."""
    lines = str(error).strip().splitlines()
    return without_logins(lines[0])[:300] if lines else type(error).__name__
