"""Where a gain in sampled accuracy came from: did RL amplify what was there, or find something new?"""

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
_FEWEST_PROBLEMS, _FEWEST_SOLVED, _ENORMOUS = 20, 10, 50


@dataclass(frozen=True)
class GainSplit:
    """A change in sampled accuracy, in three parts that add up to it. Each has a `value`, `low` and `high`.

    Attributes:
        verdict: `no different`, `worse`, `mostly form`, `amplified`, `something new` or `cannot tell`.
        problems: The number of problems that the parts are from.
        total: The change on those problems.
        form: The part from right answers that came to count, or None if their form is not known.
        common: The part from one factor on every problem's odds, or None if too few were solved before to fit it.
        rest: The gain on problems that were unsolved before, beyond what that factor gives them.
        odds_factor: That factor, or None.
        gained: The number of problems that only the second solves, out of all that the two share.
        gained_by_noise: How many that would be if the two were one model, as a `value` with its 95% `high`.
        lost: The number that only the first solves.
        lost_by_noise: Likewise.
        fewer_cut_off: How far the share of answers that were cut off has fallen.
    """

    verdict: str
    problems: int
    total: Estimate
    form: Estimate | None
    common: Estimate | None
    rest: Estimate
    odds_factor: Estimate | None
    gained: int
    gained_by_noise: Estimate
    lost: int
    lost_by_noise: Estimate
    fewer_cut_off: float


def split_gain(
    drawn: Array, right: Array, in_any_form: Array | None = None, fewer_cut_off: float = 0.0
) -> GainSplit | None:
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
    total = paired_estimate(*(right / drawn))
    total.pop("n")
    left = total["value"] - (form["value"] if form else 0)
    if (content[0] > 0).sum() < _FEWEST_SOLVED:
        # No factor can be fitted. The gain is new only if it would take an enormous one.
        factor, common = None, None
        rest = {part: total[part] - total["value"] + left for part in total}
        is_new = rest["low"] > _ENORMOUS * (content[0].sum() + 3) / drawn[0].sum()
        by_parts = SOMETHING_NEW if is_new else CANNOT_TELL
    else:
        fit = fit_odds_factor(drawn, content)
        factor, common, rest = map(estimate, (np.exp(fit.log_factor), counted * fit.common, counted * fit.rest))
        is_new = rest["low"] > 0 and rest["value"] > total["value"] / 5
        fits = max(rest["high"], -rest["value"]) < total["value"] / 3
        by_parts = SOMETHING_NEW if is_new else AMPLIFIED if fits else CANNOT_TELL
    if total["low"] <= 0:
        verdict = WORSE if total["high"] < 0 else NO_DIFFERENT
    elif form and form["low"] > total["value"] / 2:
        verdict = FORM
    else:
        verdict = CANNOT_TELL if fewer_cut_off > total["value"] / 2 else by_parts
    return GainSplit(verdict, drawn.shape[1], total, form, common, rest, factor, fewer_cut_off=fewer_cut_off, **counts)


def _solved_by_one(drawn: Array, right: Array, side: int) -> Estimate:
    """Return how many problems only one side would solve, were each problem's samples dealt out at random."""
    hits, own, both = right.sum(axis=0), drawn[side], drawn.sum(axis=0)
    possible = (hits > 0) & (hits <= own)
    hits, own, both = hits[possible], own[possible], both[possible]
    chances = np.exp(gammaln(own + 1) - gammaln(own - hits + 1) - gammaln(both + 1) + gammaln(both - hits + 1))
    return {"value": float(chances.sum()), "high": float(chances.sum() + 1.96 * np.sqrt(chances @ (1 - chances)) + 0.5)}
