"""The linear model of the phases (Li et al., section 3.3): logits Z = FW, with free features F and a head W."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr, softmax

from phasetrace.errors import InputError

Array = NDArray[np.float64]
Start = Literal["figure", "random", "balanced"]

# Read off the paper's figure by a public replication: where the two frequent classes and their head vectors start.
_FREQUENT = np.array([[-0.1, 0.6], [0.75, 0.0]])
_SAMPLE_OFFSET, _JITTER, _RANDOM_SCALE = 0.05, 1e-3, 0.3
_DIVERGED = 1e30


@dataclass(frozen=True)
class Paths:
    """Every step's features (step, sample, width), head (step, width, class) and residuals (step, sample, class)."""

    labels: NDArray[Any]
    features: Array
    weights: Array
    residuals: Array
    rate: float

    def rankme(self) -> Array:
        """Of the uncentred features, as in the paper's figure."""
        energies = np.linalg.svd(self.features, compute_uv=False) ** 2
        return np.asarray(np.exp(entr(energies / energies.sum(axis=1, keepdims=True)).sum(axis=1)))

    def learned_at(self) -> Array:
        """For each class, the step from which all of its samples give it a probability over 1/2; or infinity."""
        right = -self.residuals[:, np.arange(len(self.labels)), self.labels] < 0.5
        classes = np.array([right[:, self.labels == one].all(axis=1) for one in np.unique(self.labels)])
        return np.array([np.flatnonzero(~np.r_[False, one])[-1] if one[-1] else np.inf for one in classes])

    def drift(self) -> float:
        """The largest change in FᵀF - WWᵀ, as a share of that in FᵀF."""
        own = self.features.mT @ self.features
        gap = own - self.weights @ self.weights.mT
        return float(np.abs(gap - gap[0]).max() / np.abs(own - own[0]).max())

    def pairing_error(self) -> float:
        """The largest relative difference between a singular value of F and that of W."""
        ours, theirs = (np.linalg.svd(one, compute_uv=False) for one in (self.features, self.weights))
        return float(np.abs(ours / theirs - 1).max())

    def gains(self) -> Array:
        """gᵢ = uᵢᵀAvᵢ, for F's left singular vectors uᵢ and the right ones vᵢ of W that pair with them."""
        left, _, shared = np.linalg.svd(self.features, full_matrices=False)
        right = shared @ self.weights
        right /= np.linalg.norm(right, axis=2, keepdims=True)
        return np.asarray(np.einsum("tni,tnc,tic->ti", left, self.residuals, right))

    def motion_error(self) -> float:
        """How far the singular values' steps are from -η gᵢ sᵢ, as a share of their size."""
        values = np.linalg.svd(self.features, compute_uv=False)
        moved, predicted = np.diff(values, axis=0), (-self.rate * self.gains() * values)[:-1]
        return float(np.linalg.norm(moved - predicted) / np.linalg.norm(moved))


def descend(
    seed: int,
    start: Start = "figure",
    *,
    counts: Sequence[int] = (2, 2, 1, 1),
    width: int = 2,
    squared_error: bool = False,
    steps: int = 300,
    rate: float = 0.25,
) -> Paths:
    """Gradient descent at `rate` on the mean loss. A `balanced` start is a random one with FᵀF = WWᵀ."""
    labels = np.repeat(np.arange(len(counts)), counts)
    features, weights = _start(np.random.default_rng(seed), start, labels, width)
    targets, each, history = np.eye(len(counts))[labels], rate / len(labels), []
    for _ in range(steps + 1):
        logits = features @ weights
        residuals = (logits if squared_error else softmax(logits, axis=1)) - targets
        history.append((features, weights, residuals))
        if np.abs(logits).max() > _DIVERGED:
            raise InputError(f"The toy model diverges at a rate of {rate:g}. Choose a lower one.")
        features, weights = features - each * residuals @ weights.T, weights - each * features.T @ residuals
    every_features, every_weights, every_residuals = map(np.array, zip(*history, strict=True))
    return Paths(labels, every_features, every_weights, every_residuals, each)


def _start(generator: np.random.Generator, start: Start, labels: NDArray[Any], width: int) -> tuple[Array, Array]:
    scale = _JITTER if start == "figure" else _RANDOM_SCALE
    features = generator.normal(0, scale, (len(labels), width))
    weights = generator.normal(0, scale, (width, labels.max() + 1))
    if start == "balanced":
        left, values, right = np.linalg.svd(features @ weights)
        roots = np.sqrt(values[:width])
        return left[:, :width] * roots, roots[:, None] * right[:width]
    for label, centre in enumerate(_FREQUENT if start == "figure" else []):
        sideways = np.array([centre[1], -centre[0]]) / np.linalg.norm(centre)
        sides = np.linspace(-1, 1, np.count_nonzero(labels == label))[:, None]
        features[labels == label, :2] += centre + _SAMPLE_OFFSET * sides * sideways
        weights[:2, label] += centre
    return features, weights
