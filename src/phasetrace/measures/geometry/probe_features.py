"""A probe's features under several views, within the memory that there is, and pooled over a team's processes."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from numpy.typing import NDArray

from phasetrace.distributed import process_group
from phasetrace.machine import cores, launched_here
from phasetrace.measures.geometry.feature_store import FeatureStore
from phasetrace.models.device_memory import free_bytes, sent_to
from phasetrace.models.features.hidden_states import FeatureSpec
from phasetrace.models.lm import LM
from phasetrace.models.loading.device_map import ModelShape, is_offloaded
from phasetrace.stats.geometry.arrays import Array
from phasetrace.stats.geometry.samples import (
    GROUPS,
    FeatureSample,
    RowSample,
    TokenSample,
    statistics_bytes,
    token_sample_bytes,
)
from phasetrace.stats.geometry.threads import blas

# Each view with the way to its sample, which only a team's first process has. The sample lasts until the next.
Samples = Iterator[tuple[FeatureSpec, Callable[[], FeatureSample]]]


@dataclass(frozen=True)
class FeatureMemory:
    """`spare` is the memory beside the model's weights, of which forward passes take `passing`."""

    texts: int
    width: int
    views: int
    pooling: str
    spare: int
    passing: int

    @property
    def _view_bytes(self) -> int:
        return token_sample_bytes(self.texts, self.width) if self.pooling == "tokens" else 4 * self.texts * self.width

    @property
    def _working(self) -> int:
        return max(self.passing, statistics_bytes(self.width if self.pooling == "tokens" else self.texts, self.width))

    @property
    def held(self) -> int:
        """The views in memory at a time. With one vector a text, that is all of them, or none but the one in use."""
        fitting = max(0, self.spare - self._working) // self._view_bytes
        if self.pooling == "tokens":
            return min(self.views, max(1, fitting))
        return self.views if fitting >= self.views - 1 else 0

    @property
    def memory(self) -> int:
        return self._working + max(0, self.held - (self.pooling != "tokens")) * self._view_bytes

    @property
    def scratch(self) -> int:
        return 0 if self.held else self.views * self._view_bytes


def for_statistics(lm: LM, matrix: NDArray[Any]) -> Array:
    """The matrix on the model's GPU, if its statistics fit there."""
    fits = statistics_bytes(*matrix.shape) <= _free_on_device(lm)
    return sent_to(lm.model.device, matrix) if fits else matrix


def _free_on_device(lm: LM) -> int:
    """MPS has no float64, so only CUDA has room for statistics."""
    return int(0.9 * free_bytes(lm.model.device)) if lm.model.device.type == "cuda" else 0


def _passing(lm: LM) -> int:
    return ModelShape.of(lm.model).pass_bytes(lm.extractor.budget, offloaded=is_offloaded(lm.model))


def host_threads() -> AbstractContextManager[Any]:
    """torchrun leaves each process one thread. While its team waits, the first takes the cores of them all."""
    if not (here := launched_here()) or os.environ.get("OMP_NUM_THREADS") != "1" or not process_group().is_main:
        return nullcontext()
    limits: AbstractContextManager[Any] = blas().limit(
        limits=max(1, cores() * min(process_group().world_size, here[1]) // here[1])
    )
    return limits


def row_samples(lm: LM, ids: list[list[int]], views: list[FeatureSpec], room: FeatureMemory) -> Samples:
    """From one pass over the texts."""
    processes = process_group()
    with FeatureStore(len(ids), on_disk=not room.held) as store:
        for index, found in processes.gather_stream("features", lm.extract_features(ids, views, room.pooling)):
            for view, vector in found.items() if processes.is_main else ():
                store.put(view, index, vector)
        for view in views:
            yield view, partial(lambda view: RowSample(for_statistics(lm, store.take(view))), view)


def token_samples(lm: LM, ids: list[list[int]], views: list[FeatureSpec], room: FeatureMemory) -> Samples:
    """Covariances grow with every text and so cannot wait on disk: the texts are read again for further views."""
    processes = process_group()
    there = replace(
        room, spare=min(processes.all_gather("free on the device", _free_on_device(lm))), passing=_passing(lm)
    )
    on_device = there.memory <= there.spare
    held = (there if on_device else room).held
    for start in range(0, len(views), held):
        chosen = views[start : start + held]
        samples: dict[FeatureSpec, TokenSample] = {}
        processes.on_every_process(
            "features",
            partial(_accumulate, samples, lm, ids, lm.extract_features(ids, chosen, "tokens", on_device=on_device)),
        )
        for view in chosen:
            if processes.world_size > 1:
                _merge(samples.get(view), min(len(ids), GROUPS) + 1)
            yield view, partial(samples.pop, view)


def _accumulate(samples: dict[FeatureSpec, TokenSample], lm: LM, ids: list[list[int]], own: Iterator[Any]) -> None:
    def again(view: FeatureSpec, texts: Sequence[int]) -> Iterator[NDArray[Any]]:
        return (found[view] for _, found in lm.extract_features([ids[at] for at in texts], [view], "tokens"))

    for index, found in own:
        for view, vectors in found.items():
            if view not in samples:
                samples[view] = TokenSample(len(ids), vectors.shape[1], partial(again, view))
            samples[view].add(index, vectors)


def _merge(own: TokenSample | None, pieces: int) -> None:
    """Into the first process's. Another has none if there are fewer texts than processes."""
    processes = process_group()
    parts = own.parts() if own and not processes.is_main else iter(())
    for at in range(pieces):
        for part in processes.all_gather("covariances", next(parts, None)):
            if own and processes.is_main and part is not None:
                own.merge(at, part)
