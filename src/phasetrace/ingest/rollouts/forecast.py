"""`forecast_rollouts` forecasts RL from rollouts that are saved already, in files or in a run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from phasetrace.analysis.forecast.problem_table import problem_rows
from phasetrace.analysis.forecast.readiness import Readiness, readiness_of_rollouts, readiness_of_trace
from phasetrace.analysis.forecast.rows import ForecastSettings
from phasetrace.analysis.rollouts.scores import checkpoint_of
from phasetrace.analysis.traces import read_behaviour
from phasetrace.errors import InputError
from phasetrace.ingest.rollouts.options import RolloutOptions
from phasetrace.ingest.rollouts.reader import read_rollouts
from phasetrace.runs.records import Row
from phasetrace.runs.run import Run
from phasetrace.runs.storage.manifest import is_run
from phasetrace.runs.storage.rollouts import Rollouts, read_stored_rollouts


def forecast_rollouts(
    source: Any,
    task: str | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    score_by: str | None = None,
    right_from: float | None = None,
    answers: Any = None,
    group_sizes: Sequence[int] = ForecastSettings.group_sizes,
    pass_at: Sequence[int] = (),
) -> list[Readiness]:
    """Say from saved rollouts whether each checkpoint is ready for RL, and what RL may do. No model is needed.

    Args:
        source: Files or folders of rollouts, a DataFrame or a list of rows; or a run that has samples or rollouts.
        task: The grader: `math-answer`, `short-answer` or `multiple-choice`. By default the answers decide.
        columns: The names of the file's columns, where they are not the usual ones: `{"reward": "r"}`.
        score_by: `"grader"` to grade every rollout. By default a file's own scores are used, if it has any.
        right_from: The least of those scores that counts as right, if they do not make that plain.
        answers: A file of reference answers, for rollouts that have none.
        group_sizes: The sizes of GRPO's groups to forecast. The verdict is for the one nearest 8.
        pass_at: Values of k to extrapolate pass@k to, beside the usual ones.

    Returns:
        A record for each checkpoint, or for 20 evenly spaced steps of a longer training.
    """
    given: dict[str, Any] = {"score_by": score_by, "right_from": right_from, "answers": answers}
    saved = SavedRollouts.read(source, RolloutOptions(task=task, columns=columns, **given))
    settings = ForecastSettings(group_sizes=sorted(set(group_sizes)), pass_at=pass_at)
    return [result for results in saved.forecasts(settings) for result in results]


@dataclass
class SavedRollouts:
    """What a source holds: other tools' rollouts, and if it is a `run`, also its own samples."""

    name: str
    rollouts: list[Rollouts]
    run: Run | None

    @classmethod
    def read(cls, source: Any, options: RolloutOptions, *, keeps_names: bool = False) -> "SavedRollouts":
        """Open a run, or read files with these options."""
        source = (
            source[0]
            if isinstance(source, list) and len(source) == 1 and not isinstance(source[0], Mapping)
            else source
        )
        is_path = isinstance(source, str | os.PathLike)
        if not (is_path and is_run(Path(source).expanduser())):
            if is_path and not Path(source).expanduser().exists():
                raise InputError(f"There is no run or file {source}.")
            return cls(
                os.fspath(source) if is_path else "The source",
                read_rollouts(source, options, keeps_names=keeps_names),
                None,
            )
        if options != RolloutOptions():
            raise InputError(f"{source} is a run, whose samples are scored already. Leave out the options for files.")
        return cls(os.fspath(source), read_stored_rollouts(run := Run.open(source)), run)

    def forecasts(self, settings: ForecastSettings) -> list[list[Readiness]]:
        """Return the checkpoints' forecasts: a list for each of a run's tasks, and one for other tools' rollouts."""
        traces = [
            trace for trace in read_behaviour([self.run] if self.run else []) if trace.kind in ("accuracy", "forecast")
        ]
        groups = [readiness_of_trace(trace, settings) for trace in traces]
        if groups := list(filter(None, [*groups, readiness_of_rollouts(self.rollouts, settings)])):
            return groups
        if self.rollouts:
            raise InputError(
                f"{self.name} has neither scores nor reference answers. Give the answers with --answers FILE."
            )
        raise InputError(f"{self.name} holds no sampled answers. To sample its checkpoints, give --task and --out.")

    def problem_rows(self, results: list[Readiness]) -> list[Row]:
        """Return a row for each problem of each checkpoint of other tools' rollouts that these forecasts are of."""
        by_checkpoint = {checkpoint_of(rollouts): rollouts for rollouts in self.rollouts}
        if not (
            results := [each for each in results if each.checkpoint in by_checkpoint and each.details["samples"] > 1]
        ):
            raise InputError(
                f"--problems needs saved rollouts with several samples of a problem, and {self.name} has none."
            )
        return [
            row
            for result in results
            for row in problem_rows(
                by_checkpoint[result.checkpoint],
                result.name,
                result.details["group_size"],
                with_forecast=bool(result.row("forecast_accuracy")),
            )
        ]
