"""Read the weights that a model computes with, a tensor at a time: adapters added in, and offloaded ones fetched."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from phasetrace.models.plain.adapter import PlainModel


class NamedWeight(NamedTuple):
    """One tensor of a model.

    Attributes:
        name: Its name in the model, as it would be without any adapter.
        block: The number of its block, counted from 1, or None if it is in none.
        kind: Its name within that block, such as `mlp.up_proj`; or else its whole name. `.weight` is left out.
        values: The tensor, which must not be changed.
        tied_to: The name under which the very same tensor has been given before, if any.
    """

    name: str
    block: int | None
    kind: str
    values: Tensor
    tied_to: str | None


def effective_weights(model: Any, blocks: nn.ModuleList | None) -> Iterator[NamedWeight]:
    """Yield each weight of a model."""
    numbers = {block: number for number, block in enumerate(blocks or (), 1)}
    first_names: dict[int, str] = {}

    def walk(module: Any, name: str, block: int | None, kind: str) -> Iterator[NamedWeight]:
        block, kind = (numbers[module], "") if module in numbers else (block, kind)
        module = _in_use(module)
        is_adapted = hasattr(module, "base_layer") and hasattr(module, "merge")
        plain = module.get_base_layer() if is_adapted else module
        own = dict(plain.named_parameters(recurse=False))
        for part, values in (_merged(module) if is_adapted else _fetched(plain, list(own))).items():
            first = name + part if is_adapted else first_names.setdefault(id(own[part]), name + part)
            tied_to = first if first != name + part else None
            yield NamedWeight(name + part, block, (kind + part).removesuffix(".weight"), values, tied_to)
        for part, child in plain.named_children():
            yield from walk(child, f"{name}{part}.", block, f"{kind}{part}.")

    inner: Any = model.module if isinstance(model, PlainModel) else model
    return walk(inner.get_base_model() if hasattr(inner, "get_base_model") else inner, "", None, "")


def _in_use(module: Any) -> Any:
    """Return the module that does the work of one of peft's or torch's wrappers, or any other module as it is."""
    if hasattr(module, "original_module") and hasattr(module, "modules_to_save"):
        active = [name for name in module.active_adapters if name in module.modules_to_save]
        return module.modules_to_save[active[0]] if active else module.original_module
    # Trainable tokens, a compiled block, and one whose activations are checkpointed.
    children = dict(module.named_children())
    inner = [
        children[name] for name in ("token_adapter", "_orig_mod", "_checkpoint_wrapped_module") if name in children
    ]
    return _in_use(inner[0]) if inner else module


def _fetched(module: nn.Module, names: list[str]) -> dict[str, Tensor]:
    with ExitStack() as stack:
        if any(module.get_parameter(name).is_meta for name in names):
            stack.enter_context(align_module_device(module))
        return {name: module.get_parameter(name).detach() for name in names}


def _merged(layer: Any) -> dict[str, Tensor]:
    """Return the weights of an adapted layer's base, with the adapter added in float32 or more."""
    base = layer.get_base_layer()
    weights = _fetched(base, [name for name, _ in base.named_parameters(recurse=False)])
    if layer.merged or not all(values.is_floating_point() for values in weights.values()):
        return weights
    dtype = torch.promote_types(next(iter(weights.values())).dtype, torch.float32)
    with torch.no_grad():
        # An offloaded layer cannot be copied, and can have only plain LoRA.
        if next(base.parameters()).is_meta:
            deltas = [layer.get_delta_weight(name) for name in layer.active_adapters if name in layer.lora_A]
            return weights | {"weight": sum(deltas, weights["weight"].to(dtype))}
        merged = copy.deepcopy(layer).to(dtype)
        # Fused experts have one wrapper around another, for each of their weights.
        while hasattr(merged, "base_layer"):
            merged.merge()
            merged = merged.base_layer
    return {name: weight.detach() for name, weight in merged.named_parameters(recurse=False)}
