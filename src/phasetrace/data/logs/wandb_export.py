"""Read the CSV that Weights & Biases exports from a chart, whose columns are named `RUN - metric`.

The export of one run's history is a plain table, which `tables` reads.
"""

from pathlib import Path

from phasetrace.console import join_and, log
from phasetrace.data.logs.score import ScoreFile
from phasetrace.data.logs.tables import AXIS_COLUMNS, scores_in_table
from phasetrace.data.records import Record, column_key, delimited_rows
from phasetrace.errors import warn

_SEPARATOR = " - "


def is_wandb_export(path: Path) -> bool:
    """Return whether a CSV's columns are named after runs: some with a `__MIN` beside them, or all of them."""
    _, names = next(delimited_rows(path, AXIS_COLUMNS), (0, []))
    curves = [name.strip() for name in names if name.strip() and column_key(name) not in AXIS_COLUMNS]
    metrics = [name.rpartition(_SEPARATOR)[2] for name in curves if _SEPARATOR in name]
    has_ranges = any(metric.upper().endswith("__MIN") for metric in metrics)
    is_like_logs = len(set(metrics)) < len(metrics) or any("/" in metric for metric in metrics)
    return has_ranges or (len(metrics) == len(curves) and is_like_logs)


def warn_of_lost_runs(path: Path) -> None:
    """Warn if a CSV repeats each curve as its minimum and maximum, as W&B does, but its headers name no runs."""
    rows = delimited_rows(path, AXIS_COLUMNS)
    first = dict(zip(map(column_key, next(rows, (0, []))[1]), next(rows, (0, []))[1], strict=False))
    curves = [name for name in first if name not in AXIS_COLUMNS and not name.endswith(("_min", "_max"))]
    if curves and all(first[name] == first.get(f"{name}_min") == first.get(f"{name}_max") for name in curves):
        warn(
            f"{path} looks like a W&B export whose headers have lost the {_SEPARATOR!r} between run and metric. "
            "Each column is read as a metric of one run."
        )


def read_wandb_export(path: Path) -> ScoreFile:
    """Read each run's curves. The columns `__MIN` and `__MAX` only repeat them, or give their range in a group."""
    rows = delimited_rows(path, AXIS_COLUMNS)
    names = [name.strip() for name in next(rows)[1]]
    axes = {index: column_key(name) for index, name in enumerate(names) if column_key(name) in AXIS_COLUMNS}
    curves = {
        index: name.rpartition(_SEPARATOR)[::2]
        for index, name in enumerate(names)
        if _SEPARATOR in name and not name.lower().endswith(("__min", "__max", f"{_SEPARATOR}_step"))
    }
    if others := [name for name in names if name and _SEPARATOR not in name and column_key(name) not in AXIS_COLUMNS]:
        warn(f"{path}: left out as naming no run: {join_and(others)}.")
    records = []
    for line, cells in rows:
        padded = [*cells, *[""] * len(names)]
        position = {axis: padded[index] for index, axis in axes.items()}
        for index, (run, metric) in curves.items() if [cell.strip() for cell in cells] != names else ():
            row = {**position, "run": run, "metric": metric, "value": padded[index]}
            records.append(Record(str(path), f"line {line}", row))
    if list(axes.values()) == ["step"]:
        log.info("%s: W&B's Step counts calls of wandb.log, unless the training gave it step=.", path.name)
    # With no prefix, so that the exports of a run's several charts come together under its name.
    return ScoreFile(str(path.resolve()), scores_in_table(records, str(path), ""))
