"""Simulated features and curves, shared by the tests and benchmarks/calibration.py."""

from collections import Counter

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.signal import lfilter

from phasetrace.stats.curves.phases import detect_phases
from phasetrace.stats.geometry.feature_samples import RowSample, TokenSample
from phasetrace.stats.geometry.summary import summarise

TOKENS = np.geomspace(2e6, 3e11, 25)


def power_law_features(rng, samples, width, alpha, tails=None):
    """Gaussian features with eigenvalues i^-alpha, or Student's with `tails` degrees of freedom."""
    features = rng.standard_normal((samples, width)) * np.arange(1, width + 1) ** (-alpha / 2)
    return features / np.sqrt(rng.chisquare(tails, (samples, 1)) / tails) if tails else features


def token_sample(rng, count=None, width=None, texts=None):
    """The given texts' vectors, or `count` texts whose tokens share a topic and so are far from independent."""
    texts = texts or [
        power_law_features(rng, 1, width, 1) + 0.5 * power_law_features(rng, rng.integers(4, 12), width, 1)
        for _ in range(count)
    ]
    sample = TokenSample(len(texts), texts[0].shape[1], lambda chosen: [texts[index] for index in chosen])
    for index, vectors in enumerate(texts):
        sample.add(index, vectors)
    return sample


def paired_coverage(rng, simulations, samples, width):
    """The same for the change from a model to a slightly trained one, on shared texts."""
    changes = {"rankme": [], "alpha": []}
    for _ in range(simulations):
        before = power_law_features(rng, samples, width, 1)
        after = before + 0.3 * power_law_features(rng, samples, width, 0.5)
        first, second = summarise(RowSample(before)), summarise(RowSample(after))
        for metric, scale in (("rankme", np.log), ("alpha", float)):
            change = scale(second.value(metric)) - scale(first.value(metric))
            changes[metric].append((change, (second.spreads[metric] - first.spreads[metric]).margin()))
    tables = {metric: np.array(pairs).T for metric, pairs in changes.items()}
    return {
        metric: float(np.mean(abs(change - change.mean()) <= margin)) for metric, (change, margin) in tables.items()
    }


def coverage(draw, simulations):
    """For RankMe and alpha, the share of intervals that hold the mean over all simulations."""
    summaries = [summarise(draw()) for _ in range(simulations)]
    shares = {}
    for metric in ("rankme", "alpha"):
        estimates = [next(e for e in summary.estimates if e.metric == metric) for summary in summaries]
        expected = np.mean([estimate.value for estimate in estimates])
        shares[metric] = float(np.mean([estimate.low <= expected <= estimate.high for estimate in estimates]))
    return shares


def paper_curve(rng, smooth, noise=0.03):
    """Pythia's shape as read off the paper's plots: RankMe, alpha, and the indices of the true turning points."""
    knots = np.log([TOKENS[0], rng.uniform(1e8, 5e8), rng.uniform(2e10, 3e10), TOKENS[-1]])

    def curve(levels):
        log_tokens = np.log(TOKENS)
        return np.exp(
            PchipInterpolator(knots, np.log(levels))(log_tokens)
            if smooth
            else np.interp(log_tokens, knots, np.log(levels))
        )

    rankme, alpha = curve([400, 20, 800, rng.uniform(280, 400)]), curve([0.7, 1.8, 0.55, 0.8])
    trough = int(rankme.argmin())
    turns = [trough, trough + int(rankme[trough:].argmax())]
    return rankme * (1 + noise * rng.standard_normal(25)), alpha * (1 + noise * rng.standard_normal(25)), turns


def boundary_hit_rate(rng, simulations, smooth, with_alpha):
    """The share of curves that give exactly the three phases, with both boundaries within one checkpoint."""
    hits = 0
    for _ in range(simulations):
        rankme, alpha, turns = paper_curve(rng, smooth)
        phases, _ = detect_phases(TOKENS, rankme, alpha if with_alpha else None, from_init=True)
        if [phase.name for phase in phases] == ["warmup", "expansion", "compression"]:
            hits += np.abs(np.searchsorted(TOKENS, [phase.end for phase in phases[:2]]) - turns).max() <= 1
    return hits / simulations


def false_phase_rate(rng, simulations, checkpoints, noise):
    x = np.geomspace(1, 1e5, checkpoints)
    curves = np.exp(noise * rng.standard_normal((simulations, 2, checkpoints)))
    return float(np.mean([bool(detect_phases(x, 300 * a, b, from_init=True)[0]) for a, b in curves]))


def correlated_noise(rng, size, rho, deviation=0.03):
    """A stationary first-order autoregression."""
    shocks = rng.standard_normal(size)
    shocks[1:] *= np.sqrt(1 - rho**2)
    return deviation * lfilter([1], [1, -rho], shocks)


def _through(levels, places=None, smooth=False):
    """A shape that passes through `levels`, at the given shares of the checkpoints."""

    def shape(rng, x):
        progress, knots = np.linspace(0, 1, len(x)), np.linspace(0, 1, len(levels)) if places is None else places
        return np.exp(
            PchipInterpolator(knots, np.log(levels))(progress) if smooth else np.interp(progress, knots, np.log(levels))
        )

    return shape


def _paper(smooth):
    """Over the paper's range of tokens, stretched to the series on a log axis."""
    return lambda rng, x: _through(
        [400, 20, 800, rng.uniform(280, 400)],
        np.log(np.array([TOKENS[0], rng.uniform(1e8, 5e8), rng.uniform(2e10, 3e10), TOKENS[-1]]) / TOKENS[0])
        / np.log(TOKENS[-1] / TOKENS[0]),
        smooth,
    )(rng, x)


FALL, THREE = ["warmup"], ["warmup", "expansion", "compression"]
# RankMe without noise at the positions x, and its phases from initialisation.
SHAPES = {
    "flat": (_through([300, 300]), []),
    "falls by 10%": (_through([300, 270]), FALL),
    "falls by 30%": (_through([300, 210]), FALL),
    "falls by half": (_through([600, 300]), FALL),
    "falls to a twentieth": (_through([400, 20]), FALL),
    "falls in a line over steps": (lambda rng, x: 800 - 500 * x / x[-1], FALL),
    "falls as a power of the step": (lambda rng, x: 800 * (x / x[0]) ** (-1 / np.log(x[-1] / x[0])), FALL),
    "decays to a floor": (lambda rng, x: 300 + 500 * np.exp(-np.linspace(0, 8, len(x))), FALL),
    "falls, then a plateau": (_through([600, 300, 300], [0, 0.4, 1]), FALL),
    "a plateau, then falls": (_through([600, 600, 300]), FALL),
    "falls, with a plateau midway": (_through([800, 500, 500, 300]), FALL),
    "the paper's, sharp": (_paper(False), THREE),
    "the paper's, rounded": (_paper(True), THREE),
    "the paper's, in thirds": (_through([400, 20, 800, 400]), THREE),
    "the paper's, early turns": (_through([400, 20, 800, 340], [0, 0.08, 0.35, 1], True), THREE),
    "the paper's, a plateau last": (_through([400, 20, 800, 400, 400], [0, 0.2, 0.5, 0.7, 1]), THREE),
    "the paper's, plateaus first and on top": (
        _through([400, 400, 20, 800, 800, 400], [0, 0.2, 0.4, 0.6, 0.85, 1]),
        THREE,
    ),
}
OUTLIERS = ("none", "first", "last", "anywhere")


def noisy_curve(rng, shape, size, rho, outlier, log_spaced, with_alpha, deviation=0.03):
    """Positions, RankMe and alpha. An outlier is 1.1 to 4 times too high or too low, and moves alpha too."""
    x = np.geomspace(2e6, 3e11, size) if log_spaced else 1000.0 * np.arange(1, size + 1)
    level = np.log(SHAPES[shape][0](rng, x))
    if outlier != "none":
        position = {"first": 0, "last": -1, "anywhere": rng.integers(size)}[outlier]
        level[position] += rng.choice([-1, 1]) * np.exp(rng.uniform(*np.log(np.log([1.1, 4]))))
    rankme, alpha = (np.exp(curve + correlated_noise(rng, size, rho, deviation)) for curve in (level, 1.5 - level / 3))
    return x, rankme, alpha if with_alpha else None


def slight_compression_rate(rng, simulations, fall, noise):
    """How often a fall by this share over the last 7 of 25 checkpoints is found, after a collapse and an expansion."""
    progress = np.linspace(0, 1, 25)
    level = PchipInterpolator([0, 0.45, 0.75, 1], np.log([20, 2.2, 8, 8]))(progress)
    level += np.interp(progress, [0.75, 1], [0, np.log1p(-fall)])
    curves = np.exp(level + noise * rng.standard_normal((simulations, 25)))
    found = [[phase.name for phase in detect_phases(TOKENS, curve, None, from_init=True)[0]] for curve in curves]
    return found.count(THREE) / simulations


def phase_rates(rng, simulations, shape, size, rho, outlier, deviation=0.03):
    """The shares of curves that get a phase which is not there, and that get exactly their own.

    The curves take turns in being spaced evenly or on a log axis, and in having alpha.
    """
    false = exact = 0
    true_phases = SHAPES[shape][1]
    for trial in range(simulations):
        curve = noisy_curve(rng, shape, size, rho, outlier, trial % 2, trial // 2 % 2, deviation)
        names = [phase.name for phase in detect_phases(*curve, from_init=True)[0]]
        false += bool(Counter(names) - Counter(true_phases))
        exact += names == true_phases
    return false / simulations, exact / simulations
