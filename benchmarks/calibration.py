"""How often the intervals cover, and how often the rule for phases is right, in simulation.

Name `intervals` or `phases` to run only that part.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np

from phasetrace.stats.geometry.feature_samples import RowSample

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import simulations
from support.simulations import OUTLIERS, SHAPES, THREE

# Checkpoints, and simulations for each shape, noise and place of the outlier.
PHASE_SIZES = {10: 40, 25: 40, 154: 8, 1500: 4, 15_000: 4}

# Samples, width, alpha, degrees of freedom of the tails, simulations.
SPECTRA = [
    (1000, 64, 1, None, 1000),
    (500, 128, 0.5, None, 1000),
    (500, 128, 2, None, 1000),
    (1000, 32, 0, None, 1000),
    (64, 256, 1, None, 1000),
    (500, 64, 1, 5, 1000),
    (1000, 512, 0.6, None, 400),
]


def rows(*arguments):
    return RowSample(simulations.power_law_features(*arguments))


def with_rare_outliers(rng):
    """One text in a thousand lies ten times further out, along one direction."""
    features = simulations.power_law_features(rng, 1000, 64, 1)
    features[rng.random(1000) < 1e-3, -1] = 22
    return RowSample(features)


def show(label, shares):
    print(f"{label}: RankMe {shares['rankme']:.1%}, alpha {shares['alpha']:.1%}", flush=True)


def phases(rng):
    for smooth in (False, True):
        rate = simulations.boundary_hit_rate(rng, 1000, smooth, with_alpha=True)
        print(f"boundaries within one checkpoint, {smooth=}: {rate:.1%}")
    for checkpoints in (5, 10, 25):
        rates = [f"{simulations.false_phase_rate(rng, 1000, checkpoints, noise):.1%}" for noise in (0.03, 0.1, 0.2)]
        print(f"a phase in flat noise of 3%, 10%, 20%, {checkpoints} checkpoints: {', '.join(rates)}", flush=True)
    for fall in (0, 0.08, 0.12, 0.17):
        rates = [f"{simulations.slight_compression_rate(rng, 200, fall, noise):.0%}" for noise in (0.003, 0.01, 0.03)]
        print(f"a last fall of {fall:.0%} is found, in noise of 0.3%, 1%, 3%: {', '.join(rates)}", flush=True)
    for size, curves_per_shape in PHASE_SIZES.items():
        for rho in (0, 0.8):
            rates = {
                shape: np.mean(
                    [simulations.phase_rates(rng, curves_per_shape, shape, size, rho, odd) for odd in OUTLIERS], axis=0
                )
                for shape in SHAPES
            }
            false = [rates[shape][0] for shape in SHAPES if SHAPES[shape][1] != THREE]
            exact = [rates[shape][1] for shape in SHAPES if SHAPES[shape][1] == THREE]
            print(
                f"{size} checkpoints, {rho=}: a false phase {np.mean(false):.1%} (worst shape {max(false):.1%}), "
                f"exactly three {np.mean(exact):.1%} (worst shape {min(exact):.1%})",
                flush=True,
            )


def intervals(rng):
    for *shape, count in SPECTRA:
        show(f"(samples, width, alpha, tails) = {shape}", simulations.coverage(partial(rows, rng, *shape), count))
    show(
        "all tokens of 200 texts, width 32", simulations.coverage(lambda: simulations.token_sample(rng, 200, 32), 1000)
    )
    show("paired change, 500 samples, width 64", simulations.paired_coverage(rng, 1000, 500, 64))
    show("rare outliers", simulations.coverage(partial(with_rare_outliers, rng), 1000))


if __name__ == "__main__":
    for name in sys.argv[1:] or ("intervals", "phases"):
        {"intervals": intervals, "phases": phases}[name](np.random.default_rng(0))
