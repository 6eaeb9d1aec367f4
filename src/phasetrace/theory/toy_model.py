"""The linear model of the phases (Li et al., section 3.3): logits Z = FW, with free features F and a head W."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr, softmax

from phasetrace.errors import InputError

Array = NDArray[np.float64]
Initialisation = Literal["figure", "random", "balanced"]

# Read off the paper's figure by a public replication: where the two frequent classes and their head vectors start.
_FREQUENT_CENTRES = np.array([[-0.1, 0.6], [0.75, 0.0]])
_SAMPLE_OFFSET, _JITTER, _RANDOM_SCALE = 0.05, 1e-3, 0.3
# Rare classes move as one until their own small differences have grown, so the smaller the start, the longer they do.
_SMALL_SCALE, _WEIGHTED_RATE = 1e-6, 0.5
_DIVERGED_LOGIT = 1e30


@dataclass(frozen=True)
class ToyTrajectory:
    """The toy model at every step of one gradient descent.

    Attributes:
        labels: Each sample's class, of shape (samples,).
        features: F, of shape (steps, samples, width).
        weights: The head W, of shape (steps, width, classes).
        residuals: A, the predictions less the one-hot targets, of shape (steps, samples, classes).
        step_size: η, the learning rate divided by the number of samples.
    """

    labels: NDArray[Any]
    features: Array
    weights: Array
    residuals: Array
    step_size: float

    def rankme(self) -> Array:
        """Return RankMe at each step. The features are not centred, as in the paper's figure."""
        return _rankme(self.features)

    def steps_to_learn(self) -> Array:
        """Return, for each class, the step from which all its samples give it a probability over 1/2, or infinity."""
        right = -self.residuals[:, np.arange(len(self.labels)), self.labels] < 0.5
        by_class = np.array([right[:, self.labels == label].all(axis=1) for label in np.unique(self.labels)])
        return np.array([np.flatnonzero(~np.r_[False, learned])[-1] if learned[-1] else np.inf for learned in by_class])

    def conservation_error(self) -> float:
        """Return the largest change in FᵀF - WWᵀ, which gradient flow conserves, as a share of that in FᵀF."""
        gram = self.features.mT @ self.features
        gap = gram - self.weights @ self.weights.mT
        return float(np.abs(gap - gap[0]).max() / np.abs(gram - gram[0]).max())

    def pairing_error(self) -> float:
        """Return the largest relative difference between a singular value of F and the matching one of W."""
        of_features, of_weights = (np.linalg.svd(matrix, compute_uv=False) for matrix in (self.features, self.weights))
        return float(np.abs(of_features / of_weights - 1).max())

    def gains(self) -> Array:
        """Return gᵢ = uᵢᵀAvᵢ, of shape (steps, width).

        The uᵢ are the left singular vectors of F, and the vᵢ are the right singular vectors of W that pair with them.
        """
        left, _, shared = np.linalg.svd(self.features, full_matrices=False)
        right = shared @ self.weights
        right /= np.linalg.norm(right, axis=2, keepdims=True)
        return np.asarray(np.einsum("tni,tnc,tic->ti", left, self.residuals, right))

    def motion_error(self) -> float:
        """Return the relative error of predicting that a step moves each singular value sᵢ of F by -η gᵢ sᵢ."""
        values = np.linalg.svd(self.features, compute_uv=False)
        observed, predicted = np.diff(values, axis=0), (-self.step_size * self.gains() * values)[:-1]
        return float(np.linalg.norm(observed - predicted) / np.linalg.norm(observed))


def train_toy_model(
    seed: int,
    init: Initialisation = "figure",
    *,
    class_sizes: Sequence[int] = (2, 2, 1, 1),
    width: int = 2,
    squared_error: bool = False,
    steps: int = 300,
    learning_rate: float = 0.25,
) -> ToyTrajectory:
    """Train F and W by gradient descent on the mean cross-entropy, or squared error, and return every step.

    `init` is `figure` for the start in the paper's figure, `random`, or `balanced` for a random one with FᵀF = WWᵀ.
    """
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    features, weights = _start(np.random.default_rng(seed), init, labels, width)
    targets, eta = np.eye(len(class_sizes))[labels], learning_rate / len(labels)
    history = _descend(features, weights, targets, np.full(len(labels), eta), squared_error, learning_rate)
    all_features, all_weights, all_residuals = map(np.array, zip(*islice(history, steps + 1), strict=True))
    return ToyTrajectory(labels, all_features, all_weights, all_residuals, eta)


def weighted_toy_rankme(
    seed: int, frequencies: Array, *, width: int, steps: Sequence[int], squared_error: bool = False
) -> Array:
    """Return RankMe at the given steps of a toy model of many classes, which starts from small random values.

    Each class has one row of F, whose loss is weighted by its frequency. The most frequent has a learning rate of 1/2.
    """
    rng, classes = np.random.default_rng(seed), len(frequencies)
    features, weights = (rng.normal(0, _SMALL_SCALE, shape) for shape in ((classes, width), (width, classes)))
    rates = _WEIGHTED_RATE * frequencies / frequencies.max()
    history = islice(_descend(features, weights, np.eye(classes), rates, squared_error, _WEIGHTED_RATE), max(steps) + 1)
    return _rankme(np.array([features for step, (features, *_) in enumerate(history) if step in steps]))


def _descend(
    features: Array, weights: Array, targets: Array, rates: Array, squared_error: bool, learning_rate: float
) -> Iterator[tuple[Array, Array, Array]]:
    """Yield F, W and the residuals A at each step of gradient descent, in which each row has its own rate."""
    while True:
        logits = features @ weights
        residuals = (logits if squared_error else softmax(logits, axis=1)) - targets
        yield features, weights, residuals
        if np.abs(logits).max() > _DIVERGED_LOGIT:
            raise InputError(f"The toy model diverges at a rate of {learning_rate:g}. Choose a lower one.")
        scaled = rates[:, None] * residuals
        features, weights = features - scaled @ weights.T, weights - features.T @ scaled


def _rankme(features: Array) -> Array:
    """Return RankMe of each matrix of a stack, without centring."""
    energies = np.linalg.svd(features, compute_uv=False) ** 2
    return np.asarray(np.exp(entr(energies / energies.sum(axis=1, keepdims=True)).sum(axis=1)))


def _start(rng: np.random.Generator, init: Initialisation, labels: NDArray[Any], width: int) -> tuple[Array, Array]:
    """Return the F and W that training starts from."""
    scale = _JITTER if init == "figure" else _RANDOM_SCALE
    features = rng.normal(0, scale, (len(labels), width))
    weights = rng.normal(0, scale, (width, labels.max() + 1))
    if init == "balanced":
        left, values, right = np.linalg.svd(features @ weights)
        roots = np.sqrt(values[:width])
        return left[:, :width] * roots, roots[:, None] * right[:width]
    for label, centre in enumerate(_FREQUENT_CENTRES if init == "figure" else []):
        sideways = np.array([centre[1], -centre[0]]) / np.linalg.norm(centre)
        sides = np.linspace(-1, 1, np.count_nonzero(labels == label))[:, None]
        features[labels == label, :2] += centre + _SAMPLE_OFFSET * sides * sideways
        weights[:2, label] += centre
    return features, weights
