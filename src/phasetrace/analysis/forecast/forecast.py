"""A forecast's rows and verdict."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from phasetrace.analysis.forecast.answer_formats import MEDIAN, Formats, find_formats
from phasetrace.analysis.forecast.branch_point import find_branch_point
from phasetrace.analysis.forecast.grpo_groups import signal_shares
from phasetrace.analysis.forecast.sample_counts import Array, Tally, estimate
from phasetrace.analysis.forecast.star_rounds import Rounds, run_rounds
from phasetrace.analysis.forecast.verdict import READY, judge
from phasetrace.runs.records import Measurement, Row, Sample
from phasetrace.settings import Count, ValidatedSettings
from phasetrace.stats.means import paired_estimate, share_estimate

_LATEST_SWITCH = 20
_FLAGS = {"answer": "exact", "trace": "trace_correct"}


@dataclass(kw_only=True)
class Filtering(ValidatedSettings):
    """The RL that is forecast."""

    reward: Literal["answer", "trace"] = "answer"
    rounds: Annotated[int, Field(ge=1, le=100)] = 8
    round_samples: Count = 3200
    group_sizes: Sequence[Annotated[int, Field(ge=2, le=4096)]] = (2, 4, 8, 16, 32, 64)


def add_forecast(result: Measurement, filtering: Filtering) -> Measurement:
    """Its samples are a greedy answer to each problem, and several that were drawn at one temperature.

    The drawn ones of each problem stand together.
    """
    greedy, sampled = _grades(result.samples)
    formats = find_formats(sampled)
    places = formats.places(sampled)
    tally = Tally.of(sampled, places, len(formats.names), _FLAGS[filtering.reward])
    drawn, correct = (one.sum(axis=(1, 2)) for one in (tally.count, tally.correct))
    verdict = judge(tally, formats, _greedy_lead(greedy, correct / drawn))
    rows: list[Row] = [{"variant": f"verdict:{verdict.name}", "metric": "ready", "value": int(verdict.name == READY)}]
    rows += [{"variant": "forecast", "metric": "lead", **verdict.lead}] if verdict.lead else []
    rows += _format_rows(tally, formats)
    details = {"kind": "forecast", "verdict": verdict.name, "reason": verdict.reason, "formats": formats.names}
    result.details |= details | {"found_by": formats.found_by, "boundary": formats.boundary}
    if tally.kept.any():
        rounds = run_rounds(tally, max(filtering.rounds, _LATEST_SWITCH), filtering.round_samples)
        rows += _round_rows(rounds, filtering.rounds, formats)
        ceiling = np.hstack([rounds.everywhere[:, [0, verdict.best or 0]], rounds.accuracy]).max(axis=1)
        rows.append({"variant": "forecast", "metric": "ceiling", **estimate(ceiling)})
        rewarded = np.bincount(np.unique(sampled["problem"], return_inverse=True)[1], sampled[_FLAGS[filtering.reward]])
        signals = signal_shares(drawn, rewarded, filtering.group_sizes).T
        rows += [
            {"variant": f"group:{size}", "metric": "signal", **estimate(one)}
            for size, one in zip(filtering.group_sizes, signals, strict=True)
        ]
        if verdict.best and formats.found_by != MEDIAN and rounds.shares[0, -1, 0] <= rounds.shares[0, 0, 0]:
            parting = find_branch_point((one for one in result.samples if one["variant"] != "greedy"), places > 0)
            result.details["parting_word"] = parting.word if parting.seen else None
            is_long_now = bool(np.mean(formats.places(greedy) > 0) > 0.5)
            if parting.seen:
                rows += _switch_rows(rounds, parting.odds, is_long_now)
    result.rows += [{"low": None, "high": None, "n": len(sampled), **row} for row in rows]
    return result


def _grades(samples: Sequence[Sample]) -> tuple[Array, Array]:
    """The greedy samples and the others, as arrays of records without their texts."""
    numbers = [("problem", "i4"), ("length", "f8"), ("correct", "f4"), ("trace_correct", "f4"), ("finished", "?")]
    rows = (
        (
            *(one[name] for name, _ in numbers),
            one.get("exact", one["correct"]),
            one["variant"] == "greedy",
            sys.intern(str(one["format"])),
        )
        for one in samples
    )
    grades = np.fromiter(rows, [*numbers, ("exact", "f4"), ("is_greedy", "?"), ("format", "O")], len(samples))
    return grades[grades["is_greedy"]], grades[~grades["is_greedy"]]


def _greedy_lead(greedy: Array, sampled: Array) -> dict[str, Any]:
    return paired_estimate(sampled, greedy["correct"][np.argsort(greedy["problem"], kind="stable")].astype(float))


def _format_rows(tally: Tally, formats: Formats) -> list[Row]:
    count, kept, correct = (one.sum(axis=1) for one in (tally.count, tally.kept, tally.correct))
    return [
        {"variant": f"format:{name}", "metric": metric, **share_estimate(hits[:, at], among)}
        for at, name in enumerate(formats.names)
        for metric, hits, among in (
            ("format_share", count, count.sum(axis=1)),
            ("format_accuracy", correct, count[:, at]),
            ("format_kept", kept, count[:, at]),
        )
        if count[:, at].any()
    ]


def _round_rows(rounds: Rounds, last: int, formats: Formats) -> list[Row]:
    long = rounds.shares[..., formats.names[0] != "long" : -1].sum(axis=2)
    curves = {"accuracy": rounds.accuracy, "length": rounds.length, "share_long": long}
    return [
        {"variant": f"round:{at}", "metric": metric, **estimate(values[:, at])}
        for at in range(last + 1)
        for metric, values in curves.items()
    ]


def _switch_rows(rounds: Rounds, odds: Array, is_long_now: bool) -> list[Row]:
    """Round 0 is what greedy decoding was seen to do."""
    short = rounds.shares[:, : _LATEST_SWITCH + 1, 0]
    turned = 1 - short > odds[:, None] * short
    turned[:, 0] = is_long_now
    first = np.where(turned.any(axis=1), turned.argmax(axis=1), np.inf)
    rows = [{"variant": "forecast", "metric": "switch_share", **estimate(odds / (1 + odds))}]
    return rows + [{"variant": "forecast", "metric": "switch_round", **estimate(first)}] * bool(np.isfinite(first[0]))
