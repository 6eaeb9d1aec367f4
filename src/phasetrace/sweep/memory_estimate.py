"""The memory and scratch space that a sweep will take, from its models' configs alone."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from phasetrace.checkpoints.downloads import Downloads
from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.model_files import ModelFiles
from phasetrace.errors import CheckpointError, warn
from phasetrace.machine import own_memory
from phasetrace.measures.base import Measure
from phasetrace.models.loading import loader
from phasetrace.models.loading.device_map import (
    HOST_CACHE_BYTES,
    OVERHEAD_BYTES,
    Placement,
    spare_memory,
    usual_batch_tokens,
)

_DESCRIBES = re.compile(r"model/(config\.json|.*\.py)")


@dataclass(frozen=True)
class Footprint:
    memory_bytes: int
    gpu_bytes: int
    scratch_bytes: int
    placement: str


def footprint_of(models: Sequence[ModelFiles], measures: Sequence[Measure], options: LoadOptions) -> Footprint | None:
    """That of the largest model. None if no config can be read."""
    found = []
    for files in {one.files["model/config.json"].digest: one for one in models}.values():
        config = ModelFiles({path: file for path, file in files.files.items() if _DESCRIBES.fullmatch(path)})
        try:
            with Downloads() as downloads:
                downloads.reserve(config)
                downloads.fetch(config)
                with downloads.staged(config) as folder:
                    placement = loader.placement_of(loader.skeleton(folder / "model", options), options)
                downloads.release(config)
        except CheckpointError as error:
            warn(f"A model's memory cannot be estimated. {error}")
        else:
            found.append(_footprint(placement, measures, options))
    return max(found, key=lambda one: one.memory_bytes + one.gpu_bytes, default=None)


def _footprint(placement: Placement, measures: Sequence[Any], options: LoadOptions) -> Footprint:
    shape, on_gpu = placement.shape, placement.main.type == "cuda"
    weights = placement.bytes_on("cpu") + placement.bytes_on("mps")
    spare = spare_memory(options.memory_bytes) - OVERHEAD_BYTES - weights
    tokens = options.batch_tokens or usual_batch_tokens(placement.main)
    passing = shape.pass_bytes(tokens, offloaded=bool(placement.devices))
    if not on_gpu and any(not hasattr(one, "_footprint") for one in measures):
        passing += min(HOST_CACHE_BYTES, max(0, spare - passing))
    needs = [one._footprint(shape, spare, 0 if on_gpu else passing) for one in measures if hasattr(one, "_footprint")]
    working, scratch = (max(sizes) for sizes in zip((0 if on_gpu else passing, 0), *needs, strict=True))
    on_gpus = shape.weights - weights - placement.bytes_on("disk") + passing if on_gpu else 0
    told = str(placement) if placement.devices else ""
    return Footprint(own_memory() + OVERHEAD_BYTES + weights + working, on_gpus, scratch, told)
