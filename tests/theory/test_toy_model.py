"""The linear model of the phases, against autograd and an independent script."""

import numpy as np
import pytest
import torch

from phasetrace import Spectrum
from phasetrace.theory.toy_model import train_toy_model


@pytest.mark.parametrize("squared_error", [False, True])
def test_a_toy_step_is_autograds(squared_error):
    toy = train_toy_model(3, "random", steps=1, squared_error=squared_error)
    features, weights = (torch.tensor(matrices[0], requires_grad=True) for matrices in (toy.features, toy.weights))
    logits, labels = features @ weights, torch.tensor(toy.labels)
    squares = (logits - torch.eye(4)[labels]).square().sum() / 2 / 6
    (squares if squared_error else torch.nn.functional.cross_entropy(logits, labels)).backward()
    np.testing.assert_allclose(toy.features[1], (features - 0.25 * features.grad).detach())
    np.testing.assert_allclose(toy.weights[1], (weights - 0.25 * weights.grad).detach())
    assert toy.rankme()[0] == pytest.approx(Spectrum(np.linalg.eigvalsh(toy.features[0].T @ toy.features[0])).rankme())


def test_the_toys_curve_is_an_independent_scripts():
    curve = np.median([train_toy_model(seed).rankme() for seed in range(20)], axis=0)
    np.testing.assert_allclose(curve[[0, 15, 200, 300]], [1.926, 1.878, 1.999, 1.992], atol=0.01)


def test_the_identities_need_a_balanced_start_and_small_steps():
    unbalanced, coarse = (
        train_toy_model(0, "random", steps=3000, learning_rate=0.01),
        train_toy_model(0, "balanced", steps=30, learning_rate=5),
    )
    assert (
        unbalanced.conservation_error()
        < 0.01
        < min(unbalanced.pairing_error(), unbalanced.motion_error(), coarse.conservation_error())
    )
