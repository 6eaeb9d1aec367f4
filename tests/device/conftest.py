"""These tests run alike on a GPU and on the simulated one. PHASETRACE_DEVICE says which: `cuda` or `simulated`.

`make gpu-check` sets the first, and test_simulated_cuda.py the second. Without it they are not collected.
"""

import os
import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

KIND = os.environ.get("PHASETRACE_DEVICE")
collect_ignore_glob = [] if KIND else ["test_*.py"]

if KIND == "simulated":
    from support import simulated_cuda

    simulated_cuda.install()


@pytest.fixture
def device():
    assert torch.cuda.is_available(), "There is no CUDA GPU."
    yield "cuda"
    torch.set_float32_matmul_precision("highest")
    for backend in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        backend.fp32_precision = "none"


@pytest.fixture
def simulated(device):
    """For what a real GPU cannot be made to show."""
    if KIND != "simulated":
        pytest.skip("needs the simulated device")
    yield simulated_cuda
    simulated_cuda.state.free = simulated_cuda.TOTAL_BYTES


@pytest.fixture
def counting_waits(device):
    """A context, whose `count` is afterwards the number of times that the host waited for the device."""

    @contextmanager
    def counting():
        seen = SimpleNamespace(count=None)
        if KIND == "simulated":
            before = simulated_cuda.state.waits
            yield seen
            seen.count = simulated_cuda.state.waits - before
            return
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield seen
            finally:
                torch.cuda.set_sync_debug_mode("default")
        seen.count = sum("called a synchronizing" in str(warning.message) for warning in caught)

    return counting
