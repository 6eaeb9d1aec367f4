"""Copies other tools' scores and the trainings' own logs into a run, and reads them back as curves."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from phasetrace import keys
from phasetrace.analysis.training.losses import training_losses
from phasetrace.data.logs.score import ScoreFile
from phasetrace.data.logs.sources import ScoreSources, as_sources
from phasetrace.data.logs.trainer_state import TRAINER_STATE, read_trainer_state
from phasetrace.errors import InputError, warn
from phasetrace.runs.imported_rows import ImportedRows, imported_rows
from phasetrace.runs.lineage import training_that_saved
from phasetrace.runs.records import Row
from phasetrace.runs.run import Run
from phasetrace.runs.storage.manifest import is_run, read_entries
from phasetrace.runs.storage.scores import read_imported, store_imported, store_training_log


@dataclass(eq=False)
class ImportedCurve:
    """One imported metric of one training. Its `rows` are in the order of training, and `name` is their stage."""

    name: str
    variant: str
    metric: str
    rows: list[Row]

    @property
    def title(self) -> str:
        """The metric with its task, if it has one, as in `sciq acc`."""
        return score_title(self.rows[0])

    @cached_property
    def axis(self) -> str:
        """`step`, or `tokens` if only those are known for every row."""
        return "step" if all(row["step"] is not None for row in self.rows) else "tokens"

    @property
    def key_without_metric(self) -> tuple[str, str, str]:
        """What it shares with the curves that were logged beside it: its training, its task and its metric's prefix."""
        return self.name, self.variant, self.metric.rpartition("/")[0]

    def is_metric(self, name: str) -> bool:
        """Return whether its metric is `name` under any prefix, as `geometry/last/rankme` is `rankme`."""
        return self.metric.rpartition("/")[2].lower() == name


def score_title(row: Row) -> str:
    """Return the name of an imported row's curve: its metric, after its task if it has one."""
    return row["metric"] if row["variant"] == keys.ALL else f"{row['variant']} {row['metric']}"


def runs_and_others(sources: ScoreSources) -> tuple[list[Run], list[Any]]:
    """Open those of the sources that are runs, each once, and return them apart from the logs, results and tables."""
    runs, others = {}, []
    for source in as_sources(sources):
        path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
        if path and not path.exists():
            raise InputError(f"There is no run or file {source}: it does not exist.")
        if path and is_run(path):
            runs[path.resolve()] = Run.open(path)
        else:
            others.append(source)
    return list(runs.values()), others


def imported_in(run: Run | None, added: Sequence[ScoreFile] = ()) -> ImportedRows:
    """Return the scores that a run has imported, as they would be with the `added` ones, which are not stored."""
    files = {(file.source, file.part): file for file in [*(read_imported(run) if run else ()), *added]}
    return imported_rows(list(files.values()), [entry.checkpoint for entry in read_entries(run)] if run else [])


def leading_scores(rows: Sequence[Row]) -> list[Row]:
    """Return imported rows without pass@k below the largest k, where rollouts gave one for every k."""
    found = {(row["source"], row["step"], row["metric"]) for row in rows}
    ks = map(keys.parse_pass_at, (row["metric"] for row in rows))
    return [
        row
        for row, k in zip(rows, ks, strict=True)
        if not (
            k
            and (row["source"], row["step"], keys.pass_at(k + 1)) in found
            and (row["source"], row["step"], "accuracy") in found
        )
    ]


def imported_curves(rows: Sequence[Row]) -> list[ImportedCurve]:
    """Group imported rows into curves. Rows with neither a step nor tokens are in none."""
    groups: dict[tuple[str, str, str], list[Row]] = {}
    for row in (row for row in rows if (row["step"], row["tokens"]) != (None, None)):
        groups.setdefault((row["stage"] or row["run"], row["variant"], row["metric"]), []).append(row)
    return [ImportedCurve(*key, rows) for key, rows in groups.items()]


def import_scores(run: Run, files: Sequence[ScoreFile]) -> None:
    """Store scores in a run, in place of an earlier import of the same sources, and warn of what is unclear."""
    for file in _numbered(files, run):
        store_imported(run, file)
    for message in imported_in(run).warnings if files else ():
        warn(message)


def _numbered(files: Sequence[ScoreFile], run: Run) -> list[ScoreFile]:
    """Return the files with an `order` for those that have no steps, so that they are shown as they were given.

    Those that the run has already share out the places that they held, and new ones add places at the end.
    """
    unplaced = [(file.source, file.part) for file in files if any(s.step is s.tokens is None for s in file.scores)]
    held = {(file.source, file.part): file.order for file in read_imported(run)} if unplaced else {}
    free = count(max(held.values(), default=0) + 1)
    unplaced = list(dict.fromkeys(unplaced))
    order = dict(zip(unplaced, sorted(held.get(key) or next(free) for key in unplaced), strict=True))
    return [file._replace(order=order.get((file.source, file.part), 0)) for file in files]


def import_trainer_logs(run: Run) -> None:
    """Store in a run the losses logged by the trainings that made its checkpoints: phasetrace's own, or a Trainer's.

    Of a Trainer's folder only the latest checkpoint's log is read, since that holds the whole history.
    """
    for origin, checkpoint in {checkpoint.origin: checkpoint for checkpoint in run.checkpoints()}.items():
        if (owner := training_that_saved(checkpoint)) and owner.path != run.path.resolve():
            store_training_log(run, origin, training_losses(owner))
    latest_logs: dict[str, Path] = {}
    for checkpoint in sorted(run.checkpoints(), key=lambda checkpoint: checkpoint.step or 0):
        source = Path(checkpoint.source)
        for folder in [source.parent, source] if checkpoint.step is not None and source.is_absolute() else []:
            if (folder / TRAINER_STATE).is_file():
                latest_logs[checkpoint.origin] = folder / TRAINER_STATE
    for origin, path in latest_logs.items():
        try:
            scores = read_trainer_state(path).scores
        except InputError as error:
            warn(f"The training loss is left out. {error}")
        else:
            names = ("stage", "step", "tokens", "metric", "value")
            store_training_log(run, origin, [{name: getattr(score, name) for name in names} for score in scores])
