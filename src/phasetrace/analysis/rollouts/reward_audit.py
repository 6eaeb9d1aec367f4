"""Checks a source's own scores: where phasetrace's grader disagrees, and whether reward follows length in a group."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from phasetrace.runs.records import Sample
from phasetrace.runs.storage.rollouts import RIGHT, UNKNOWN, WRONG, Rollouts
from phasetrace.stats.mean_intervals import mean_estimate

_EXAMPLES, _FEWEST_GROUPS = 3, 10


@dataclass(frozen=True)
class RewardAudit:
    """The audit of one training's rollouts, over all its steps.

    Attributes:
        stored_score: Words for the source's own verdicts.
        grader: The grader that they are compared with, if it could read any.
        total: The number of rollouts.
        compared: How many of them have both verdicts.
        only_stored: How many the source counts as right, and the grader does not.
        only_grader: How many the grader counts as right, and the source does not.
        examples: A few samples of each of those, with `stored` for the source's verdict.
        with_length: The mean correlation of reward with the log of length in a group, if enough groups vary in both.
        with_length_alike: The same among a group's rollouts that have one verdict, where reward still differs.
    """

    stored_score: str
    grader: str | None
    total: int
    compared: int
    only_stored: int
    only_grader: int
    examples: list[Sample]
    with_length: dict[str, Any] | None
    with_length_alike: dict[str, Any] | None


def audit_reward(many: Sequence[Rollouts]) -> RewardAudit | None:
    """Return the audit of some checkpoints' rollouts, or None if they have no scores of their own."""
    if not (many := [rollouts for rollouts in many if rollouts.stored_score]):
        return None
    stored, graded = (np.concatenate([getattr(rollouts, name) for rollouts in many]) for name in ("stored", "graded"))
    examples: dict[bool, dict[int, Sample]] = {True: {}, False: {}}
    for rollouts in many:
        for sample in rollouts.samples:
            verdict, ours = int(rollouts.stored[sample["rollout"]]), int(rollouts.graded[sample["rollout"]])
            if (verdict, ours) in ((1, WRONG), (0, RIGHT)):
                # One for a problem, and in the random order of their digests.
                examples[bool(verdict)].setdefault(
                    int(rollouts.keys[sample["problem"]]), sample | {"stored": bool(verdict)}
                )
    return RewardAudit(
        stored_score=str(many[0].stored_score),
        grader=many[0].grader,
        total=len(stored),
        compared=int(((stored != UNKNOWN) & (graded != UNKNOWN)).sum()),
        only_stored=int(((stored == 1) & (graded == WRONG)).sum()),
        only_grader=int(((stored == 0) & (graded == RIGHT)).sum()),
        examples=[kind[key] for kind in examples.values() for key in sorted(kind)[:_EXAMPLES]],
        with_length=_mean_correlation([_correlations(rollouts, alike=False) for rollouts in many]),
        with_length_alike=_mean_correlation([_correlations(rollouts, alike=True) for rollouts in many]),
    )


def _correlations(rollouts: Rollouts, *, alike: bool) -> Any:
    """Return Pearson's correlation for each group in which both reward and length vary."""
    reward = rollouts.stored if np.isnan(rollouts.reward).all() else rollouts.reward
    known = (rollouts.length != UNKNOWN) & (rollouts.stored != UNKNOWN) & ~np.isnan(reward)
    groups = (2 * rollouts.problem + rollouts.stored if alike else rollouts.problem)[known]
    sizes = np.maximum(1, np.bincount(groups))
    x, y = (
        values - (np.bincount(groups, values) / sizes)[groups]
        for values in (np.log1p(rollouts.length[known], dtype=float), reward[known].astype(float))
    )
    xx, yy, xy = (np.bincount(groups, product) for product in (x * x, y * y, x * y))
    varies = (xx > 1e-12) & (yy > 1e-12)
    return xy[varies] / np.sqrt(xx[varies] * yy[varies])


def _mean_correlation(parts: list[Any]) -> dict[str, Any] | None:
    values = np.concatenate(parts)
    return mean_estimate(values, np.ones(len(values))) if len(values) >= _FEWEST_GROUPS else None
