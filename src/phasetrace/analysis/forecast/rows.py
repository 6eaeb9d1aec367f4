"""Makes a forecast from one checkpoint's scored rollouts: its rows, and its verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from phasetrace import keys
from phasetrace.analysis.forecast.answer_formats import BY_TASK, Formats, find_formats
from phasetrace.analysis.forecast.bootstrap import Array
from phasetrace.analysis.forecast.failures import failure_shares
from phasetrace.analysis.forecast.format_estimates import Estimates, FormatForecast
from phasetrace.analysis.forecast.format_verdict import decide_by_formats
from phasetrace.analysis.forecast.grpo_groups import signal_if_alike, signal_share
from phasetrace.analysis.forecast.public_runs import PUBLIC_RUNS, Chances
from phasetrace.analysis.forecast.sample_counts import SampleCounts, count_samples
from phasetrace.analysis.forecast.verdict import FEW_ANSWERS, READY, beats_guessing, decide_verdict
from phasetrace.analysis.rollouts.own_samples import OwnSamples
from phasetrace.runs.records import METHOD, Measurement, Row
from phasetrace.runs.storage.rollouts import Rollouts
from phasetrace.settings import Count, ValidatedSettings
from phasetrace.stats.beta_binomial import Counts

_USUAL_GROUP = 8
_USUAL_KS = (4, 8, 10, 16, 32, 50, 64, 100, 128, 256, 512, 1024)
# Unless the user asks, pass@k goes no further than this many times the samples drawn.
_FURTHEST = 16
# The rounds resample every problem hundreds of times, and gain nothing from more problems than this.
_MOST_PROBLEMS = 5000


@dataclass(kw_only=True)
class ForecastSettings(ValidatedSettings):
    """The settings of the RL that is forecast, and the values of k to which pass@k is extrapolated."""

    reward: Literal["answer", "trace"] = "answer"
    rounds: Annotated[int, Field(ge=1, le=100)] = 8
    round_samples: Count = 3200
    group_sizes: Annotated[Sequence[Annotated[int, Field(ge=2, le=4096)]], Field(min_length=1)] = (2, 4, 8, 16, 32, 64)
    pass_at: Sequence[Annotated[int, Field(ge=1, le=100_000)]] = ()


def add_forecast(result: Measurement, settings: ForecastSettings, variant: str | None = None) -> Measurement:
    """Add a forecast's rows and details to a measurement of accuracy, and return it.

    It is made from the samples of `variant`, or by default from all that are not greedy. Those of each problem must be
    next to one another.
    """
    own = OwnSamples(result.samples, variant)
    rows, details = forecast_of(own.rollouts, settings, own)
    result.rows += rows
    result.details |= details
    return result


def forecast_of(
    rollouts: Rollouts, settings: ForecastSettings, own: OwnSamples | None = None
) -> tuple[list[Row], dict[str, Any]]:
    """Return a forecast's rows and its details. `own` has what only a run's own samples tell, such as their formats."""
    rewarded = own.trace_correct if own and settings.reward == "trace" else rollouts.correct == 1
    counts, sizes = Counts.of(rollouts.drawn, rollouts.count(rewarded)), settings.group_sizes
    size = min(sizes, key=lambda size: abs(np.log(size / _USUAL_GROUP)))
    estimates: Estimates = {(keys.FORECAST, name): share for name, share in failure_shares(rollouts).items()}
    for group in sizes if counts.most > 1 else ():
        estimates[keys.group_variant(group), "signal"] = signal_share(counts, group)
        estimates[keys.group_variant(group), "signal_if_alike"] = {"value": signal_if_alike(rewarded.mean(), group)}
    estimates |= _pass_beyond(Counts.of(rollouts.drawn, own.passes if own else rollouts.right), settings.pass_at)
    verdict, reason = decide_verdict(rollouts, estimates.get((keys.group_variant(size), "signal")), size)
    details: dict[str, Any] = {"kind": "forecast", **METHOD, "group_size": size, "samples": counts.most, "formats": []}
    is_ready_by_counts = verdict == READY
    if counts.most > 1 and (formats := find_formats(rollouts, own.formats if own else None)):
        indices = formats.indices(rollouts, own.formats if own else None)
        # A run's own samples are all used, since the switch is found from all of them.
        used = np.ones(len(indices), bool) if own else _some_problems(rollouts)
        by_format = count_samples(rollouts, indices, len(formats.names), rewarded, used)
        format_verdict = decide_by_formats(by_format, formats)
        if format_verdict[0] == READY or _formats_decide(rollouts, by_format, formats):
            verdict, reason = format_verdict
        mixture = FormatForecast(by_format, formats, settings.rounds, settings.round_samples)
        if own and own.greedy:
            is_long = bool(np.mean(formats.indices(own.greedy.rollouts, own.greedy.formats) > 0) > 0.5)
            details |= mixture.add_switch(own.samples(), indices > 0, greedy_is_long=is_long)
        estimates |= mixture.estimates
        details |= {"formats": formats.names, "found_by": formats.found_by, "boundary": formats.boundary}
    if verdict == READY and is_ready_by_counts:
        effects = list(PUBLIC_RUNS.values())
        same_gain = np.minimum(1, rollouts.right / rollouts.drawn + np.mean([effect.gain for effect in effects]))
        estimates[keys.FORECAST, "forecast_accuracy"] = Chances(rollouts).forecast(effects)
        estimates[keys.FORECAST, "same_gain_accuracy"] = {"value": float(same_gain.mean())}
    estimates = {(keys.verdict_variant(verdict), "ready"): {"value": int(verdict == READY)}} | estimates
    blank = {"low": None, "high": None, "n": len(rollouts.problem)}
    rows = [blank | {"variant": variant, "metric": metric, **parts} for (variant, metric), parts in estimates.items()]
    return rows, details | {"verdict": verdict, "reason": reason, "length_unit": rollouts.length_unit}


def _pass_beyond(counts: Counts, wanted: Sequence[int]) -> Estimates:
    estimates: Estimates = {}
    for k in sorted({*wanted, *(k for k in _USUAL_KS if k <= _FURTHEST * counts.most)}):
        if k > counts.most > 1:
            value, high, low = (1 - miss for miss in counts.miss_beyond(k))
            parts = {"value": value, "low": low, "high": high, "n": int(counts.problems.sum())}
            estimates[keys.EXTRAPOLATED, keys.pass_at(k)] = parts
    return estimates


def _formats_decide(rollouts: Rollouts, counts: SampleCounts, formats: Formats) -> bool:
    """Return whether the formats may say that RL has nothing to work on.

    That holds only in the paper's setting, where an answer with no reasoning is a guess or is never right. A model with
    any other skill can gain by it, whatever its formats do.
    """
    if rollouts.chance is None or beats_guessing(rollouts):
        return False
    by_format = counts.count.sum(axis=(0, 1))[:-1]
    return rollouts.chance >= FEW_ANSWERS or (formats.found_by == BY_TASK and by_format[0] >= by_format.sum() / 2)


def _some_problems(rollouts: Rollouts) -> Array:
    """Return which rollouts belong to a random sample of the problems."""
    return np.asarray(rollouts.keys <= np.sort(rollouts.keys)[:_MOST_PROBLEMS][-1])[rollouts.problem]
