import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from phasetrace import Spectrum
from phasetrace.theory import recurrence
from phasetrace.theory.linear_parity import Answers, LinearModel, demonstrations, random_bits
from phasetrace.theory.toy_model import descend


def test_the_recurrence_has_the_papers_values():
    assert recurrence.ideal_shares(0.25, 1) == [0.25, 0.4]
    assert [recurrence.rounds_to_switch(one) for one in (0.5, 0.25, 0.05, 0.01)] == [0, 1, 4, 6]


@pytest.mark.parametrize("squared_error", [False, True])
def test_a_toy_step_is_autograds(squared_error):
    paths = descend(3, "random", steps=1, squared_error=squared_error)
    features, weights = (torch.tensor(one[0], requires_grad=True) for one in (paths.features, paths.weights))
    logits, labels = features @ weights, torch.tensor(paths.labels)
    squares = (logits - torch.eye(4)[labels]).square().sum() / 2 / 6
    (squares if squared_error else torch.nn.functional.cross_entropy(logits, labels)).backward()
    np.testing.assert_allclose(paths.features[1], (features - 0.25 * features.grad).detach())
    np.testing.assert_allclose(paths.weights[1], (weights - 0.25 * weights.grad).detach())
    assert paths.rankme()[0] == pytest.approx(
        Spectrum(np.linalg.eigvalsh(paths.features[0].T @ paths.features[0])).rankme()
    )


def test_the_toys_curve_is_an_independent_scripts():
    curve = np.median([descend(seed).rankme() for seed in range(20)], axis=0)
    np.testing.assert_allclose(curve[[0, 15, 200, 300]], [1.926, 1.878, 1.999, 1.992], atol=0.01)


def test_the_identities_need_a_balanced_start_and_small_steps():
    unbalanced, coarse = descend(0, "random", steps=3000, rate=0.01), descend(0, "balanced", steps=30, rate=5)
    assert unbalanced.drift() < 0.01 < min(unbalanced.pairing_error(), unbalanced.motion_error(), coarse.drift())


def test_sgd_reaches_the_logistic_regression_of_scikit_learn():
    generator = np.random.default_rng(0)
    data = demonstrations(random_bits(256 * 80, 8, generator), 0.3, generator)
    model = LinearModel.fit(data, 3200, generator)
    reference = LogisticRegression(C=1e4, fit_intercept=False).fit(data.bits, data.tokens[:, 0])
    np.testing.assert_allclose(model.first, reference.coef_[0], atol=0.01)
    copying = data.bits[:, 0] == data.tokens[:, 0]
    assert 1 / (1 + np.exp(-model.going_on.sum())) == pytest.approx(data.long[copying].mean(), abs=0.01)
    assert data.correct().all() and (model.later > 8).all()


def test_a_long_answer_with_a_wrong_step_is_wrong_whatever_its_end():
    bits, tokens = np.array([[1, -1, -1]] * 3), np.array([[1, -1, 1], [1, 1, 1], [1, 0, 0]])
    assert Answers(bits, tokens, np.array([True, True, False])).correct().tolist() == [True, False, True]
