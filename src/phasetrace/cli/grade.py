"""`phasetrace grade`: the scores of completions that have already been generated."""

from pathlib import Path
from typing import Annotated

from phasetrace.cli.options import Force, Json, argument, option, task_option, with_option_groups
from phasetrace.cli.output import print_rows
from phasetrace.cli.rollout_options import RolloutColumns, ScoringOptions, print_scoring
from phasetrace.errors import InputError


@with_option_groups
def grade(
    *,
    source: Annotated[str, argument("FILE|RUN", "A file or folder of completions with their answers, or a run.")],
    task: Annotated[
        str | None,
        task_option(
            "--task NAME",
            "The grader: math-answer, short-answer or multiple-choice. Default: by the answers. For a run, also "
            "file.py:Class.",
        ),
    ] = None,
    columns: RolloutColumns = None,
    scoring: ScoringOptions,
    out: Annotated[Path | None, option("--out FILE", "Write each verdict: .jsonl, .csv, .json or .parquet.")] = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Grade saved answers against their references, with no model.

    It reads a file of completions from any tool, or grades a run's stored samples again. Several answers to one problem
    also give pass@k, the chance that one of k is right.

    Examples:
        phasetrace grade completions.jsonl --out verdicts.csv
    """
    from phasetrace.ingest import grade as grading
    from phasetrace.outputs.output_file import OutputFile
    from phasetrace.outputs.tables import table_format, write_table
    from phasetrace.runs.storage.manifest import is_run
    from phasetrace.tasks.load_task import load_user_task

    if is_run(Path(source).expanduser()):
        if out or columns or scoring != ScoringOptions():
            raise InputError(
                "--out, --column and their like are for a file. A run stores its own verdicts, so leave them out."
            )
        print_rows(grading.grade(source, load_user_task(task, {}, Path()) if task and ".py:" in task else task), json)
        return
    if task and ".py:" in task:
        raise InputError("A file is graded by name: math-answer, short-answer or multiple-choice.")
    job = grading.Grading(source, scoring.parse(task, columns), keeps_cells=bool(out))
    inputs = [*(file.path for file in job.files), *filter(None, [scoring.answers])]
    # The output's name is checked first, since grading can take long.
    target = OutputFile(out, "verdicts", inputs=inputs, force=force) if out else None
    format = table_format(out or Path())
    rows = job.run()
    if target:
        write_table(job.verdicts(plain_cells=format in ("csv", "parquet")), target, format)
    print_rows(rows, json)
    print_scoring(job.rollouts, json)
