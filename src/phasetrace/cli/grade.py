from pathlib import Path
from typing import Annotated

import typer

from phasetrace.cli import options, task_options
from phasetrace.cli.output import print_json, print_rows
from phasetrace.errors import InputError


def grade(
    source: Annotated[str, typer.Argument(metavar="FILE|RUN", help="Rows with a completion and an answer, or a run.")],
    task: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The grader: math-answer (default), short-answer or multiple-choice. For a run also file.py:Class.",
        ),
    ] = None,
    columns: task_options.Columns = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write each verdict: .jsonl, .csv, .json or .parquet.")
    ] = None,
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Grade completions that were made elsewhere, or a run's samples again, with no model."""
    from phasetrace.ingest import grade as grading
    from phasetrace.outputs.tables import format_of, write_table
    from phasetrace.outputs.targets import Target
    from phasetrace.runs.run import is_run
    from phasetrace.tasks.user_imports import own_task

    grader = own_task(task, {}, Path()) if task and ".py:" in task else task
    if is_run(Path(source).expanduser()):
        if out or columns:
            raise InputError("A run keeps its own verdicts, so --out and --column are for a file.")
        rows = grading.grade(source, grader)
    else:
        named = task_options.pairs_of(columns or [], "--column", "completion=text")
        completions = grading.Completions(source, grader, named)
        inputs = [file.path for file in completions.files]
        target = Target(out, "verdicts", inputs=inputs, force=force) if out else None
        format = format_of(out or Path())
        rows = grading.rows_of_file(samples := completions.graded(), source)
        if target:
            write_table(samples, target, format)
    print_json(rows) if json else print_rows(rows)
