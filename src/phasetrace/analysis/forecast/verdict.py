"""Decides whether a checkpoint is ready for RL from its problems' counts, and words the reason.

This is the verdict for a model whose answers all reason. `format_verdict` has the one for long and short answers.
docs/methods/rl.md lists the rules.
"""

import math
from typing import Any

from phasetrace.console import plural
from phasetrace.runs.storage.rollouts import UNKNOWN, Rollouts
from phasetrace.stats.mean_intervals import share_estimate

Estimate = dict[str, Any]

READY, TOO_EARLY, NOTHING = "ready", "too early", "nothing to amplify"
SATURATED, TOO_FEW, CANNOT_TELL = "already saturated", "too few samples to say", "cannot tell"
# Of a skill that is rarer than this, a round of 3,200 samples keeps under 16.
RAREST = 0.005
SATURATION, FEWEST_PROBLEMS, MANY_CUT_OFF = 0.9, 20, 0.1
# A reason that ends in these words is given its cause and advice when it is read from a run.
CUT_OFF = "of its samples are cut off."
# Guessing matters from this chance of a right guess on.
FEW_ANSWERS = 0.1
# Shares of groups that teach. They lie apart, so that noise turns a verdict into doubt and never into its opposite.
_ENOUGH_SIGNAL, _NO_SIGNAL = 0.05, 0.02
_BEYOND_GUESSING = 0.03


def beats_guessing(rollouts: Rollouts) -> bool:
    """Return whether accuracy, in any form, is surely above what the same answers would score on other problems."""
    right = rollouts.right + rollouts.count(rollouts.wrong_form)
    return bool(share_estimate(right, rollouts.drawn)["low"] > (rollouts.chance or 0) + _BEYOND_GUESSING)


def decide_verdict(rollouts: Rollouts, signal: Estimate | None, size: int) -> tuple[str, str]:
    """Return the verdict and its reason. `signal` is the share of groups of this size that teach, if it is known."""
    accuracy, problems = share_estimate(rollouts.right, rollouts.drawn), len(rollouts.keys)
    total, hits, in_wrong_form = accuracy["n"], int(rollouts.right.sum()), int(rollouts.wrong_form.sum())
    if accuracy["low"] >= SATURATION:
        return SATURATED, f"{accuracy['value']:.0%} of its samples are right already."
    if signal is None:
        return (
            TOO_FEW,
            f"One sample of a problem cannot show whether a group would differ. Draw {size} of each.",
        )
    if problems < FEWEST_PROBLEMS:
        more = plural(FEWEST_PROBLEMS - problems, "more problem")
        return TOO_FEW, f"{plural(problems, 'problem')} cannot stand for a task. It takes at least {more}."
    teach = f"{signal['value']:.0%} ({signal['low']:.0%} to {signal['high']:.0%}) of groups of {size} would teach"
    if accuracy["value"] >= SATURATION:
        needed = _more(problems, accuracy["value"] - accuracy["low"], accuracy["value"] - SATURATION, "problem")
        return TOO_FEW, f"{accuracy['value']:.0%} of its samples are right, which may leave no room. {needed}"
    if signal["low"] >= _ENOUGH_SIGNAL:
        if (rollouts.chance or 0) >= FEW_ANSWERS and not beats_guessing(rollouts):
            return CANNOT_TELL, (
                f"{teach}, but guessing would score about {rollouts.chance:.0%} and it scores {accuracy['value']:.0%}. "
                "Rewards may then differ by luck alone."
            )
        return READY, f"{teach}, having both right and wrong answers."
    cut = float((rollouts.finished == 0).mean())
    seen = f"{hits:,} of {plural(total, 'sample')} {'is' if hits == 1 else 'are'} right"
    # With no hit, nothing shows how alike a problem's samples are, and the interval would count problems alone.
    is_rare = (accuracy["high"] if hits else 3.7 / total) < RAREST
    if in_wrong_form >= max(10, hits) and accuracy["value"] < 4 * RAREST:
        return (
            CANNOT_TELL,
            f"{seen}, and more would be in another form. It depends on whether RL or the prompt mends that.",
        )
    if is_rare and cut > MANY_CUT_OFF:
        return CANNOT_TELL, f"{seen}, but more might be if they could end. {cut:.0%} {CUT_OFF}"
    unanswered = sum(sample["given"] is None for sample in rollouts.samples) / max(1, len(rollouts.samples))
    if is_rare and unanswered > MANY_CUT_OFF and (rollouts.finished == UNKNOWN).all():
        return CANNOT_TELL, f"{seen}, but {unanswered:.0%} give no answer, and may have been cut off."
    if is_rare:
        return NOTHING, f"{seen}. RL could still teach the task, but only with partial rewards or easier problems."
    if signal["high"] < _NO_SIGNAL and hits >= 10:
        return NOTHING, f"Only {teach}, since it gets a problem always right or always wrong. Try a higher temperature."
    if not hits:
        needed = f"It takes about {math.ceil(3.7 / RAREST) - total + 1:,} more with none to rule out a rare skill."
    elif signal["value"] > _ENOUGH_SIGNAL:
        needed = _more(total, signal["value"] - signal["low"], signal["value"] - _ENOUGH_SIGNAL, "sample")
    elif accuracy["value"] < RAREST:
        needed = _more(total, accuracy["high"] - accuracy["value"], RAREST - accuracy["value"], "sample")
    else:
        needed = _more(total, signal["high"] - signal["value"], _ENOUGH_SIGNAL - signal["value"], "sample")
        if signal["high"] < _ENOUGH_SIGNAL:
            return CANNOT_TELL, f"{seen}, and {teach}. RL may learn from so few, but slowly. Larger groups would help."
    many_cut = f" {cut:.0%} {CUT_OFF}" if cut > MANY_CUT_OFF else ""
    return TOO_FEW, f"{seen}, and {teach}. {needed}{many_cut}"


def _more(count: int, margin: float, distance: float, unit: str) -> str:
    """Return a sentence on how many more it takes for an interval's margin to shrink to this distance."""
    factor = (margin / max(distance, 1e-9)) ** 2
    if factor > 50:
        return f"It is so near the threshold that even 50 times the {unit}s may not settle it."
    return f"About {plural(int(float(f'{count * max(0.5, factor - 1):.2g}')), f'more {unit}')} would settle it."
