"""The linear autoregressive model of parity: a logistic head for each position, trained by SGD. Bits are -1 and 1.

The first token's head sees the bits; that for stopping after it sees a bias and x₁y₁; each later one sees yⱼ₋₁xⱼ. None
sees the whole parity.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

Array = NDArray[Any]

BATCH = 256
_L2 = 1e-7
# A later head's data are separable, so its weight must grow large, and a high rate does it no harm.
_RATES = {"first": 0.5, "going_on": 2.0, "later": 30.0}


@dataclass(frozen=True)
class Answers:
    """A row of `tokens` for each row of `bits`. Of an answer that is not `long`, only the first token counts."""

    bits: Array
    tokens: Array
    long: Array

    def __len__(self) -> int:
        return len(self.bits)

    def __getitem__(self, chosen: Any) -> "Answers":
        return Answers(self.bits[chosen], self.tokens[chosen], self.long[chosen])

    def correct(self) -> Array:
        """By the whole trace. A short answer's trace is its one token."""
        steps = np.cumprod(self.bits, axis=1, dtype=np.int8)
        right: Array = np.where(self.long, (self.tokens == steps).all(axis=1), self.tokens[:, 0] == steps[:, -1])
        return right


def random_bits(count: int, bits: int, generator: np.random.Generator) -> Array:
    drawn: Array = 2 * generator.integers(2, size=(count, bits), dtype=np.int8) - 1
    return drawn


def demonstrations(bits: Array, p_long: float, generator: np.random.Generator) -> Answers:
    tokens, long = np.cumprod(bits, axis=1, dtype=np.int8), generator.random(len(bits)) < p_long
    tokens[~long, 0] = tokens[~long, -1]
    return Answers(bits, tokens, long)


@dataclass(frozen=True)
class LinearModel:
    first: Array
    going_on: Array
    later: Array

    @classmethod
    def fit(cls, data: Answers, steps: int, generator: np.random.Generator) -> "LinearModel":
        """From weights of 0, on the L2-regularised logistic loss. The result is the mean of the last half's weights."""
        width, batches = data.bits.shape[1], _batches(data, generator)
        model, mean = (cls(np.zeros(width), np.zeros(2), np.zeros(width - 1)) for _ in range(2))
        for step in range(steps if batches else 0):
            for name, gradient in model._gradients(*batches[step % len(batches)]).items():
                weights = getattr(model, name)
                weights -= _RATES[name] * (gradient + _L2 * weights)
                if step >= steps // 2:
                    getattr(mean, name)[:] += weights / (steps - steps // 2)
        return mean

    def answer(self, bits: Array, generator: np.random.Generator | None = None) -> Answers:
        """Greedily, unless there is a generator to sample with."""

        def chosen(logits: Array) -> Array:
            return np.asarray(logits > 0 if generator is None else generator.random(len(logits)) < expit(logits))

        tokens = np.zeros_like(bits)
        tokens[:, 0] = np.where(chosen(bits @ self.first), 1, -1)
        long = chosen(_stop_features(bits, tokens) @ self.going_on)
        own_bits, own = np.asfortranarray(bits[long]), np.asfortranarray(tokens[long])
        for at, weight in enumerate(self.later, 1):
            own[:, at] = np.where(chosen(weight * own[:, at - 1] * own_bits[:, at]), 1, -1)
        tokens[long] = own
        return Answers(bits, tokens, long)

    def _gradients(self, first: Array, going_on: Array, agreeing: Array, differing: Array) -> dict[str, Array]:
        """Each head's, of its mean loss over the answers that reach it."""
        return {
            "first": -expit(-(first @ self.first)) @ first / len(first),
            "going_on": -expit(-(going_on @ self.going_on)) @ going_on / len(going_on),
            "later": differing * expit(self.later) - agreeing * expit(-self.later),
        }


def _batches(data: Answers, generator: np.random.Generator) -> list[tuple[Array, Array, Array, Array]]:
    """Features times their labels. A later head's is 1 or -1, so the shares of the two are all that its loss needs."""
    data, batches = data[generator.permutation(len(data))], []
    first = (data.bits * data.tokens[:, :1]).astype(float)
    going_on = _stop_features(data.bits, data.tokens) * np.where(data.long, 1, -1)[:, None]
    agrees = (data.tokens[:, :-1] * data.bits[:, 1:] == data.tokens[:, 1:]) & data.long[:, None]
    for start in range(0, max(len(data) - BATCH + 1, min(1, len(data))), BATCH):
        own = slice(start, start + BATCH)
        long, agreeing = np.count_nonzero(data.long[own]), agrees[own].sum(axis=0, dtype=np.int16)
        batches.append((first[own], going_on[own], agreeing / max(1, long), (long - agreeing) / max(1, long)))
    return batches


def _stop_features(bits: Array, tokens: Array) -> Array:
    return np.column_stack([np.ones(len(bits)), bits[:, 0] * tokens[:, 0]])
