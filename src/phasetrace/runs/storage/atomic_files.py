"""Write files atomically, so that a kill or a full disk leaves either the old content or the new."""

import json
import os
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import platformdirs

from phasetrace.errors import DiskFullError, InputError, is_disk_full
from phasetrace.machine import hold_lock


@contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    """Turn an `OSError` inside the block into a `DiskFullError` or an `InputError` that names `path`."""
    try:
        yield
    except OSError as error:
        if is_disk_full(error):
            raise DiskFullError(
                f"The disk is full, so {path} could not be written. Everything finished before is kept: "
                "free some space and run the same command again."
            ) from error
        raise InputError(f"{path} cannot be written: {error.strerror or error}.") from error


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Yield a stream to a temporary file, which is renamed to `path` if the block ends without an error."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file.")
    with explain_write_errors(path), ExitStack() as cleanup:
        path.parent.mkdir(parents=True, exist_ok=True)
        while True:
            temporary = path.with_name(f".{uuid.uuid4().hex[:12]}.tmp")
            cleanup.callback(temporary.unlink, missing_ok=True)
            stream = cleanup.enter_context(temporary.open("wb"))
            hold_lock(stream, wait=True)
            # Another process may have cleared it just before it was locked.
            if temporary.exists():
                break
        yield stream
        stream.flush()
        os.fsync(stream.fileno())
        if sys.platform == "win32":
            stream.close()
        temporary.replace(path)


def remove_temporary_files(*folders: Path) -> None:
    """Delete the temporary files that killed processes left in these folders. Those in use are locked."""
    for path in (path for folder in folders for path in folder.glob(f".{'[0-9a-f]' * 12}.tmp")):
        with suppress(OSError):
            if sys.platform == "win32":
                path.unlink()
                continue
            with path.open("rb+") as stream:
                if hold_lock(stream, wait=False):
                    path.unlink()


def user_cache() -> Path:
    """Return phasetrace's cache folder, for what outlasts a command that has no run. Deleting it loses no result."""
    return Path(os.environ.get("PHASETRACE_CACHE") or platformdirs.user_cache_path("phasetrace"))


def write_file(path: Path, content: bytes) -> None:
    """Write a whole file atomically, and create its folder if need be."""
    with atomic_write(path) as stream:
        stream.write(content)


def write_json(path: Path, value: Any) -> None:
    """Write a value as JSON, atomically. NaN and infinity are refused."""
    write_file(path, (json.dumps(value, indent=1, allow_nan=False) + "\n").encode())


def read_json(path: Path) -> Any:
    """Return a JSON file's value, or raise an `InputError` that names the file."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged or unreadable: {getattr(error, 'strerror', None) or error}.") from None


def read_intact_lines(path: Path) -> Iterator[Any]:
    """Yield the value on each line of a JSON Lines file, and skip the lines that a kill tore."""
    with path.open("rb") as lines:
        for line in lines:
            with suppress(ValueError):
                yield json.loads(line)


def unique_log_path(folder: Path) -> Path:
    """Return a new path for one writer's JSON lines. The names in a folder sort by the time at which they were made."""
    return folder / f"{time.time_ns():x}-{uuid.uuid4().hex[:6]}.jsonl"


def append_lines(path: Path, values: list[Any], *, durable: bool = True) -> None:
    """Append values as JSON lines to a file that has no other writer. If that fails, none of them stays.

    If `durable`, it waits until they are on the disk.
    """
    content = "".join(json.dumps(value, allow_nan=False) + "\n" for value in values).encode()
    with explain_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab", buffering=0) as stream:
            size = stream.tell()
            try:
                while content:
                    content = content[stream.write(content) :]
                if durable:
                    os.fsync(stream.fileno())
            except BaseException:
                with suppress(OSError):
                    stream.truncate(size)
                raise
