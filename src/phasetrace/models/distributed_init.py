"""Set up torch.distributed for the processes that torchrun or `accelerate launch` started."""

import atexit
from contextlib import AbstractContextManager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import distributed

from phasetrace.distributed import ProcessGroup, process_group, use_process_group
from phasetrace.machine import launch_rank
from phasetrace.models.loading.device_map import choose_device

# One process may wait while another downloads, or measures a whole checkpoint. One that dies is noticed at once.
_TIMEOUT = timedelta(days=7)


def join_process_group(wanted: bool) -> AbstractContextManager[ProcessGroup]:
    """Return a context in which `process_group()` is that of all the launcher's processes.

    Without a launcher, or unless `wanted`, the current process group stays.
    """
    launched = wanted and distributed.is_available() and (distributed.is_initialized() or launch_rank() is not None)
    return use_process_group(_init_process_group() if launched else process_group())


@cache
def _init_process_group() -> ProcessGroup:
    if not distributed.is_initialized():
        if torch.cuda.is_available():
            torch.cuda.set_device(choose_device("cuda"))
        distributed.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
    # A separate gloo group, so that these messages never mix with gradients, and a long wait does not block a GPU.
    group = distributed.new_group(backend="gloo", timeout=_TIMEOUT)

    def all_gather(value: Any) -> list[Any]:
        values: list[Any] = [None] * distributed.get_world_size()
        distributed.all_gather_object(values, value, group)
        return values

    return ProcessGroup(distributed.get_rank(), distributed.get_world_size(), all_gather)
