"""Check each shortcut, such as batching or a KV cache, against the model's plain forward pass, and record the outcome.

In half precision or TF32, rounding moves a result as much as a wrong shortcut can. So the checks run in float32.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from phasetrace.console import log
from phasetrace.data.seeded_random import seed_of
from phasetrace.errors import first_line
from phasetrace.models.device_memory import is_out_of_memory
from phasetrace.models.precision import matmul_is_rounded, matmul_precision
from phasetrace.models.temporary_modes import eval_mode, plain_inference

USED = "used"
_HALF = (torch.float16, torch.bfloat16)
_IS_UPCAST = "_is_upcast"


def tolerance(model: Any, *, long: bool = False) -> float:
    """Return the relative error that rounding explains at the model's current precision, for short or `long` texts."""
    is_half = model.dtype.itemsize < 4 and _IS_UPCAST not in vars(model.get_input_embeddings())
    if is_half or torch.is_autocast_enabled(model.device.type) or matmul_is_rounded(model.device):
        return 5e-2
    return 1e-3 if long else 2e-4


def is_exact(model: Any) -> bool:
    """Return whether the model now computes in full float32 or better: not in half precision, autocast or TF32."""
    return tolerance(model) < 1e-3


def trial_ids(vocabulary: int, lengths: Sequence[int]) -> list[list[int]]:
    """Return arbitrary but repeatable token sequences of these lengths, which differ in their first tokens."""
    return [
        [(row + 1) % vocabulary, *(seed_of(row, position) % vocabulary for position in range(1, length))]
        for row, length in enumerate(lengths)
    ]


class SelfChecks:
    """Checks one model's shortcuts. `outcomes` maps each one that was checked to "used", or to why it is not used."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.outcomes: dict[str, str] = {}

    @contextmanager
    def full_precision(self) -> Iterator[None]:
        """Run the model with no gradients or dropout, and in exact float32 unless its kernels refuse that."""
        with (
            plain_inference(self._model),
            matmul_precision(tf32=False),
            _upcast_activations(self._model) if self._can_upcast else nullcontext(),
        ):
            yield

    def check(self, shortcut: str, run: Callable[[], Tensor], expected: Tensor, *, long: bool = False) -> bool:
        """Run a shortcut, and record and return whether it gives the plain forward pass's `expected` values."""
        try:
            difference = float((run() - expected).abs().max() / expected.abs().max().clamp(min=1e-30))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return self.record_error(shortcut, error)
        return self.check_difference(shortcut, difference, long=long)

    def check_difference(self, shortcut: str, difference: float, *, long: bool = False) -> bool:
        """Record and return whether rounding explains a shortcut's relative difference from the plain forward pass."""
        allowed = tolerance(self._model, long=long)
        why = f"it differs from the plain forward pass by {difference:.1e}, where rounding explains {allowed:.0e}"
        return self.record(shortcut, USED if difference <= allowed else why)

    def record_error(self, shortcut: str, error: Exception) -> bool:
        """Record that a shortcut is not used because it raised an error, and return False."""
        return self.record(shortcut, f"it fails with {type(error).__name__}: {first_line(error)[:100]}")

    def record(self, shortcut: str, outcome: str) -> bool:
        """Record a shortcut's outcome, and return whether it is used. One that is not is logged."""
        if outcome != USED:
            log.info("This model is run without %s, since %s.", shortcut, outcome.rstrip("."))
        self.outcomes[shortcut] = outcome
        return outcome == USED

    @cached_property
    def _can_upcast(self) -> bool:
        # A quantised layer's kernel goes by the types that it was loaded with.
        if self._model.dtype not in _HALF or getattr(self._model, "hf_quantizer", None):
            return False
        try:
            with eval_mode(self._model), _upcast_activations(self._model):
                self._model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=self._model.device), use_cache=False)
        except Exception as error:
            log.info("Shortcuts are checked in half precision, since float32 fails: %s", first_line(error))
            return False
        return True


class _Float32Activation(Tensor):
    """A tensor that casts to float32 whatever it is combined with, one weight at a time. The model stays as it is."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        # An in-place operation must write to its first argument, and not to a cast copy.
        kept = 1 if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) else 0

        # The base class calls this with subclasses switched off, so reading a dtype does not come back here.
        def in_float32() -> Any:
            return func(*args[:kept], *_upcast(args[kept:]), **_upcast(kwargs or {}))

        return super().__torch_function__(in_float32, types)  # type: ignore[no-untyped-call]


def _upcast(value: Any) -> Any:
    """Replace half-precision tensors and dtypes by float32 ones, also inside lists, tuples and dictionaries."""
    if type(value) in (list, tuple):
        return type(value)(map(_upcast, value))
    if type(value) is dict:
        return {key: _upcast(item) for key, item in value.items()}
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _HALF else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALF else value


@contextmanager
def _upcast_activations(model: Any) -> Iterator[None]:
    embeddings = model.get_input_embeddings()
    hook = embeddings.register_forward_hook(lambda _, __, states: states.float().as_subclass(_Float32Activation))
    with hook, mock.patch.object(embeddings, _IS_UPCAST, True, create=True):
        yield
