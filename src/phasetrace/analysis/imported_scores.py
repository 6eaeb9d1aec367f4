"""Losses and scores made elsewhere, copied into a run so that its report reads nothing else."""

import os
from collections.abc import Sequence
from pathlib import Path

from phasetrace.analysis.losses import training_losses
from phasetrace.data.formats.score_tables import TRAINER_STATE, ScoreRow, read_scores, read_trainer_state
from phasetrace.errors import InputError, warn
from phasetrace.runs.lineage import owner_of
from phasetrace.runs.run import Run
from phasetrace.runs.storage.results import store_scores

PathLike = str | os.PathLike[str]


def read_score_files(paths: PathLike | Sequence[PathLike]) -> dict[Path, list[ScoreRow]]:
    files = [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    return {file: read_scores(file) for file in files}


def keep_scores(run: Run, path: Path, rows: Sequence[ScoreRow], origin: str | None = None) -> None:
    """`origin` ties the scores to the checkpoints of one training, whatever their stage is called."""
    flat = [
        {"origin": origin, "stage": row.stage, "step": row.step, "tokens": row.tokens, "metric": name, "value": value}
        for row in rows
        for name, value in row.values.items()
    ]
    store_scores(run, origin or str(path.resolve()), flat)


def import_trainer_logs(run: Run) -> None:
    """For each Trainer folder, the log of its latest checkpoint, which holds the whole history; and `train`'s own."""
    for origin, checkpoint in {one.origin: one for one in run.checkpoints()}.items():
        if (owner := owner_of(checkpoint)) and owner.path != run.path.resolve():
            store_scores(run, origin, [{**row, "origin": origin} for row in training_losses(owner)])
    latest: dict[str, Path] = {}
    for checkpoint in sorted(run.checkpoints(), key=lambda one: one.step or 0):
        folder = Path(checkpoint.source)
        for holder in [folder.parent, folder] if checkpoint.step is not None and folder.is_absolute() else []:
            if (holder / TRAINER_STATE).is_file():
                latest[checkpoint.origin] = holder / TRAINER_STATE
    for origin, path in latest.items():
        try:
            rows = read_trainer_state(path)
        except InputError as error:
            warn(f"The training loss is left out. {error}")
            continue
        keep_scores(run, path, rows, origin)
