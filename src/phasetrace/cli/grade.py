"""`phasetrace grade`: the scores of completions that have already been generated."""

from pathlib import Path
from typing import Annotated

from phasetrace.cli.options import Force, Json, argument, option, parse_pairs, task_option
from phasetrace.cli.output import print_rows
from phasetrace.cli.task_options import Columns
from phasetrace.errors import InputError


def grade(
    source: Annotated[str, argument("FILE|RUN", "A file whose rows have a completion and the right answer, or a run.")],
    task: Annotated[
        str | None,
        task_option(
            "--task NAME",
            "The grader: math-answer (default), short-answer or multiple-choice. For a run, also file.py:Class.",
        ),
    ] = None,
    columns: Columns = None,
    out: Annotated[Path | None, option("--out FILE", "Write each verdict: .jsonl, .csv, .json or .parquet.")] = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Grade completions that were generated elsewhere, or grade a run's stored samples again."""
    from phasetrace.ingest import grade as grading
    from phasetrace.outputs.output_file import OutputFile
    from phasetrace.outputs.tables import table_format, write_table
    from phasetrace.runs.storage.manifest import is_run
    from phasetrace.tasks.load_task import load_user_task

    grader = load_user_task(task, {}, Path()) if task and ".py:" in task else task
    if is_run(Path(source).expanduser()):
        if out or columns:
            raise InputError("--out and --column are for a file. A run stores its own verdicts, so leave them out.")
        rows = grading.grade(source, grader)
    else:
        completions = grading.Completions(source, grader, parse_pairs(columns, "--column", "completion=text"))
        inputs = [file.path for file in completions.files]
        # The output's name is checked first, since grading can take long.
        target = OutputFile(out, "verdicts", inputs=inputs, force=force) if out else None
        format = table_format(out or Path())
        rows = grading.rows_of_file(samples := completions.graded(), source)
        if target:
            write_table(samples, target, format)
    print_rows(rows, json)
