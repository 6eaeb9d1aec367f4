"""Control the precision that a model computes in: TF32 or exact float32, and weights cast once for autocast."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from phasetrace.errors import InputError
from phasetrace.models.device_memory import is_out_of_memory


def has_tf32(device: torch.device) -> bool:
    """Return whether a device can multiply in TF32, as NVIDIA GPUs can from Ampere on."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def default_dtype(device: torch.device) -> str:
    """Return what the dtype "auto" means on a device: "tf32" if it has that, and otherwise "float32"."""
    return "tf32" if has_tf32(device) else "float32"


def require_dtype(dtype: str, device: torch.device) -> None:
    """Raise an `InputError` if the device cannot compute in this dtype."""
    if dtype == "tf32" and not has_tf32(device):
        raise InputError(
            f"tf32 needs an NVIDIA GPU from Ampere on, and the device is {device}. If the run began in tf32, go on "
            "with it on such a GPU, or start a new series with --dtype float32."
        )


def matmul_is_rounded(device: torch.device) -> bool:
    """Return whether torch is set to multiply float32 matrices in TF32 or bfloat16 on this device."""
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("tf32", "bf16")


@contextmanager
def matmul_precision(*, tf32: bool) -> Iterator[None]:
    """Multiply float32 matrices exactly or in TF32, whatever a trainer has set, and restore its settings afterwards.

    torch has an older and a newer switch for this, and its older getter raises where the two disagree.
    """
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    # A backend that follows torch's general switch must go on doing so.
    general = torch.backends.fp32_precision  # type: ignore[attr-defined]
    newer = ["none" if backend.fp32_precision == general else backend.fp32_precision for backend in backends]
    try:
        older = torch.get_float32_matmul_precision()
    except RuntimeError:
        older = "highest"
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.allow_tf32 = tf32
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        for backend, value in zip(backends, newer, strict=True):
            backend.fp32_precision = value


@contextmanager
def use_compute_dtype(model: Any, dtype: str | None) -> Iterator[None]:
    """Switch TF32 on for the dtype "tf32", and off for any other. None leaves torch's switches as they are."""
    inside_rotary = ExitStack()

    def enter_rotary(*_: Any) -> None:
        inside_rotary.enter_context(matmul_precision(tf32=False))

    with ExitStack() as stack:
        if dtype:
            stack.enter_context(matmul_precision(tf32=dtype == "tf32"))
        # Some versions of transformers find rotary angles by a matrix product, and TF32 cannot count past 2,048.
        for module in model.modules():
            if dtype == "tf32" and "Rotary" in type(module).__name__:
                stack.enter_context(module.register_forward_pre_hook(enter_rotary))
                stack.enter_context(module.register_forward_hook(lambda *_: inside_rotary.close(), always_call=True))
        yield


@contextmanager
def precast_weights(model: Any) -> Iterator[None]:
    """Under autocast, give linear layers a cast copy of their weights, which autocast would make anew at every step.

    It is for inference only. If memory runs out, the remaining layers keep their own weights.
    """
    device_type = model.device.type
    layers = [layer for layer in model.modules() if type(layer) in (nn.Linear, Conv1D) and "forward" not in vars(layer)]
    with ExitStack() as stack:
        for layer in layers if torch.is_autocast_enabled(device_type) else ():
            if isinstance(weight := layer.weight, nn.Parameter) and weight.dtype == torch.float32:
                try:
                    cast = weight.detach().to(torch.get_autocast_dtype(device_type))
                except Exception as error:
                    if not is_out_of_memory(error):
                        raise
                    break
                # A new parameter, since tied embeddings share the old one.
                layer.weight = nn.Parameter(cast, requires_grad=False)
                stack.callback(setattr, layer, "weight", weight)
        yield
