"""Correlations over checkpoints: their values, and the level and power of their test."""

import math

import numpy as np
import pytest
from scipy import stats

from phasetrace.stats.curves.correlation import correlation

from support.walks import CURVES, SPACINGS, share_passing


def test_the_coefficients_are_scipys():
    x, y = np.random.default_rng(0).normal(size=(2, 20)).round(1)
    assert correlation(x, x + y, ranks=False)[0] == pytest.approx(stats.pearsonr(x, x + y).statistic)
    assert correlation(x, x + y, ranks=True)[0] == pytest.approx(stats.spearmanr(x, x + y).statistic)


@pytest.mark.parametrize("second", [[1, 2, 3], [0.1] * 4, [1, 2, math.nan, 4]])
def test_a_short_flat_or_incomplete_curve_has_no_correlation(second):
    assert correlation(range(len(second)), second, ranks=False) is None


def test_removing_a_shared_trend_gives_the_partial_correlation():
    trend = np.arange(15.0)
    x, y = trend + np.random.default_rng(0).normal(size=(2, 15))
    (_, xy, xt), (_, _, yt) = np.corrcoef([x, y, trend])[:2]
    partial = (xy - xt * yt) / math.sqrt((1 - xt**2) * (1 - yt**2))
    assert xy > 0.9 and correlation(x, y, ranks=False, trend=trend)[0] == pytest.approx(partial)


@pytest.mark.parametrize("count", [10, 25, 154])
def test_independent_random_walks_seldom_pass(count):
    assert share_passing(CURVES["Random walk"], "even", count, 400) <= 0.05


@pytest.mark.parametrize("name", CURVES)
def test_nor_do_they_with_trends_noise_ties_or_uneven_steps(name):
    assert np.mean([share_passing(CURVES[name], spacing, 25, 40) for spacing in SPACINGS]) <= 0.08


@pytest.mark.parametrize("spacing", SPACINGS)
def test_a_walk_passes_against_a_noisy_copy_of_itself(spacing):
    assert share_passing(CURVES["with drift"], spacing, 25, 100, copied=True) >= 0.8


def test_a_correlation_that_the_changes_go_against_does_not_pass():
    steps, walk = np.arange(40), np.random.default_rng(0).normal(size=40).cumsum()
    r, p = correlation(5 * steps + walk, 5 * steps - walk, ranks=False)
    assert r > 0.99 and p == 1
    r, p = correlation(5 * steps + walk, 5 * steps - walk, ranks=False, trend=steps)
    assert r == pytest.approx(-1) and p < 1e-6


def test_straight_lines_and_short_series_do_not_pass():
    steps = np.arange(30)
    assert correlation(0.1 * steps, 7 - 0.3 * steps, ranks=False) == (pytest.approx(-1), 1)
    assert correlation([1, 2, 3, 4], [1, 5, 6, 9], ranks=True) == (pytest.approx(1), 1)
