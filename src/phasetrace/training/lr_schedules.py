"""Learning rate schedules: linear warm-up, and then a constant rate or a linear, cosine or WSD decay."""

import math
from collections.abc import Mapping
from typing import Any, Literal

Schedule = Literal["constant", "linear", "cosine", "wsd"]

# Warmup-stable-decay holds the rate, and lowers it over this last share of the steps.
_WSD_DECAY = 0.3


def learning_rate_at(step: int, settings: Mapping[str, Any]) -> float:
    """Return the learning rate of the update that follows `step` steps, under the settings that a run records."""
    warmup, floor = settings["warmup_steps"], settings["final_rate_share"]
    if step < warmup:
        # It starts above 0, so that the first update is not wasted.
        return float(settings["learning_rate"] * (step + 1) / warmup)
    progress = (step - warmup) / max(1, settings["steps"] - warmup)
    factors = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "wsd": min(1.0, (1 - progress) / _WSD_DECAY),
    }
    return float(settings["learning_rate"] * (1 - (1 - floor) * (1 - factors[settings["schedule"]])))
