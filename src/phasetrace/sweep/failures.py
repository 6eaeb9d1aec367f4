"""Tell an error that fails one checkpoint from one that would fail them all."""

from phasetrace.distributed import ProcessGroupError
from phasetrace.errors import CheckpointError, DiskFullError, InputError, first_line, is_disk_full
from phasetrace.models.remote.server import ServerError


def failure_reason(error: Exception) -> str:
    """Return why one checkpoint failed. An error that would fail every other checkpoint too is raised again."""
    if isinstance(error, DiskFullError | InputError | ServerError | ProcessGroupError):
        raise error
    if is_disk_full(error):
        raise DiskFullError("The disk is full. Everything finished is kept: free some space and run again.") from error
    return str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {first_line(error)}"
