"""Forecasts each problem's accuracy after RL, by doing to it what public runs did to their own problems.

A run's effect has two parts: it mends the form of some right answers, and it multiplies every problem's odds by one
factor. How far RL goes depends on its budget, which samples cannot show, so the forecast spans the runs' effects.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from phasetrace.analysis.forecast.bootstrap import Array
from phasetrace.runs.storage.rollouts import Rollouts
from phasetrace.stats.beta_binomial import Counts


class Effect(NamedTuple):
    """What one RL run did on one set of problems.

    Attributes:
        mended: The share of the answers in the wrong form that came to count, or None if the run has no texts.
        log_factor: The logarithm of the factor on every problem's odds.
        gain: Its plain gain in accuracy, for the baseline.
    """

    mended: float | None
    log_factor: float
    gain: float


# Fitted by benchmarks/real_forecast.py, and checked against the data by a test. docs/figures.md names the sources.
PUBLIC_RUNS = {
    "algorithmic on algebra": Effect(0.18, 3.75, 0.335),
    "algorithmic on geometry": Effect(0.12, 3.88, 0.223),
    "games on algebra": Effect(0.22, 2.43, 0.250),
    "games on geometry": Effect(0.10, 1.96, 0.060),
    "games on graphs": Effect(0.11, 0.43, 0.044),
    "logic on graphs": Effect(0.64, -0.12, 0.109),
    "one-shot on maths": Effect(None, 1.31, 0.155),
}
_FEWEST_CHECKED = 20


class Chances:
    """The problems of one checkpoint, with their counts of right answers as scored and in any form."""

    def __init__(self, rollouts: Rollouts) -> None:
        self._scored, self._checked = Counts.of(rollouts.drawn, rollouts.right), rollouts.is_checked
        self._sides = []
        if self._checked.sum() >= _FEWEST_CHECKED and rollouts.wrong_form.any():
            drawn, right = rollouts.drawn[self._checked], rollouts.right[self._checked]
            self._sides = [
                Counts.of(drawn, right),
                Counts.of(drawn, right + rollouts.count(rollouts.wrong_form)[self._checked]),
            ]

    def after(self, mended: float, log_factor: float) -> Array:
        """Return each problem's expected accuracy after a run with this effect."""
        chances = self._scored.amplified(log_factor)
        if not self._sides:
            return chances
        by_form = self._sides[1].amplified(log_factor) - self._sides[0].amplified(log_factor)
        # A problem that the grader did not read gets the mean of those that it did.
        gains = np.full(len(chances), by_form.mean())
        gains[self._checked] = by_form
        return np.asarray(chances + mended * gains)

    def expected(self, effects: Sequence[Effect]) -> Array:
        """Return each problem's forecast, which is the mean of what these runs would do to it."""
        usual = float(np.mean([effect.mended for effect in effects if effect.mended is not None]))
        return np.asarray(
            np.mean([self.after(usual if mended is None else mended, log) for mended, log, _ in effects], 0)
        )

    def forecast(self, effects: Sequence[Effect]) -> dict[str, Any]:
        """Return the forecast of the mean accuracy, in a range from the weakest effect to the strongest.

        The upper end has every form mended, which none of these runs did, but a run that is rewarded for it soon does.
        """
        factors = [effect.log_factor for effect in effects]
        ends = {
            "value": self.expected(effects),
            "low": self.after(0, min(factors)),
            "high": self.after(1, max(factors)),
        }
        return {name: float(np.clip(chances.mean(), 0, 1)) for name, chances in ends.items()}
