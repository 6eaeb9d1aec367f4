"""Where a model's blocks go when it does not fit on one device: other GPUs, the machine's memory, and its own files."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import psutil
import torch

from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.console import byte_size, counted, listed
from phasetrace.data.probes import PAPER_TEXTS
from phasetrace.errors import CheckpointError
from phasetrace.machine import launched_here, own_memory
from phasetrace.models.device_memory import free_bytes
from phasetrace.models.features.hidden_states import find_blocks
from phasetrace.stats.geometry.samples import statistics_bytes

# On a CPU, larger batches lose more to page faults and cache misses than their larger products gain.
_BATCH_TOKENS = {"cpu": 1024, "mps": 8192, "cuda": 16_384}
# The most that sampling keeps of keys and values, except on a GPU, where it takes what is free.
HOST_CACHE_BYTES = 2**31
# The tokenizer, the probe's ids, and the libraries' buffers.
OVERHEAD_BYTES = 300 * 10**6


def usual_batch_tokens(device: torch.device) -> int:
    return _BATCH_TOKENS.get(device.type, _BATCH_TOKENS["cuda"])


@dataclass(frozen=True)
class ModelShape:
    """A model's sizes in bytes. `blocks` are by name, and `rest` is every other weight."""

    blocks: dict[str, int]
    rest: int
    width: int
    inner_width: int
    itemsize: int

    @classmethod
    def of(cls, model: Any) -> "ModelShape":
        blocks = find_blocks(model)
        prefix = next((name for name, module in model.named_modules() if module is blocks), "")
        sizes = {f"{prefix}.{at}": _bytes_of(block) for at, block in enumerate(blocks or ())}
        matrices = [weight for weight in (blocks[0].parameters() if blocks else ()) if weight.ndim > 1]
        width = model.get_input_embeddings().weight.shape[1]
        inner = max((max(weight.shape[-2:]) for weight in matrices), default=4 * width)
        return cls(sizes, _bytes_of(model) - sum(sizes.values()), width, inner, model.dtype.itemsize)

    @property
    def weights(self) -> int:
        return self.rest + sum(self.blocks.values())

    def batch_bytes(self, tokens: int) -> int:
        """A forward pass holds a few copies of its states."""
        return tokens * self.itemsize * (8 * self.width + 3 * self.inner_width)

    def pass_bytes(self, tokens: int, *, offloaded: bool) -> int:
        """Two batches at a time; or one, and the block that has its turn."""
        batch = self.batch_bytes(tokens)
        return batch + max([batch, *(self.blocks.values() if offloaded else ())])


@dataclass(frozen=True)
class Placement:
    """`devices` maps each block to a GPU's number, `cpu` or `disk`. It is empty if all are on the main device."""

    shape: ModelShape
    main: torch.device
    devices: dict[str, int | str]

    def bytes_on(self, place: int | str) -> int:
        is_main = place == _place_of(self.main)
        if not self.devices:
            return self.shape.weights * is_main
        return self.shape.rest * is_main + sum(
            self.shape.blocks[name] for name, at in self.devices.items() if at == place
        )

    def device_map(self, model: Any) -> dict[str, Any]:
        """accelerate wants every weight under exactly one name."""
        main = _place_of(self.main)

        def entries(prefix: str, module: Any) -> dict[str, Any]:
            if prefix in self.devices or not any(name.startswith(f"{prefix}.") or not prefix for name in self.devices):
                return {prefix: self.devices.get(prefix, main)}
            own = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
            found = {f"{prefix}.{name}".lstrip("."): main for name, _ in own}
            for name, child in module.named_children():
                found |= entries(f"{prefix}.{name}".lstrip("."), child)
            return found

        return entries("", model)

    def __str__(self) -> str:
        places = list(self.devices.values())
        words = {"cpu": "in memory", "disk": "read from disk at each pass"}
        parts = [f"{places.count(one)} {words.get(str(one), f'on GPU {one}')}" for one in dict.fromkeys(places)]
        return f"Of its {counted(len(places), 'block')}: {listed(parts, 20)}."


def free_on_gpus(main: torch.device, *, spread: bool) -> dict[int, int]:
    """The main one first."""
    if main.type != "cuda":
        return {}
    others = [at for at in range(torch.cuda.device_count()) if at != main.index] * spread
    return {at: free_bytes(torch.device("cuda", at)) for at in [main.index, *others]}


def spare_memory(budget: int | None) -> int:
    """What this process may still take of the machine's memory."""
    _, sharing = launched_here() or (0, 1)
    available = int(psutil.virtual_memory().available * 0.9 / sharing)
    return available if budget is None else min(available, budget - own_memory())


def place(shape: ModelShape, main: torch.device, gpus: dict[int, int], options: LoadOptions) -> Placement:
    """`gpus` has the free bytes of each. Blocks fill those in turn, and then the machine's memory."""
    statistics, spare = statistics_bytes(PAPER_TEXTS, shape.width), spare_memory(options.memory_bytes)
    tokens = options.batch_tokens or usual_batch_tokens(main)

    def rooms_beside(passing: int) -> dict[int | str, int]:
        own = spare - OVERHEAD_BYTES - (statistics if gpus else max(statistics, passing))
        return {**{at: free - passing for at, free in gpus.items()}, "cpu": own}

    whole, offloaded = (shape.pass_bytes(tokens, offloaded=one) for one in (False, True))
    if main.type not in ("cpu", "cuda") or not shape.blocks or shape.weights <= rooms_beside(whole)[_place_of(main)]:
        return Placement(shape, main, {})
    rooms = rooms_beside(offloaded)
    rooms[_place_of(main)] -= shape.rest
    if options.memory and (lacking := -rooms["cpu"]) > 0:
        raise CheckpointError(
            f"Even with every block offloaded, it needs {byte_size(lacking)} more memory. "
            "Raise --memory, or try --dtype bfloat16 or a lower --batch-tokens."
        )
    return Placement(shape, main, _filled(shape.blocks, list(rooms.items())))


def _filled(blocks: dict[str, int], rooms: Sequence[tuple[int | str, int]]) -> dict[str, int | str]:
    found: dict[str, int | str] = {}
    for where, room in rooms:
        for name, size in list(blocks.items())[len(found) :]:
            if (room := room - size) < 0:
                break
            found[name] = where
    return {name: found.get(name, "disk") for name in blocks}


def is_offloaded(model: Any) -> bool:
    return any(weight.is_meta for weight in model.parameters())


def _place_of(device: torch.device) -> int | str:
    return device.index if device.type == "cuda" else device.type


def _bytes_of(module: Any) -> int:
    return sum(weight.numel() * weight.element_size() for weight in module.parameters())
