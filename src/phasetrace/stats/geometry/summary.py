"""Summarise one probe's features: metrics, intervals, convergence with the sample size, and texts that dominate."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from phasetrace import keys
from phasetrace.console import join_and, three_digits
from phasetrace.errors import InputError, warn
from phasetrace.stats.arrays import Array, Floats, as_matrix, to_host
from phasetrace.stats.geometry.conventions import get_convention
from phasetrace.stats.geometry.eigen import Wanted
from phasetrace.stats.geometry.feature_samples import FeatureSample, RowSample
from phasetrace.stats.geometry.intervals import MIN_UNITS, Spread, directions_needed, prepare_replicates, spread_of
from phasetrace.stats.geometry.metrics import HEAD, ZERO_SHARE, compute_metrics
from phasetrace.stats.geometry.powerlaw import PowerLaw, Window, check_window, fit_power_law
from phasetrace.stats.geometry.spectrum import Spectrum, small_sample_warning, uncentred_spectrum, with_eigenvectors
from phasetrace.stats.geometry.threads import run_in_threads

# A text is suspect when it lies this many times further out, in squared distance, than the median text...
_FAR = 25
# ...or, in a probe too small for that, when it is fairly far out and holds this share of the variance alone.
_FAIRLY_FAR, _LARGE_SHARE = 10, 0.05
# Suspects dominate when they are few, and RankMe without them differs by this much.
_MAX_DOMINANT_SHARE, _MIN_EFFECT = 0.05, 0.05
_SMALL_COUNTS = (16, 31, 62)


@dataclass(frozen=True)
class Estimate:
    """One metric's value on `n` texts, with the bounds of its 95% interval if it has one."""

    metric: str
    value: float
    n: int
    low: float | None = None
    high: float | None = None


@dataclass
class Summary:
    """Everything that is reported about the features of one probe at one layer.

    Attributes:
        spectrum: The spectrum of all the features.
        estimates: The metrics, in the order of their rows.
        fit: The power law behind alpha, or None if there are too few eigenvalues for one.
        spreads: The sampling errors of ln RankMe and of alpha, under `rankme` and `alpha`.
        top_directions: As columns, the top ten eigenvectors, or as many as have any variance.
        dominant: The share of the variance of each text that dominates the spectrum, by the text's index.
        notes: Warnings for the user.
    """

    spectrum: Spectrum
    estimates: list[Estimate] = field(default_factory=list)
    fit: PowerLaw | None = None
    spreads: dict[str, Spread] = field(default_factory=dict)
    top_directions: Floats | None = None
    dominant: dict[int, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def value(self, metric: str) -> float:
        """Return the value of the estimate of this metric."""
        return next(estimate.value for estimate in self.estimates if estimate.metric == metric)


def spectrum_rows(
    features: ArrayLike, *, convention: str = "default", alpha_window: Window | None = None
) -> list[dict[str, Any]]:
    """Compute every metric that `Geometry` reports, for features that come from elsewhere.

    It warns of a sample that is too small, and of rows that dominate the spectrum.

    Args:
        features: An array, a tensor or nested lists, of shape (samples, width).
        convention: `default`, `authors`, `reptrix` or `garrido`, which docs/methods/geometry.md compares.
        alpha_window: The first and the last rank over which alpha is fitted, instead of the convention's.

    Returns:
        A dictionary for each metric, with `metric`, `value`, `n`, and the 95% bounds `low` and `high` or None.
    """
    get_convention(convention)
    if alpha_window:
        check_window(alpha_window)
    summary = summarise(RowSample(as_matrix(features)), convention, alpha_window)
    for note in summary.notes:
        warn(note)
    if summary.dominant:
        noun = "rows" if len(summary.dominant) > 1 else "row"
        rows = join_and([str(index + 1) for index in summary.dominant], 10)
        without, whole = (three_digits(summary.value(metric)) for metric in ("rankme_without_dominant", "rankme"))
        share = sum(summary.dominant.values())
        warn(f"{share:.1%} of the variance is in {noun} {rows}. Without that, RankMe is {without}, not {whole}.")
    return [asdict(estimate) for estimate in summary.estimates]


def summarise(sample: FeatureSample, convention: str = "default", window: Window | None = None) -> Summary:
    """Return RankMe, alpha and the other spectrum metrics of a probe's features, with 95% intervals."""
    summary, add_intervals = summarise_without_intervals(sample, convention, window)
    add_intervals()
    return summary


def summarise_without_intervals(
    sample: FeatureSample, convention: str, window: Window | None
) -> tuple[Summary, Callable[[], None]]:
    """Return a sample's summary without intervals, and a function that adds them to it.

    That function needs neither the features nor their device, so it can run while a GPU goes on to the next layer.
    """
    rules = get_convention(convention)
    uncentred = rules.uncentred_singular_values
    wanted: Wanted = len if uncentred else partial(directions_needed, top=(window or rules.window)[1])
    (spectrum, basis), subsamples = _decompose_with_subsamples(sample, wanted, vectors=uncentred)
    summary = Summary(with_eigenvectors(spectrum, basis if uncentred else None))
    count = (spectrum.eigenvalues[:HEAD] > ZERO_SHARE * spectrum.eigenvalues[0]).sum()
    summary.top_directions = to_host(basis[:, : int(count)])
    if warning := small_sample_warning(spectrum.n or 0, sample.width):
        summary.notes.append(warning)
    try:
        summary.fit = spectrum.power_law(convention, window=window)
    except InputError as error:
        summary.notes.append(f"There is no alpha. {error}")
    replicates: dict[str, Callable[[], Floats]] = {}
    if sample.units >= MIN_UNITS:
        centred = cache(prepare_replicates(sample, spectrum, basis, top=summary.fit.window[1] if summary.fit else 0))
        replicates = {"alpha": centred, "rankme": centred} if summary.fit else {"rankme": centred}
        if uncentred:
            origin = uncentred_spectrum(summary.spectrum)
            replicates["rankme"] = prepare_replicates(sample, origin, origin.eigenvectors, centred=False)
    else:
        summary.notes.append(f"There are no intervals, which need at least {MIN_UNITS} samples.")
    _add_metrics(summary, sample.texts, convention)
    _add_dominant(summary, sample, convention)
    for count, subsample in subsamples:
        with suppress(InputError):
            _add_subsample_metrics(summary, partial(keys.at_text_count, count=count), subsample, count, convention)
    return summary, partial(_add_intervals, summary, replicates, sample.units, convention)


def metrics_at_common_counts(sample: FeatureSample, summary: Summary, convention: str) -> dict[str, dict[str, float]]:
    """Return RankMe and alpha of the first 16, 31, 62, 125, 250 and so on texts, by that count.

    Both depend on the number of texts, so probes of different sizes are compared at the largest count that they share.
    Counts that the summary has already are left out.
    """
    by_count: dict[str, dict[str, float]] = {}
    if not isinstance(sample, RowSample):
        return by_count
    counts = [*_SMALL_COUNTS, *(125 << doublings for doublings in range(sample.texts.bit_length()))]
    for count in counts:
        if count < sample.texts and all(
            estimate.metric != keys.at_text_count("rankme", count) for estimate in summary.estimates
        ):
            with suppress(InputError):
                spectrum = sample.first(count, vectors=get_convention(convention).uncentred_singular_values)
                values = by_count[str(count)] = {"rankme": spectrum.rankme(convention)}
                if summary.fit:
                    values["alpha"] = spectrum.alpha(window=summary.fit.window)
    return by_count


def add_without_massive(summary: Summary, sample: FeatureSample, coordinates: list[int], convention: str) -> None:
    """Add RankMe and alpha of the features without the coordinates that hold massive activations."""
    with suppress(InputError):
        rest = sample.without_coordinates(coordinates, vectors=get_convention(convention).uncentred_singular_values)
        _add_subsample_metrics(summary, keys.without_massive, rest, sample.texts, convention)


def _decompose_with_subsamples(
    sample: FeatureSample, wanted: Wanted, *, vectors: bool
) -> tuple[tuple[Spectrum, Array], list[tuple[int, Spectrum]]]:
    """Return the sample's spectrum with its leading eigenvectors, and each subsample's size and spectrum."""
    # These come first, since the whole sample's covariance goes on from theirs.
    prefixes = list(sample.prefixes(vectors=vectors))

    def subsamples() -> list[tuple[int, Spectrum]]:
        spectra = []
        for count, spectrum_of in prefixes:
            with suppress(InputError):
                spectra.append((count, spectrum_of()))
        return spectra

    jobs: list[Callable[[], Any]] = [partial(sample.eigendecompose, wanted), subsamples]
    side = min(int(sample.counts.sum()), sample.width)
    whole, parts = run_in_threads(jobs, side) if sample.is_on_host else [job() for job in jobs]
    return whole, parts


def _add_intervals(summary: Summary, replicates: dict[str, Callable[[], Floats]], units: int, convention: str) -> None:
    """Give each metric in `replicates` its interval. RankMe's is symmetric in the logarithm, and within its range."""

    def alpha(eigenvalues: Floats) -> float:
        assert summary.fit
        return fit_power_law(eigenvalues, summary.fit.window).alpha

    for metric, spectra in replicates.items():
        index = [estimate.metric for estimate in summary.estimates].index(metric)
        value = summary.estimates[index].value
        is_rank = metric == "rankme"
        spread = spread_of(get_convention(convention).entropy if is_rank else alpha, spectra(), units, smooth=is_rank)
        low, high = value - spread.margin(), value + spread.margin()
        if is_rank:
            factor, ceiling = float(np.exp(spread.margin())), max(value, float(len(summary.spectrum.eigenvalues)))
            low, high = max(1.0, value / factor), min(ceiling, value * factor)
        summary.spreads[metric] = spread
        summary.estimates[index] = replace(summary.estimates[index], low=low, high=high)


def _add_metrics(summary: Summary, n: int, convention: str) -> None:
    values = {"rankme": summary.spectrum.rankme(convention)}
    if summary.fit:
        values |= {"alpha": summary.fit.alpha, "alpha_r2": summary.fit.r2}
    values |= compute_metrics(summary.spectrum.eigenvalues)
    summary.estimates += [Estimate(metric, value, n) for metric, value in values.items()]


def _add_dominant(summary: Summary, sample: FeatureSample, convention: str) -> None:
    """Record the few far-off texts that change RankMe, if there are any, and add the metrics without them."""
    assert summary.spectrum.mean is not None
    energies = sample.energies(summary.spectrum.mean)
    shares, distances = energies / energies.sum(), energies / sample.counts
    typical = np.median(distances)
    suspect = (distances > _FAR * typical) | ((distances > _FAIRLY_FAR * typical) & (shares > _LARGE_SHARE))
    texts = sorted(np.flatnonzero(suspect).tolist(), key=lambda text: -shares[text])
    if not texts or len(texts) > max(1, _MAX_DOMINANT_SHARE * sample.texts):
        return
    with suppress(InputError):
        rest = sample.without(texts, vectors=get_convention(convention).uncentred_singular_values)
        if abs(rest.rankme(convention) / summary.value("rankme") - 1) >= _MIN_EFFECT:
            summary.dominant = {text: float(shares[text]) for text in texts}
            _add_subsample_metrics(summary, keys.without_dominant, rest, sample.texts - len(texts), convention)


def _add_subsample_metrics(
    summary: Summary, name_of: Callable[[str], str], spectrum: Spectrum, n: int, convention: str
) -> None:
    """Add RankMe of a part of the sample, and its alpha over the whole sample's window.

    If that window does not fit the part, this raises an `InputError` after adding RankMe.
    """
    summary.estimates.append(Estimate(name_of("rankme"), spectrum.rankme(convention), n))
    if summary.fit:
        summary.estimates.append(Estimate(name_of("alpha"), spectrum.alpha(window=summary.fit.window), n))
