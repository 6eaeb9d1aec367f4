"""transformers looks at its inputs to choose an attention mask, and so waits for the GPU in every forward pass."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from transformers import masking_utils


def _never_packed(_: Callable[..., Any], *__: Any, **___: Any) -> None:
    return None


def _kept_if_padded(usual: Callable[..., bool], padding_mask: Any, *others: Any, **options: Any) -> bool:
    return padding_mask is None and usual(padding_mask, *others, **options)


_ANSWERS: dict[str, Any] = {"find_packed_sequence_indices": _never_packed, "_ignore_causal_mask_sdpa": _kept_if_padded}


@contextmanager
def without_looking(device: torch.device) -> Iterator[None]:
    """For this thread's passes, in which no texts are packed, and which have a mask only if there is padding."""
    thread = threading.get_ident()

    def either(usual: Callable[..., Any], ours: Callable[..., Any], *args: Any, **options: Any) -> Any:
        return ours(usual, *args, **options) if threading.get_ident() == thread else usual(*args, **options)

    with ExitStack() as stack:
        for name, ours in _ANSWERS.items():
            if device.type == "cuda" and (usual := getattr(masking_utils, name, None)):
                stack.enter_context(mock.patch.object(masking_utils, name, partial(either, usual, ours)))
        yield
