"""Each checkpoint's forecast as one record, whether a run holds it or it is made from stored samples or rollouts."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from phasetrace import keys
from phasetrace.analysis.forecast.rows import ForecastSettings, add_forecast, forecast_of
from phasetrace.analysis.forecast.verdict import CUT_OFF, READY
from phasetrace.analysis.rollouts.scores import by_training, checkpoint_of, names_of, rollout_scores
from phasetrace.analysis.traces import Point, Trace, read_behaviour
from phasetrace.analysis.truncation_warnings import cause_and_advice
from phasetrace.errors import InputError
from phasetrace.runs.records import COLUMNS, METHOD, Checkpoint, Row
from phasetrace.runs.run import Run
from phasetrace.runs.storage.results import read_samples
from phasetrace.runs.storage.rollouts import Rollouts
from phasetrace.runs.storage.samples import SampleFile
from phasetrace.tasks.scores import score_samples

# Of a training that saved rollouts at every step, this many steps are enough to choose among.
MOST_STEPS = 20


@dataclass(frozen=True, eq=False)
class Readiness:
    """Whether one checkpoint is ready for RL.

    Attributes:
        checkpoint: The checkpoint that was sampled.
        measure: The name of the measure whose samples were used, or `rollouts`.
        verdict: `ready`, `too early`, `nothing to amplify`, `already saturated`, `too few samples to say` or
            `cannot tell`.
        reason: A sentence that gives the figures behind the verdict.
        name: The checkpoint's short name.
        variant: The variant of the rows that score its samples, such as `sampled` or `given`.
        rows: Its scores and the forecast's figures, with the same columns as a run's rows.
        details: How the forecast was made.
    """

    checkpoint: Checkpoint
    measure: str
    verdict: str
    reason: str
    name: str
    variant: str
    rows: list[Row] = field(repr=False)
    details: dict[str, Any] = field(repr=False)

    @property
    def switch_round(self) -> int | None:
        """The round of STaR after which greedy decoding turns long, or None if it is not forecast to."""
        return int(row["value"]) if (row := self.row("switch_round")) else None

    def row(self, metric: str, variant: str = keys.FORECAST) -> Row | None:
        """Return one of its rows, or None.

        Args:
            metric: The row's metric, such as `forecast_accuracy`.
            variant: Its variant, such as `group:8`.
        """
        return self._by_key.get((variant, metric))

    @cached_property
    def _by_key(self) -> dict[tuple[str, str], Row]:
        return {(row["variant"], row["metric"]): row for row in self.rows}


def readiness(run: str | os.PathLike[str]) -> list[Readiness]:
    """Return the verdict of each forecast in a run, in training order.

    Args:
        run: A run that was made by `phasetrace forecast` or with a `Forecast` measure, or its folder.
    """
    traces = [trace for trace in read_behaviour([Run.open(run)]) if trace.kind == "forecast"]
    if not traces:
        raise InputError(f"{os.fspath(run)} holds no forecast. Make one with `phasetrace forecast`, or a Forecast.")
    return [result for trace in traces for result in readiness_of_trace(trace)]


def readiness_of_trace(trace: Trace, settings: ForecastSettings | None = None) -> list[Readiness]:
    """Return the forecasts that a trace holds, or with `settings` new ones from its samples, if it has any drawn."""
    return [_at_point(trace, point, settings) for point in trace.points if _sampled_variant(point)]


def readiness_of_rollouts(many: Sequence[Rollouts], settings: ForecastSettings) -> list[Readiness]:
    """Return the forecast of each checkpoint that has scored rollouts, for up to `MOST_STEPS` of each training."""
    results, names = [], names_of(many)
    for steps in by_training([rollouts for rollouts in many if rollouts.scored_by]).values():
        for index in sorted(set(np.linspace(0, len(steps) - 1, MOST_STEPS).round().astype(int))):
            rows, details = forecast_of(rollouts := steps[index], settings)
            checkpoint, verdict = checkpoint_of(rollouts), (details["verdict"], details["reason"])
            rows = labelled([*rollout_scores(rollouts), *rows], checkpoint, keys.ROLLOUTS)
            results.append(Readiness(checkpoint, keys.ROLLOUTS, *verdict, names[rollouts], keys.GIVEN, rows, details))
    return results


def labelled(rows: Sequence[Row], checkpoint: Checkpoint, measure: str) -> list[Row]:
    """Return rows with exactly the columns of a run's."""
    labels = asdict(checkpoint) | {"checkpoint": checkpoint.address, "measure": measure}
    return [{column: (row | labels).get(column) for column in COLUMNS} for row in rows]


def earliest_ready(results: Sequence[Readiness]) -> Readiness:
    """Return the earliest checkpoint that is ready for RL, or the last if none is."""
    return next((result for result in results if result.verdict == READY), results[-1])


def numbered_rows(result: Readiness, metric: str, parse_variant: Callable[[str], int | None]) -> dict[int, Row]:
    """Return a metric's rows by the number in their variant: by round with `keys.parse_round`, for example."""
    rows = (row for row in result.rows if row["metric"] == metric)
    return {number: row for row in rows if (number := parse_variant(row["variant"])) is not None}


def pass_rows(result: Readiness, variant: str) -> dict[int, Row]:
    """Return a variant's rows of pass@k, by k."""
    return {k: row for row in result.rows if row["variant"] == variant and (k := keys.parse_pass_at(row["metric"]))}


def _at_point(trace: Trace, point: Point, settings: ForecastSettings | None) -> Readiness:
    rows, details, variant = list(point.rows.values()), point.details, _sampled_variant(point)
    # The first release's verdicts were wrong for models that reason, so those are made again from the samples.
    if settings or not METHOD.items() <= details.items():
        settings = settings or ForecastSettings(**trace.series.settings["forecast"])
        result = add_forecast(score_samples(SampleFile(read_samples(trace.run, point.key))), settings, variant)
        rows, details = labelled(result.rows, point.checkpoint, trace.series.measure), result.details
    reason = str(details["reason"])
    if reason.endswith(CUT_OFF):
        reason = f"{reason} {cause_and_advice(trace, point, variant)}".rstrip()
    return Readiness(
        point.checkpoint, trace.series.measure, details["verdict"], reason, point.name, variant, rows, details
    )


def _sampled_variant(point: Point) -> str:
    """Return the variant of the samples at the temperature nearest 1, such as `sampled-0.7`, or else ""."""
    variants = [variant for variant, _ in point.rows if keys.is_sampled(variant)]
    return min(variants, key=lambda variant: abs(float(variant.partition("-")[2] or 1) - 1), default="")
