"""Decide what an output may overwrite: the same command's earlier output, or with `force` any unprotected file."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Literal

from phasetrace.data.formats.file_kinds import output_kind
from phasetrace.errors import InputError, PhasetraceError
from phasetrace.folder_kinds import refuse_protected_path
from phasetrace.runs.records import digest
from phasetrace.runs.run import Run
from phasetrace.runs.storage.atomic_files import atomic_write, remove_temporary_files, user_cache, write_file
from phasetrace.runs.storage.manifest import read_manifest
from phasetrace.runs.storage.rollouts import read_stored_rollouts
from phasetrace.runs.storage.scores import read_imported

PathLike = str | os.PathLike[str]
Kind = Literal["rows", "verdicts", "page", "chart", "problems", "problem forecasts", "plotted data", "table"]


class OutputFile:
    """A file that a user asked for. The constructor refuses a wrong path, so make one before doing the work.

    Args:
        path: Where to write.
        kind: What is written. An unedited earlier output of the same kind may be replaced.
        inputs: The command's input files, which are never replaced.
        force: Whether to replace other files too. The parts of runs, models and indexes stay protected.
    """

    def __init__(self, path: PathLike, kind: Kind, *, inputs: Iterable[PathLike] = (), force: bool = False) -> None:
        self.path, self._kind, self._force = Path(path).expanduser(), kind, force
        self._inputs = [Path(source).expanduser() for source in inputs]
        self._check()

    @contextmanager
    def open_for_writing(self) -> Iterator[IO[bytes]]:
        """Yield a binary stream whose content replaces the file once it is complete."""
        # Write through a symbolic link, as a shell would.
        real = Path(os.path.realpath(self.path))
        remove_temporary_files(real.parent)
        with atomic_write(real) as stream:
            yield stream
            # Something else may have taken the name while the work was done.
            self._check()
        with suppress(PhasetraceError):
            write_file(self._record_path, self._description().encode())

    def write(self, content: bytes) -> Path:
        """Write the whole file, and return its path."""
        with self.open_for_writing() as stream:
            stream.write(content)
        return self.path

    def _check(self) -> None:
        """Raise an `InputError` if the path may not be written."""
        path = self.path
        if path.is_symlink() and not os.path.exists(path):  # noqa: PTH110 - it does not raise on a loop of links
            raise InputError(f"{path} is a broken link. Name another file.")
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file.")
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is a device or a pipe. Name a file.")
        if path.exists() and any(source.is_file() and path.samefile(source) for source in self._inputs):
            raise InputError(f"{path} is an input, and is never written over. Name another file.")
        refuse_protected_path(path)
        if path.exists() and not (self._force or self._is_earlier_output()):
            raise InputError(
                f"{path} exists, and is not as this command left it. Name another file, or replace it with --force."
            )

    def _is_earlier_output(self) -> bool:
        """Return whether the file is an unedited output of this kind.

        The digest that was recorded in the user's cache decides. If there is none, the file's beginning does.
        """
        with suppress(OSError):
            return self._record_path.read_text() == self._description()
        with suppress(InputError):
            return not self.path.stat().st_size or output_kind(self.path, unchanged=True) == self._kind
        return False

    @property
    def _record_path(self) -> Path:
        return user_cache() / "outputs" / digest(os.path.realpath(self.path))

    def _description(self) -> str:
        with self.path.open("rb") as stream:
            return f"{self._kind} {hashlib.file_digest(stream, 'sha256').hexdigest()}"


def input_files_of(run: Run) -> list[Path]:
    """Return the existing files from which a run's probes, training data, logs and rollouts were read."""
    manifest = read_manifest(run)
    objective = (manifest.get("training") or {}).get("objective") or {}
    paths = [Path(stored["source"]) for stored in [*manifest["inputs"].values(), objective] if stored.get("source")]
    paths += {Path(imported.source) for imported in read_imported(run)}
    paths += [Path(name) for rollouts in read_stored_rollouts(run) for name in rollouts.files]
    return [path for path in paths if os.path.isfile(path)]  # noqa: PTH113 - it takes any text without raising
