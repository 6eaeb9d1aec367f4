import numpy as np
import pytest
import scipy.stats
import threadpoolctl

from phasetrace import PhasetraceWarning, Spectrum, spectrum_rows
from phasetrace.stats.geometry.feature_samples import RowSample
from phasetrace.stats.geometry.summary import summarise

from support.simulations import coverage, paired_coverage, power_law_features, token_sample


def by_metric(rows):
    return {row["metric"]: row for row in rows}


@pytest.mark.parametrize(("samples", "width", "alpha"), [(200, 24, 1), (400, 16, 0.5), (40, 48, 1)])
def test_intervals_cover_the_expected_value(samples, width, alpha):
    rng = np.random.default_rng(0)
    for metric, share in coverage(lambda: RowSample(power_law_features(rng, samples, width, alpha)), 400).items():
        assert 0.90 <= share <= 0.98, metric


def test_intervals_over_tokens_count_texts_as_the_independent_draws():
    rng = np.random.default_rng(0)
    for metric, share in coverage(lambda: token_sample(rng, 96, 12), 400).items():
        assert 0.90 <= share <= 0.98, metric


def test_paired_intervals_cover_the_expected_change():
    for metric, share in paired_coverage(np.random.default_rng(0), 300, 200, 16).items():
        assert 0.90 <= share <= 0.98, metric


def test_convergence_is_over_the_first_texts():
    features = power_law_features(np.random.default_rng(0), 200, 12, 1)
    rows = by_metric(spectrum_rows(features))
    for count in (25, 50, 100):
        part = Spectrum.from_features(features[:count])
        assert (rows[f"rankme@{count}"]["value"], rows[f"rankme@{count}"]["n"]) == (pytest.approx(part.rankme()), count)
        assert rows[f"alpha@{count}"]["value"] == pytest.approx(part.alpha())


def test_a_dominant_row_is_named_with_the_value_without_it():
    features = np.random.default_rng(0).standard_normal((300, 20))
    assert "rankme_without_dominant" not in by_metric(spectrum_rows(features))
    features[41] *= 12
    with pytest.warns(PhasetraceWarning, match="variance is in row 42"):
        rows = by_metric(spectrum_rows(features))
    expected = Spectrum.from_features(np.delete(features, 41, axis=0)).rankme()
    assert rows["rankme_without_dominant"]["value"] == pytest.approx(expected)


def test_token_groups_give_the_spectrum_of_all_tokens_with_and_without_a_dominant_text():
    rng = np.random.default_rng(0)
    texts = [rng.standard_normal((rng.integers(2, 9), 10)) + 3 for _ in range(100)]
    texts[7] *= 10
    summary = summarise(token_sample(rng, texts=texts))
    assert list(summary.dominant) == [7]
    assert summary.value("rankme") == pytest.approx(Spectrum.from_features(np.vstack(texts)).rankme())
    rest = Spectrum.from_features(np.vstack(texts[:7] + texts[8:]))
    assert summary.value("rankme_without_dominant") == pytest.approx(rest.rankme())


@pytest.mark.parametrize("convention", ["authors", "reptrix", "garrido"])
def test_a_convention_carries_through_to_the_interval(convention):
    features = power_law_features(np.random.default_rng(0), 200, 12, 1) + 1
    row = by_metric(spectrum_rows(features, convention=convention))["rankme"]
    assert row["value"] == pytest.approx(Spectrum.from_features(features).rankme(convention), rel=1e-12)
    assert row["low"] < row["value"] < row["high"]


def test_too_little_for_alpha_or_intervals_says_so_and_gives_the_rest():
    with pytest.warns(PhasetraceWarning) as caught:
        rows = by_metric(spectrum_rows([[2, 0], [-2, 0], [0, 1], [0, -1]]))
    assert [str(warning.message)[:20] for warning in caught] == ["There is no alpha. A", "There are no interva"]
    assert (rows["rankme"]["value"], rows["rankme"]["low"]) == (pytest.approx(1.6494, abs=1e-4), None)
    assert "alpha" not in rows


@pytest.mark.parametrize(("samples", "alpha"), [(1500, 1.0), (1500, 0.0), (1050, 1.0)])
def test_the_savings_on_wide_features_change_no_value_and_hardly_an_interval(monkeypatch, samples, alpha):
    rng = np.random.default_rng(0)
    features = power_law_features(rng, samples, 1100, alpha) * rng.lognormal(0, 0.3, (samples, 1))
    quick = summarise(RowSample(features))
    monkeypatch.setattr("phasetrace.stats.geometry.eigen._MIN_SIZE_FOR_LAPACK", 10**6)
    monkeypatch.setattr("phasetrace.stats.geometry.intervals._NEGLIGIBLE", 0)
    whole = summarise(RowSample(features))
    expected = np.linalg.eigvalsh(np.cov(features.T, bias=True))[::-1][:samples]
    np.testing.assert_allclose(quick.spectrum.eigenvalues, expected, atol=1e-12)
    for metric, spread in whole.spreads.items():
        assert (quick.spreads[metric] - spread).margin() < 0.05 * spread.margin()
        assert quick.spreads[metric].margin() == pytest.approx(spread.margin(), rel=0.01)


@pytest.mark.parametrize("alpha", [0, 1, 3])
def test_float32_features_get_the_intervals_of_their_float64_copy(alpha):
    random = np.random.default_rng(0)
    turn = np.linalg.qr(random.standard_normal((300, 300)))[0]
    features = (random.standard_normal((700, 300)) * np.arange(1, 301) ** (-alpha / 2) @ turn + 50).astype(np.float32)
    for single, double in zip(spectrum_rows(features), spectrum_rows(features.astype(float)), strict=True):
        assert single["value"] == pytest.approx(double["value"], rel=1e-10)
        if double["low"] is not None:
            assert single["high"] - single["low"] == pytest.approx(double["high"] - double["low"], rel=1e-4)


@pytest.mark.parametrize("threads", [1, 2, 4])
def test_subsamples_that_are_decomposed_beside_the_whole_have_their_own_spectra(threads):
    features = np.random.default_rng(0).standard_normal((1200, 140)) / np.arange(1, 141) ** 0.5
    with threadpoolctl.threadpool_limits(threads):
        values = {row["metric"]: row["value"] for row in spectrum_rows(features)}
    for count in (75, 150, 300, 600, 1200):
        shares = np.linalg.svd(features[:count] - features[:count].mean(axis=0), compute_uv=False) ** 2
        expected = np.exp(scipy.stats.entropy(shares))
        assert values["rankme" if count == 1200 else f"rankme@{count}"] == pytest.approx(expected, rel=1e-9)
