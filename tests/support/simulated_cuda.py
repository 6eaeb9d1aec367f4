"""A CUDA device for torch's CPU build, so that the real CUDA branches run with real values.

Its tensors are ordinary ones on `cuda:0`, whose memory is the machine's. Each operator hands that memory to the CPU's
kernel. It refuses mixed devices as CUDA does, rounds products to TF32 when that is switched on, counts the waits for
the host, and runs out of memory on request. It says nothing of speed, or of a real kernel's rounding.

It cannot be taken out again, so it is installed only in a process of its own.
"""

import hashlib
import os
import subprocess
import tempfile
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial, partialmethod
from pathlib import Path
from types import SimpleNamespace

import torch
from filelock import FileLock
from torch.utils import cpp_extension

TOTAL_BYTES = 40 * 2**30
# The operators whose result the host must have before it can go on.
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "repeat_interleave", "_unique2"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_COPYING = {"copy_", "_to_copy"}
# Each with the places of the matrices that it multiplies.
_PRODUCTS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2)}

state = SimpleNamespace(waits=0, calls=Counter(), free=TOTAL_BYTES, fails=None, library=None)


def rounded_to_tf32(tensor):
    """To the nearest number with ten bits after the point."""
    return ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


@contextmanager
def out_of_memory(when):
    """`when` gets each operator's name and its arguments."""
    state.fails = when
    try:
        yield
    finally:
        state.fails = None


def install():
    assert not torch.backends.cuda.is_built(), "This build of torch has CUDA of its own."
    torch.ops.load_library(_compiled())
    state.library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for full in torch._C._dispatch_get_all_op_names():
            name, _, overload = full.removeprefix("aten::").partition(".")
            is_own = name in _COPYING or torch._C._dispatch_has_kernel_for_dispatch_key(full, "CPU")
            if full.startswith("aten::") and is_own and name != "set_":
                operator = getattr(getattr(torch.ops.aten, name), overload or "default")
                state.library.impl(operator, partial(_run, name, operator), "CUDA")
    _answer_queries()


def _compiled():
    source = Path(__file__).with_suffix(".cpp")
    name = hashlib.sha256(source.read_bytes() + torch.__file__.encode() + torch.__version__.encode()).hexdigest()[:16]
    library = Path(tempfile.gettempdir()) / f"simulated-cuda-{os.getuid()}-{name}.so"
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            flags = [f"-I{path}" for path in cpp_extension.include_paths()]
            flags += [*(f"-L{path}" for path in cpp_extension.library_paths()), "-lc10", "-ltorch_cpu"]
            unfinished = library.with_suffix(".part")
            subprocess.run(["c++", "-std=c++20", "-shared", "-fPIC", source, "-o", unfinished, *flags], check=True)
            unfinished.rename(library)
    return library


def _mapped(function, value):
    if isinstance(value, list | tuple):
        return type(value)([_mapped(function, item) for item in value])
    return function(value) if isinstance(value, torch.Tensor) else value


def _run(name, operator, *args, **options):
    relabel, twins, on_host = torch.ops.simulated.relabel.default, {}, []

    def to_host(tensor):
        if not tensor.is_cuda:
            on_host.append(tensor)
            return tensor
        twin = relabel(tensor)
        twins[id(twin)] = twin, tensor
        return twin

    def to_device(tensor):
        if id(tensor) not in twins:
            return relabel(tensor)
        original = twins[id(tensor)][1]
        if (tensor.shape, tensor.stride(), tensor.data_ptr()) != (
            original.shape,
            original.stride(),
            original.data_ptr(),
        ):
            torch.ops.simulated.adopt(original, relabel(tensor))
        return original

    if state.fails and state.fails(name, args):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate more than the simulated device has.")
    host_args, target = list(_mapped(to_host, args)), options.get("device")
    options = {key: _mapped(to_host, value) for key, value in options.items() if key not in ("device", "non_blocking")}
    indices = [index for index in args[1] if index is not None] if name in _INDEXING else []
    strays = [tensor for tensor in on_host if tensor.ndim and not any(tensor is index for index in indices)]
    if strays and name not in _COPYING:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu.")
    leaves = (name == "copy_" and not args[0].is_cuda) or (name == "_to_copy" and target and target.type != "cuda")
    masks = any(index.dtype == torch.bool and index.is_cuda for index in indices)
    state.waits += bool(name in _WAITING or leaves or masks)
    state.calls[name] += 1
    if name in _PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32":
        for position in _PRODUCTS[name]:
            host_args[position] = (
                rounded_to_tf32(host_args[position])
                if host_args[position].dtype == torch.float32
                else host_args[position]
            )
    if name == "histc":
        # Only CUDA's kernel takes integers, and mixtures of experts give it those.
        return relabel(operator(host_args[0].float(), *host_args[1:], **options).to(host_args[0].dtype))
    with torch._C._AutoDispatchBelowAutograd(), torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
        result = operator(*host_args, **options, **({"device": target} if leaves and target else {}))
        return result if leaves else _mapped(to_device, result)


def _copied(tensor, usual, memo):
    return tensor.detach().clone().requires_grad_(tensor.requires_grad) if tensor.is_cuda else usual(tensor, memo)


def _answer_queries():
    properties = SimpleNamespace(name="Simulated", major=8, minor=0, total_memory=TOTAL_BYTES)
    vars(properties).update(memory_clock_rate=1_215_000, memory_bus_width=5120, multi_processor_count=108)
    constants = {"is_available": True, "is_initialized": True, "is_bf16_supported": True, "device_count": 1}
    constants |= {"current_device": 0, "get_device_capability": (8, 0), "get_device_properties": properties}
    constants |= {"get_device_name": properties.name, "is_current_stream_capturing": False}
    constants |= dict.fromkeys(("memory_allocated", "memory_reserved", "max_memory_allocated"), 0)
    constants |= dict.fromkeys(("_lazy_init", "set_device", "empty_cache", "synchronize", "manual_seed_all"))
    for name, value in constants.items():
        setattr(torch.cuda, name, lambda *_, value=value, **__: value)
    # A deep copy of a tensor would make a storage in Python, which this build allows only on the CPU.
    torch.Tensor.__deepcopy__ = partialmethod(_copied, torch.Tensor.__deepcopy__)
    torch.cuda.mem_get_info = lambda *_: (state.free, TOTAL_BYTES)
    torch.version.cuda = "12.8"
    torch.cuda.device = lambda _: nullcontext()
    # Its kernels are the CPU's, and so are its random numbers.
    torch.cuda.default_generators = (torch.default_generator,)
    torch.cuda.get_rng_state = lambda *_, **__: torch.get_rng_state()
    torch.cuda.set_rng_state = lambda saved, *_, **__: torch.set_rng_state(saved)
