"""The linear autoregressive model of parity (Tsilivis et al.): a logistic head for each position, trained by SGD.

Bits x and answer tokens y are -1 and 1. The head for the first token sees the bits. The head that decides whether to
go on after it sees a bias and x₁y₁. The head for each later token sees yⱼ₋₁xⱼ. None sees the whole parity.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

Array = NDArray[Any]

BATCH_SIZE = 256
_L2 = 1e-7
# A later head's data are separable, so its weight must grow large, and a high learning rate does it no harm.
_LEARNING_RATES = {"first": 0.5, "go_on": 2.0, "later": 30.0}


@dataclass(frozen=True)
class ParityAnswers:
    """Parity problems with one answer each.

    Attributes:
        bits: The problems, of shape (answers, bits).
        tokens: The answers, of the same shape. Of a short answer, only the first token counts.
        long: Whether each answer goes on after its first token, of shape (answers,).
    """

    bits: Array
    tokens: Array
    long: Array

    def __len__(self) -> int:
        return len(self.bits)

    def __getitem__(self, rows: Any) -> "ParityAnswers":
        return ParityAnswers(self.bits[rows], self.tokens[rows], self.long[rows])

    def correct(self) -> Array:
        """Return whether each answer is right: every step of a long answer, or the one token of a short answer."""
        steps = np.cumprod(self.bits, axis=1, dtype=np.int8)
        return np.asarray(np.where(self.long, (self.tokens == steps).all(axis=1), self.tokens[:, 0] == steps[:, -1]))


def random_bits(count: int, bits: int, generator: np.random.Generator) -> Array:
    """Return `count` parity problems, as an array of -1 and 1 of shape (count, bits)."""
    return np.asarray(2 * generator.integers(2, size=(count, bits), dtype=np.int8) - 1)


def demonstrations(bits: Array, p_long: float, generator: np.random.Generator) -> ParityAnswers:
    """Return a right answer to each problem: with chance `p_long` every running parity, and otherwise the last."""
    tokens, long = np.cumprod(bits, axis=1, dtype=np.int8), generator.random(len(bits)) < p_long
    tokens[~long, 0] = tokens[~long, -1]
    return ParityAnswers(bits, tokens, long)


@dataclass(frozen=True)
class LinearParityModel:
    """The weights of the logistic heads that write an answer to a parity problem.

    Attributes:
        first: The head for the first token, of shape (bits,).
        go_on: The head that decides whether to go on after it, of shape (2,).
        later: One weight for each later token, of shape (bits - 1,).
    """

    first: Array
    go_on: Array
    later: Array

    @classmethod
    def fit(cls, data: ParityAnswers, steps: int, generator: np.random.Generator) -> "LinearParityModel":
        """Train from zero by SGD on the L2-regularised logistic loss. Return the mean weights of the second half."""
        width, batches = data.bits.shape[1], _batches(data, generator)
        model, mean = (cls(np.zeros(width), np.zeros(2), np.zeros(width - 1)) for _ in range(2))
        for step in range(steps if batches else 0):
            for name, gradient in model._gradients(*batches[step % len(batches)]).items():
                weights = getattr(model, name)
                weights -= _LEARNING_RATES[name] * (gradient + _L2 * weights)
                if step >= steps // 2:
                    getattr(mean, name)[:] += weights / (steps - steps // 2)
        return mean

    def answer(self, bits: Array, generator: np.random.Generator | None = None) -> ParityAnswers:
        """Answer each problem in `bits`, by sampling if there is a `generator` and otherwise greedily."""

        def decide(logits: Array) -> Array:
            return np.asarray(logits > 0 if generator is None else generator.random(len(logits)) < expit(logits))

        tokens = np.zeros_like(bits)
        tokens[:, 0] = np.where(decide(bits @ self.first), 1, -1)
        long = decide(_go_on_features(bits, tokens) @ self.go_on)
        # The loop works on whole columns, which Fortran's order keeps together in memory.
        long_bits, traces = np.asfortranarray(bits[long]), np.asfortranarray(tokens[long])
        for position, weight in enumerate(self.later, 1):
            traces[:, position] = np.where(decide(weight * traces[:, position - 1] * long_bits[:, position]), 1, -1)
        tokens[long] = traces
        return ParityAnswers(bits, tokens, long)

    def _gradients(self, first: Array, go_on: Array, agreeing: Array, differing: Array) -> dict[str, Array]:
        """Return the gradient of each head's mean loss on one batch, over the answers that reach that head."""
        return {
            "first": -expit(-(first @ self.first)) @ first / len(first),
            "go_on": -expit(-(go_on @ self.go_on)) @ go_on / len(go_on),
            "later": differing * expit(self.later) - agreeing * expit(-self.later),
        }


def _batches(data: ParityAnswers, generator: np.random.Generator) -> list[tuple[Array, Array, Array, Array]]:
    """Shuffle the data into batches, each of which holds every head's features multiplied by their labels.

    For a later head that product is 1 or -1, so a batch keeps only the share of each, which is all that its loss needs.
    """
    data, batches = data[generator.permutation(len(data))], []
    first = (data.bits * data.tokens[:, :1]).astype(float)
    go_on = _go_on_features(data.bits, data.tokens) * np.where(data.long, 1, -1)[:, None]
    agrees = (data.tokens[:, :-1] * data.bits[:, 1:] == data.tokens[:, 1:]) & data.long[:, None]
    for start in range(0, max(len(data) - BATCH_SIZE + 1, min(1, len(data))), BATCH_SIZE):
        rows = slice(start, start + BATCH_SIZE)
        long, agreeing = np.count_nonzero(data.long[rows]), agrees[rows].sum(axis=0, dtype=np.int16)
        batches.append((first[rows], go_on[rows], agreeing / max(1, long), (long - agreeing) / max(1, long)))
    return batches


def _go_on_features(bits: Array, tokens: Array) -> Array:
    return np.column_stack([np.ones(len(bits)), bits[:, 0] * tokens[:, 0]])
