"""Find a module's token embeddings, blocks and context length, from one trial pass."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from phasetrace.errors import InputError
from phasetrace.models.context_length import CONTEXT_NAMES

_SETTINGS = ("config", "cfg", "args", "model_args", "params", "hparams")
_CONTEXT_NAMES = (*CONTEXT_NAMES, "block_size", "sequence_len")


def logits_in(output: Any) -> Tensor:
    """Return the logits in what a model returned: a tensor, or a tuple or record that has them first or by name."""
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if named is None and is_dataclass(output):
        output = vars(output)
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple | list) else [output]
    for part in (named, *parts):
        if isinstance(part, Tensor) and part.ndim > 1:
            return part
    raise InputError(f"The model must return logits, or a tuple or record that starts with them; not {output!r:.60}.")


def named_part(module: nn.Module, part: str | nn.Module, role: str) -> nn.Module:
    """Return the submodule that a user has given as the `head` or the `blocks`, by itself or by its dotted name."""
    if isinstance(part, nn.Module):
        return part
    # torch.compile and DDP each put the model one level down.
    modules: dict[str, nn.Module] = {
        name: inner for name, inner in module.named_modules() if f".{name}".endswith(f".{part}")
    }
    if not modules:
        raise InputError(f"The model has no module {part!r} to be its {role}.")
    return modules[min(modules, key=len)]


@dataclass
class Calls:
    """What a module's parts did in one pass over the token ids `ids`.

    Attributes:
        shapes: The shape of each output of each part that ran, in the order in which they first finished.
        embeddings: The tables in which the ids were looked up, and `positions` those in which their positions were.
    """

    ids: Tensor
    shapes: dict[nn.Module, list[tuple[int, ...]]] = field(default_factory=dict)
    embeddings: list[nn.Embedding] = field(default_factory=list)
    positions: list[nn.Embedding] = field(default_factory=list)

    @contextmanager
    def recording(self, module: nn.Module) -> Iterator[None]:
        """Record the calls of a module's parts, for the length of a `with` block."""
        with ExitStack() as hooks:
            for part in module.modules():
                hooks.enter_context(part.register_forward_hook(self._record))
            yield

    def _record(self, part: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        first = output[0] if isinstance(output, tuple | list) and output else output
        self.shapes.setdefault(part, []).append(tuple(getattr(first, "shape", ())))
        if isinstance(part, nn.Embedding) and args:
            looked_up = args[0].flatten().tolist()
            if looked_up == self.ids.flatten().tolist():
                self.embeddings.append(part)
            elif looked_up[: self.ids.shape[1]] == list(range(self.ids.shape[1])):
                self.positions.append(part)

    def are_blocks(self, parts: list[nn.Module]) -> bool:
        """Return whether these ran once each and in order, and each gave one vector a token, all of one width."""
        shapes = [self.shapes.get(part, []) for part in parts]
        is_alike = bool(parts) and len(shapes[0]) == 1 and all(shape == shapes[0] for shape in shapes)
        in_order = [part for part in self.shapes if part in parts] == parts
        return is_alike and in_order and len(shapes[0][0]) == 3 and shapes[0][0][:2] == self.ids.shape

    def find_blocks(self, module: nn.Module) -> list[nn.Module]:
        """Return the members of the largest list of modules that act as blocks, or none if there is no such list."""
        kinds = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
        lists = [list(part.children()) for part in module.modules() if isinstance(part, kinds)]
        # A norm or a dropout at either end of a Sequential is no block.
        lists = [[part for part in parts if _is_block(part)] for parts in lists]
        return max(filter(self.are_blocks, lists), key=_size, default=[])

    def context_length(self, module: nn.Module, blocks: list[nn.Module]) -> int | None:
        """Return the least limit that a table of positions, or the settings of a module around the blocks, gives."""
        around = [part for part in module.modules() if part is module or (blocks and blocks[0] in set(part.modules()))]
        owners = [part for part in around if part not in blocks]
        holders = [*owners, *(vars(owner).get(name) for owner in owners for name in _SETTINGS)]
        declared = (_setting(holder, name) for holder in holders for name in _CONTEXT_NAMES)
        lengths = [*declared, *(table.num_embeddings for table in self.positions)]
        return min((length for length in lengths if type(length) is int and length > 0), default=None)


def _setting(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)


def _is_block(part: nn.Module) -> bool:
    return not isinstance(part, nn.Embedding | nn.Linear) and any(weight.ndim > 1 for weight in part.parameters())


def _size(parts: list[nn.Module]) -> int:
    return sum(weight.numel() for part in parts for weight in part.parameters())


def gives_logits(output: Tensor, logits: Tensor) -> bool:
    """Return whether the logits are this output, though perhaps scaled, capped, masked or cut to fewer tokens."""
    size = logits.shape[-1]
    if output.shape[-1] < size or output.numel() // output.shape[-1] < logits.numel() // size:
        return False
    raw, final = output.reshape(-1, output.shape[-1])[-1, :size].float(), logits.reshape(-1, size)[-1].float()
    ordered = final[raw.argsort()]
    ordered = ordered[ordered > -1e4]
    return len(ordered) > 1 and bool((torch.diff(ordered) >= -1e-6).all())
