"""Open a run, and read and store its measurements. docs/reference/runs.md gives the folder's format."""

# mypy: implicit-reexport
import os
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from phasetrace.errors import InputError
from phasetrace.folder_kinds import RUN_MANIFEST, check_output_folder
from phasetrace.runs.derived_metrics import add_missing_metrics
from phasetrace.runs.imported_rows import imported_rows
from phasetrace.runs.records import COLUMNS, Checkpoint, Entry, Measurement, Row, Series, Weights, number_types
from phasetrace.runs.storage.manifest import create_manifest, is_run, read_entries, read_manifest, training_of
from phasetrace.runs.storage.metrics_log import MetricsLog
from phasetrace.runs.storage.results import read_arrays, read_samples, write_results
from phasetrace.runs.storage.scores import read_imported
from phasetrace.runs.storage.step_log import Step, means_of, read_steps

if TYPE_CHECKING:
    import pandas

    from phasetrace.report.paper.figure import PaperFigure

_TRAINING = Series("training", {})


class Run:
    """A folder of measurements, which holds all that a report needs. Get one from `Run.open`, `trace` or `train`.

    Every method reads the folder as it is now. The `Run` that `trace` returns keeps to that call's settings, whatever
    else is written to the folder. In a notebook, a run shows its findings and its main chart.

    Attributes:
        path: The run's folder.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        # The functions of this module keep their state in these three, which are not part of the public interface.
        self.metrics_log = MetricsLog(path / "metrics")
        self.pinned_series: list[Series] = []
        self.completed_rows: dict[str, list[Row]] = {}

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    def _repr_html_(self) -> str:
        from phasetrace.report.page import notebook_summary

        return notebook_summary(self)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Run":
        """Return the run in a folder, or raise a `PhasetraceError` if there is none.

        Args:
            path: The folder, as it was given to `--out`.
        """
        run = cls(Path(path).expanduser())
        if not is_run(run.path):
            reason = f"it has no {RUN_MANIFEST}" if run.path.exists() else "it does not exist"
            raise InputError(f"{path} is not a run: {reason}.")
        read_manifest(run)
        return run

    @property
    def status(self) -> str:
        """How the last command ended: `finished`, `incomplete` or `interrupted`; `running` if it has not, or died."""
        return str(read_manifest(self)["status"])

    def checkpoints(self) -> list[Checkpoint]:
        """Return the run's checkpoints, in training order. Of a training, only the saved steps are listed."""
        saved = [entry.checkpoint for entry in read_entries(self) if entry.saved]
        if not (home := training_of(self).get("home")):
            return saved
        # A training's addresses keep the folder that it began in, though the run may have been moved since.
        folder = str(self.path.resolve())
        return [replace(checkpoint, source=checkpoint.source.replace(home, folder, 1)) for checkpoint in saved]

    def steps(self, *, all_series: bool = False) -> list[Step]:
        """Return a training's log: for each step, a dictionary of its counters and metrics.

        Args:
            all_series: Whether to include the steps that a later training replaced, told apart by a `series` column.
        """
        from phasetrace.runs.earlier_curves import earlier_steps

        steps = read_steps(self.path)
        return [*earlier_steps(self), *(step | {"series": "current"} for step in steps)] if all_series else steps

    def failures(self) -> dict[str, str]:
        """Return the reason for each checkpoint whose last attempt failed, by the checkpoint's address."""
        return {entry.checkpoint.address: entry.error for entry in read_entries(self) if entry.error}

    def rows(self, *, all_series: bool = False) -> list[Row]:
        """Return the measurements under each measure's latest settings, in training order, and imported scores.

        Args:
            all_series: Whether to include the rows of earlier settings and of replaced weights, told apart by a
                `series` column.

        Returns:
            A dictionary for each value, with `checkpoint`, `stage`, `step`, `tokens`, `measure`, `variant`, `metric`,
            `value`, the 95% bounds `low` and `high`, and `n`. If some checkpoints are stale copies of others, every row
            also has `stale`, which is true for those.
        """
        from phasetrace.runs.duplicate_weights import copies_in
        from phasetrace.runs.earlier_curves import earlier_rows

        copies = copies_in(self)
        tagged = [(name, row, False) for name, row in (earlier_rows(self) if all_series else ())]
        for series in every_series(self) if all_series else latest_series(self):
            by_address = {entry.checkpoint.address: rows for entry, _, rows in read_measurements(self, series)}
            stale = copies.within(by_address).stale
            tagged += [(series.id, row, address in stale) for address, rows in by_address.items() for row in rows]
        tagged += [(_TRAINING.id, row, False) for row in _training_rows(self)]
        if files := read_imported(self, as_rows=True):
            imported = imported_rows(files, [entry.checkpoint for entry in read_entries(self)])
            for name, rows in (
                ("imported-earlier", imported.replaced if all_series else []),
                ("imported", imported.current),
            ):
                tagged += [(name, {column: row[column] for column in COLUMNS}, False) for row in rows]
        any_stale = any(is_stale for _, _, is_stale in tagged)
        return [
            row | ({"series": name} if all_series else {}) | ({"stale": is_stale} if any_stale else {})
            for name, row, is_stale in tagged
        ]

    def frame(self, *, all_series: bool = False) -> "pandas.DataFrame":
        """Return `rows` as a pandas data frame, in which `step`, `tokens` and `n` are integers that may be missing.

        Args:
            all_series: Whether to include the rows of earlier settings and of replaced weights, as for `rows`.
        """
        import pandas

        rows = self.rows(all_series=all_series)
        columns = [*COLUMNS, "series"] if all_series else list(COLUMNS)
        # In pandas, the capital makes an integer type that can hold missing values.
        types = {column: kind.replace("int", "Int") for column, kind in number_types(rows).items()}
        return pandas.DataFrame(rows, columns=list(rows[0]) if rows else columns).astype(types)

    def plot(self, metrics: str | Sequence[str] = (), **options: Any) -> "PaperFigure":
        """Draw metrics over training, and return a matplotlib figure. Its `save(path)` also writes its data.

        Args:
            metrics: One for each panel, such as `["rankme", "loss"]`. By default, each measure's main ones.
            options: Those of `phasetrace.plot`, such as `width="3.25in"` and `x="tokens"`.
        """
        from phasetrace.report.paper.figure import plot

        return plot(self, metrics, **options)

    def arrays(self, checkpoint: Checkpoint | str, measure: str = "geometry") -> dict[str, NDArray[Any]]:
        """Return the arrays of one measurement by name, such as `last/eigenvalues`.

        Args:
            checkpoint: One of `checkpoints()`, or its address, as in the rows' `checkpoint` column.
            measure: The name of the measure, as in the rows' `measure` column.
        """
        return read_arrays(self, self._key(checkpoint, measure))

    def samples(self, checkpoint: Checkpoint | str, measure: str = "accuracy") -> list[dict[str, Any]]:
        """Return the completions of one measurement, each as a dictionary with its prompt and its grade.

        Args:
            checkpoint: One of `checkpoints()`, or its address, as in the rows' `checkpoint` column.
            measure: The name of the measure, as in the rows' `measure` column.
        """
        return list(read_samples(self, self._key(checkpoint, measure)))

    def _key(self, checkpoint: Checkpoint | str, measure: str) -> str:
        """Return the key of a checkpoint's measurement under a measure's latest settings."""
        address = checkpoint if isinstance(checkpoint, str) else checkpoint.address
        folder = str(self.path.resolve())
        before_moving = address.replace(folder, training_of(self).get("home", folder), 1)
        for series in latest_series(self):
            for entry, key, _ in read_measurements(self, series) if series.measure == measure else ():
                if entry.checkpoint.address in (address, before_moving):
                    return key
        raise InputError(f"{self.path} has no {measure} measurement of {address}.")


def open_or_create(path: str | os.PathLike[str]) -> Run:
    """Open the run at this path, or create an empty one if the folder is new or empty."""
    folder = Path(path).expanduser()
    check_output_folder(folder, "run")
    if not is_run(folder):
        create_manifest(folder)
    return Run.open(path)


def _training_rows(run: Run) -> list[Row]:
    """Return rows with the means of what a training logged between each checkpoint and the one before."""
    steps, rows, start = run.steps(), [], 0
    for entry in read_entries(run) if steps else []:
        end = bisect_right(steps, entry.checkpoint.step or 0, key=lambda step: step["step"])
        means = [{"metric": name, "value": mean, "n": n} for name, (mean, n) in means_of(steps[start:end]).items()]
        rows += _label_rows([{"variant": "train", **row} for row in means], entry.checkpoint, _TRAINING)
        start = max(start, end)
    return rows


def every_series(run: Run) -> list[Series]:
    """Return all the run's series, least recently used first. Those that are pinned come last."""
    stored = [Series(item["measure"], item["settings"]) for item in read_manifest(run)["series"]]
    pinned = {series.id for series in run.pinned_series}
    return sorted(stored, key=lambda series: series.id in pinned)


def pin_series(run: Run, series: Sequence[Series]) -> None:
    """Make this `Run` object treat these series as the latest, whatever other commands write to the folder."""
    run.pinned_series = list(series)


def latest_series(run: Run) -> list[Series]:
    """Return for each measure the series that was used last among those that have any rows."""
    with_rows = [series for series in every_series(run) if read_measurements(run, series)]
    return list({series.measure: series for series in [*with_rows, *run.pinned_series]}.values())


def outdated_warnings(run: Run) -> list[str]:
    """Return a warning for each measure whose rows are not from the settings that were tried last."""
    tried = {series.measure: series.id for series in every_series(run)}
    return [
        f"The last settings of {series.measure} gave no rows, so these are from earlier ones."
        for series in latest_series(run)
        if tried[series.measure] != series.id
    ]


def finished_keys(run: Run) -> Mapping[str, list[Row]]:
    """Return the stored rows of every finished measurement, by its key."""
    return run.metrics_log.finished()


def measurement_rows(run: Run, series: Series, key: str) -> list[Row]:
    """Return the rows of a finished measurement, with the spectrum metrics that were added after it was made."""
    rows = run.metrics_log.finished_rows[key]
    # A metric that is undefined for a spectrum stays missing, so its arrays would otherwise be read at every call.
    if series.is_geometry and key not in run.completed_rows:
        run.completed_rows[key] = add_missing_metrics(run, key, rows)
    return run.completed_rows.get(key, rows)


def read_measurements(
    run: Run, series: Series, among: Sequence[Entry] | None = None
) -> list[tuple[Entry, str, list[Row]]]:
    """Return the entry, the key and the rows of each checkpoint that a series has measured, in training order.

    The checkpoints are the run's current ones, unless `among` gives those of an earlier curve.
    """
    finished, entries = finished_keys(run), read_entries(run) if among is None else among
    keyed = [(entry, series.key(entry.checkpoint, entry.weights)) for entry in entries if entry.weights]
    # Stage, step and tokens are labels that a later command may correct, so they come from the manifest.
    return [
        (entry, key, _label_rows(measurement_rows(run, series, key), entry.checkpoint, series))
        for entry, key in keyed
        if key in finished
    ]


def _label_rows(rows: Sequence[Row], checkpoint: Checkpoint, series: Series) -> list[Row]:
    """Return a measure's rows with exactly the usual columns, filled in from their checkpoint and their series."""
    known = {**asdict(checkpoint), "checkpoint": checkpoint.address, "measure": series.measure}
    labels = {column: known[column] for column in COLUMNS if column in known}
    return [dict(zip(COLUMNS, map(row.get, COLUMNS), strict=True), **labels) for row in rows]


def store_measurement(
    run: Run, series: Series, checkpoint: Checkpoint, weights: Weights, measurement: Measurement
) -> None:
    """Write one measurement of a checkpoint's weights to the run."""
    key = series.key(checkpoint, weights)
    write_results(run, key, measurement)
    # The rows come last, because they are what marks the measurement as finished.
    rows = [{**row, "series": series.id} for row in _label_rows(measurement.rows, checkpoint, series)]
    run.metrics_log.append(key, rows)
