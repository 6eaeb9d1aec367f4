"""Hub files held on disk for as long as a checkpoint needs them."""

import shutil
import tempfile
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from phasetrace.checkpoints import hub
from phasetrace.checkpoints.file_digests import HubFile, LocalFile, StoredFile, cache_folder
from phasetrace.checkpoints.model_files import ModelFiles
from phasetrace.console import byte_size
from phasetrace.errors import CheckpointError, DiskFullError
from phasetrace.runs.storage.atomic_files import writing

_PREFIX = "phasetrace-download-"
_SECONDS_TO_LOCK = 1.0


class Downloads:
    """Files go to a private folder, so that deleting them cannot touch what the user's cache held already.

    With `keep`, they go to that cache and stay.
    """

    def __init__(self, parent: Path | None = None, *, keep: bool = False) -> None:
        self._parent = (parent or cache_folder()).absolute()
        self._folder = self._parent / f"{_PREFIX}{uuid.uuid4().hex[:12]}"
        self._keep = keep
        self._owner = FileLock(self._folder.with_suffix(".lock"), thread_local=False)
        self._paths: dict[str, Path] = {}
        self._users: Counter[str] = Counter()
        self._guard = threading.Lock()
        self._closed = False

    def __enter__(self) -> "Downloads":
        for lock_file in self._parent.glob(f"{_PREFIX}*.lock"):
            with suppress(Timeout, OSError):
                # Its owner may have made the file and be about to lock it. The folder comes only after that.
                if (
                    not lock_file.with_suffix("").exists()
                    and time.time() - lock_file.stat().st_mtime < _SECONDS_TO_LOCK
                ):
                    continue
                # A lock that can be taken belonged to a process that was killed.
                with FileLock(lock_file, timeout=0):
                    shutil.rmtree(lock_file.with_suffix(""), ignore_errors=True)
                    lock_file.unlink()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        if self._owner.is_locked:
            shutil.rmtree(self._folder, ignore_errors=True)
            # A download that is still running may write again; the lock file lets the next sweep find that.
            if not +self._users:
                Path(self._owner.lock_file).unlink(missing_ok=True)
            self._owner.release()

    def reserve(self, files: ModelFiles) -> None:
        """Keep these files, once fetched, until `release`."""
        with self._guard:
            self._users.update(file.digest for file in files.hub_files())

    def release(self, files: ModelFiles) -> None:
        with self._guard:
            for file in files.hub_files():
                self._users[file.digest] -= 1
                if not self._users[file.digest]:
                    self._paths.pop(file.digest, None)
                    shutil.rmtree(self._folder / file.digest, ignore_errors=True)

    def fetch(self, files: ModelFiles) -> None:
        for file in files.hub_files():
            if self._closed:
                raise CheckpointError("The sweep has ended.")
            # The user's cache needs an entry under every revision, even for content that it has.
            if self._keep or file.digest not in self._paths:
                self._paths[file.digest] = hub.cached_path(file) or self._download(file)

    def paths(self, files: ModelFiles) -> dict[str, Path]:
        """Where the fetched files are, by digest."""
        return {file.digest: self._paths[file.digest] for file in files.hub_files()}

    @contextmanager
    def borrowing(self, files: ModelFiles, paths: Mapping[str, Path]) -> Iterator[None]:
        """Use the copies that another process holds meanwhile, as far as this machine can see them."""
        self.reserve(files)
        self._paths.update({digest: path for digest, path in paths.items() if path.is_file()})
        try:
            yield
        finally:
            self.release(files)

    @contextmanager
    def staged(self, files: ModelFiles) -> Iterator[Path]:
        """A folder of links to just the chosen files, so that transformers cannot pick others."""
        with ExitStack() as stack:
            folder = stack.enter_context(self.scratch(Path(tempfile.gettempdir())))
            with writing(folder.parent):
                folder.mkdir(mode=0o700)
                for name, file in files.files.items():
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    _link(self._path(file).resolve(), folder / name)
            yield folder

    @contextmanager
    def scratch(self, parent: Path | None = None) -> Iterator[Path]:
        """The name of a folder that is cleared as downloads are, even after a kill. By default it is beside them."""
        with Downloads(parent or self._parent) as own:
            with writing(own._parent):
                own._parent.mkdir(parents=True, exist_ok=True)
                own._owner.acquire()
            yield own._folder

    def _path(self, file: StoredFile) -> Path:
        return file.path if isinstance(file, LocalFile) else self._paths[file.digest]

    def _download(self, file: HubFile) -> Path:
        with writing(self._parent):
            self._parent.mkdir(parents=True, exist_ok=True)
            if self._keep:
                return hub.download(file)
            if (free := shutil.disk_usage(self._parent).free) < file.size:
                raise DiskFullError(
                    f"The disk is full: {file.name} needs {byte_size(file.size)}, and {self._parent} has "
                    f"{byte_size(free)}. Everything finished is kept: free some space, or give --download-dir."
                )
            if not self._owner.is_locked:
                self._owner.acquire()
            return hub.download(file, self._folder / file.digest)


def _link(target: Path, link: Path) -> None:
    try:
        link.symlink_to(target)
    except OSError:
        # Windows allows symbolic links only in developer mode.
        shutil.copyfile(target, link)
