"""Decides whether a checkpoint with long and short answers is ready for RL, and words the reason.

The "lead" is the accuracy of long answers minus that of short ones, compared on the same problems.
"""

import numpy as np

from phasetrace.analysis.forecast.answer_formats import BY_GAP, BY_TASK, FEWEST_SAMPLES, Formats
from phasetrace.analysis.forecast.bootstrap import Array, ratio
from phasetrace.analysis.forecast.sample_counts import SampleCounts
from phasetrace.analysis.forecast.verdict import (
    CUT_OFF,
    FEWEST_PROBLEMS,
    MANY_CUT_OFF,
    NOTHING,
    RAREST,
    READY,
    SATURATED,
    SATURATION,
    TOO_EARLY,
    TOO_FEW,
    Estimate,
)
from phasetrace.console import plural, rounded
from phasetrace.stats.mean_intervals import mean_estimate, share_estimate

# A lead of the first size is worth amplifying, and one that is surely under the second is taken for none.
_WORTHWHILE_LEAD, _NEGLIGIBLE_LEAD = 0.05, 0.1


def best_long_format(counts: SampleCounts) -> tuple[int | None, Estimate | None]:
    """Return the index of the long format that the reward keeps most often, and its lead. Either may be unknown."""
    count, kept, correct = (totals.sum(axis=1) for totals in (counts.count, counts.kept, counts.correct))
    long_formats = range(1, count.shape[1] - 1)
    # By the lower bound, so that a rare format does not win by luck.
    best = max(long_formats, key=lambda index: share_estimate(kept[:, index], count[:, index])["low"], default=None)
    return best, None if best is None else _lead(correct[:, [0, best]], count[:, [0, best]])


def decide_by_formats(counts: SampleCounts, formats: Formats) -> tuple[str, str]:
    """Return the verdict and its reason."""
    count, kept, correct = (totals.sum(axis=1) for totals in (counts.count, counts.kept, counts.correct))
    drawn, finished, (best, lead) = count.sum(axis=1), count[:, :-1].sum(), best_long_format(counts)
    if (accuracy := share_estimate(correct.sum(axis=1), drawn))["low"] >= SATURATION:
        return SATURATED, f"{accuracy['value']:.0%} of its samples are right already."
    shares, has_short = ratio(count[:, :-1].sum(axis=0), finished), formats.names[0] == "short"
    is_rare = best is None or count[:, [0, best]].sum(axis=0).min() < FEWEST_SAMPLES
    if best and lead and not is_rare:
        reward_lead = (_lead(kept[:, [0, best]], count[:, [0, best]]) or lead)["value"]
        better, worse, gain = best, 0, lead
        # Among answers that all reason, the shorter may be the better, and filtering amplifies those as well.
        if lead["value"] < 0 and formats.found_by != BY_TASK:
            better, worse, reward_lead = 0, best, -reward_lead
            gain = {"value": -lead["value"], "low": -lead["high"], "high": -lead["low"]}
        if _is_worthwhile(gain) and reward_lead > 0:
            compared = f"{formats.names[better]} answers are more accurate than {formats.names[worse]} ones"
            compared = f"On the same problems, {compared} by {_format_lead(gain)}"
            if shares[better] < SATURATION:
                return READY, f"{compared}, and make up {shares[better]:.1%} of the finished ones."
            return SATURATED, f"{compared}, but few of those are left to replace."
    if len(count) < FEWEST_PROBLEMS:
        return TOO_FEW, f"{plural(len(count), 'problem')} cannot show that a task leaves RL nothing to do."
    only_long = formats.found_by == BY_GAP or (has_short and formats.found_by == BY_TASK)
    rewarded, quality = (kept[:, 1:], "long and right") if only_long else (kept, "right")
    hits, share = int(rewarded.sum()), share_estimate(rewarded.sum(axis=1), drawn)
    seen = f"{hits:,} of {plural(share['n'], 'sample')} {'is' if hits == 1 else 'are'} {quality}"
    cut = 1 - finished / drawn.sum()
    many_cut = f" {cut:.0%} {CUT_OFF}" if cut > MANY_CUT_OFF else ""
    # With no hit, nothing shows how alike a problem's samples are, and the interval would count problems alone.
    if (share["high"] if hits else 3.7 / share["n"]) < RAREST:
        return NOTHING, f"{seen}, and RL can only amplify what the model sometimes does.{many_cut}"
    if hits < FEWEST_SAMPLES / 2:
        return TOO_FEW, f"{seen}. It takes about {3.7 / RAREST:,.0f} with none to rule out a rare skill.{many_cut}"
    if best is None or lead is None:
        if many_cut:
            return TOO_FEW, f"Its finished answers have one format.{many_cut}"
        if best and count[:, [0, best]].min(axis=1).any():
            return TOO_FEW, "Only one problem gets answers of two formats."
        return NOTHING, "No problem gets answers of two formats, so there is no mixture for filtering to shift."
    long = f"{formats.names[best].capitalize()} answers"
    short = f"{formats.names[0]} ones"
    size = _format_lead(lead)
    if lead["high"] >= _NEGLIGIBLE_LEAD and (is_rare or not _is_sure(lead)):
        return TOO_FEW, f"{long} lead by {size}, which leaves it open. Four times the samples would halve that range."
    if _is_worthwhile(lead):
        return TOO_EARLY, f"{long} lead by {size}, but the reward keeps no more of them than of {short}."
    how = "hardly" if lead["low"] > 0 else "no"
    return TOO_EARLY, f"{long} are {how} better than {short}: on the same problems they differ by {size}."


def _lead(correct: Array, count: Array) -> Estimate | None:
    """Return Mantel and Haenszel's difference in accuracy between two formats. Both arrays are (problems, 2)."""
    both = count.min(axis=1) > 0
    if both.sum() < 2:
        return None
    correct, count = correct[both], count[both]
    total, rates = count.sum(axis=1), correct / count
    weights, pooled = count.prod(axis=1) / total, correct.sum(axis=1) / total
    mean = mean_estimate(weights * (rates[:, 1] - rates[:, 0]), weights)
    # A few problems can agree by chance, so the interval is never narrower than shuffling the formats would give.
    least = 1.96 * np.sqrt((weights * pooled * (1 - pooled) * total / (total - 1)).sum()) / weights.sum()
    # With no answer right, or none wrong, both margins are 0, and the rule of three gives one.
    margin = max(mean["high"] - mean["value"], float(least)) or 3 / float(count.sum(axis=0).min())
    bounds = {"low": max(-1.0, mean["value"] - margin), "high": min(1.0, mean["value"] + margin)}
    return {"value": mean["value"], **bounds, "n": int(both.sum())}


def _is_sure(lead: Estimate) -> bool:
    """Return whether a lead is three standard errors from 0. At two, some checkpoint would often lead by luck."""
    return bool(abs(lead["value"]) > 0.75 * (lead["high"] - lead["low"]))


def _is_worthwhile(lead: Estimate) -> bool:
    return lead["value"] >= _WORTHWHILE_LEAD and _is_sure(lead)


def _format_lead(lead: Estimate) -> str:
    return "{} ({} to {})".format(*rounded([lead["value"], lead["low"], lead["high"]], lead["low"], lead["high"]))
