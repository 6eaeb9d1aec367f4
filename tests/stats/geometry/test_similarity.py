import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, spatial, stats

from phasetrace.stats.geometry import similarity
from phasetrace.stats.geometry.conventions import CONVENTIONS
from phasetrace.stats.geometry.rankme_parts import rankme_parts
from phasetrace.stats.seed_differences import seed_margin

RULES = CONVENTIONS["default"]


def related(seed, n, widths, noise=1.0):
    rng, mixing = np.random.default_rng(seed), np.random.default_rng(0)
    shared = rng.normal(size=(n, 5))
    return [3 + shared @ mixing.normal(size=(5, width)) + noise * rng.normal(size=(n, width)) for width in widths]


@pytest.mark.parametrize(("n", "widths"), [(200, (30, 30)), (40, (300, 20)), (500, (8, 64))])
def test_cka_equals_ckatorchs(n, widths):
    from ckatorch import cka_base

    x, y = related(1, n, widths, 2)
    expected = float(cka_base(torch.tensor(x), torch.tensor(y), unbiased=True))
    for convert in (np.asarray, torch.tensor):
        assert similarity.cka_estimate(convert(x), convert(y))["value"] == pytest.approx(expected, abs=1e-6)


def test_independent_wide_features_have_no_cka():
    for seed in range(5):
        x, y = np.random.default_rng(seed).normal(size=(2, 200, 1000))
        assert abs(similarity.cka_estimate(x, y)["value"]) < 0.02


def test_the_interval_of_cka_covers_its_value_on_endless_texts():
    truth = similarity.cka_estimate(*related(0, 100_000, (20, 30), 3))["value"]
    found = [similarity.cka_estimate(*related(seed, 300, (20, 30), 3)) for seed in range(1, 301)]
    assert 0.92 <= np.mean([each["low"] <= truth <= each["high"] for each in found]) <= 0.985


def test_neighbours_and_directions_equal_scipys(monkeypatch):
    monkeypatch.setattr(similarity, "_SIMILARITIES_AT_ONCE", 1000)
    matrices = related(2, 90, (24, 24))
    centred = [matrix - matrix.mean(axis=0) for matrix in matrices]
    nearest = [spatial.distance.cdist(matrix, matrix, "cosine").argsort(axis=1)[:, 1:11] for matrix in centred]
    expected = np.mean([len(set(first) & set(second)) / 10 for first, second in zip(*nearest, strict=True)])
    assert similarity.neighbour_overlap(*map(similarity.nearest_neighbours, matrices)) == pytest.approx(expected)
    angles = linalg.subspace_angles(*(np.linalg.svd(matrix)[2][:10].T for matrix in centred))
    found = similarity.subspace_overlap(*map(similarity.top_directions, matrices))
    assert found == pytest.approx(np.mean(np.cos(angles) ** 2))


def test_equal_texts_do_not_shuffle_the_neighbours():
    rng = np.random.default_rng(0)
    table, tokens = rng.normal(size=(5, 16)), rng.integers(5, size=200)
    found = [similarity.nearest_neighbours(each[tokens]) for each in (table, table + 1e-3 * rng.normal(size=(5, 16)))]
    assert similarity.neighbour_overlap(*found) == 1


@given(st.integers(0, 1000), st.integers(2, 300), st.integers(2, 300), st.sampled_from(["default", "authors"]))
def test_the_parts_of_a_change_add_up(seed, first, second, convention):
    rng, rules = np.random.default_rng(seed), CONVENTIONS[convention]
    before, after = (np.sort(rng.lognormal(rng.normal(0, 5), 2, size))[::-1] for size in (first, second))
    change = np.exp(rules.entropy(after)) - np.exp(rules.entropy(before))
    assert sum(rankme_parts(before, after, rules).values()) == pytest.approx(change, rel=1e-3, abs=1e-2)


@pytest.mark.parametrize(("band", "ranks"), [("top", [0]), ("2-10", range(1, 10)), ("11-100", range(10, 100))])
def test_a_change_in_one_band_is_that_bands_whatever_the_scale(band, ranks):
    before = 1 / np.arange(1, 301)
    after = before.copy()
    after[list(ranks)] *= 1.08
    parts = rankme_parts(before, 1000 * after, RULES)
    assert parts[band] == pytest.approx(np.exp(RULES.entropy(after)) - np.exp(RULES.entropy(before)))


def test_the_margin_between_seeds_is_welchs():
    before, after = [1.0, 1.4, 0.9], [2.0, 2.9, 2.2, 1.5]
    low, high = stats.ttest_ind(after, before, equal_var=False).confidence_interval()
    assert seed_margin(before, after) == pytest.approx((high - low) / 2)
    low, high = stats.ttest_ind(after, before[:1]).confidence_interval()
    assert seed_margin(before[:1], after) == pytest.approx((high - low) / 2) and seed_margin([1], [2]) is None
