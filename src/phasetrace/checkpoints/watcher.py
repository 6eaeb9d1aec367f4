"""Watch a folder that a trainer is saving into, and hold on to each checkpoint's files once they are whole."""

import os
import shutil
import threading
import time
import zipfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from safetensors import SafetensorError, safe_open

from phasetrace.checkpoints.file_digests import LocalFile
from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.model_files import ModelFiles, locate
from phasetrace.checkpoints.series import local_checkpoint, step_paths
from phasetrace.checkpoints.state_files import DCP_METADATA
from phasetrace.data.logs.trainer_state import TRAINER_STATE
from phasetrace.errors import CheckpointError, InputError, warn
from phasetrace.runs.lineage import PROGRESS_FILE
from phasetrace.runs.records import Checkpoint
from phasetrace.runs.storage.atomic_files import read_json
from phasetrace.runs.storage.manifest import is_run, read_manifest

_POLL_SECONDS = 0.1
# A checkpoint that nothing marks as finished counts as whole once its files have not changed for this long.
_QUIET_SECONDS = 3.0
# The name, size and time of each of a checkpoint's files.
_Listing = tuple[tuple[str, int, int], ...]


@dataclass(frozen=True)
class HeldCheckpoint:
    """A whole checkpoint. Its `files` are links or copies in `folder`, and so outlast the trainer's own."""

    checkpoint: Checkpoint
    files: ModelFiles
    folder: Path

    def release(self) -> None:
        """Delete the links or copies."""
        shutil.rmtree(self.folder, ignore_errors=True)


class Watcher:
    """A context manager that looks at `folder` from a thread of its own, so that it goes on while a model is measured.

    Args:
        folder: Where the trainer saves. It need not exist yet.
        scratch: The folder in which to hold files.
        options: The options that the checkpoints will be loaded with.
    """

    def __init__(self, folder: Path, scratch: Path, options: LoadOptions) -> None:
        self._folder, self._scratch, self._options = folder, scratch, options
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._ready: list[HeldCheckpoint] = []
        self._taken: dict[Path, _Listing] = {}
        self._pending: dict[Path, tuple[_Listing, float]] = {}
        self._reasons: dict[Path, str] = {}
        self._has_finished = self._has_markers = self._has_warned = False
        self._error: Exception | None = None

    def __enter__(self) -> Self:
        self._look()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()

    def take(self) -> tuple[list[HeldCheckpoint], bool]:
        """Return the checkpoints that have become whole since the last call, and whether the training has ended."""
        if self._error:
            raise self._error
        with self._lock:
            ready, self._ready = self._ready, []
            return ready, self._has_finished

    def unusable(self) -> dict[Path, str]:
        """Return why each checkpoint that has stopped changing, or has been deleted, could not be taken."""
        return dict(self._reasons)

    def _watch(self) -> None:
        pause = _POLL_SECONDS
        while not self._ended.wait(pause):
            began = time.thread_time()
            try:
                self._look()
            except Exception as error:
                self._error = error
                return
            # A folder of thousands of checkpoints is looked at less often.
            pause = max(_POLL_SECONDS, 20 * (time.thread_time() - began))

    def _look(self) -> None:
        # Read before the listing, so that the last checkpoint is in it.
        has_ended = is_run(self._folder) and read_manifest(self._folder)["status"] in ("finished", "incomplete")
        parent = self._folder / "checkpoints" if is_run(self._folder) else self._folder
        paths, found = step_paths(parent) if parent.is_dir() else [], []
        for path in paths:
            # The trainer may delete a checkpoint at any moment.
            with suppress(OSError):
                if self._taken.get(path) != (listing := _listing(path)) and (held := self._try_to_hold(path, listing)):
                    self._taken[path] = listing
                    self._reasons.pop(path, None)
                    found.append(held)
        for path in self._pending.keys() - set(paths) - self._taken.keys():
            self._reasons.setdefault(path, "It was deleted before it was seen whole.")
        has_ended = has_ended or bool(paths and paths[-1] in self._taken and _is_last_step(paths[-1]))
        with self._lock:
            self._ready += found
            self._has_finished = has_ended

    def _try_to_hold(self, path: Path, listing: _Listing) -> HeldCheckpoint | None:
        if path not in self._pending or self._pending[path][0] != listing:
            self._pending[path] = listing, time.monotonic()
        is_quiet = time.monotonic() - self._pending[path][1] >= _QUIET_SECONDS
        is_marked = any(_parses(path / name) for name in (TRAINER_STATE, PROGRESS_FILE)) or _ends_itself(path)
        self._has_markers |= is_marked and path.is_dir()
        # Where other checkpoints have a mark, one without is still being written, however long the trainer pauses.
        if not is_marked and (self._has_markers or not is_quiet):
            return None
        try:
            files = locate(checkpoint := local_checkpoint(path), self._options, needs_tokenizer=False)
            if cut := [
                file.name for file in files.files.values() if isinstance(file, LocalFile) and _is_cut(file.path)
            ]:
                raise CheckpointError(f"Its {cut[0]} is cut short.")
        except (CheckpointError, InputError) as error:
            if is_quiet:
                self._reasons[path] = str(error)
            return None
        held = self._hold(checkpoint, files, path)
        # A deletion that had begun would have left a part of it, which may look whole.
        if _listing(path) == listing:
            return held
        held.release()
        return None

    def _hold(self, checkpoint: Checkpoint, files: ModelFiles, path: Path) -> HeldCheckpoint:
        folder, root = self._scratch / f"{time.time_ns():x}", str(path.resolve())
        own = {
            name: file
            for name, file in files.files.items()
            if isinstance(file, LocalFile) and Path(file.location).is_relative_to(root)
        }
        folder.mkdir(parents=True)
        # Holding a file keeps its space from being freed, and a full disk would end the training.
        if shutil.disk_usage(folder).free < 3 * sum(size for _, size, _ in _listing(path)):
            if not self._has_warned:
                warn("The disk is nearly full, so checkpoints are not held. One that is deleted too soon is missed.")
            self._has_warned, own = True, {}
        links = {}
        for index, (name, file) in enumerate(own.items()):
            try:
                os.link(file.path.resolve(), link := folder / f"{index}{file.path.suffix}")
            except OSError:
                # Another file system.
                shutil.copyfile(file.path, link)
            links[name] = LocalFile(link, file.name, is_link=True)
        return HeldCheckpoint(checkpoint, replace(files, files=files.files | links), folder)


def _listing(path: Path) -> _Listing:
    files = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
    return tuple((str(file), (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files)


def _parses(path: Path) -> bool:
    with suppress(InputError):
        return path.is_file() and isinstance(read_json(path), dict)
    return False


def _ends_itself(path: Path) -> bool:
    """Return whether a checkpoint has the last thing that its format writes: a zip's index, or DCP's metadata."""
    if path.is_dir():
        return (path / DCP_METADATA).is_file() and not (path / "config.json").exists()
    return path.suffix != ".safetensors" and zipfile.is_zipfile(path)


def _is_cut(path: Path) -> bool:
    if path.suffix == ".json":
        with suppress(InputError):
            read_json(path)
            return False
        return True
    if path.suffix == ".safetensors":
        with suppress(SafetensorError), safe_open(path, "np"):
            return False
        return True
    with path.open("rb") as stream:
        start = stream.read(4)
    return (start == b"PK\x03\x04" and not zipfile.is_zipfile(path)) or (not start and path.suffix in (".pt", ".bin"))


def _is_last_step(path: Path) -> bool:
    with suppress(InputError, KeyError, TypeError):
        state = read_json(path / TRAINER_STATE)
        return bool(0 < state["max_steps"] <= state["global_step"])
    return False
