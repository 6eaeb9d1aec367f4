"""`import_results` copies other tools' logs and results into a run."""

import os

from phasetrace.analysis.imported_scores import import_scores
from phasetrace.console import join_and
from phasetrace.data.logs.score import ScoreFile
from phasetrace.data.logs.sources import ScoreSources, read_scores
from phasetrace.errors import InputError
from phasetrace.report.page import write_report
from phasetrace.runs import manifest_updates
from phasetrace.runs.checkpoint_labels import short_names
from phasetrace.runs.records import Checkpoint
from phasetrace.runs.run import Run, open_or_create
from phasetrace.runs.storage.manifest import read_manifest


def import_results(
    sources: ScoreSources,
    out: str | os.PathLike[str],
    *,
    only: str | None = None,
    stage: str | None = None,
    step: int | None = None,
) -> Run:
    """Add other tools' logs and results to a run as rows, joined to its checkpoints by step, and write its report.

    Importing the same sources again changes nothing. If one of them cannot be read, none is imported.

    Args:
        sources: A file, a folder, a DataFrame or a list of dicts; or several. docs/importing.md lists the formats.
        out: The run's folder, new or existing.
        only: Of the several trainings in the sources, import only the one with this name.
        stage: The stage of the run that the scores belong to, if their own names do not say.
        step: The step of the results that name none.

    Returns:
        The run.
    """
    return store_results(read_results(sources, only, stage, step), out)


def read_results(sources: ScoreSources, only: str | None, stage: str | None, step: int | None) -> list[ScoreFile]:
    """Read the sources, and apply the options of `import_results`."""
    if not (files := read_scores(sources)):
        raise InputError("Name at least one file, folder or table.")
    if step is not None and step < 0:
        raise InputError(f"A step cannot be {step}.")
    runs = dict.fromkeys(score.run for file in files for score in file.scores)
    names = short_names([Checkpoint(run) for run in runs])
    chosen = {run for run in runs if only is None or f"/{run}".endswith(f"/{only}")}
    if only is not None and not chosen:
        raise InputError(f"There is no training {only!r} in these files. They have {join_and([*names.values()], 30)}.")
    edited = []
    for file in files:
        scores = [score._replace(stage=stage or score.stage) for score in file.scores if score.run in chosen]
        is_given_step = step is not None and any(score.step is score.tokens is None for score in scores)
        scores = [score._replace(step=step) if score.step is score.tokens is None else score for score in scores]
        if scores:
            # Stored apart, so that the same path's other trainings and steps can be imported beside these.
            part = file.part + (f" {only}" if only else "") + (f" {step}" if is_given_step else "")
            edited.append(file._replace(scores=scores, part=part))
    return edited


def store_results(files: list[ScoreFile], out: str | os.PathLike[str]) -> Run:
    """Store what `read_results` returned in the run at `out`, and write its report."""
    run = open_or_create(out)
    import_scores(run, files)
    if not read_manifest(run)["commands"] and run.status != "finished":
        manifest_updates.end_command(run, "finished")
    write_report(run)
    return run
