"""A run: one folder that holds everything measured, and all that a report needs. docs/runs.md gives the format."""

import os
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock
from numpy.typing import NDArray

from phasetrace.errors import InputError
from phasetrace.folder_kinds import RUN_MANIFEST, check_folder
from phasetrace.machine import can_lock
from phasetrace.runs.derived_metrics import DerivedMetrics
from phasetrace.runs.records import COLUMNS, Checkpoint, Entry, Measurement, Row, Series, Weights
from phasetrace.runs.storage.atomic_files import read_json, write_json, writing
from phasetrace.runs.storage.metrics_log import MetricsLog
from phasetrace.runs.storage.results import read_arrays, read_samples, write_results
from phasetrace.runs.storage.step_log import Step, means_of, read_steps

if TYPE_CHECKING:
    import pandas

FORMAT = 1
_MANIFEST = RUN_MANIFEST
_TRAINING = Series("training", {})


class Run:
    """Open one with `Run.open`. Every method reads the folder as it is now.

    The one that `trace` returns keeps to that call's settings, whatever else is written to the folder.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._log = MetricsLog(path / "metrics")
        self._own_series: list[Series] = []
        self._derived = DerivedMetrics(path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Run":
        run = cls(Path(path).expanduser())
        if not is_run(run.path):
            reason = f"it has no {_MANIFEST}" if run.path.exists() else "it does not exist"
            raise InputError(f"{path} is not a run: {reason}.")
        read_manifest(run)
        return run

    @property
    def status(self) -> str:
        """How the last command ended: `finished`, `incomplete` or `interrupted`; `running` if it has not, or died."""
        return str(read_manifest(self)["status"])

    def checkpoints(self) -> list[Checkpoint]:
        """Those that the run has measured or saved. Of a training, only the saved ones, which can be loaded."""
        saved = [entry.checkpoint for entry in read_entries(self) if entry.saved]
        home, now = training_of(self).get("home"), str(self.path.resolve())
        return [replace(one, source=one.source.replace(home, now, 1)) for one in saved] if home else saved

    def steps(self, *, all_series: bool = False) -> list[Step]:
        """What each step of a training logged.

        With `all_series`, the steps that a later training took the place of too, told apart by a `series` column.
        """
        from phasetrace.runs.earlier_curves import earlier_steps

        steps = read_steps(self.path)
        return [*earlier_steps(self), *(step | {"series": "current"} for step in steps)] if all_series else steps

    def failures(self) -> dict[str, str]:
        """The reason for each checkpoint, by address, whose last attempt failed."""
        return {entry.checkpoint.address: entry.error for entry in read_entries(self) if entry.error}

    def rows(self, *, all_series: bool = False) -> list[Row]:
        """The measurements, in training order, under each measure's latest settings.

        With `all_series`, those under earlier settings and those of replaced weights too, told apart by a `series`
        column. If some checkpoints are stale copies of others, every row has a `stale` column, which is true for those.
        """
        from phasetrace.runs.duplicate_weights import copies_in
        from phasetrace.runs.earlier_curves import earlier_rows

        copies = copies_in(self)
        found = [(name, row, False) for name, row in (earlier_rows(self) if all_series else ())]
        for series in every_series(self) if all_series else latest_series(self):
            by_address = {entry.checkpoint.address: rows for entry, _, rows in measured(self, series)}
            stale = copies.within(by_address).stale
            found += [(series.id, row, address in stale) for address, rows in by_address.items() for row in rows]
        found += [(_TRAINING.id, row, False) for row in _training_rows(self)]
        any_stale = any(is_stale for _, _, is_stale in found)
        return [
            row | ({"series": name} if all_series else {}) | ({"stale": is_stale} if any_stale else {})
            for name, row, is_stale in found
        ]

    def frame(self, *, all_series: bool = False) -> "pandas.DataFrame":
        """`rows` as a pandas data frame. Counts are whole numbers that may be missing."""
        import pandas

        rows = self.rows(all_series=all_series)
        frame = pandas.DataFrame(rows, columns=list(rows[0]) if rows else [*COLUMNS, *["series"] * all_series])
        return frame.astype(
            dict.fromkeys(("step", "tokens", "n"), "Int64") | dict.fromkeys(("value", "low", "high"), "float64")
        )

    def arrays(self, checkpoint: Checkpoint | str, measure: str = "geometry") -> dict[str, NDArray[Any]]:
        """The arrays stored for one checkpoint, such as `last/eigenvalues`."""
        return read_arrays(self, self._key(checkpoint, measure))

    def samples(self, checkpoint: Checkpoint | str, measure: str = "accuracy") -> list[dict[str, Any]]:
        """The completions stored for one checkpoint, with their grades."""
        return list(read_samples(self, self._key(checkpoint, measure)))

    def _key(self, checkpoint: Checkpoint | str, measure: str) -> str:
        address = checkpoint if isinstance(checkpoint, str) else checkpoint.address
        first = address.replace(str(self.path.resolve()), training_of(self).get("home", str(self.path.resolve())), 1)
        for series in latest_series(self):
            for entry, key, _ in measured(self, series) if series.measure == measure else ():
                if entry.checkpoint.address in (address, first):
                    return key
        raise InputError(f"{self.path} has no {measure} measurement of {address}.")


def is_run(path: Path) -> bool:
    return (path / _MANIFEST).is_file()


def open_or_create(path: str | os.PathLike[str]) -> Run:
    run = Run(Path(path).expanduser())
    check_folder(run.path, "run")
    if is_run(run.path):
        return Run.open(path)
    with lock(run, "manifest"):
        if not is_run(run.path):
            empty: dict[str, Any] = {"checkpoints": [], "series": [], "inputs": {}, "commands": []}
            write_json(run.path / _MANIFEST, {"format": FORMAT, "status": "running", "parent": None, **empty})
    return Run.open(path)


def lock(run: Run, name: str) -> FileLock:
    """A lock that the system frees when its process dies."""
    path = run.path / ".locks" / name
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        if not can_lock(path):
            raise InputError(
                f"{run.path} is on a file system with no locks. Mount it with flock, or name another place."
            )
    return FileLock(path)


def read_manifest(run: Run) -> dict[str, Any]:
    content = read_json(run.path / _MANIFEST)
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise InputError(f"{run.path / _MANIFEST} was not written by phasetrace: it has no format version.")
    if content["format"] > FORMAT:
        raise InputError(f"{run.path} has format {content['format']}, from a later phasetrace. Upgrade to open it.")
    if missing := {"status", "checkpoints", "series", "inputs", "commands"} - content.keys():
        raise InputError(f"{run.path / _MANIFEST} is damaged: it lacks {', '.join(sorted(missing))}.")
    return content


@contextmanager
def edit_manifest(run: Run) -> Iterator[dict[str, Any]]:
    """Whatever checkpoints an edit drops, or gives other weights, are kept under `earlier` as one curve."""
    with lock(run, "manifest"):
        content = read_manifest(run)
        before = [dict(item) for item in content["checkpoints"] if item["weights"]]
        yield content
        now = set(map(_identity, content["checkpoints"]))
        if lost := [item for item in before if _identity(item) not in now]:
            content["earlier"] = [*content.get("earlier", []), lost]
        write_json(run.path / _MANIFEST, content)


def _identity(item: Mapping[str, Any]) -> tuple[str, str | None]:
    return Checkpoint(**item["checkpoint"]).address, item["weights"] and item["weights"]["fingerprint"]


def read_entries(run: Run) -> list[Entry]:
    return entries_of(read_manifest(run)["checkpoints"])


def entries_of(items: Sequence[Any]) -> list[Entry]:
    return [
        Entry(
            **item
            | {
                "checkpoint": Checkpoint(**item["checkpoint"]),
                "weights": item["weights"] and Weights(**item["weights"]),
            }
        )
        for item in items
    ]


def training_of(run: Run) -> dict[str, Any]:
    """Empty for a run that only measured."""
    return dict(read_manifest(run).get("training") or {})


def _training_rows(run: Run) -> list[Row]:
    """For each checkpoint, the means of what was logged since the one before."""
    steps, rows, start = run.steps(), [], 0
    for entry in read_entries(run) if steps else []:
        end = bisect_right(steps, entry.checkpoint.step or 0, key=lambda step: step["step"])
        means = [{"metric": name, "value": mean, "n": n} for name, (mean, n) in means_of(steps[start:end]).items()]
        rows += [_labelled({"variant": "train", **row}, entry.checkpoint, _TRAINING) for row in means]
        start = max(start, end)
    return rows


def every_series(run: Run) -> list[Series]:
    """Least recently used first."""
    stored = [Series(item["measure"], item["settings"]) for item in read_manifest(run)["series"]]
    return sorted(stored, key=lambda series: series.id in [own.id for own in run._own_series])


def keep_to(run: Run, series: Sequence[Series]) -> None:
    run._own_series = list(series)


def latest_series(run: Run) -> list[Series]:
    """For each measure, the settings last used that gave any rows."""
    with_rows = [series for series in every_series(run) if measured(run, series)]
    return list({series.measure: series for series in [*with_rows, *run._own_series]}.values())


def outdated(run: Run) -> list[str]:
    """A caution for each measure whose rows are not from the settings that were tried last."""
    tried = {series.measure: series.id for series in every_series(run)}
    return [
        f"The last settings of {series.measure} gave no rows, so these are from earlier ones."
        for series in latest_series(run)
        if tried[series.measure] != series.id
    ]


def finished_keys(run: Run) -> Mapping[str, list[Row]]:
    return run._log.finished()


def measurement_rows(run: Run, series: Series, key: str) -> list[Row]:
    """Return the rows of a finished measurement, with the spectrum metrics that were added after it was made."""
    rows = run._log.finished_rows[key]
    return run._derived.complete(key, rows) if series.is_geometry else rows


def measured(run: Run, series: Series, among: Sequence[Entry] | None = None) -> list[tuple[Entry, str, list[Row]]]:
    """Each checkpoint with its key and rows: of the run's current ones, unless `among` gives an earlier curve's."""
    finished, listed = finished_keys(run), read_entries(run) if among is None else among
    keyed = [(entry, series.key(entry.checkpoint, entry.weights)) for entry in listed if entry.weights]
    # Stage, step and tokens are labels that a later command may correct, so they come from the manifest.
    return [
        (entry, key, [_labelled(row, entry.checkpoint, series) for row in measurement_rows(run, series, key)])
        for entry, key in keyed
        if key in finished
    ]


def _labelled(row: Row, checkpoint: Checkpoint, series: Series) -> Row:
    labels = {**row, **asdict(checkpoint), "checkpoint": checkpoint.address, "measure": series.measure}
    return {column: labels.get(column) for column in COLUMNS}


def store(run: Run, series: Series, checkpoint: Checkpoint, weights: Weights, measurement: Measurement) -> None:
    key = series.key(checkpoint, weights)
    write_results(run, key, measurement)
    # Last, because the rows are what marks the measurement as finished.
    run._log.append(key, [{**_labelled(row, checkpoint, series), "series": series.id} for row in measurement.rows])
