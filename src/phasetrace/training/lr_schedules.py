"""The learning rate at each step."""

import math
from collections.abc import Mapping
from typing import Any

_WSD_DECAY = 0.3


def rate_at(done: int, settings: Mapping[str, Any]) -> float:
    """For the update that follows `done` steps. Warm-up starts above 0, so that the first update is not wasted."""
    warmup, floor = settings["warmup_steps"], settings["final_rate_share"]
    if done < warmup:
        return float(settings["learning_rate"] * (done + 1) / warmup)
    through = (done - warmup) / max(1, settings["steps"] - warmup)
    shares = {
        "constant": 1.0,
        "linear": 1 - through,
        "cosine": (1 + math.cos(math.pi * through)) / 2,
        "wsd": min(1.0, (1 - through) / _WSD_DECAY),
    }
    return float(settings["learning_rate"] * (1 - (1 - floor) * (1 - shares[settings["schedule"]])))
