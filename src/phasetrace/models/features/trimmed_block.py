"""Run the deepest block only at the positions whose features are read.

This intercepts torch's own functions, so it suits any architecture.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class TrimmedBlock(TorchFunctionMode):
    """Makes the deepest block compute only `positions`, of shape (rows, positions a row). The others hold zeros.

    Attention is the one step of a block that mixes positions. Keys and values are needed everywhere; the queries, and
    all that follows attention, only where features are read.
    """

    def __init__(self, block: nn.Module, positions: Tensor, length: int) -> None:
        super().__init__()
        self._positions = positions
        self._rows = torch.arange(len(positions), device=positions.device)[:, None]
        self._shape = (len(positions), length)
        self._queries = [weight for name, weight in block.named_parameters() if name.endswith("q_proj.weight")]
        self._attended = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention and not self._attended:
            self._attended = True
            return self._attention(*args, **kwargs)
        if func is functional.softmax:
            self._attended = True
        elif func is functional.linear and args[0].shape[:-1] == self._shape:
            if self._attended or any(args[1] is weight for weight in self._queries):
                return self._widen(func(self._narrow(args[0]), *args[1:], **kwargs))
        elif func is torch.addmm and self._attended and len(args[1]) == self._shape[0] * self._shape[1]:
            # GPT-2's Conv1D, on a flattened batch.
            narrow = self._narrow(args[1].unflatten(0, self._shape))
            result = func(args[0], narrow.flatten(0, 1), args[2], **kwargs)
            return self._widen(result.unflatten(0, narrow.shape[:2])).flatten(0, 1)
        return func(*args, **kwargs)

    def _narrow(self, tensor: Tensor) -> Tensor:
        return tensor[self._rows, self._positions]

    def _widen(self, tensor: Tensor) -> Tensor:
        wide = tensor.new_zeros(*self._shape, *tensor.shape[2:])
        wide[self._rows, self._positions] = tensor
        return wide

    def _attention(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any
    ) -> Tensor:
        if options.pop("is_causal", False):
            attn_mask = (torch.arange(key.shape[2], device=key.device) <= self._positions[..., None])[:, None]
        elif attn_mask is not None:
            full = attn_mask.expand(self._shape[0], -1, self._shape[1], -1)
            attn_mask = self._narrow(full.transpose(1, 2)).transpose(1, 2)
        query = self._narrow(query.transpose(1, 2)).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(query, key, value, attn_mask, **options)
        return self._widen(attended.transpose(1, 2)).transpose(1, 2)
