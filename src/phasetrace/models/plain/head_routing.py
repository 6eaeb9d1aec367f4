"""Find the output head of any module in its calls to torch, so that it need not be a module of its own.

Many models multiply by their embedding matrix in place of a head, and some apply the head to the last position alone.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Product = Callable[[Tensor], Tensor]

_PRODUCTS = (functional.linear, torch.matmul, torch.mm, Tensor.matmul, Tensor.__matmul__, Tensor.mm)


class HeadPlace(NamedTuple):
    """Where the head is among the calls of one forward pass.

    Attributes:
        weight_shape: The shape of the matrix that it multiplies by.
        product: How many products with a matrix of that shape come before it.
        narrowing: If the model drops all positions but the last, how many such indexings come before that one.
    """

    weight_shape: tuple[int, ...] | None = None
    product: int | None = None
    narrowing: int | None = None


class HeadRouter(TorchFunctionMode):
    """Hands the head's product in one forward pass to `on_head`, and keeps all positions on the way to it.

    Args:
        shape: That of the token ids.
        place: Where the head is. With the default, the pass is only recorded.
        on_head: Takes the head's input and its product, and returns the head's output.

    Attributes:
        products: For each product with a matrix, the matrix's shape, and its output if the pass is recorded.
        narrowings: How many indexings have kept only the last position.
    """

    def __init__(self, shape: torch.Size, place: HeadPlace, on_head: Callable[[Tensor, Product], Tensor]) -> None:
        super().__init__()
        self._shape, self._place, self._on_head = shape, place, on_head
        self.products: list[tuple[tuple[int, ...], Tensor]] = []
        self.narrowings = self._alike = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.einsum and len(args) == 3:
            func, args = partial(torch.einsum, args[0]), args[1:]
        is_product = (func in _PRODUCTS or isinstance(func, partial)) and len(args) > 1 and args[1].ndim == 2
        if is_product and tuple(args[1].shape) == self._place.weight_shape:
            self._alike += 1
            if self._alike - 1 == self._place.product:
                rest, product = args[1:], torch.matmul if func in (torch.mm, Tensor.mm) else func
                return self._on_head(args[0], lambda states: product(states, *rest, **kwargs))
        result = func(*args, **kwargs)
        if is_product and self._place == HeadPlace():
            self.products.append((tuple(args[1].shape), result))
        if func is Tensor.__getitem__ and self._keeps_last_position(args[0], args[1], result):
            self.narrowings += 1
            if self.narrowings - 1 == self._place.narrowing:
                return args[0]
        return result

    def _keeps_last_position(self, states: Tensor, index: Any, result: Tensor) -> bool:
        # A trimmed block picks its positions with tensors.
        if not isinstance(index, tuple) or any(isinstance(part, Tensor) for part in index):
            return False
        rows, length = self._shape
        is_whole = length > 1 and states.ndim == 3 and states.shape[:2] == self._shape and states.is_floating_point()
        return is_whole and result.shape in ((rows, 1, states.shape[2]), (rows, states.shape[2]))
