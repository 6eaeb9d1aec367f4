"""Describe one file of a model, on this disk or on the hub, with a digest of its content."""

import hashlib
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from huggingface_hub import constants

from phasetrace.errors import PhasetraceError
from phasetrace.runs.records import digest
from phasetrace.runs.storage.atomic_files import write_file

_WORTH_REMEMBERING = 64 * 2**20
# A file this fresh could change again without its timestamps moving.
_SETTLED_NS = 2 * 10**9


@dataclass(frozen=True)
class HubFile:
    """A file in a hub repository, as the hub's metadata describes it.

    `digest` is the hub's SHA-256 for a large file, and git's blob id for a small one. `commit` is what the branch or
    tag `revision` pointed to when the files were listed.
    """

    name: str
    size: int
    digest: str
    repo: str
    commit: str
    revision: str | None

    @property
    def location(self) -> str:
        """A string that is equal for two records of the same file."""
        return f"{self.repo}@{self.commit}/{self.name}"


class LocalFile:
    """A file on this disk. `name` is its path within the model's folder.

    With `is_link`, it is a hard link, whose time of last change also moves when the file's other name is deleted.
    """

    def __init__(self, path: Path, name: str, *, is_link: bool = False) -> None:
        self.path, self.name, self._compared = path, name, 3 if is_link else 4
        self.size = path.stat().st_size
        self._metadata = _metadata(path)

    @property
    def location(self) -> str:
        """A string that is equal for two records of the same file."""
        return str(self.path.parent.resolve() / self.path.name)

    def has_changed(self) -> bool:
        """Return whether the file was changed or deleted since this object was made."""
        return not self.path.exists() or _metadata(self.path)[: self._compared] != self._metadata[: self._compared]

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the content. For a large file it is cached on disk until the file's metadata changes."""
        if self.size < _WORTH_REMEMBERING or time.time_ns() - self._metadata[-1] < _SETTLED_NS:
            return sha256_of(self.path)
        cache_file = cache_folder() / "digests" / digest([os.path.realpath(self.path), *self._metadata])
        with suppress(OSError):
            return cache_file.read_text()
        checksum = sha256_of(self.path)
        with suppress(PhasetraceError):
            write_file(cache_file, checksum.encode())
        return checksum


StoredFile = HubFile | LocalFile


def cache_folder() -> Path:
    """Return the folder for downloads and cached digests, which is `$HF_HOME/phasetrace`.

    Users have already put `HF_HOME` on a disk with room.
    """
    return Path(constants.HF_HOME) / "phasetrace"


def sha256_of(path: Path) -> str:
    """Return the SHA-256 of a file's content, in hexadecimal."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _metadata(path: Path) -> tuple[int, ...]:
    # ctime moves even when a copy preserves mtime.
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
