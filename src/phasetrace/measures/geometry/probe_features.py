"""Turning a probe's features into the samples that the statistics take, on the GPU where they fit."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from numpy.typing import NDArray

from phasetrace.distributed import process_group
from phasetrace.machine import cores, local_rank_and_size
from phasetrace.measures.base import Features
from phasetrace.measures.feature_store import FeatureMemory
from phasetrace.models.device_memory import free_bytes, to_device
from phasetrace.models.features.hidden_states import FeatureSpec
from phasetrace.models.lm import LM
from phasetrace.models.loading.device_map import ModelShape, is_offloaded
from phasetrace.stats.arrays import Array
from phasetrace.stats.geometry.feature_samples import GROUPS, FeatureSample, RowSample, TokenSample, statistics_bytes
from phasetrace.stats.geometry.threads import blas

# Each variant's name, with a function that makes its sample. Only the main process may call that, and only before it
# asks for the next variant.
Samples = Iterator[tuple[str, Callable[[], FeatureSample]]]


def to_statistics_device(lm: LM, matrix: NDArray[Any]) -> Array:
    """Return the matrix on the model's GPU if its statistics fit there, and otherwise as it is."""
    fits = statistics_bytes(*matrix.shape) <= _free_on_device(lm)
    return to_device(lm.model.device, matrix) if fits else matrix


def _free_on_device(lm: LM) -> int:
    # MPS has no float64, so only CUDA can do the statistics.
    return int(0.9 * free_bytes(lm.model.device)) if lm.model.device.type == "cuda" else 0


def borrow_idle_cores() -> AbstractContextManager[Any]:
    """Let the main process use the cores of those that wait for it. torchrun leaves each process one thread."""
    local, processes = local_rank_and_size(), process_group()
    if not local or os.environ.get("OMP_NUM_THREADS") != "1" or not processes.is_main:
        return nullcontext()
    threads = max(1, cores() * min(processes.world_size, local[1]) // local[1])
    limits: AbstractContextManager[Any] = blas().limit(limits=threads)
    return limits


def row_samples(lm: LM, features: Features) -> Samples:
    """Yield a sample for each matrix with one row a text."""
    for name in features:
        yield name, partial(lambda name: RowSample(to_statistics_device(lm, features[name])), name)


def token_samples(lm: LM, token_ids: list[list[int]], specs: Mapping[str, FeatureSpec]) -> Samples:
    """Yield a sample of every token's features for each of `specs`, kept as covariances.

    Every text adds to those, so they cannot wait on disk. If not all fit in memory, the texts are read several times.
    """
    processes, names = process_group(), list(specs)
    on_host = FeatureMemory.on_host(lm, len(token_ids), len(specs), as_covariances=True)
    on_gpu = replace(
        on_host,
        spare_bytes=min(processes.all_gather("free on the device", _free_on_device(lm))),
        forward_bytes=ModelShape.of(lm.model).pass_bytes(lm.extractor.budget, offloaded=is_offloaded(lm.model)),
    )
    on_device = on_gpu.memory_bytes <= on_gpu.spare_bytes
    at_once = (on_gpu if on_device else on_host).layers_in_memory
    samples: dict[FeatureSpec, TokenSample] = {}

    def read_again(spec: FeatureSpec, indices: Sequence[int]) -> Iterator[NDArray[Any]]:
        chosen = [token_ids[index] for index in indices]
        return (features[spec] for _, features in lm.extract_features(chosen, [spec], "tokens"))

    def accumulate(extracted: Iterator[tuple[int, dict[FeatureSpec, Any]]]) -> None:
        for index, features in extracted:
            for spec, vectors in features.items():
                if spec not in samples:
                    samples[spec] = TokenSample(len(token_ids), vectors.shape[1], partial(read_again, spec))
                samples[spec].add(index, vectors)

    for start in range(0, len(names), at_once):
        group = {name: specs[name] for name in names[start : start + at_once]}
        samples.clear()
        extracted = lm.extract_features(token_ids, list(group.values()), "tokens", on_device=on_device)
        processes.on_every_process("features", partial(accumulate, extracted))
        for name, spec in group.items():
            if processes.world_size > 1:
                _merge_into_main(samples.get(spec), min(len(token_ids), GROUPS) + 1)
            yield name, partial(samples.pop, spec)


def _merge_into_main(sample: TokenSample | None, part_count: int) -> None:
    """Add every process's sample to that of the main one. With fewer texts than processes, some have no sample."""
    processes = process_group()
    parts = sample.parts() if sample and not processes.is_main else iter(())
    for index in range(part_count):
        for part in processes.all_gather("covariances", next(parts, None)):
            if sample and processes.is_main and part is not None:
                sample.merge(index, part)
