"""Running the forward passes that measures have requested, and holding the features in memory or in temporary files."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from phasetrace.checkpoints.file_digests import cache_folder
from phasetrace.distributed import process_group
from phasetrace.measures.base import Features
from phasetrace.measures.feature_request import FeatureRequest
from phasetrace.models.features.hidden_states import FeatureSpec
from phasetrace.models.lm import LM
from phasetrace.runs.storage.atomic_files import explain_write_errors
from phasetrace.stats.geometry.feature_samples import statistics_bytes, token_sample_bytes


@dataclass(frozen=True)
class FeatureMemory:
    """How many layers' features fit in memory at once, and what they then take.

    Attributes:
        rows: The number of texts, or of tokens if a matrix with one row a token is kept.
        width: The model's hidden size.
        layers: The number of layers, each of which counts again for every shorter cut of the texts.
        as_covariances: Whether a layer is kept as the covariances of its tokens, and not as a matrix.
        spare_bytes: The memory that is free beside the model's weights.
        forward_bytes: How much of that the forward passes take.
    """

    rows: int
    width: int
    layers: int
    as_covariances: bool
    spare_bytes: int
    forward_bytes: int

    @classmethod
    def on_host(cls, lm: LM, rows: int, layers: int, *, as_covariances: bool) -> "FeatureMemory":
        """Return the budget in main memory, which all processes agree on."""
        width = lm.model.get_input_embeddings().weight.shape[1]
        spare_bytes = min(process_group().all_gather("free memory", lm.free_host_memory()))
        return cls(rows, width, layers, as_covariances, spare_bytes, lm.forward_bytes())

    @property
    def _layer_bytes(self) -> int:
        return token_sample_bytes(self.rows, self.width) if self.as_covariances else 4 * self.rows * self.width

    @property
    def _working_bytes(self) -> int:
        return max(self.forward_bytes, statistics_bytes(self.width if self.as_covariances else self.rows, self.width))

    @property
    def layers_in_memory(self) -> int:
        """The layers held at a time. Matrices are either all held, or all on disk but for the one in use."""
        fitting = max(0, self.spare_bytes - self._working_bytes) // self._layer_bytes
        if self.as_covariances:
            return min(self.layers, max(1, fitting))
        return self.layers if fitting >= self.layers - 1 else 0

    @property
    def memory_bytes(self) -> int:
        """The most memory in use at once."""
        # The working memory of a matrix's statistics includes that matrix.
        waiting = self.layers_in_memory if self.as_covariances else max(0, self.layers_in_memory - 1)
        return self._working_bytes + waiting * self._layer_bytes

    @property
    def scratch_bytes(self) -> int:
        """The size of the temporary files."""
        return 0 if self.layers_in_memory else self.layers * self._layer_bytes


class FeatureStore:
    """Runs one forward pass over some texts, and holds a matrix for each of `specs`.

    All processes take part in the pass, and only the main one keeps the matrices.
    """

    def __init__(self, lm: LM, token_ids: list[list[int]], specs: list[FeatureSpec], pooling: str) -> None:
        self.specs, processes = set(specs), process_group()
        # Each text's first row, and last the number of rows.
        self._starts = np.cumsum([0, *(len(ids) if pooling == "tokens" else 1 for ids in token_ids)]).tolist()
        self._on_disk = not FeatureMemory.on_host(
            lm, self._starts[-1], len(specs), as_covariances=False
        ).layers_in_memory
        self._matrices: dict[FeatureSpec, NDArray[Any]] = {}
        self._files: dict[FeatureSpec, tuple[IO[bytes], np.dtype[Any]]] = {}
        for index, features in processes.gather_stream("features", lm.extract_features(token_ids, specs, pooling)):
            for spec, rows in features.items() if processes.is_main else ():
                self._write(spec, self._starts[index], np.atleast_2d(rows))

    def _write(self, spec: FeatureSpec, start: int, rows: NDArray[Any]) -> None:
        if not self._on_disk:
            if spec not in self._matrices:
                self._matrices[spec] = np.empty((self._starts[-1], rows.shape[1]), rows.dtype)
            self._matrices[spec][start : start + len(rows)] = rows
            return
        # Not in the system's temporary folder, which is often memory itself.
        with explain_write_errors(folder := cache_folder()):
            if spec not in self._files:
                folder.mkdir(parents=True, exist_ok=True)
                self._files[spec] = tempfile.TemporaryFile(dir=folder), rows.dtype  # noqa: SIM115
                weakref.finalize(self, self._files[spec][0].close)
            file = self._files[spec][0]
            file.seek(start * rows[0].nbytes)
            file.write(rows.tobytes())
            file.flush()

    def read(self, spec: FeatureSpec, order: NDArray[Any] | None) -> NDArray[Any]:
        """Return one matrix. Given an `order` of the texts, it is a copy, which a measure is free to change."""
        if self._on_disk:
            file, dtype = self._files[spec]
            file.seek(0)
            matrix = np.fromfile(file, dtype).reshape(self._starts[-1], -1)
        else:
            matrix = self._matrices[spec]
        if order is None:
            return matrix
        return np.concatenate([matrix[self._starts[index] : self._starts[index + 1]] for index in order])


@dataclass(eq=False)
class StoredFeatures(Mapping[str, NDArray[Any]]):
    """Some of a store's matrices by name. Each is read when it is asked for, since all may not fit in memory."""

    store: FeatureStore
    specs: Mapping[str, FeatureSpec]
    order: NDArray[Any] | None = None

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.store.read(self.specs[name], self.order)

    def __iter__(self) -> Iterator[str]:
        return iter(self.specs)

    def __len__(self) -> int:
        return len(self.specs)


class SharedFeatures:
    """One model's features for the `requests` of several measures, from as few forward passes as can serve them."""

    def __init__(self, lm: LM, requests: Iterable[FeatureRequest | None] = ()) -> None:
        self._lm, self._pending = lm, [request for request in requests if request]
        self._stores: dict[object, FeatureStore] = {}

    def get(self, request: FeatureRequest) -> Features:
        """Return a request's features. A pass that it needs also reads the layers of the pending requests."""
        lm = self._lm
        key, specs = request.pass_key(lm), request.specs(lm)
        if key not in self._stores or not self._stores[key].specs.issuperset(specs.values()):
            sharing = {other: other.specs(lm) for other in [request, *self._pending] if other.pass_key(lm) == key}
            all_specs = list(dict.fromkeys(spec for named in sharing.values() for spec in named.values()))
            # The ids of a request that cuts its texts shorter also hold where those cuts fall.
            widest = max(sharing, key=lambda other: any(spec.cut for spec in sharing[other].values()))
            self._stores[key] = FeatureStore(lm, widest.token_ids(lm), all_specs, request.pooling)
        return StoredFeatures(self._stores[key], specs, request.positions)

    def release(self, request: FeatureRequest) -> None:
        """Note that a request has been served, and free the features that no pending request needs."""
        self._pending = [other for other in self._pending if other is not request]
        needed = {other.pass_key(self._lm) for other in self._pending}
        self._stores = {key: store for key, store in self._stores.items() if key in needed}
