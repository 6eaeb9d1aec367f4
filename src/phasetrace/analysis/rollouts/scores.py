"""The scores of one checkpoint's rollouts, under the names that `evaluate` and `train` give them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from phasetrace import keys
from phasetrace.runs.checkpoint_labels import short_names
from phasetrace.runs.records import Checkpoint, Row
from phasetrace.runs.storage.rollouts import UNKNOWN, Rollouts
from phasetrace.stats.mean_intervals import mean_estimate, nonnegative_mean_estimate, share_estimate
from phasetrace.stats.pass_at_k import pass_estimates


def rollout_scores(rollouts: Rollouts) -> list[Row]:
    """Return rows of accuracy and pass@k, and of the reward, the length and the share cut off where those are known."""
    estimates: dict[str, dict[str, Any]] = {}

    def mean(values: Any, known: Any, estimate: Any = mean_estimate) -> Any:
        return estimate(np.bincount(rollouts.problem[known], values[known], len(rollouts.keys)), rollouts.count(known))

    if rollouts.scored_by:
        estimates["accuracy"] = share_estimate(rollouts.right, rollouts.drawn)
        if len(passes := pass_estimates(rollouts.drawn, rollouts.right)) > 1:
            estimates |= {keys.pass_at(k): estimate for k, estimate in passes.items()}
    has_rewards = ~np.isnan(rollouts.reward)
    if has_rewards.any() and not np.array_equal(rollouts.reward, rollouts.correct):
        estimates["reward"] = mean(rollouts.reward, has_rewards)
    if rollouts.scored_by and (is_group := rollouts.drawn > 1).mean() > 0.5:
        estimates["groups_equal"] = share_estimate(_are_equal(rollouts)[is_group], np.ones(is_group.sum()))
    if (known := rollouts.length != UNKNOWN).any():
        name = "length" if rollouts.length_unit == "tokens" else "characters"
        estimates[name] = mean(rollouts.length, known, nonnegative_mean_estimate)
    if (known := rollouts.finished != UNKNOWN).any():
        estimates["truncated"] = mean(rollouts.finished == 0, known, share_estimate)
    return [{"variant": keys.GIVEN, "metric": metric, **estimate} for metric, estimate in estimates.items()]


def checkpoint_of(rollouts: Rollouts) -> Checkpoint:
    """Return a name and a place for the checkpoint that some rollouts come from."""
    return Checkpoint(rollouts.source, None if rollouts.step is None else f"step{rollouts.step}", step=rollouts.step)


def by_training(many: Sequence[Rollouts]) -> dict[str, list[Rollouts]]:
    """Group checkpoints' rollouts by the short name of their training."""
    sources = short_names([Checkpoint(source) for source in dict.fromkeys(rollouts.source for rollouts in many)])
    return {name: [rollouts for rollouts in many if rollouts.source == source] for source, name in sources.items()}


def names_of(many: Sequence[Rollouts]) -> dict[Rollouts, str]:
    """Return a short name for each checkpoint's rollouts: its training's, its step, or both."""
    trainings, names = by_training(many), {}
    for name, rollouts in ((name, rollouts) for name, steps in trainings.items() for rollouts in steps):
        step = "" if rollouts.step is None else f"step {rollouts.step}"
        names[rollouts] = step if step and len(trainings) == 1 < len(many) else f"{name} {step}".strip()
    return names


def _are_equal(rollouts: Rollouts) -> Any:
    """Return for each problem whether its rollouts all have one reward, or one verdict if there are no rewards."""
    values = rollouts.correct if np.isnan(rollouts.reward).any() else rollouts.reward
    one = np.empty(len(rollouts.keys), values.dtype)
    one[rollouts.problem] = values
    return rollouts.count(values != one[rollouts.problem]) == 0
