"""Matches forecasts with the RL runs that started from their checkpoints, so that the two can be compared."""

import math
from statistics import fmean

from phasetrace.analysis.traces import Point, Trace
from phasetrace.analysis.training.seed_groups import TrainingRun


def follows_forecast(training: TrainingRun, trace: Trace, point: Point) -> bool:
    """Return whether a training is RL on a forecast's task, from the weights that the forecast was made for."""
    if not training.is_rl:
        return False
    trained_task, forecast_task = training.record["objective"]["task"], trace.series.settings["task"]
    if any(trained_task.get(name) != forecast_task.get(name) for name in ("name", "bits", "digits")):
        return False
    if training.run.path.resolve() == trace.run.path.resolve():
        return not point.checkpoint.step
    if (weights := training.start.get("weights")) and point.entry.weights:
        return bool(weights == point.entry.weights.fingerprint)
    return bool(training.start.get("checkpoint") == point.checkpoint.address)


def differing_settings(training: TrainingRun, trace: Trace) -> list[str]:
    """Return the names of the settings in which a training differs from what the forecast assumed."""
    used, settings = training.record["objective"], trace.series.settings
    assumed = {"temperature": max(settings["temperatures"]), "reward": [settings["forecast"]["reward"]]}
    assumed |= {"length_penalty": 0, "max_new_tokens": settings["max_new_tokens"]}
    return [name for name, value in assumed.items() if used.get(name) != value]


def mean_over_steps(training: TrainingRun, name: str, most_points: int) -> list[float]:
    """Return the `length` or `accuracy` of a training's samples, averaged over equal runs of its graded steps."""
    values = [step[name] for step in training.steps if "accuracy" in step]
    width = math.ceil(len(values) / most_points) or 1
    return [fmean(values[start : start + width]) for start in range(0, len(values), width)]
