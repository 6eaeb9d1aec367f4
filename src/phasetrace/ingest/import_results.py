"""`import_results` copies other tools' logs, results and rollouts into a run."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from phasetrace import keys
from phasetrace.analysis.imported_scores import import_scores, imported_in
from phasetrace.analysis.rollouts.run_warnings import named_signs, signs_by_training
from phasetrace.analysis.rollouts.scores import rollout_scores
from phasetrace.console import join_and
from phasetrace.data.logs.score import Score, ScoreFile
from phasetrace.data.logs.sources import ScoreSources, as_sources, read_scores
from phasetrace.errors import InputError, warn
from phasetrace.ingest.rollouts.options import RolloutOptions
from phasetrace.ingest.rollouts.reader import read_rollouts
from phasetrace.report.page import write_report
from phasetrace.runs import manifest_updates
from phasetrace.runs.checkpoint_labels import short_names
from phasetrace.runs.records import Checkpoint, digest
from phasetrace.runs.run import Run, open_or_create
from phasetrace.runs.storage.manifest import read_manifest
from phasetrace.runs.storage.rollouts import Rollouts, refuse_to_drop_shards, store_rollouts


@dataclass
class Results:
    """What some sources hold. The scores of the `rollouts` are among the `files`."""

    files: list[ScoreFile]
    rollouts: list[Rollouts]


def import_results(
    sources: ScoreSources,
    out: str | os.PathLike[str],
    *,
    only: str | None = None,
    stage: str | None = None,
    step: int | None = None,
    task: str | None = None,
    columns: Mapping[str, str] | None = None,
    score_by: str | None = None,
    right_from: float | None = None,
    answers: Any = None,
) -> Run:
    """Add other tools' logs, results and rollouts to a run, joined to its checkpoints by step, and write its report.

    Importing the same sources again changes nothing. If one of them cannot be read, none is imported.

    Args:
        sources: A file, a folder, a DataFrame or a list of dicts; or several. docs/reference/files.md lists them.
        out: The run's folder, new or existing.
        only: Of the several trainings in the sources, import only the one with this name.
        stage: The stage of the run that the scores belong to, if their own names do not say.
        step: The step of the results that name none.
        task: The grader for rollouts. This and the following options are those of `forecast_rollouts`.
        columns: The names of the rollouts' columns. With any, every source is read as rollouts.
        score_by: `"grader"` to grade every rollout.
        right_from: The least stored score that counts as right.
        answers: A file of reference answers.

    Returns:
        The run.
    """
    given: dict[str, Any] = {"score_by": score_by, "right_from": right_from, "answers": answers}
    options = RolloutOptions(task=task, columns=columns, **given)
    return store_results(read_results(sources, only, stage, step, options), out)


def read_results(
    sources: ScoreSources, only: str | None, stage: str | None, step: int | None, options: RolloutOptions
) -> Results:
    """Read the sources, and apply the options of `import_results`."""
    if step is not None and step < 0:
        raise InputError(f"A step cannot be {step}.")
    of_rollouts: list[Any] = as_sources(sources) if options.columns else []
    files = [] if options.columns else read_scores(sources, rollouts=of_rollouts)
    if not (files or of_rollouts):
        raise InputError("Name at least one file, folder or table.")
    rollouts, scored = _read_rollouts(of_rollouts, {file.source for file in files}, step, options)
    runs = dict.fromkeys(score.run for file in [*files, *scored] for score in file.scores)
    names = short_names([Checkpoint(run) for run in runs])
    chosen = {run for run in runs if only is None or f"/{run}".endswith(f"/{only}")}
    if only is not None and not chosen:
        raise InputError(f"There is no training {only!r} in these files. They have {join_and([*names.values()], 30)}.")
    edited = []
    for index, file in enumerate([*files, *scored]):
        scores = [score._replace(stage=stage or score.stage) for score in file.scores if score.run in chosen]
        is_given_step = step is not None and any(score.step is score.tokens is None for score in scores)
        scores = [score._replace(step=step) if score.step is score.tokens is None else score for score in scores]
        if scores:
            # Stored apart, so that the same path's other trainings and steps can be imported beside these.
            part = (f" {only}" if only and index < len(files) else "") + (f" {step}" if is_given_step else "")
            edited.append(file._replace(scores=scores, part=file.part + part))
    return Results(edited, [each for each in rollouts if only is None or each.source in chosen])


def store_results(results: Results, out: str | os.PathLike[str]) -> Run:
    """Store what `read_results` returned in the run at `out`, warn of any failing RL in it, and write its report."""
    run = open_or_create(out)
    for rollouts in results.rollouts:
        refuse_to_drop_shards(run, rollouts)
    for rollouts in results.rollouts:
        store_rollouts(run, rollouts)
    import_scores(run, results.files)
    new = {score.run for file in results.files for score in file.scores}
    rows = imported_in(run).current
    # A sign may rest on an earlier import too, as when a validation's accuracy falls under a training's reward.
    signs, names = signs_by_training(rows), {row["run"] for row in rows if row["source"] in new}
    for message in named_signs({name: found for name, found in signs.items() if name in names}):
        warn(message)
    if not read_manifest(run)["commands"] and run.status != "finished":
        manifest_updates.end_command(run, "finished")
    write_report(run)
    return run


def _read_rollouts(
    sources: list[Any], with_scores: set[str], step: int | None, options: RolloutOptions
) -> tuple[list[Rollouts], list[ScoreFile]]:
    """Read each training's files together, and return the rollouts with their scores.

    The files `with_scores` are Inspect's logs, whose own accuracy has been read. They only gain pass@k, and their
    scores are imported even if their samples cannot be.
    """
    groups = defaultdict[object, list[Any]](list)
    for source in sources:
        # The files of a training's steps share the sample that the grader checks. An Inspect log stands alone.
        path = str(Path(source).resolve()) if isinstance(source, str | os.PathLike) else None
        groups[id(source) if path is None else path if path in with_scores else re.sub(r"\d+", "", path)].append(source)
    found, files = [], []
    for name, group in groups.items():
        is_log = isinstance(name, str) and str(Path(group[0]).resolve()) in with_scores
        try:
            many = read_rollouts(group if isinstance(name, str) else group[0], options)
        except InputError as error:
            if not is_log:
                raise
            warn(f"Only the scores of {group[0]} are imported, and not its samples. {error}")
            continue
        if not isinstance(name, str):
            # Named by its content, so that importing it again changes nothing.
            table = f"table-{digest([[each.keys.tolist(), each.right.tolist()] for each in many])[:6]}"
            many = [replace(each, source="/".join([table, *each.source.split("/")[1:]])) for each in many]
        for rollouts in (each if each.step is not None else replace(each, step=step) for each in many):
            file = scores_of(rollouts)
            files.append(
                file._replace(scores=[score for score in file.scores if not is_log or keys.parse_pass_at(score.metric)])
            )
            found.append(rollouts)
    return found, files


def scores_of(rollouts: Rollouts) -> ScoreFile:
    """Return the scores of one checkpoint's rollouts, as if they had been logged. Their file's name is their task."""
    task = Path(rollouts.source).name
    scores = [
        Score(
            rollouts.source,
            row["metric"],
            row["value"],
            rollouts.step,
            task=task,
            low=row["low"],
            high=row["high"],
            n=row["n"],
        )
        for row in rollout_scores(rollouts)
    ]
    return ScoreFile(rollouts.source, scores, part=f" rollouts {rollouts.step}")
