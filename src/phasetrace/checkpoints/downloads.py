"""Download a checkpoint's files from the hub, and delete them when no checkpoint needs them any more."""

import shutil
import tempfile
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from phasetrace.checkpoints import hub
from phasetrace.checkpoints.file_digests import HubFile, LocalFile, cache_folder
from phasetrace.checkpoints.model_files import ModelFiles
from phasetrace.console import byte_size
from phasetrace.errors import CheckpointError, DiskFullError
from phasetrace.runs.storage.atomic_files import explain_write_errors

_PREFIX = "phasetrace-download-"
_SECONDS_TO_LOCK = 1.0


class Downloads:
    """A context manager that downloads hub files to a temporary folder, and deletes that folder on exit.

    The folder is made in `parent`, apart from the user's Hugging Face cache, so that deleting it cannot touch what that
    cache held already. With `keep`, files go to that cache and stay. Entering also deletes the folders that killed
    processes left behind.
    """

    def __init__(self, parent: Path | None = None, *, keep: bool = False) -> None:
        self._parent = (parent or cache_folder()).absolute()
        self._folder = self._parent / f"{_PREFIX}{uuid.uuid4().hex[:12]}"
        self._keep = keep
        self._folder_lock = FileLock(self._folder.with_suffix(".lock"), thread_local=False)
        self._paths: dict[str, Path] = {}
        self._reservations: Counter[str] = Counter()
        self._thread_lock = threading.Lock()
        self._closed = False

    def __enter__(self) -> "Downloads":
        for lock_file in self._parent.glob(f"{_PREFIX}*.lock"):
            folder = lock_file.with_suffix("")
            with suppress(Timeout, OSError):
                # Its owner may have made the file and be about to lock it. The folder comes only after that.
                if not folder.exists() and time.time() - lock_file.stat().st_mtime < _SECONDS_TO_LOCK:
                    continue
                # A lock that can be taken belonged to a process that was killed.
                with FileLock(lock_file, timeout=0):
                    shutil.rmtree(folder, ignore_errors=True)
                    lock_file.unlink()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        if self._folder_lock.is_locked:
            shutil.rmtree(self._folder, ignore_errors=True)
            # A download that is still running may write again; the lock file lets the next sweep find that.
            if not any(self._reservations.values()):
                Path(self._folder_lock.lock_file).unlink(missing_ok=True)
            self._folder_lock.release()

    def reserve(self, files: ModelFiles) -> None:
        """Mark these files as needed, so that they stay on disk from `fetch` until `release`."""
        with self._thread_lock:
            self._reservations.update(file.digest for file in files.hub_files())

    def release(self, files: ModelFiles) -> None:
        """Undo one `reserve`, and delete the downloaded files that nothing else has reserved."""
        with self._thread_lock:
            for file in files.hub_files():
                self._reservations[file.digest] -= 1
                if not self._reservations[file.digest]:
                    self._paths.pop(file.digest, None)
                    shutil.rmtree(self._folder / file.digest, ignore_errors=True)

    def fetch(self, files: ModelFiles) -> None:
        """Download those of the files that are on the hub, unless they are on disk already."""
        for file in files.hub_files():
            if self._closed:
                raise CheckpointError("The sweep has ended.")
            # The user's cache needs an entry under every revision, even for content that it has.
            if self._keep or file.digest not in self._paths:
                self._paths[file.digest] = hub.cached_path(file) or self._download(file)

    def paths(self, files: ModelFiles) -> dict[str, Path]:
        """Return the path on disk of each fetched hub file, by its digest."""
        return {file.digest: self._paths[file.digest] for file in files.hub_files()}

    @contextmanager
    def borrow(self, files: ModelFiles, paths: Mapping[str, Path]) -> Iterator[None]:
        """Inside the block, use the files that another process has downloaded to `paths`, if they exist here."""
        self.reserve(files)
        self._paths.update({digest: path for digest, path in paths.items() if path.is_file()})
        try:
            yield
        finally:
            self.release(files)

    @contextmanager
    def linked_folder(self, files: ModelFiles) -> Iterator[Path]:
        """Yield a temporary folder of links to just these files, so that transformers cannot load any others."""
        with self.scratch(Path(tempfile.gettempdir())) as folder:
            with explain_write_errors(folder.parent):
                folder.mkdir(mode=0o700)
                for name, file in files.files.items():
                    path = file.path if isinstance(file, LocalFile) else self._paths[file.digest]
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    _link(path.resolve(), folder / name)
            yield folder

    @contextmanager
    def scratch(self, parent: Path | None = None) -> Iterator[Path]:
        """Yield the path for a temporary folder in `parent`, or else beside the downloads. The caller makes it.

        It is deleted on exit, or by a later process if this one is killed.
        """
        with Downloads(parent or self._parent) as temporary:
            with explain_write_errors(temporary._parent):
                temporary._parent.mkdir(parents=True, exist_ok=True)
                temporary._folder_lock.acquire()
            yield temporary._folder

    def _download(self, file: HubFile) -> Path:
        with explain_write_errors(self._parent):
            self._parent.mkdir(parents=True, exist_ok=True)
            if self._keep:
                return hub.download(file)
            if (free := shutil.disk_usage(self._parent).free) < file.size:
                raise DiskFullError(
                    f"The disk is full: {file.name} needs {byte_size(file.size)}, and {self._parent} has "
                    f"{byte_size(free)}. Everything finished is kept: free some space, or give --download-dir."
                )
            if not self._folder_lock.is_locked:
                self._folder_lock.acquire()
            return hub.download(file, self._folder / file.digest)


def _link(target: Path, link: Path) -> None:
    try:
        link.symlink_to(target)
    except OSError:
        # Windows allows symbolic links only in developer mode.
        shutil.copyfile(target, link)
