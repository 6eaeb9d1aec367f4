"""The arithmetic that a model runs in: TF32, and weights cast once for mixed precision."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from phasetrace.errors import InputError
from phasetrace.models.device_memory import is_out_of_memory


def has_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def default_dtype(device: torch.device) -> str:
    return "tf32" if has_tf32(device) else "float32"


def require_dtype(dtype: str, device: torch.device) -> None:
    if dtype == "tf32" and not has_tf32(device):
        raise InputError(
            f"tf32 needs an NVIDIA GPU from Ampere on, and the device is {device}. If the run began in tf32, go on "
            "with it on such a GPU, or start a new series with --dtype float32."
        )


def rounds_products(device: torch.device) -> bool:
    """Whether torch has been told that products of float32 matrices may be rounded on this device."""
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("tf32", "bf16")


@contextmanager
def float32_products(*, tf32: bool) -> Iterator[None]:
    """Exact or in TF32, whatever a trainer has set, and as it had set them afterwards.

    torch has an older and a newer switch for this, and its older getter raises where the two disagree.
    """
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    # One that follows torch's general switch goes on doing so.
    general = torch.backends.fp32_precision  # type: ignore[attr-defined]
    newer = ["none" if one.fp32_precision == general else one.fp32_precision for one in backends]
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
def computing_in(model: Any, dtype: str | None) -> Iterator[None]:
    """None leaves torch's switches as the caller has them."""
    around_rotary = ExitStack()

    def before(*_: Any) -> None:
        around_rotary.enter_context(float32_products(tf32=False))

    with ExitStack() as stack:
        if dtype:
            stack.enter_context(float32_products(tf32=dtype == "tf32"))
        # Some versions of transformers find rotary angles by a matrix product, and TF32 cannot count past 2,048.
        for module in (one for one in model.modules() if dtype == "tf32" and "Rotary" in type(one).__name__):
            stack.enter_context(module.register_forward_pre_hook(before))
            stack.enter_context(module.register_forward_hook(lambda *_: around_rotary.close(), always_call=True))
        yield


@contextmanager
def cast_once(model: Any) -> Iterator[None]:
    """Under autocast, linear layers hold a cast copy of their weights, which it would make again at every step."""
    kind, own = model.device.type, dict[nn.Module, Any]()
    layers = [one for one in model.modules() if type(one) in (nn.Linear, Conv1D) and "forward" not in vars(one)]
    try:
        for layer in (one for one in layers if torch.is_autocast_enabled(kind) and one.weight.dtype == torch.float32):
            try:
                cast = layer.weight.detach().to(torch.get_autocast_dtype(kind))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                break
            # In the layer and not in the parameter, which tied embeddings share.
            own[layer], layer._parameters["weight"] = layer.weight, cast
        yield
    finally:
        for layer, weight in own.items():
            layer._parameters["weight"] = weight
