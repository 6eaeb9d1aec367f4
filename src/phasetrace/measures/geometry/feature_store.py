"""Where a probe's feature matrices wait for their statistics: in memory, or in files that vanish when closed."""

import tempfile
from contextlib import ExitStack
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from phasetrace.checkpoints.file_digests import cache_folder
from phasetrace.models.features.hidden_states import FeatureSpec
from phasetrace.runs.storage.atomic_files import writing


class FeatureStore(ExitStack):
    def __init__(self, texts: int, *, on_disk: bool) -> None:
        super().__init__()
        self._texts, self._on_disk = texts, on_disk
        self._matrices: dict[FeatureSpec, NDArray[Any]] = {}
        self._files: dict[FeatureSpec, tuple[IO[bytes], np.dtype[Any]]] = {}

    def put(self, view: FeatureSpec, text: int, vector: NDArray[Any]) -> None:
        if not self._on_disk:
            if view not in self._matrices:
                self._matrices[view] = np.empty((self._texts, len(vector)), vector.dtype)
            self._matrices[view][text] = vector
            return
        # Not in the system's temporary folder, which is often memory itself.
        with writing(folder := cache_folder()):
            if view not in self._files:
                folder.mkdir(parents=True, exist_ok=True)
                self._files[view] = self.enter_context(tempfile.TemporaryFile(dir=folder)), vector.dtype  # noqa: SIM115
            stream = self._files[view][0]
            stream.seek(text * vector.nbytes)
            stream.write(vector.tobytes())
            stream.flush()

    def take(self, view: FeatureSpec) -> NDArray[Any]:
        if not self._on_disk:
            return self._matrices.pop(view)
        stream, dtype = self._files.pop(view)
        with stream:
            stream.seek(0)
            return np.fromfile(stream, dtype).reshape(self._texts, -1)
