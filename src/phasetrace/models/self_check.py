"""What the checks of shortcuts against the plain forward pass share: exact arithmetic, a tolerance, and a record.

In half precision or TF32, rounding moves a result as much as a wrong layout can. So checks run in float32.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from phasetrace.console import log
from phasetrace.data.seeding import seed_of
from phasetrace.errors import first_line
from phasetrace.models.device_memory import is_out_of_memory
from phasetrace.models.modes import evaluating, restoring_model_state
from phasetrace.models.precision import float32_products, rounds_products

USED = "used"
_HALF = (torch.float16, torch.bfloat16)
_IS_UPCAST = "_is_upcast"


def tolerance(model: Any, *, long: bool = False) -> float:
    """The relative difference that rounding explains in the model's present arithmetic. It grows over `long` texts."""
    is_half = model.dtype.itemsize < 4 and _IS_UPCAST not in vars(model.get_input_embeddings())
    if is_half or torch.is_autocast_enabled(model.device.type) or rounds_products(model.device):
        return 5e-2
    return 1e-3 if long else 2e-4


def is_exact(model: Any) -> bool:
    return tolerance(model) < 1e-3


def trial_ids(vocabulary: int, lengths: Sequence[int]) -> list[list[int]]:
    """Arbitrary sequences that differ in their first tokens."""
    return [
        [(row + 1) % vocabulary, *(seed_of(row, at) % vocabulary for at in range(1, length))]
        for row, length in enumerate(lengths)
    ]


class SelfChecks:
    """For one model. `outcomes` says of each shortcut that has been checked that it is used, or why it is not."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.outcomes: dict[str, str] = {}

    @contextmanager
    def exactly(self) -> Iterator[None]:
        """With no gradients or dropout, and in float32 unless the model's kernels refuse that."""
        with ExitStack() as stack:
            stack.enter_context(restoring_model_state(self._model))
            stack.enter_context(float32_products(tf32=False))
            if self._can_upcast:
                stack.enter_context(_upcasting(self._model))
            yield

    def agrees(self, shortcut: str, found: Callable[[], Tensor], plain: Tensor, *, long: bool = False) -> bool:
        """Whether the shortcut's log-probabilities are the plain ones."""
        try:
            difference = float((found() - plain).abs().max() / plain.abs().max().clamp(min=1e-30))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return self.note(shortcut, f"it fails with {type(error).__name__}: {first_line(error)[:100]}")
        return self.judge(shortcut, difference, long=long)

    def judge(self, shortcut: str, difference: float, *, long: bool = False) -> bool:
        allowed = tolerance(self._model, long=long)
        why = f"it differs from the plain forward pass by {difference:.1e}, where rounding explains {allowed:.0e}"
        return self.note(shortcut, USED if difference <= allowed else why)

    def note(self, shortcut: str, outcome: str) -> bool:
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
            with evaluating(self._model), _upcasting(self._model):
                self._model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=self._model.device), use_cache=False)
        except Exception as error:
            log.info("Shortcuts are checked in half precision, since float32 fails: %s", first_line(error))
            return False
        return True


class _Float32(Tensor):
    """An activation that turns whatever it meets into float32, one weight at a time. The model stays as it is."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def upcast(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.float() if value.dtype in _HALF else value
            return torch.float32 if isinstance(value, torch.dtype) and value in _HALF else value

        name = getattr(func, "__name__", "")
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        with torch._C.DisableTorchFunctionSubclass():
            rest, kwargs = tree_map(upcast, (tuple(args[writes:]), kwargs or {}))
        return super().__torch_function__(func, types, (*args[:writes], *rest), kwargs)  # type: ignore[no-untyped-call]


@contextmanager
def _upcasting(model: Any) -> Iterator[None]:
    embeddings = model.get_input_embeddings()
    with embeddings.register_forward_hook(lambda _, __, states: states.float().as_subclass(_Float32)):
        vars(embeddings)[_IS_UPCAST] = True
        try:
            yield
        finally:
            del vars(embeddings)[_IS_UPCAST]
