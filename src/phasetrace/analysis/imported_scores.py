"""Copies losses and scores that other tools made into a run, so that its report needs to read nothing else."""

import os
from collections.abc import Sequence
from pathlib import Path

from phasetrace.analysis.training.losses import training_losses
from phasetrace.data.formats.score_tables import TRAINER_STATE, ScoreRow, read_scores, read_trainer_state
from phasetrace.errors import InputError, warn
from phasetrace.runs.lineage import training_that_saved
from phasetrace.runs.run import Run
from phasetrace.runs.storage.results import store_scores

PathLike = str | os.PathLike[str]


def read_score_files(paths: PathLike | Sequence[PathLike]) -> dict[Path, list[ScoreRow]]:
    """Read one or several tables of scores, and return the rows of each file."""
    files = [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    return {file: read_scores(file) for file in files}


def import_scores(run: Run, path: Path, rows: Sequence[ScoreRow], origin: str | None = None) -> None:
    """Store in a run the scores that were read from `path`, replacing any from an earlier import of that file.

    `origin` ties the scores to the checkpoints of one training, whatever their stage is called.
    """
    flat = [
        {"origin": origin, "stage": row.stage, "step": row.step, "tokens": row.tokens, "metric": name, "value": value}
        for row in rows
        for name, value in row.values.items()
    ]
    store_scores(run, origin or str(path.resolve()), flat)


def import_trainer_logs(run: Run) -> None:
    """Store in a run the losses logged by the trainings that made its checkpoints: phasetrace's own, or a Trainer's.

    Of a Trainer's folder only the latest checkpoint's log is read, since that holds the whole history.
    """
    for origin, checkpoint in {checkpoint.origin: checkpoint for checkpoint in run.checkpoints()}.items():
        if (owner := training_that_saved(checkpoint)) and owner.path != run.path.resolve():
            store_scores(run, origin, [{**row, "origin": origin} for row in training_losses(owner)])
    latest_logs: dict[str, Path] = {}
    for checkpoint in sorted(run.checkpoints(), key=lambda checkpoint: checkpoint.step or 0):
        source = Path(checkpoint.source)
        for folder in [source.parent, source] if checkpoint.step is not None and source.is_absolute() else []:
            if (folder / TRAINER_STATE).is_file():
                latest_logs[checkpoint.origin] = folder / TRAINER_STATE
    for origin, path in latest_logs.items():
        try:
            rows = read_trainer_state(path)
        except InputError as error:
            warn(f"The training loss is left out. {error}")
        else:
            import_scores(run, path, rows, origin)
