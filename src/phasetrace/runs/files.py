"""Writes that leave either the old state or the new one, whenever the process dies or the disk fills."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from phasetrace.errors import DiskFullError, InputError, is_disk_full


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
    temporary = path.with_name(f".{uuid.uuid4().hex[:12]}.tmp")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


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
