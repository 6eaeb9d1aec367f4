"""Splits a checkpoint's failures into wrong answers, right ones in the wrong form, and those that were cut off."""

from typing import Any

from phasetrace.runs.storage.rollouts import UNKNOWN, Rollouts
from phasetrace.stats.mean_intervals import share_estimate

FAILURES = ("wrong", "wrong_form", "cut_off")


def failure_shares(rollouts: Rollouts) -> dict[str, dict[str, Any]]:
    """Return each kind's share of all the rollouts. One that the source cannot show counts as `wrong`."""
    is_cut = (rollouts.correct == 0) & (rollouts.finished == 0)
    failed = rollouts.count((rollouts.correct == 0) & ~is_cut)
    shares = {"wrong": share_estimate(failed, rollouts.drawn)}
    if (checked := rollouts.is_checked).all():
        form = rollouts.count(rollouts.wrong_form)
        shares = {
            "wrong": share_estimate(failed - form, rollouts.drawn),
            "wrong_form": share_estimate(form, rollouts.drawn),
        }
    elif failed[checked].sum() >= 100:
        among_failed = share_estimate(rollouts.count(rollouts.wrong_form)[checked], failed[checked])
        scaled = {part: among_failed[part] * shares["wrong"]["value"] for part in ("value", "low", "high")}
        opposite = {"value": "value", "low": "high", "high": "low"}
        wrong = {part: shares["wrong"][part] * (1 - among_failed[other]) for part, other in opposite.items()}
        shares = {"wrong": wrong, "wrong_form": scaled | {"n": int(rollouts.drawn[checked].sum())}}
    if (rollouts.finished != UNKNOWN).any():
        shares["cut_off"] = share_estimate(rollouts.count(is_cut), rollouts.drawn)
    return shares
