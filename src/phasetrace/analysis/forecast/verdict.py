"""Whether a checkpoint is ready for RL, and why."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from phasetrace.analysis.forecast.answer_formats import FEWEST, GAP, MEDIAN, OWN, Formats
from phasetrace.analysis.forecast.sample_counts import Array, Tally, ratio
from phasetrace.console import counted, number
from phasetrace.stats.means import mean_estimate, share_estimate

Estimate = dict[str, Any]

READY, TOO_EARLY, NOTHING, SATURATED, TOO_FEW = (
    *("ready", "too early", "nothing to amplify"),
    *("already saturated", "too few samples to say"),
)
# A lead of the first size is worth amplifying, and one that is surely under the second is taken for none.
WORTHWHILE, NEGLIGIBLE = 0.05, 0.1
# Rarer than this, a round of 3,200 samples keeps under 16.
RAREST = 0.005
SATURATION = 0.9
CUT_OFF = "of its samples are cut off."
_FEWEST_PROBLEMS = 20
_MANY_CUT = 0.1


@dataclass(frozen=True)
class ForecastVerdict:
    """`best` is the place of the long format that was compared, and `lead` its accuracy less the short one's."""

    name: str
    reason: str
    best: int | None = None
    lead: Estimate | None = None


def judge(tally: Tally, formats: Formats, greedy_lead: Estimate) -> ForecastVerdict:
    """`greedy_lead` is greedy accuracy less sampled accuracy."""
    count, kept, correct = (one.sum(axis=1) for one in (tally.count, tally.kept, tally.correct))
    drawn, finished = count.sum(axis=1), count[:, :-1].sum()
    longer = range(1, len(formats.names) - 1)
    # By the lower bound, so that a rare format does not win by luck.
    best = max(longer, key=lambda at: share_estimate(kept[:, at], count[:, at])["low"], default=None)
    lead = None if best is None else _lead(correct[:, [0, best]], count[:, [0, best]])

    def verdict(name: str, reason: str) -> ForecastVerdict:
        return ForecastVerdict(name, reason, best, lead)

    if (accuracy := share_estimate(correct.sum(axis=1), drawn))["low"] >= SATURATION:
        return verdict(SATURATED, f"{accuracy['value']:.0%} of its samples are right already.")
    shares = ratio(count[:, :-1].sum(axis=0), finished)
    is_one_kind = formats.found_by == MEDIAN or shares[formats.names[0] == "short" :].max(initial=0) >= SATURATION
    gap = is_one_kind and greedy_lead["value"] >= WORTHWHILE and _is_sure(greedy_lead)
    is_rare = best is None or count[:, [0, best]].sum(axis=0).min() < FEWEST
    if best and lead and not is_rare:
        rewarded = _lead(kept[:, [0, best]], count[:, [0, best]]) or lead
        # Among answers that all reason, the shorter may be the better, and filtering amplifies those as well.
        for better, other, sign in [(best, 0, 1), *[(0, best, -1)] * (formats.found_by != OWN)]:
            if sign * lead["value"] >= WORTHWHILE and _is_sure(lead) and sign * rewarded["value"] > 0:
                compared = _compared(formats, better, other, lead)
                if shares[better] < SATURATION or formats.found_by == MEDIAN:
                    return verdict(READY, f"{compared}, and make up {shares[better]:.1%} of the finished ones.")
                if not gap:
                    return verdict(SATURATED, f"{compared}, but few of those are left to replace.")
    if gap:
        return verdict(
            READY,
            f"Length tells little, but greedy decoding is ahead of sampling by {_shown(greedy_lead)}. Filtering can "
            "close that gap, which the forecast's rounds leave out.",
        )
    if len(count) < _FEWEST_PROBLEMS:
        return verdict(TOO_FEW, f"{counted(len(count), 'problem')} cannot show that a task leaves RL nothing to do.")
    only_long = formats.found_by == GAP or (formats.names[0] == "short" and formats.found_by == OWN)
    seeds = share_estimate(kept[:, only_long:].sum(axis=1), drawn)
    hits = int(kept[:, only_long:].sum())
    seen = f"{hits:,} of {counted(seeds['n'], 'sample')} {'is' if hits == 1 else 'are'} {'long and ' * only_long}right"
    cut = 1 - finished / drawn.sum()
    # The report adds what cut them, and the advice that fits it.
    many_cut = f" {cut:.0%} {CUT_OFF}" if cut > _MANY_CUT else ""
    if _upper_bound(hits, seeds) < RAREST:
        return verdict(NOTHING, f"{seen}, and RL can only amplify what the model sometimes does.{many_cut}")
    if hits < FEWEST / 2:
        needed = f"It takes about {3.7 / RAREST:,.0f} with none to rule out a rare skill."
        return verdict(TOO_FEW, f"{seen}. {needed}{many_cut}")
    if best is None or lead is None:
        if many_cut:
            return verdict(TOO_FEW, f"Its finished answers have one format.{many_cut}")
        if best and count[:, [0, best]].min(axis=1).any():
            return verdict(TOO_FEW, "Only one problem gets answers of two formats.")
        return verdict(
            NOTHING, "No problem gets answers of two formats, so there is no mixture for filtering to shift."
        )
    if lead["high"] < NEGLIGIBLE or (_is_sure(lead) and not is_rare):
        return verdict(TOO_EARLY, _no_better(formats, best, lead))
    return verdict(TOO_FEW, f"{formats.names[best].capitalize()} answers lead by {_shown(lead)}, which leaves it open.")


def _lead(correct: Array, count: Array) -> Estimate | None:
    """Mantel and Haenszel's difference, which compares two formats only within a problem."""
    both = count.min(axis=1) > 0
    if both.sum() < 2:
        return None
    correct, count = correct[both], count[both]
    total, rates = count.sum(axis=1), correct / count
    weights, pooled = count.prod(axis=1) / total, correct.sum(axis=1) / total
    found = mean_estimate(weights * (rates[:, 1] - rates[:, 0]), weights)
    # A few problems can agree by chance, so the interval is never narrower than shuffling the formats would give.
    least = 1.96 * np.sqrt((weights * pooled * (1 - pooled) * total / (total - 1)).sum()) / weights.sum()
    # With no answer right, or none wrong, neither says anything, and the rule of three does.
    margin = max(found["high"] - found["value"], float(least)) or 3 / float(count.sum(axis=0).min())
    bounds = {"low": max(-1.0, found["value"] - margin), "high": min(1.0, found["value"] + margin)}
    return {"value": found["value"], **bounds, "n": int(both.sum())}


def _is_sure(lead: Estimate) -> bool:
    """Three standard errors from 0. At two, some format of some checkpoint in a series would often lead by luck."""
    return bool(abs(lead["value"]) > 0.75 * (lead["high"] - lead["low"]))


def _upper_bound(hits: int, estimate: Estimate) -> float:
    """With no hit, nothing shows how alike a problem's samples are, and the interval would count problems alone."""
    return float(estimate["high"]) if hits else 3.7 / estimate["n"]


def _compared(formats: Formats, better: int, other: int, lead: Estimate) -> str:
    size = lead if better else {"value": -lead["value"], "low": -lead["high"], "high": -lead["low"]}
    return (
        f"On the same problems, {formats.names[better]} answers are more accurate than {formats.names[other]} ones by "
        f"{_shown(size)}"
    )


def _no_better(formats: Formats, best: int, lead: Estimate) -> str:
    names = formats.names[best].capitalize(), formats.names[0]
    if lead["value"] >= WORTHWHILE and _is_sure(lead):
        return (
            f"{names[0]} answers lead by {_shown(lead)}, but the reward keeps no more of them than of {names[1]} ones."
        )
    how = "hardly" if lead["low"] > 0 else "no"
    return (
        f"{names[0]} answers are {how} better than {names[1]} ones: on the same problems they differ by {_shown(lead)}."
    )


def _shown(estimate: Estimate) -> str:
    value, low, high = (number(round(estimate[name], 3)) for name in ("value", "low", "high"))
    return f"{value} ({low} to {high})"
