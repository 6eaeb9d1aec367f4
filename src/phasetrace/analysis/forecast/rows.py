"""Makes a forecast from a checkpoint's graded samples, and adds its rows and verdict to their measurement."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from phasetrace import keys
from phasetrace.analysis.forecast.answer_formats import BY_MEDIAN, Formats, find_formats
from phasetrace.analysis.forecast.bootstrap import Array, estimate
from phasetrace.analysis.forecast.branch_point import find_branch_point
from phasetrace.analysis.forecast.grpo_groups import signal_shares
from phasetrace.analysis.forecast.sample_counts import SampleCounts, count_samples
from phasetrace.analysis.forecast.star_rounds import Rounds, simulate_rounds
from phasetrace.analysis.forecast.verdict import READY, best_long_format, decide_verdict
from phasetrace.runs.records import Measurement, Sample
from phasetrace.settings import Count, ValidatedSettings
from phasetrace.stats.mean_intervals import paired_estimate, share_estimate

# Estimates by the variant and metric of their rows.
Estimates = dict[tuple[str, str], dict[str, Any]]

_LATEST_SWITCH = 20
_REWARD_FIELDS = {"answer": "exact", "trace": "trace_correct"}


@dataclass(kw_only=True)
class ForecastSettings(ValidatedSettings):
    """The settings of the RL that is forecast: its reward, STaR's rounds and their size, and GRPO's group sizes."""

    reward: Literal["answer", "trace"] = "answer"
    rounds: Annotated[int, Field(ge=1, le=100)] = 8
    round_samples: Count = 3200
    group_sizes: Sequence[Annotated[int, Field(ge=2, le=4096)]] = (2, 4, 8, 16, 32, 64)


def add_forecast(result: Measurement, settings: ForecastSettings) -> Measurement:
    """Add a forecast's rows and details to a measurement of accuracy, and return it.

    Its samples must be a greedy answer to each problem, and several drawn at one temperature. The drawn samples of each
    problem must be next to one another.
    """
    greedy, sampled = _as_records(result.samples)
    formats, reward_field = find_formats(sampled), _REWARD_FIELDS[settings.reward]
    format_indices = formats.indices(sampled)
    counts = count_samples(sampled, format_indices, len(formats.names), reward_field)
    drawn, correct = counts.count.sum(axis=(1, 2)), counts.correct.sum(axis=(1, 2))
    greedy_correct = greedy["correct"][np.argsort(greedy["problem"], kind="stable")].astype(float)
    verdict, reason = decide_verdict(counts, formats, paired_estimate(correct / drawn, greedy_correct))
    result.details |= {"kind": "forecast", "verdict": verdict, "reason": reason, "formats": formats.names}
    result.details |= {"found_by": formats.found_by, "boundary": formats.boundary}
    estimates: Estimates = {(keys.verdict_variant(verdict), "ready"): {"value": int(verdict == READY)}}
    best, lead = best_long_format(counts)
    if lead:
        estimates[keys.FORECAST, "lead"] = lead
    estimates |= _format_estimates(counts, formats)
    if counts.kept.any():
        rounds = simulate_rounds(counts, max(settings.rounds, _LATEST_SWITCH), settings.round_samples)
        estimates |= _round_estimates(rounds, settings.rounds, formats)
        ceiling = np.hstack([rounds.format_accuracy[:, [0, best or 0]], rounds.accuracy]).max(axis=1)
        estimates[keys.FORECAST, "ceiling"] = estimate(ceiling)
        rewarded = np.bincount(np.unique(sampled["problem"], return_inverse=True)[1], sampled[reward_field])
        for size, share in zip(
            settings.group_sizes, signal_shares(drawn, rewarded, settings.group_sizes).T, strict=True
        ):
            estimates[keys.group_variant(size), "signal"] = estimate(share)
        if best and formats.found_by != BY_MEDIAN and rounds.shares[0, -1, 0] <= rounds.shares[0, 0, 0]:
            drawn_samples = (sample for sample in result.samples if sample["variant"] != keys.GREEDY)
            branch = find_branch_point(drawn_samples, format_indices > 0)
            result.details["parting_word"] = branch.word if branch else None
            if branch:
                estimates |= _switch_estimates(rounds, branch.odds, bool(np.mean(formats.indices(greedy) > 0) > 0.5))
    for (variant, metric), parts in estimates.items():
        result.rows.append(
            {"low": None, "high": None, "n": len(sampled), "variant": variant, "metric": metric, **parts}
        )
    return result


def _as_records(samples: Sequence[Sample]) -> tuple[Array, Array]:
    """Return the greedy samples and the drawn ones, as record arrays without their texts."""
    copied = [("problem", "i4"), ("length", "f8"), ("correct", "f4"), ("trace_correct", "f4"), ("finished", "?")]
    rows = (
        (
            *(sample[name] for name, _ in copied),
            sample.get("exact", sample["correct"]),
            sample["variant"] == keys.GREEDY,
            sys.intern(str(sample["format"])),
        )
        for sample in samples
    )
    records = np.fromiter(rows, [*copied, ("exact", "f4"), ("is_greedy", "?"), ("format", "O")], len(samples))
    return records[records["is_greedy"]], records[~records["is_greedy"]]


def _format_estimates(counts: SampleCounts, formats: Formats) -> Estimates:
    count, kept, correct = (totals.sum(axis=1) for totals in (counts.count, counts.kept, counts.correct))
    estimates: Estimates = {}
    for index in np.flatnonzero(count.any(axis=0)):
        variant = keys.forecast_format_variant(formats.names[index])
        estimates[variant, "format_share"] = share_estimate(count[:, index], count.sum(axis=1))
        estimates[variant, "format_accuracy"] = share_estimate(correct[:, index], count[:, index])
        estimates[variant, "format_kept"] = share_estimate(kept[:, index], count[:, index])
    return estimates


def _round_estimates(rounds: Rounds, last: int, formats: Formats) -> Estimates:
    first_long = 0 if formats.names[0] == "long" else 1
    curves = {
        "accuracy": rounds.accuracy,
        "length": rounds.length,
        "share_long": rounds.shares[..., first_long:-1].sum(2),
    }
    return {(keys.round_variant(n), name): estimate(curves[name][:, n]) for n in range(last + 1) for name in curves}


def _switch_estimates(rounds: Rounds, odds: Array, is_long_now: bool) -> Estimates:
    """Return the long share at which greedy decoding turns long, and the round after which it does, if any."""
    short = rounds.shares[:, : _LATEST_SWITCH + 1, 0]
    is_long = 1 - short > odds[:, None] * short
    is_long[:, 0] = is_long_now
    first = np.where(is_long.any(axis=1), is_long.argmax(axis=1), np.inf)
    values = {"switch_share": odds / (1 + odds), "switch_round": first}
    return {(keys.FORECAST, name): estimate(values[name]) for name in values if np.isfinite(values[name][0])}
