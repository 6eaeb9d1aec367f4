"""Turn the rewards of sampled answers into advantages: how much better each is than the others of its group."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# TRL's value. It keeps rewards that differ by a hair from being blown up into a full signal.
_EPSILON = 1e-4


def rewards_differ(rewards: Floats) -> NDArray[np.bool_]:
    """Return, for each row of a (groups, samples) array, whether its rewards differ at all. NaNs are ignored."""
    return np.asarray(np.fmax.reduce(rewards, axis=1) > np.fmin.reduce(rewards, axis=1))


def compute_advantages(rewards: Floats, baseline: str, scale: str) -> Floats:
    """Return (reward − baseline) / scale for a (groups, samples) array of rewards, in which NaN means no score.

    `baseline` is the group's "mean", the "leave_one_out" mean of its other samples, or "none". `scale` is the standard
    deviation of the "group" or of the "batch", or "none". Unscored samples get 0, as do groups of equal rewards.
    """
    scored = ~np.isnan(rewards)
    if baseline == "none":
        return np.where(scored, rewards, 0.0)
    counts = scored.sum(axis=1, keepdims=True)
    centred = rewards - np.nansum(rewards, axis=1, keepdims=True) / np.maximum(counts, 1)
    # Set, not computed: the mean of eight rewards of 0.7 is not quite 0.7.
    centred = np.where(scored & rewards_differ(rewards)[:, None], centred, 0.0)
    spread = np.sqrt((centred**2).sum(axis=1, keepdims=True) / np.maximum(counts - 1, 1))
    if scale == "batch":
        spread = rewards[scored].std(ddof=1) if scored.sum() > 1 else 1.0
    if baseline == "leave_one_out":
        centred = centred * counts / np.maximum(counts - 1, 1)
    return np.asarray(centred if scale == "none" else centred / (spread + _EPSILON))
