"""The tables and sentences about scores that were imported from other tools."""

from collections.abc import Sequence

from phasetrace.analysis.imported_scores import score_title
from phasetrace.analysis.phases import phases_of_imported
from phasetrace.console import Table, amount, join_and
from phasetrace.errors import InputError
from phasetrace.report.formatting import with_interval, without_empty_columns
from phasetrace.report.sections.geometry_findings import phase_sentences
from phasetrace.runs.records import Row


def import_summary(rows: Sequence[Row]) -> Table:
    """Return a line for each imported training: what it has, over which steps, and the checkpoints that it meets."""
    by_run: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        by_run.setdefault((row["run"], row["stage"]), []).append(row)
    cells = []
    for (run, stage), group in by_run.items():
        steps = sorted({row["step"] for row in group} - {None})
        span = " to ".join(dict.fromkeys(map(amount, [*steps[:1], *steps[-1:]]))) or "none"
        met = len({row["checkpoint"] for row in group} - {None})
        joined = f"{met:,} of {stage}" if met or any(row["joined"] for row in group) else ""
        cells.append([run, span, f"{len(group):,}", joined, join_and(list(dict.fromkeys(map(score_title, group))), 3)])
    return without_empty_columns(["Imported", "Steps", "Values", "Checkpoints joined", "Metrics"], cells)


def results_without_step(rows: Sequence[Row]) -> Table:
    """Return the imported results that have no place in a training, and so are on no curve."""
    unplaced = [row for row in rows if row["step"] is None and row["tokens"] is None]
    cells = [[row["run"], score_title(row), with_interval(row), f"{row['n'] or ''}"] for row in unplaced]
    return without_empty_columns(["Model", "Result with no step", "Value (95%)", "Examples"], cells)


def imported_findings(rows: Sequence[Row], from_init: bool | None) -> list[str]:
    """Return the sentences about the phases of each imported curve of RankMe."""
    try:
        stages = phases_of_imported(rows, from_init, None)
    except InputError as error:
        return [str(error)]
    return [sentence for stage in stages for sentence in phase_sentences(stage, named=True)]
