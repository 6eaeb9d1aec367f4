"""The output head apart from the rest of the model, so that logits are computed only where needed, and in chunks."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CHUNK_LOGITS = 2**24
_CHUNK_LOGITS_ON_GPU = 2**27


class _Reached(Exception):
    """Unwinds a forward pass at the head."""


def head_input(model: Any, **inputs: Any) -> Tensor:
    found: list[Tensor] = []

    def take(_: Any, args: tuple[Tensor, ...]) -> None:
        found.append(args[0])
        raise _Reached

    with model.get_output_embeddings().register_forward_pre_hook(take), suppress(_Reached):
        model(**inputs, use_cache=False)
    return found[0]


def detached_head(model: Any) -> Callable[[Tensor], Tensor]:
    """From the head's input to logits. Gemma's cap and Cohere's scale are found by feeding the model known logits."""
    head = model.get_output_embeddings()

    def inject(_: Any, __: Any, logits: Tensor) -> Tensor:
        return torch.tensor([2.0**-10, 2.0**40], device=logits.device)[None, :, None].expand(logits.shape).clone()

    with head.register_forward_hook(inject), torch.no_grad():
        ids = torch.zeros(1, 2, dtype=torch.long, device=model.get_input_embeddings().weight.device)
        small, large = model(input_ids=ids, use_cache=False).logits[0, :, 0].tolist()
    scale = small * 2**10
    cap = large if large < scale * 2**30 else None

    def logits_of(states: Tensor) -> Tensor:
        logits: Tensor = head(states) if scale == 1 else head(states) * scale
        return logits if cap is None else torch.tanh(logits / cap) * cap

    return logits_of


def log_softmax(logits: Tensor, temperature: float) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return torch.log_softmax(logits if temperature == 1 else logits / temperature, dim=-1)


def target_logprobs(
    logits_of: Callable[[Tensor], Tensor], states: Tensor, targets: Tensor, temperature: float, vocabulary: int
) -> Tensor:
    """Each chunk's logits are dropped and made again in the backward pass, so that only one chunk's are ever held."""

    def chunk(states: Tensor, targets: Tensor) -> Tensor:
        return log_softmax(logits_of(states), temperature).gather(1, targets[:, None])[:, 0]

    size = max(1, (CHUNK_LOGITS if states.device.type == "cpu" else _CHUNK_LOGITS_ON_GPU) // vocabulary)
    # The full chunk goes last, and is kept: the backward pass begins with it.
    sizes = [len(targets) % size] * bool(len(targets) % size) + [size] * (len(targets) // size)
    *earlier, last = zip(states.split(sizes), targets.split(sizes), strict=True)
    again = torch.is_grad_enabled()
    parts = [checkpoint(chunk, *pair, use_reentrant=False) if again else chunk(*pair) for pair in earlier]
    return torch.cat([*parts, chunk(*last)])
