"""One file of a model, on this disk or on the hub, and the digest of its content."""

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
    name: str
    size: int
    digest: str
    repo: str
    commit: str
    revision: str | None

    @property
    def place(self) -> str:
        return f"{self.repo}@{self.commit}/{self.name}"


class LocalFile:
    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name
        self.size = path.stat().st_size
        self._stamp = _stamp(path)

    @property
    def place(self) -> str:
        return str(self.path.parent.resolve() / self.path.name)

    def changed(self) -> bool:
        return not self.path.exists() or _stamp(self.path) != self._stamp

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the whole content, remembered for large files until their metadata changes."""
        if self.size < _WORTH_REMEMBERING or time.time_ns() - self._stamp[-1] < _SETTLED_NS:
            return sha256_of(self.path)
        memo = cache_folder() / "digests" / digest([os.path.realpath(self.path), *self._stamp])
        with suppress(OSError):
            return memo.read_text()
        found = sha256_of(self.path)
        with suppress(PhasetraceError):
            write_file(memo, found.encode())
        return found


StoredFile = HubFile | LocalFile


def cache_folder() -> Path:
    """Beside the hub's cache, which users have already put on a disk with room."""
    return Path(constants.HF_HOME) / "phasetrace"


def sha256_of(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _stamp(path: Path) -> tuple[int, ...]:
    # ctime moves even when a copy preserves mtime.
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
