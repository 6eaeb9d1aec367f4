"""`phasetrace import`: other tools' logs, results and rollouts, as rows of a run."""

from pathlib import Path
from typing import Annotated

from phasetrace.cli.options import Json, Out, argument, option, with_option_groups
from phasetrace.cli.output import print_json, print_lines, print_table
from phasetrace.cli.rollout_options import Grader, RolloutColumns, ScoringOptions, print_scoring
from phasetrace.console import log


@with_option_groups
def import_results(
    *,
    sources: Annotated[
        list[Path],
        argument(
            "FILE|FOLDER...",
            "Rollouts, lm-eval results, Inspect logs, TensorBoard events, W&B exports, trainer_state.json, or tables.",
        ),
    ],
    out: Out,
    only: Annotated[str | None, option("--only NAME", "Import only this one of the trainings in the files.")] = None,
    stage: Annotated[str | None, option("--stage NAME", "The run's stage that the scores belong to.")] = None,
    step: Annotated[int | None, option("--step N", "The step of the results that name none.")] = None,
    task: Grader = None,
    columns: RolloutColumns = None,
    scoring: ScoringOptions,
    json: Json = False,
) -> None:
    """Add other tools' logs, scores and rollouts to a run.

    Rollouts are a model's sampled answers with their scores. Values are joined to the run's checkpoints by step. It
    warns of the usual signs of a failing RL run, such as entropy that collapses.

    Examples:
        phasetrace import rollouts --out runs/rl
        phasetrace import evals.csv --out runs/mine
    """
    from phasetrace.analysis.imported_scores import imported_in, leading_scores
    from phasetrace.analysis.rollouts.run_warnings import signs_by_training
    from phasetrace.ingest.import_results import read_results, store_results
    from phasetrace.report.sections.imported import curve_findings, import_summary
    from phasetrace.report.sections.rollouts import accuracy_sentences
    from phasetrace.runs.records import COLUMNS

    results = read_results(sources, only, stage, step, scoring.parse(task, columns))
    run = store_results(results, out)
    # All of the run's imports, since they decide together which is joined to the checkpoints.
    imported = imported_in(run)
    new = {(score.run, score.metric) for file in results.files for score in file.scores}
    rows = [row for row in imported.current if (row["source"], row["metric"]) in new]
    if json:
        print_json({column: row[column] for column in COLUMNS} for row in rows)
    else:
        print_table(import_summary(rows))
        summaries = curve_findings(leading_scores(rows), signs_by_training(imported.current))
        print_lines([*summaries.values(), *accuracy_sentences(results.rollouts)])
    print_scoring(results.rollouts, json, examples=False)
    log.info("Report: %s", run.path / "report.html")
