"""Writes that leave either the old state or the new one, whenever the process dies or the disk fills."""

import json
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import platformdirs

from phasetrace.errors import DiskFullError, InputError, is_disk_full
from phasetrace.machine import hold_lock


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into a message."""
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
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A stream whose content becomes `path` once it is whole."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file.")
    with writing(path), ExitStack() as cleanup:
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


def clear_leftovers(*folders: Path) -> None:
    """Delete what `replacing` left in these folders when its process was killed. One that is in use is locked."""
    for path in (path for folder in folders for path in folder.glob(f".{'[0-9a-f]' * 12}.tmp")):
        with suppress(OSError):
            if sys.platform == "win32":
                path.unlink()
                continue
            with path.open("rb+") as stream:
                if hold_lock(stream, wait=False):
                    path.unlink()


def user_cache() -> Path:
    """For what outlasts a command that has no run. Deleting it loses no result."""
    return Path(os.environ.get("PHASETRACE_CACHE") or platformdirs.user_cache_path("phasetrace"))


def write_file(path: Path, content: bytes) -> None:
    with replacing(path) as stream:
        stream.write(content)


def write_json(path: Path, value: Any) -> None:
    write_file(path, (json.dumps(value, indent=1, allow_nan=False) + "\n").encode())


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged or unreadable: {getattr(error, 'strerror', None) or error}.") from None


def append_lines(path: Path, values: list[Any]) -> None:
    """Append to a file that has no other writer."""
    content = "".join(json.dumps(value, allow_nan=False) + "\n" for value in values).encode()
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab", buffering=0) as stream:
            size = stream.tell()
            try:
                while content:
                    content = content[stream.write(content) :]
                os.fsync(stream.fileno())
            except BaseException:
                with suppress(OSError):
                    stream.truncate(size)
                raise
