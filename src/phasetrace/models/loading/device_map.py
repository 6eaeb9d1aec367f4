"""Place the blocks of a model that does not fit on one device: on other GPUs, in host memory, or on disk.

accelerate runs the offloaded model, but its `infer_auto_device_map` cannot plan it. That fills the devices in the order
of the modules, so the final norm and an untied LM head are the first to go to disk, whereas features and scores need
them on the main device. It also always fills the lowest-numbered GPU first, whichever is the main one.
"""

from collections import Counter
from dataclasses import dataclass
from itertools import chain
from typing import Any

import psutil
import torch

from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.console import byte_size, join_and, plural
from phasetrace.data.probes.probe_texts import PAPER_TEXTS
from phasetrace.errors import CheckpointError, InputError
from phasetrace.machine import launch_rank, local_rank_and_size, process_memory
from phasetrace.models.device_memory import free_bytes
from phasetrace.models.features.hidden_states import find_blocks
from phasetrace.stats.geometry.feature_samples import statistics_bytes

# On a CPU, larger batches lose more to page faults and cache misses than their larger products gain.
_BATCH_TOKENS = {"cpu": 1024, "mps": 8192, "cuda": 16_384}
# The largest KV cache for sampling, except on a GPU, where it takes what is free.
HOST_CACHE_BYTES = 2**31
# Memory for the tokenizer, the probe's ids, and the libraries' buffers.
OVERHEAD_BYTES = 300 * 10**6


def choose_device(name: str) -> torch.device:
    """Return the device that a `--device` option names, or raise `InputError` if this machine lacks it.

    `auto` is the first that exists of CUDA, MPS and the CPU. Under a launcher, `cuda` is the local rank's GPU.
    """
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, present in available.items() if present)
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"There is no device {name!r}. Choose auto, cpu, cuda, cuda:N or mps.") from None
    if not available.get(device.type) or (device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count()):
        raise InputError(f"The device {name} is not available here. Choose auto or cpu.")
    if name != "cuda":
        return device
    local = local_rank_and_size()
    return torch.device("cuda", local[0] % torch.cuda.device_count() if local else torch.cuda.current_device())


def usual_batch_tokens(device: torch.device) -> int:
    """Return the number of tokens in one forward pass on this kind of device, if the user sets none."""
    return _BATCH_TOKENS.get(device.type, _BATCH_TOKENS["cuda"])


@dataclass(frozen=True)
class ModelShape:
    """The sizes of a model that decide how much memory it needs.

    Attributes:
        blocks: The bytes of each transformer block, by its module's name.
        rest: The bytes of all other weights.
        width: The hidden size.
        inner_width: The largest dimension of a block's matrices, which is usually the MLP's.
        itemsize: The bytes of one number.
    """

    blocks: dict[str, int]
    rest: int
    width: int
    inner_width: int
    itemsize: int

    @classmethod
    def of(cls, model: Any) -> "ModelShape":
        """Measure a model, which may be on the meta device."""
        blocks = find_blocks(model)
        prefix = next((name for name, module in model.named_modules() if module is blocks), "")
        sizes = {f"{prefix}.{index}": _bytes_of(block) for index, block in enumerate(blocks or ())}
        matrices = [weight for weight in (blocks[0].parameters() if blocks else ()) if weight.ndim > 1]
        width = model.get_input_embeddings().weight.shape[1]
        inner = max((max(weight.shape[-2:]) for weight in matrices), default=4 * width)
        return cls(sizes, _bytes_of(model) - sum(sizes.values()), width, inner, model.dtype.itemsize)

    @property
    def weights(self) -> int:
        """The bytes of all the weights."""
        return self.rest + sum(self.blocks.values())

    def batch_bytes(self, tokens: int) -> int:
        """Estimate the bytes of activations in a forward pass, which holds a few copies of its hidden states."""
        return tokens * self.itemsize * (8 * self.width + 3 * self.inner_width)

    def pass_bytes(self, tokens: int, *, offloaded: bool) -> int:
        """Estimate the peak bytes of forward passes: two batches at once, or one and an offloaded block as it runs."""
        batch = self.batch_bytes(tokens)
        return batch + max([batch, *(self.blocks.values() if offloaded else ())])


@dataclass(frozen=True)
class Placement:
    """Where each block of a model goes.

    `devices` maps a block's name to a GPU's index, `cpu` or `disk`. It is empty if the whole model fits on the `main`
    device, which always holds the weights outside the blocks.
    """

    shape: ModelShape
    main: torch.device
    devices: dict[str, int | str]

    def bytes_on(self, device: int | str) -> int:
        """Return the bytes of weights on a GPU, given by its index, or on `cpu`, `mps` or `disk`."""
        main = _device_key(self.main)
        blocks = sum(size for name, size in self.shape.blocks.items() if self.devices.get(name, main) == device)
        return blocks + (self.shape.rest if device == main else 0)

    def device_map(self, model: Any) -> dict[str, Any]:
        """Return the `device_map` for transformers or accelerate, with every weight under exactly one entry."""
        main = _device_key(self.main)

        def entries(prefix: str, module: Any) -> dict[str, Any]:
            if prefix in self.devices or not any(name.startswith(f"{prefix}.") or not prefix for name in self.devices):
                return {prefix: self.devices.get(prefix, main)}
            tensors = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
            mapping = {f"{prefix}.{name}".lstrip("."): main for name, _ in tensors}
            for name, child in module.named_children():
                mapping |= entries(f"{prefix}.{name}".lstrip("."), child)
            return mapping

        return entries("", model)

    def __str__(self) -> str:
        words = {"cpu": "in memory", "disk": "read from disk at each pass"}
        counts = Counter(map(str, self.devices.values()))
        parts = [f"{count} {words.get(device, f'on GPU {device}')}" for device, count in counts.items()]
        return f"Of its {plural(len(self.devices), 'block')}: {join_and(parts, 20)}."


def placement_of(model: Any, options: LoadOptions) -> Placement:
    """Plan where a model's blocks go, from the memory that is free now. The model may be on the meta device."""
    main = choose_device(options.device)
    indices = [main.index] if main.type == "cuda" else []
    # Under torchrun or accelerate, the other GPUs belong to other ranks.
    if indices and options.device in ("auto", "cuda") and launch_rank() is None:
        indices += [index for index in range(torch.cuda.device_count()) if index != main.index]
    gpus = {index: free_bytes(torch.device("cuda", index)) for index in indices}
    return plan_placement(ModelShape.of(model), main, gpus, options)


def spare_memory(budget: int | None) -> int:
    """Return the bytes of host memory that this process may still take, within its total `budget` if it has one."""
    _, local_ranks = local_rank_and_size() or (0, 1)
    available = int(psutil.virtual_memory().available * 0.9 / local_ranks)
    return available if budget is None else min(available, budget - process_memory())


def plan_placement(shape: ModelShape, main: torch.device, gpus: dict[int, int], options: LoadOptions) -> Placement:
    """Assign the blocks in order to the GPUs, then to host memory, then to disk, leaving room for the work itself.

    `gpus` maps the index of each usable GPU to its free bytes, with the main one first.
    """
    statistics, spare = statistics_bytes(PAPER_TEXTS, shape.width), spare_memory(options.memory_bytes)
    tokens = options.batch_tokens or usual_batch_tokens(main)

    def room_for_weights(offloaded: bool) -> dict[int | str, int]:
        forward = shape.pass_bytes(tokens, offloaded=offloaded)
        host = spare - OVERHEAD_BYTES - (statistics if gpus else max(statistics, forward))
        return {**{index: free - forward for index, free in gpus.items()}, "cpu": host}

    can_offload = main.type in ("cpu", "cuda") and shape.blocks
    if not can_offload or shape.weights <= room_for_weights(offloaded=False)[_device_key(main)]:
        return Placement(shape, main, {})
    rooms = room_for_weights(offloaded=True)
    rooms[_device_key(main)] -= shape.rest
    if options.memory and rooms["cpu"] < 0:
        raise CheckpointError(
            f"Even with every block offloaded, it needs {byte_size(-rooms['cpu'])} more memory. "
            "Raise --memory, or try --dtype bfloat16 or a lower --batch-tokens."
        )
    placed: dict[str, int | str] = {}
    for device, room in rooms.items():
        for name, size in list(shape.blocks.items())[len(placed) :]:
            if (room := room - size) < 0:
                break
            placed[name] = device
    return Placement(shape, main, {name: placed.get(name, "disk") for name in shape.blocks})


def is_offloaded(model: Any) -> bool:
    """Return whether some of a module's weights are offloaded, and so are loaded only while they run."""
    return any(weight.is_meta for weight in model.parameters())


def _device_key(device: torch.device) -> int | str:
    """Return accelerate's name for a device: a GPU's index, or else its type."""
    return device.index if device.type == "cuda" else device.type


def _bytes_of(module: Any) -> int:
    return sum(weight.numel() * weight.element_size() for weight in module.parameters())
