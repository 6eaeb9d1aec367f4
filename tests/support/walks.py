"""Random walks and their relatives over checkpoints, and how often their correlations pass."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.signal import lfilter

from phasetrace.stats.curves.correlation import SIGNIFICANCE, correlation

Curve = Callable[[np.random.Generator, Any], Any]


def pythia_steps(count: int) -> Any:
    """Powers of two, then evenly spaced."""
    early = [0, *2 ** np.arange(min(10, count // 2 - 1))]
    return np.array([*early, *np.linspace(1000, 143_000, count - len(early))])


SPACINGS: dict[str, Callable[[np.random.Generator, int], Any]] = {
    "even": lambda rng, count: np.arange(count) * 100.0,
    "log": lambda rng, count: np.geomspace(1, 1e5, count),
    "Pythia": lambda rng, count: pythia_steps(count),
    "three stages": lambda rng, count: np.cumsum(np.resize(np.geomspace(1, 1000, count // 3 + 1), count)),
    "random": lambda rng, count: np.cumsum(rng.lognormal(0, 1.5, count)),
}


def walk(rng: np.random.Generator, steps: Any, sizes: Any = 1.0) -> Any:
    return np.cumsum(rng.normal(size=len(steps)) * sizes)


def timed_walk(rng: np.random.Generator, steps: Any) -> Any:
    """Its variance grows with the steps between two checkpoints."""
    gaps = np.diff(steps, prepend=steps[0])
    return walk(rng, steps, np.sqrt(gaps / gaps.mean()))


def span(steps: Any) -> Any:
    return np.linspace(0, 1, len(steps))


CURVES: dict[str, Curve] = {
    "Random walk": walk,
    "with drift": lambda rng, steps: walk(rng, steps) + 2 * np.arange(len(steps)),
    "in training time": timed_walk,
    "in training time, with drift": lambda rng, steps: timed_walk(rng, steps) + 2 * len(steps) * steps / steps[-1],
    "with a trend in log time": lambda rng, steps: walk(rng, steps) + 10 * np.log1p(steps),
    "with a trend in its square root": lambda rng, steps: walk(rng, steps) + 50 * np.sqrt(steps / steps[-1]),
    "with a rise that levels off": lambda rng, steps: walk(rng, steps) - 30 * np.exp(-5 * span(steps)),
    "with an S-shaped rise": lambda rng, steps: walk(rng, steps) + 15 * np.tanh(8 * span(steps) - 4),
    "with a peak": lambda rng, steps: walk(rng, steps) - 40 * np.abs(span(steps) - 0.5),
    "with a jump at one place": lambda rng, steps: walk(rng, steps) + 20 * (span(steps) > 0.5),
    "with noise of 3 steps": lambda rng, steps: walk(rng, steps) + 3 * rng.normal(size=len(steps)),
    "with shrinking steps": lambda rng, steps: walk(rng, steps, np.exp(-4 * span(steps))),
    "with heavy tails": lambda rng, steps: np.cumsum(rng.standard_t(2, len(steps))),
    "with momentum": lambda rng, steps: np.cumsum(lfilter([1], [1, -0.8], rng.normal(size=len(steps)))),
    "rounded to 3 steps": lambda rng, steps: np.round(walk(rng, steps) / 3),
    "flat for its first half": lambda rng, steps: walk(rng, steps, span(steps) > 0.5),
    "Noise on a decay": lambda rng, steps: rng.normal(size=len(steps)) + 200 * np.exp(-10 * span(steps)),
    "Noise on an S-shaped rise": lambda rng, steps: rng.normal(size=len(steps)) + 50 * np.tanh(12 * span(steps) - 6),
    "Noise alone": lambda rng, steps: rng.normal(size=len(steps)),
}


def share_passing(curve: Curve, spacing: str, count: int, pairs: int, *, copied: bool = False) -> float:
    """Of independent pairs, or of curves beside their copies with noise of a third of a step."""
    rng, passed = np.random.default_rng(0), 0
    for _ in range(pairs):
        steps = SPACINGS[spacing](rng, count)
        first = curve(rng, steps)
        second = first + rng.normal(size=count) / 3 if copied else curve(rng, steps)
        found = correlation(first, second, ranks=False, times=steps)
        passed += found is not None and found[1] < SIGNIFICANCE
    return passed / pairs
