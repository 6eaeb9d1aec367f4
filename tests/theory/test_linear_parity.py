"""The linear model of parity, against scikit-learn."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from phasetrace.theory.linear_parity import LinearParityModel, ParityAnswers, demonstrations, random_bits


def test_sgd_reaches_the_logistic_regression_of_scikit_learn():
    generator = np.random.default_rng(0)
    data = demonstrations(random_bits(256 * 80, 8, generator), 0.3, generator)
    model = LinearParityModel.fit(data, 3200, generator)
    reference = LogisticRegression(C=1e4, fit_intercept=False).fit(data.bits, data.tokens[:, 0])
    np.testing.assert_allclose(model.first, reference.coef_[0], atol=0.01)
    copying = data.bits[:, 0] == data.tokens[:, 0]
    assert 1 / (1 + np.exp(-model.go_on.sum())) == pytest.approx(data.long[copying].mean(), abs=0.01)
    assert data.correct().all() and (model.later > 8).all()


def test_a_long_answer_with_a_wrong_step_is_wrong_whatever_its_end():
    bits, tokens = np.array([[1, -1, -1]] * 3), np.array([[1, -1, 1], [1, 1, 1], [1, 0, 0]])
    assert ParityAnswers(bits, tokens, np.array([True, True, False])).correct().tolist() == [True, False, True]
