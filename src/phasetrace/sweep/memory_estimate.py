"""Estimating the memory and scratch space that a sweep will take, from its models' configs alone."""

import re
from collections.abc import Sequence
from dataclasses import replace

from phasetrace.checkpoints.downloads import Downloads
from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.model_files import ModelFiles
from phasetrace.errors import CheckpointError, warn
from phasetrace.machine import process_memory
from phasetrace.measures.base import EstimatesMemory, Measure, SavesReference, requested_reference
from phasetrace.models.loading import device_map, loader
from phasetrace.sweep.plan import Plan

_ARCHITECTURE_FILES = re.compile(r"model/(config\.json|.*\.py)")


def with_memory_estimate(plan: Plan, measures: Sequence[Measure], options: LoadOptions) -> Plan:
    """Return the plan with the needs of its largest pending model, or as it is if no config can be read."""
    models = [item.files for item in plan.items if item.pending and item.files and not item.files.source]
    estimates = []
    for files in {model.files["model/config.json"].digest: model for model in models}.values():
        config = ModelFiles({path: file for path, file in files.files.items() if _ARCHITECTURE_FILES.fullmatch(path)})
        try:
            with Downloads() as downloads, downloads.borrow(config, {}):
                downloads.fetch(config)
                with downloads.linked_folder(config) as folder:
                    placement = device_map.placement_of(loader.empty_model(folder / "model", options), options)
        except CheckpointError as error:
            warn(f"A model's memory cannot be estimated. {error}")
        else:
            estimates.append(_estimate(plan, placement, measures, options))
    return max(estimates, key=lambda estimate: (estimate.memory_bytes or 0) + (estimate.gpu_bytes or 0), default=plan)


def _estimate(plan: Plan, placement: device_map.Placement, measures: Sequence[Measure], options: LoadOptions) -> Plan:
    shape, on_gpu = placement.shape, placement.main.type == "cuda"
    # A reference is taken to be as large as the checkpoint. It stays in memory, unless its measure saves it.
    copies = 1 + len({requested_reference(each) for each in measures if not isinstance(each, SavesReference)} - {None})
    saved = sum(1 + (requested_reference(each) == "previous") for each in measures if isinstance(each, SavesReference))
    host_weights = copies * (placement.bytes_on("cpu") + placement.bytes_on("mps"))
    gpu_weights = copies * (shape.weights - placement.bytes_on("disk")) - host_weights
    spare = device_map.spare_memory(options.memory_bytes) - device_map.OVERHEAD_BYTES - host_weights
    batch_tokens = options.batch_tokens or device_map.usual_batch_tokens(placement.main)
    forward = shape.pass_bytes(batch_tokens, offloaded=bool(placement.devices))
    estimating = [measure for measure in measures if isinstance(measure, EstimatesMemory)]
    host_forward = 0 if on_gpu else forward
    if not on_gpu and len(estimating) < len(measures):
        host_forward += min(device_map.HOST_CACHE_BYTES, max(0, spare - forward))
    needs = [measure.estimate_memory(shape.width, len(shape.blocks), spare, host_forward) for measure in estimating]
    working, scratch = (max(sizes) for sizes in zip((host_forward, 0), *needs, strict=True))
    return replace(
        plan,
        memory_bytes=process_memory() + device_map.OVERHEAD_BYTES + host_weights + working,
        gpu_bytes=gpu_weights + forward if on_gpu else 0,
        scratch_bytes=scratch + saved * shape.weights,
        placement=str(placement) if placement.devices else "",
    )
