"""The tables and sentences about scores that were imported from other tools."""

import re
from collections.abc import Mapping, Sequence
from statistics import fmean

from phasetrace import keys
from phasetrace.analysis.imported_scores import ImportedCurve, imported_curves, score_title
from phasetrace.analysis.phases import phases_of_imported
from phasetrace.analysis.rollouts.run_warnings import in_order_of_interest
from phasetrace.analysis.rollouts.warning_signs import is_held_out, role_of
from phasetrace.console import Table, amount, digits_like, join_and, three_digits
from phasetrace.errors import InputError
from phasetrace.report.formatting import with_interval, without_empty_columns
from phasetrace.report.labels import imported_label
from phasetrace.report.sections.geometry_findings import phase_sentences
from phasetrace.runs.records import Row

_MOST_CURVES = 2
# TRL logs each reward function by itself too.
_PART_OF_REWARD = re.compile(r"(?:\w+/)?rewards/\w+(?:/mean)?")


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


def curve_findings(rows: Sequence[Row], signs: Mapping[str, list[str]]) -> dict[str, str]:
    """Return by imported training a sentence on where its first few curves start and end, and any peak between.

    A log has no paired intervals, so these say what was logged, and give no verdict. `signs` is what
    `signs_by_training` finds in all of the run's rows, since a sign may rest on curves that are not among these.
    """
    by_training: dict[str, list[str]] = {}
    sources = {}
    for curve in in_order_of_interest(imported_curves(rows)):
        clauses, sources[curve.name] = by_training.setdefault(curve.name, []), curve.rows[0]["run"]
        if _PART_OF_REWARD.fullmatch(curve.metric) and curve.rows[1:] and not any(row["value"] for row in curve.rows):
            clauses.append(f"{curve.metric} is 0 at every step")
        elif len(clauses) < _MOST_CURVES and len(curve.rows) > 1 and not curve.is_metric("rankme"):
            clauses.append(_ends(curve))
    healthy = [name for name, found in signs.items() if not found]
    return {
        name: f"{name}: {'; '.join(clauses)}." + (" No warning sign shows." if sources[name] in healthy else "")
        for name, clauses in by_training.items()
        if clauses
    }


def _ends(curve: ImportedCurve) -> str:
    rows = sorted((row for row in curve.rows if row[curve.axis] is not None), key=lambda row: row[curve.axis])
    title = imported_label(curve)
    # One step of a long log is mostly noise, as is one batch of RL however short its log.
    is_of_batches = role_of(curve.metric) and not is_held_out(curve.metric) and curve.variant == keys.ALL
    if (count := max(len(rows) // 20, min(10, len(rows) // 3) if is_of_batches and len(rows) >= 10 else 0)) > 1:
        first, last = (three_digits(fmean(row["value"] for row in end)) for end in (rows[:count], rows[-count:]))
        return f"{title} averages {first} over its first {count:,} values, and {last} over its last {count:,}"
    best = max(rows, key=lambda row: row["value"])
    is_peak = "accuracy" in (role_of(curve.metric) or "") and best not in (rows[0], rows[-1])
    shown = [rows[0], *([best] if is_peak and best["value"] > 1.1 * rows[-1]["value"] else []), rows[-1]]
    values = [digits_like(row["value"], row) for row in shown]
    values = [f"{value} at {curve.axis} {amount(row[curve.axis])}" for value, row in zip(values, shown, strict=True)]
    return f"{title} is {join_and(values)}"
