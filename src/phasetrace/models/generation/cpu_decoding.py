"""What makes one decoding step quick on a CPU, where its products have only a few rows."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from phasetrace.models.modes import replaced_forwards

# Below this many multiplications in a row's pass times the rows, threads wait for each other longer than they work.
_TOO_LITTLE_TO_SHARE = 10_000_000
_LARGE_WEIGHT = 100_000


class CpuSteps:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._weights = sum(weight.numel() for weight in model.parameters())
        self._large = [one for one in model.modules() if type(one) is nn.Linear and one.weight.numel() >= _LARGE_WEIGHT]

    @contextmanager
    def tuned(self, rows: int) -> Iterator[None]:
        """For a model in evaluation mode, with no gradients."""
        if self._model.device.type != "cpu":
            yield
            return
        forwards: dict[nn.Module, Any] = {}
        if not torch.is_autocast_enabled("cpu") and _has_onednn():
            # A forward that someone else has replaced may move weights, or quantise them.
            plain = [one for one in self._large if one.weight.dtype == torch.float32 and "forward" not in vars(one)]
            forwards = {one: partial(_linear, one) for one in plain}
        threads = torch.get_num_threads()
        torch.set_num_threads(1 if rows * self._weights < _TOO_LITTLE_TO_SHARE else threads)
        try:
            with replaced_forwards(forwards):
                yield
        finally:
            torch.set_num_threads(threads)


def _linear(layer: nn.Linear, states: Tensor) -> Tensor:
    """MKL repacks the whole weight for every product, which for a few rows takes a third of the time."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise(states, layer.weight, layer.bias, "none", [], "")
    return product


@cache
def _has_onednn() -> bool:
    """The operator is not public, so it is tried once against the usual one."""
    with suppress(Exception), torch.random.fork_rng([]), torch.no_grad():
        layer, states = nn.Linear(16, 8), torch.randn(3, 1, 16)
        return torch.backends.mkl.is_available() and torch.allclose(_linear(layer, states), layer(states), atol=1e-5)
    return False
