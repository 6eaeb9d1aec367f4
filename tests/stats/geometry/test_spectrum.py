import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reptrix import alpha as reptrix_alpha
from reptrix import rankme as reptrix_rankme

from phasetrace import Covariance, PhasetraceError, PhasetraceWarning, Spectrum

from support.simulations import power_law_features

seeds = st.integers(0, 10_000)


def test_known_values():
    spectrum = Spectrum([1, 4])
    assert spectrum.rankme() == pytest.approx(1.6494, abs=1e-4)
    assert spectrum.top_share() == pytest.approx(0.8)
    assert spectrum.participation_ratio() == pytest.approx(25 / 17)
    assert Spectrum([100] * 10 + [4, 1]).tail_rankme() == pytest.approx(1.6494, abs=1e-4)


def test_the_cap_and_epsilon_are_by_name_only():
    spectrum = Spectrum(1 / np.arange(1, 4097))
    assert spectrum.rankme() == pytest.approx(431.1, abs=0.05)
    assert spectrum.rankme("authors") == spectrum.rankme("reptrix") == pytest.approx(281.8, abs=0.05)


@pytest.mark.filterwarnings("ignore:The sample limits")
def test_garrido_uses_singular_values_of_uncentred_features():
    assert Spectrum.from_features([[2, 0], [0, 1]]).rankme("garrido") == pytest.approx(1.8899, abs=1e-4)
    for shape in ((60, 9), (9, 60)):
        features = np.random.default_rng(0).standard_normal(shape) + 3
        shares = (singular := np.linalg.svd(features, compute_uv=False)) / singular.sum()
        expected = np.exp(-(shares * np.log(shares)).sum())
        assert Spectrum.from_features(features).rankme("garrido") == pytest.approx(expected, rel=1e-6)


@pytest.mark.filterwarnings("ignore:The sample limits")
@pytest.mark.parametrize(("samples", "width"), [(600, 160), (150, 300), (2150, 2100)])
def test_equals_reptrix_under_its_convention(samples, width):
    features = power_law_features(np.random.default_rng(0), samples, width, 0.9) + 5
    spectrum, tensor = Spectrum.from_features(features), torch.from_numpy(features)
    assert spectrum.rankme("reptrix") == pytest.approx(reptrix_rankme.get_rankme(tensor), rel=1e-9)
    assert spectrum.alpha("reptrix") == pytest.approx(reptrix_alpha.get_alpha(tensor)[0], rel=1e-6)


def test_alpha_is_the_weighted_fit_over_ranks_12_to_100():
    eigenvalues = np.exp(-np.sqrt(np.arange(1, 301)))
    ranks = np.arange(12, 101)
    slope, intercept = np.polyfit(-np.log(ranks), np.log(eigenvalues[11:100]), 1, w=ranks**-0.5)
    fit = Spectrum(eigenvalues).power_law()
    assert (fit.alpha, fit.intercept, fit.window) == (pytest.approx(slope), pytest.approx(intercept), (12, 100))
    assert 0.9 < fit.r2 < 0.999


@pytest.mark.parametrize(("size", "window"), [(101, (12, 100)), (64, (6, 48)), (32, (3, 24)), (4, (1, 3))])
def test_a_short_spectrum_scales_the_window(size, window):
    fit = Spectrum(np.arange(1, size + 1) ** -1.5).power_law()
    assert (fit.window, fit.alpha, fit.r2) == (window, pytest.approx(1.5), pytest.approx(1))


def test_zero_eigenvalues_stay_out_of_the_fit():
    spectrum = Spectrum([*np.arange(1, 41) ** -1.0, *np.zeros(200)])
    assert spectrum.alpha() == pytest.approx(1)
    with pytest.raises(PhasetraceError, match="only 40 eigenvalues are non-zero"):
        spectrum.alpha(window=(12, 100))


def test_a_large_mean_costs_no_precision():
    features = (np.random.default_rng(0).standard_normal((5000, 8)) + 1e4).astype(np.float32)
    assert Spectrum.from_features(features).rankme() == pytest.approx(8, abs=0.02)
    assert Covariance(8).update(features).spectrum().rankme() == pytest.approx(8, abs=0.02)


@pytest.mark.parametrize(
    ("features", "cause"),
    [
        (np.full((50, 4), 0.1), "the same for every sample"),
        (np.zeros((50, 4)), "the same for every sample"),
        (np.ones((1, 4)), "at least two samples"),
        (np.ones((0, 4)), "at least two samples"),
        ([[1, 2], [3, np.nan]], "Row 2"),
        (np.ones(5), "one row a sample"),
        ([[1, 2], [3]], "differ in length"),
        (np.ones((2, 40_000)), "exceed the limit"),
    ],
)
def test_no_spectrum_gives_a_message_and_no_number(features, cause):
    with pytest.raises(PhasetraceError, match=cause):
        Spectrum.from_features(features)


def test_a_small_sample_warns_that_it_limits_the_rank():
    with pytest.warns(PhasetraceWarning, match="sample limits the rank: 64 samples span at most 63 of 256"):
        Spectrum.from_features(np.random.default_rng(0).standard_normal((64, 256)))


@pytest.mark.filterwarnings("ignore:The sample limits")
@given(seeds, st.integers(3, 30), st.integers(2, 30))
def test_the_decomposition_gives_back_the_covariance(seed, samples, width):
    features = np.random.default_rng(seed).standard_normal((samples, width))
    spectrum = Spectrum.from_features(torch.from_numpy(features).requires_grad_())
    basis = spectrum.eigenvectors
    np.testing.assert_allclose(basis * spectrum.eigenvalues @ basis.T, np.cov(features.T, bias=True), atol=1e-12)
    assert 1 <= spectrum.rankme() <= min(samples - 1, width) + 1e-9
    assert not spectrum.eigenvalues.flags.writeable


@given(seeds, st.floats(1e-6, 1e6))
def test_metrics_ignore_rotation_scale_shift_and_order(seed, scale):
    rng = np.random.default_rng(seed)
    features = power_law_features(rng, 50, 12, 1)
    moved = (rng.permutation(features) @ np.linalg.qr(rng.standard_normal((12, 12)))[0] + 7) * scale
    before, after = Spectrum.from_features(features), Spectrum.from_features(moved)
    assert (after.rankme(), after.alpha()) == pytest.approx((before.rankme(), before.alpha()))


@given(seeds, st.lists(st.integers(0, 60), max_size=5))
def test_streamed_and_merged_equals_one_shot(seed, cuts):
    features = np.random.default_rng(seed).standard_normal((60, 6)) + np.linspace(0, 50, 60)[:, None]
    streamed, merged = Covariance(6), Covariance(6)
    for part in np.split(features, sorted(cuts)):
        streamed.update(part)
        merged.merge(Covariance(6).update(part))
    for accumulated in (streamed, merged):
        np.testing.assert_allclose(accumulated.spectrum().eigenvalues, Spectrum.from_features(features).eigenvalues)


def test_a_matrix_of_several_chunks_gives_the_plain_covariance():
    features = np.random.default_rng(0).standard_normal((10_000, 6)) + np.linspace(0, 50, 10_000)[:, None]
    spectrum = Spectrum.from_features(features)
    np.testing.assert_allclose(
        spectrum.eigenvalues, np.linalg.eigvalsh(np.cov(features.T, bias=True))[::-1], rtol=1e-12
    )
    np.testing.assert_allclose(spectrum.mean, features.mean(axis=0), rtol=1e-12)
