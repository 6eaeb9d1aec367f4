"""Everything that is said about one spectrum: metrics, intervals, convergence and the texts that dominate it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from phasetrace.console import listed, number
from phasetrace.errors import InputError, warn
from phasetrace.stats.geometry.conventions import Floats, convention_named
from phasetrace.stats.geometry.intervals import FEWEST_UNITS, Spread, directions_needed, replicates_of, spread_of
from phasetrace.stats.geometry.metrics import compute_metrics
from phasetrace.stats.geometry.powerlaw import PowerLaw, Window, check_window, fit_power_law
from phasetrace.stats.geometry.samples import FeatureSample, RowSample
from phasetrace.stats.geometry.spectrum import Spectrum, about_origin, as_matrix, on_host, sample_limit

# A text is suspect when it lies this many times further out, in squared distance, than the median text...
_FAR = 25
# ...or, in a probe too small for that, when it is fairly far out and holds this share of the variance alone.
_FAIRLY_FAR, _LARGE_SHARE = 10, 0.05
# Suspects dominate when they are few, and RankMe without them differs by this much.
_FEW, _EFFECT = 0.05, 0.05
_SMALL_COUNTS = (16, 31, 62)


@dataclass(frozen=True)
class Estimate:
    metric: str
    value: float
    n: int
    low: float | None = None
    high: float | None = None


@dataclass
class Summary:
    spectrum: Spectrum
    estimates: list[Estimate] = field(default_factory=list)
    fit: PowerLaw | None = None
    spreads: dict[str, Spread] = field(default_factory=dict)
    dominant: dict[int, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def value(self, metric: str) -> float:
        return next(estimate.value for estimate in self.estimates if estimate.metric == metric)


def spectrum_rows(
    features: ArrayLike, *, convention: str = "default", alpha_window: Window | None = None
) -> list[dict[str, Any]]:
    """All that `Geometry` reports, for a matrix with one row a sample: rows of metric, value, low, high and n."""
    convention_named(convention)
    if alpha_window:
        check_window(alpha_window)
    summary = summarise(RowSample(as_matrix(features)), convention, alpha_window)
    for note in summary.notes:
        warn(note)
    if summary.dominant:
        rows = "row" + "s" * (len(summary.dominant) > 1) + " " + listed([str(at + 1) for at in summary.dominant], 10)
        without, whole = (number(summary.value(metric)) for metric in ("rankme_without_dominant", "rankme"))
        share = sum(summary.dominant.values())
        warn(f"{share:.1%} of the variance is in {rows}. Without that, RankMe is {without}, not {whole}.")
    return [asdict(estimate) for estimate in summary.estimates]


def summarise(sample: FeatureSample, convention: str = "default", window: Window | None = None) -> Summary:
    """`spreads` holds the errors of ln RankMe and of alpha; `dominant` maps texts to their shares of the variance."""
    summary, add_intervals = without_intervals(sample, convention, window)
    add_intervals()
    return summary


def without_intervals(
    sample: FeatureSample, convention: str, window: Window | None
) -> tuple[Summary, Callable[[], None]]:
    """All that needs the sample, and the way to add the intervals, which is work for the host alone."""
    rules = convention_named(convention)
    uncentred, parts = rules.uncentred_singular_values, list[tuple[int, Spectrum]]()
    # The smaller parts first, since each covariance goes on from the one before.
    for count, spectrum_of in sample.prefixes(vectors=uncentred):
        with suppress(InputError):
            parts.append((count, spectrum_of()))
    spectrum, basis = sample.leading(len if uncentred else partial(directions_needed, top=(window or rules.window)[1]))
    summary = Summary(on_host(spectrum, basis if uncentred else None))
    if limit := sample_limit(spectrum.n or 0, sample.width):
        summary.notes.append(limit)
    try:
        summary.fit = spectrum.power_law(convention, window=window)
    except InputError as error:
        summary.notes.append(f"There is no alpha. {error}")
    replicates: dict[str, Callable[[], Floats]] = {}
    if sample.units >= FEWEST_UNITS:
        usual = cache(replicates_of(sample, spectrum, basis, top=summary.fit.window[1] if summary.fit else 0))
        replicates = {"alpha": usual, "rankme": usual} if summary.fit else {"rankme": usual}
        if uncentred:
            origin = about_origin(summary.spectrum)
            replicates["rankme"] = replicates_of(sample, origin, origin.eigenvectors, centred=False)
    else:
        summary.notes.append(f"There are no intervals, which need at least {FEWEST_UNITS} samples.")
    _add_metrics(summary, sample.texts, convention)
    _add_dominant(summary, sample, convention)
    for count, part in parts:
        with suppress(InputError):
            _add_pair(summary, f"@{count}", part, count, convention)
    return summary, partial(_add_intervals, summary, replicates, sample.units, convention)


def at_common_counts(sample: FeatureSample, summary: Summary, convention: str) -> dict[str, dict[str, float]]:
    """RankMe and alpha of the first 125, 250, 500 and so on texts, by that count.

    Both depend on the number of texts, so probes of different sizes are compared at the largest count that they share.
    """
    found: dict[str, dict[str, float]] = {}
    if not isinstance(sample, RowSample):
        return found
    counts = [*_SMALL_COUNTS, *(125 << doublings for doublings in range(sample.texts.bit_length()))]
    for count in counts:
        if count < sample.texts and all(estimate.metric != f"rankme@{count}" for estimate in summary.estimates):
            with suppress(InputError):
                spectrum = sample.first(count, vectors=convention_named(convention).uncentred_singular_values)
                values = found[str(count)] = {"rankme": spectrum.rankme(convention)}
                if summary.fit:
                    values["alpha"] = spectrum.alpha(window=summary.fit.window)
    return found


def _add_intervals(summary: Summary, replicates: dict[str, Callable[[], Floats]], units: int, convention: str) -> None:
    def alpha(eigenvalues: Floats) -> float:
        assert summary.fit
        return fit_power_law(eigenvalues, summary.fit.window).alpha

    for metric, spectra in replicates.items():
        at, one = next(pair for pair in enumerate(summary.estimates) if pair[1].metric == metric)
        is_rank = metric == "rankme"
        spread = spread_of(convention_named(convention).entropy if is_rank else alpha, spectra(), units, smooth=is_rank)
        low, high = one.value - spread.margin(), one.value + spread.margin()
        if is_rank:
            factor, ceiling = float(np.exp(spread.margin())), max(one.value, float(len(summary.spectrum.eigenvalues)))
            low, high = max(1.0, one.value / factor), min(ceiling, one.value * factor)
        summary.spreads[metric], summary.estimates[at] = spread, replace(one, low=low, high=high)


def _add_metrics(summary: Summary, n: int, convention: str) -> None:
    values = {"rankme": summary.spectrum.rankme(convention)}
    if summary.fit:
        values |= {"alpha": summary.fit.alpha, "alpha_r2": summary.fit.r2}
    values |= compute_metrics(summary.spectrum.eigenvalues)
    summary.estimates += [Estimate(metric, value, n) for metric, value in values.items()]


def _add_dominant(summary: Summary, sample: FeatureSample, convention: str) -> None:
    assert summary.spectrum.mean is not None
    energies = sample.energies(summary.spectrum.mean)
    shares, distances = energies / energies.sum(), energies / sample.counts()
    typical = np.median(distances)
    suspect = (distances > _FAR * typical) | ((distances > _FAIRLY_FAR * typical) & (shares > _LARGE_SHARE))
    texts = sorted(np.flatnonzero(suspect).tolist(), key=lambda text: -shares[text])
    if not texts or len(texts) > max(1, _FEW * sample.texts):
        return
    with suppress(InputError):
        rest = sample.without(texts, vectors=convention_named(convention).uncentred_singular_values)
        if abs(rest.rankme(convention) / summary.value("rankme") - 1) >= _EFFECT:
            summary.dominant = {text: float(shares[text]) for text in texts}
            _add_pair(summary, "_without_dominant", rest, sample.texts - len(texts), convention)


def _add_pair(summary: Summary, suffix: str, spectrum: Spectrum, n: int, convention: str) -> None:
    """RankMe of part of the sample, and its alpha if the whole sample's window fits it."""
    summary.estimates.append(Estimate(f"rankme{suffix}", spectrum.rankme(convention), n))
    if summary.fit:
        summary.estimates.append(Estimate(f"alpha{suffix}", spectrum.alpha(window=summary.fit.window), n))
