"""From rewards to advantages."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# TRL's, so that rewards that differ by a hair are not blown up into a full signal.
_EPSILON = 1e-4


def varies(rewards: Floats) -> NDArray[np.bool_]:
    """For each row, whether its scored rewards differ at all."""
    return np.asarray(np.fmax.reduce(rewards, axis=1) > np.fmin.reduce(rewards, axis=1))


def advantages_of(rewards: Floats, baseline: str, scale: str) -> Floats:
    """`rewards` has a row for each group, and NaN where there is no score. Those get 0, as do groups of equals."""
    scored = ~np.isnan(rewards)
    if baseline == "none":
        return np.where(scored, rewards, 0.0)
    counts = scored.sum(axis=1, keepdims=True)
    centred = rewards - np.nansum(rewards, axis=1, keepdims=True) / np.maximum(counts, 1)
    # Set, not computed: the mean of eight rewards of 0.7 is not quite 0.7.
    centred = np.where(scored & varies(rewards)[:, None], centred, 0.0)
    spread = np.sqrt((centred**2).sum(axis=1, keepdims=True) / np.maximum(counts - 1, 1))
    if scale == "batch":
        spread = rewards[scored].std(ddof=1) if scored.sum() > 1 else 1.0
    if baseline == "leave_one_out":
        centred = centred * counts / np.maximum(counts - 1, 1)
    return np.asarray(centred if scale == "none" else centred / (spread + _EPSILON))
