"""Speed up decoding steps on a CPU, where each matrix product has only a few rows."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from phasetrace.models.private_apis import onednn_linear
from phasetrace.models.temporary_modes import patch_forwards

# With fewer multiplications than this in a step, threads wait for each other longer than they work.
_MIN_WORK_FOR_THREADS = 10_000_000
_MIN_WEIGHTS_FOR_ONEDNN = 100_000


@contextmanager
def tuned_for_cpu(model: Any, rows: int) -> Iterator[None]:
    """Decode a batch of `rows` on one thread if its steps are small, and run large linear layers with oneDNN.

    MKL repacks the whole weight for every product, which for a few rows takes a third of the time. The model must be
    in evaluation mode, with gradients off. On other devices than a CPU, nothing changes.
    """
    on_cpu, threads, forwards = model.device.type == "cpu", torch.get_num_threads(), {}
    if on_cpu and not torch.is_autocast_enabled("cpu") and _has_onednn():
        forwards = {layer: partial(onednn_linear, layer) for layer in model.modules() if _suits_onednn(layer)}
    is_small = on_cpu and rows * sum(weight.numel() for weight in model.parameters()) < _MIN_WORK_FOR_THREADS
    torch.set_num_threads(1 if is_small else threads)
    try:
        with patch_forwards(forwards):
            yield
    finally:
        torch.set_num_threads(threads)


def _suits_onednn(layer: Any) -> bool:
    # A forward that someone else has replaced may move weights, or quantise them.
    is_plain = type(layer) is nn.Linear and "forward" not in vars(layer)
    return is_plain and layer.weight.dtype == torch.float32 and layer.weight.numel() >= _MIN_WEIGHTS_FOR_ONEDNN


@cache
def _has_onednn() -> bool:
    """Return whether oneDNN's operator, which is not public, works here and gives the usual result."""
    with suppress(Exception), torch.random.fork_rng([]), torch.no_grad():
        layer, states = nn.Linear(16, 8), torch.randn(3, 1, 16)
        is_right = torch.allclose(onednn_linear(layer, states), layer(states), atol=1e-5)
        return is_right and torch.backends.mkl.is_available()
    return False
