"""The linear model of `toy-phases` in 16 dimensions and from random starts: its curves, claims and figure."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phasetrace.recipes.framework.claim_rules import four_in_five
from phasetrace.recipes.framework.figures import LINES_CAPTION, median_line
from phasetrace.recipes.framework.recipe import OUR_TEST, Evidence
from phasetrace.runs.claims import Figure, Panel
from phasetrace.sweep.step_schedule import scheduled_steps
from phasetrace.theory.toy_model import weighted_toy_rankme

WIDTH, FREQUENT, RARE = 16, 32, 128
# The frequent classes are 64 to 32 times as frequent as the rare ones, so that they are learned one after another.
_FREQUENCIES = np.r_[64 * np.arange(1, FREQUENT + 1) ** -0.2, np.ones(RARE)]
_MAIN = "skewed classes"
_CONDITIONS: dict[str, dict[str, Any]] = {
    _MAIN: {},
    "uniform classes": {"frequencies": np.ones(FREQUENT + RARE)},
    "no bottleneck": {"width": FREQUENT + RARE},
    "squared error": {"squared_error": True},
}
_MIN_RISE, _MIN_FALL = 1.5, 0.1


@dataclass(frozen=True)
class LargeToyCurves:
    """RankMe at each of `steps`, by condition, in arrays of shape (seeds, steps)."""

    steps: list[int]
    rankme: dict[str, NDArray[np.float64]]


def train_large_toy(seeds: tuple[int, ...], steps: int) -> LargeToyCurves:
    """Train the model and its three controls with each seed."""
    measured = sorted(scheduled_steps("log:80", steps, "steps"))
    usual = {"frequencies": _FREQUENCIES, "width": WIDTH, "steps": measured}
    rankme = {name: [weighted_toy_rankme(seed, **usual | own) for seed in seeds] for name, own in _CONDITIONS.items()}
    return LargeToyCurves(measured, {name: np.array(curves) for name, curves in rankme.items()})


def largest_fall(rankme: NDArray[np.float64], *, after_rise: float) -> float:
    """Return the largest share of RankMe that is lost after it has risen to `after_rise` times its lowest so far."""
    has_risen = rankme >= after_rise * np.minimum.accumulate(rankme)
    lowest_later = np.minimum.accumulate(rankme[::-1])[::-1]
    return float((1 - lowest_later / rankme)[has_risen].max(initial=0))


def judge_large_toy(curves: LargeToyCurves) -> list[Evidence]:
    """Judge whether the model compresses, and whether each control stops it."""
    # A control may never collapse, and so never rise much. Any fall after any rise counts against it.
    falls = {
        name: np.array([largest_fall(curve, after_rise=_MIN_RISE if name == _MAIN else 1.01) for curve in seeds])
        for name, seeds in curves.rankme.items()
    }
    compresses = four_in_five(falls[_MAIN] >= _MIN_FALL)

    def describe(name: str) -> str:
        return f"RankMe falls by {falls[name].min():.0%} to {falls[name].max():.0%}, in {len(falls[name])} seeds"

    def control(name: str, claim: str) -> Evidence:
        rule = "any fall after a rise is under half of the model's with the same seed, in four seeds of five"
        holds = four_in_five(falls[name] < falls[_MAIN] / 2) if compresses else None
        return Evidence(claim, "so with four classes", describe(name), rule, holds)

    return [
        Evidence(
            f"In {WIDTH} dimensions and from random starts, RankMe expands and then compresses",
            OUR_TEST,
            describe(_MAIN),
            f"it rises {_MIN_RISE} times, and then falls by {_MIN_FALL:.0%}, in four seeds of five",
            compresses,
        ),
        control("uniform classes", "At that size, uniform classes do not compress"),
        control("no bottleneck", "Nor does a model with no bottleneck"),
        control("squared error", "Nor does squared error"),
    ]


def draw_large_toy(curves: LargeToyCurves) -> Figure:
    """Draw RankMe. The wide control has a panel of its own, since its scale is ten times the others'."""
    lines = {name: median_line(name, curves.steps, seeds) for name, seeds in curves.rankme.items()}
    wide = lines.pop("no bottleneck")
    panels = [Panel("Step", "RankMe", part, log_x=True) for part in (list(lines.values()), [wide])]
    return Figure(f"The linear model with {FREQUENT + RARE} classes in {WIDTH} dimensions", LINES_CAPTION, panels)
