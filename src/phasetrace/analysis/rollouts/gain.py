"""Where a gain in sampled accuracy came from: did RL amplify what was there, or find something new?"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import gammaln

from phasetrace.analysis.forecast.bootstrap import Array, estimate, ratio, resampled_sums
from phasetrace.stats.mean_intervals import paired_estimate
from phasetrace.stats.odds_factor import fit_odds_factor

Estimate = dict[str, Any]

NO_DIFFERENT, WORSE, AMPLIFIED = "no different", "worse", "amplified"
FORM, SOMETHING_NEW, CANNOT_TELL = "mostly form", "something new", "cannot tell"
_FEWEST_PROBLEMS, _MOST_FACTOR_A_SAMPLE = 20, 4


@dataclass(frozen=True)
class GainSplit:
    """A change in sampled accuracy, in three parts that add up to it. Each has a `value`, `low` and `high`.

    Attributes:
        verdict: `no different`, `worse`, `mostly form`, `amplified`, `something new` or `cannot tell`.
        problems: The number of problems that the parts are from.
        total: The change on those problems.
        form: The part from right answers that came to count, or None if their form is not known.
        common: The part from one factor on every problem's odds.
        rest: What neither explains.
        odds_factor: That factor.
        gained: The number of problems that only the second solves, out of all that the two share.
        gained_by_noise: How many that would be if the two were one model, as a `value` with its 95% `high`.
        lost: The number that only the first solves.
        lost_by_noise: Likewise.
    """

    verdict: str
    problems: int
    total: Estimate
    form: Estimate | None
    common: Estimate
    rest: Estimate
    odds_factor: Estimate
    gained: int
    gained_by_noise: Estimate
    lost: int
    lost_by_noise: Estimate


def split_gain(drawn: Array, right: Array, in_any_form: Array | None = None) -> GainSplit | None:
    """Split the change between counts of shape (2, problems), or return None if they are too few to tell anything.

    `in_any_form` counts the right answers whatever their form, and is NaN where a problem's are not known.
    """
    if drawn.shape[1] < _FEWEST_PROBLEMS or np.median(drawn, axis=1).min() < 2:
        return None
    solved = right > 0
    counts: dict[str, Any] = {
        "gained": int((solved[1] & ~solved[0]).sum()),
        "lost": int((solved[0] & ~solved[1]).sum()),
    }
    counts |= {"gained_by_noise": _solved_by_one(drawn, right, 1), "lost_by_noise": _solved_by_one(drawn, right, 0)}
    form, content, counted = None, right, 1.0
    if in_any_form is not None and (known := ~np.isnan(in_any_form).any(axis=0)).sum() >= min(100, drawn.shape[1]):
        drawn, right, content = drawn[:, known], right[:, known], in_any_form[:, known].astype(int)
        (scored_before, scored), (any_before, any_after) = (
            resampled_sums((part / drawn).T).T for part in (right, content)
        )
        counted = float(ratio(scored, any_after, 1)[0])
        form = estimate(
            (any_before * ratio(scored, any_after, 1) - scored_before) / resampled_sums(np.ones(known.sum()))
        )
    total, fit = paired_estimate(*(right / drawn)), fit_odds_factor(drawn, content)
    total.pop("n")
    common = dict(zip(("value", "low", "high"), (counted * gain for gain in fit.gain), strict=True))
    value = total["value"] - (form["value"] if form else 0) - common["value"]
    margins = [math.hypot(common[end] - common["value"], 1.96 * counted * fit.noise) for end in ("high", "low")]
    rest = {"value": value, "low": value - margins[0], "high": value + margins[1]}
    factor = dict(zip(("value", "low", "high"), map(math.exp, fit.log_factor), strict=True))
    return GainSplit(
        _verdict(total, form, rest, factor["value"] / np.median(drawn[0])),
        drawn.shape[1],
        total,
        form,
        common,
        rest,
        factor,
        **counts,
    )


def _verdict(total: Estimate, form: Estimate | None, rest: Estimate, factor_a_sample: float) -> str:
    if total["low"] <= 0:
        return WORSE if total["high"] < 0 else NO_DIFFERENT
    if form and form["low"] > total["value"] / 2:
        return FORM
    if rest["low"] > 0 and rest["value"] > total["value"] / 5:
        return SOMETHING_NEW
    # A huge factor fits any problem that was never solved before, by chances too small for the samples to have shown.
    fits = max(rest["high"], -rest["low"]) < total["value"] / 2 and factor_a_sample <= _MOST_FACTOR_A_SAMPLE
    return AMPLIFIED if fits else CANNOT_TELL


def _solved_by_one(drawn: Array, right: Array, side: int) -> Estimate:
    """Return how many problems only one side would solve, were each problem's samples dealt out at random."""
    hits, own, both = right.sum(axis=0), drawn[side], drawn.sum(axis=0)
    possible = (hits > 0) & (hits <= own)
    hits, own, both = hits[possible], own[possible], both[possible]
    chances = np.exp(gammaln(own + 1) - gammaln(own - hits + 1) - gammaln(both + 1) + gammaln(both - hits + 1))
    return {"value": float(chances.sum()), "high": float(chances.sum() + 1.96 * np.sqrt(chances @ (1 - chances)) + 0.5)}
