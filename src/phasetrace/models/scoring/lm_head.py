"""Run the output head apart from the rest of the model, so that logits are computed only where needed, in chunks."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from phasetrace.models.features.hidden_states import StopForward

# A function from the output head's input, of shape (..., width), to logits.
Head = Callable[[Tensor], Tensor]

# The most logits that are held at a time.
CHUNK_LOGITS = 2**24
_CHUNK_LOGITS_ON_GPU = 2**27
NON_FINITE_LOGITS = "Its logits hold NaN or infinity. Its weights may have diverged, or its dtype overflow."


def head_input(model: Any, **inputs: Any) -> Tensor:
    """Run a model up to its output head, and return the hidden states that the head would get."""
    states: list[Tensor] = []

    def take(_: Any, args: tuple[Tensor, ...]) -> None:
        states.append(args[0])
        raise StopForward

    with model.get_output_embeddings().register_forward_pre_hook(take), suppress(StopForward):
        model(**inputs, use_cache=False)
    return states[0]


@dataclass(frozen=True)
class SeparateHead:
    """A `Head`: the model's own module, whose output is multiplied by `scale` and held within any `cap` by a tanh."""

    module: Any
    scale: float
    cap: float | None

    def __call__(self, states: Tensor) -> Tensor:
        """Return the model's final logits for these inputs of its head."""
        logits: Tensor = self.module(states) if self.scale == 1 else self.module(states) * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


def separate_head(model: Any) -> SeparateHead:
    """Return a function from the head's input to the model's final logits.

    Some models change the head's output: Gemma caps it and Cohere scales it. That is found by injecting known logits.
    """
    head = model.get_output_embeddings()

    def inject(_: Any, __: Any, logits: Tensor) -> Tensor:
        return torch.tensor([2.0**-10, 2.0**40], device=logits.device)[None, :, None].expand(logits.shape).clone()

    with head.register_forward_hook(inject), torch.no_grad():
        ids = torch.zeros(1, 2, dtype=torch.long, device=model.get_input_embeddings().weight.device)
        small, large = model(input_ids=ids, use_cache=False).logits[0, :, 0].tolist()
    scale = small * 2**10
    return SeparateHead(head, scale, large if large < scale * 2**30 else None)


def log_softmax(logits: Tensor, temperature: float) -> Tensor:
    """Return log-probabilities over the last axis at a temperature, in float32 at least."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return torch.log_softmax(logits if temperature == 1 else logits / temperature, dim=-1)


def target_logprobs(head: Head | None, states: Tensor, targets: Tensor, temperature: float, vocabulary: int) -> Tensor:
    """Return the log-probabilities of n target ids, given the head's n inputs, or with no `head` n rows of logits.

    Each chunk's logits are dropped and recomputed in the backward pass, so that only one chunk's are ever held.
    """

    def chunk(states: Tensor, targets: Tensor) -> Tensor:
        return log_softmax(head(states) if head else states, temperature).gather(1, targets[:, None])[:, 0]

    size = max(1, (CHUNK_LOGITS if states.device.type == "cpu" else _CHUNK_LOGITS_ON_GPU) // vocabulary)
    # The short chunk goes first. The last one is kept, since the backward pass begins with it.
    full_chunks, remainder = divmod(len(targets), size)
    sizes = ([remainder] if remainder else []) + [size] * full_chunks
    *earlier, last = zip(states.split(sizes), targets.split(sizes), strict=True)
    recompute = torch.is_grad_enabled()
    parts = [checkpoint(chunk, *pair, use_reentrant=False) if recompute else chunk(*pair) for pair in earlier]
    return torch.cat([*parts, chunk(*last)])
