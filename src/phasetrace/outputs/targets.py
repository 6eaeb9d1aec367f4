"""What an output may replace: its command's own earlier output, or with `force` a file that nothing here needs."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Literal

from phasetrace.data.formats.detection import own_output
from phasetrace.errors import InputError, PhasetraceError
from phasetrace.folder_kinds import refuse_parts
from phasetrace.runs.records import digest
from phasetrace.runs.run import Run, read_manifest
from phasetrace.runs.storage.atomic_files import clear_leftovers, replacing, user_cache, write_file

PathLike = str | os.PathLike[str]
Kind = Literal["rows", "verdicts", "page", "chart", "problems"]


class Target:
    """A file to write. Making one refuses a wrong place, so it is made before the work is done."""

    def __init__(self, path: PathLike, kind: Kind, *, inputs: Iterable[PathLike] = (), force: bool = False) -> None:
        self.path, self._kind, self._force = Path(path).expanduser(), kind, force
        self._inputs = [Path(one).expanduser() for one in inputs]
        self._check()

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        # Through a link, as a shell would.
        real = Path(os.path.realpath(self.path))
        clear_leftovers(real.parent)
        with replacing(real) as stream:
            yield stream
            # Something else may have taken the name while the work was done.
            self._check()
        with suppress(PhasetraceError):
            write_file(self._record, self._description().encode())

    def write(self, content: bytes) -> Path:
        with self.writing() as stream:
            stream.write(content)
        return self.path

    def _check(self) -> None:
        path = self.path
        if path.is_symlink() and not os.path.exists(path):  # noqa: PTH110 - it does not raise on a loop of links
            raise InputError(f"{path} is a broken link. Name another file.")
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file.")
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is a device or a pipe. Name a file.")
        if path.exists() and any(one.is_file() and path.samefile(one) for one in self._inputs):
            raise InputError(f"{path} is an input, and is never written over. Name another file.")
        refuse_parts(path)
        if path.exists() and not (self._force or self._is_own()):
            raise InputError(
                f"{path} exists, and is not as this command left it. Name another file, or replace it with --force."
            )

    def _is_own(self) -> bool:
        """By the record of what was written there, which also shows an edit. With none, by how the file begins."""
        with suppress(OSError):
            return self._record.read_text() == self._description()
        try:
            return not self.path.stat().st_size or own_output(self.path, unchanged=True) == self._kind
        except InputError:
            return False

    @property
    def _record(self) -> Path:
        return user_cache() / "outputs" / digest(os.path.realpath(self.path))

    def _description(self) -> str:
        with self.path.open("rb") as stream:
            return f"{self._kind} {hashlib.file_digest(stream, 'sha256').hexdigest()}"


def sources_of(run: Run) -> list[Path]:
    """The files that a run names as those of its probes and its training data."""
    content = read_manifest(run)
    objective = (content.get("training") or {}).get("objective") or {}
    named = [Path(one["source"]) for one in [*content["inputs"].values(), objective] if one.get("source")]
    return [path for path in named if os.path.isfile(path)]  # noqa: PTH113 - it takes any text without raising
