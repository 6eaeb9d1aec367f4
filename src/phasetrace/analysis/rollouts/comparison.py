"""Compares two checkpoints' rollouts, on the questions that they share."""

import math
from collections.abc import Sequence

import numpy as np

from phasetrace import keys
from phasetrace.analysis.comparisons import Comparison, compare_problems
from phasetrace.analysis.paired_change import PairedChange
from phasetrace.analysis.rollouts.gain import split_gain
from phasetrace.analysis.rollouts.scores import by_training
from phasetrace.errors import InputError
from phasetrace.runs.storage.rollouts import UNKNOWN, Rollouts
from phasetrace.stats.mean_intervals import paired_estimate, share_estimate
from phasetrace.stats.pass_at_k import largest_k_of, pass_curves

_FEWEST_SHARED = 20


def compare_rollouts(before: Rollouts, after: Rollouts, names: tuple[str, str]) -> list[Comparison]:
    """Return the comparison of accuracy, with the split of its gain, and that of pass@k at the largest shared k."""
    sides, labels = (before, after), (keys.ROLLOUTS, keys.GIVEN)
    for side, name in zip(sides, names, strict=True):
        if not side.scored_by:
            raise InputError(f"{name} has neither scores nor reference answers. Give the answers with --answers FILE.")
    for side, other in (sides, sides[::-1]):
        if (
            side.least_right is not None is not other.least_right
            and (other.reward[other.correct == 0] >= side.least_right).any()
        ):
            raise InputError(
                f"A reward of {side.least_right:g} counts as right for one of the two and not for the other. Give the "
                "least that is right as --right-from X."
            )
    _, *shared = np.intersect1d(before.keys, after.keys, return_indices=True)
    shared = [indices[np.argsort(shared[0])] for indices in shared]
    sizes = [len(side.keys) for side in sides]
    if len(shared[0]) < min(_FEWEST_SHARED, min(sizes) / 2):
        return [compare_problems((*labels, "accuracy", *names), _unpaired_change(before, after, len(shared[0])), [])]
    notes = []
    if len(shared[0]) < max(sizes):
        notes.append(
            f"They are compared on the {len(shared[0]):,} problems that they share, of {sizes[0]:,} and {sizes[1]:,}."
        )
    if before.is_by_grader != after.is_by_grader:
        notes.append(
            f"The first is scored by {before.scored_by} and the second by {after.scored_by}. Try --score-by grader."
        )

    def on_shared(values: Sequence[np.ndarray]) -> np.ndarray:
        return np.array([side[indices] for side, indices in zip(values, shared, strict=True)])

    drawn, right = on_shared([side.drawn for side in sides]), on_shared([side.right for side in sides])
    in_any_form = [np.where(side.is_checked, side.right + side.count(side.wrong_form), np.nan) for side in sides]
    scores = {"accuracy": ((right / drawn)[:, None], shared[0])}
    if (k := largest_k_of(drawn.min(axis=0))) > 1:
        enough = drawn.min(axis=0) >= k
        curves = [pass_curves(drawn[side, enough], right[side, enough], k).T for side in (0, 1)]
        scores[keys.pass_at(k)] = np.array(curves), shared[0][enough]
    comparisons, are_known = [], all((side.finished != UNKNOWN).any() for side in sides)
    fewer_cut_off = float((before.finished == 0).mean() - (after.finished == 0).mean()) if are_known else 0.0
    for metric, (values, numbers) in scores.items():
        bounds, is_first = paired_estimate(*values[:, -1]), metric == "accuracy"
        means = values[:, -1].mean(axis=1).tolist()
        change = PairedChange(
            means[0], means[1], bounds["low"], bounds["high"], " ".join(notes) or None if is_first else None
        )
        split = split_gain(drawn, right, on_shared(in_any_form), fewer_cut_off) if is_first else None
        comparisons.append(compare_problems((*labels, metric, *names), change, list(values), split, numbers))
    return comparisons


def first_and_last(many: Sequence[Rollouts]) -> list[tuple[Rollouts, Rollouts]]:
    """Return the first and the last checkpoint of each training that has several with scores."""
    trainings = by_training([rollouts for rollouts in many if rollouts.scored_by]).values()
    return [(steps[0], steps[-1]) for steps in trainings if len(steps) > 1]


def _unpaired_change(before: Rollouts, after: Rollouts, shared: int) -> PairedChange:
    """Return the change in accuracy between two samples of problems, with Newcombe's interval."""
    first, second = (share_estimate(side.right, side.drawn) for side in (before, after))
    change = second["value"] - first["value"]
    low = change - math.hypot(second["value"] - second["low"], first["high"] - first["value"])
    high = change + math.hypot(second["high"] - second["value"], first["value"] - first["low"])
    reason = f"They share {shared} problems, so the test is unpaired, and holds only if both are draws from one task."
    reason += " If a column of ids names the same problems in both, give it as --column question=NAME."
    return PairedChange(first["value"], second["value"], low, high, reason)
