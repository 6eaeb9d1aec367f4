"""A finished run's rows as curves over its checkpoints, which is the form in which recipes judge and draw them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from phasetrace.console import number
from phasetrace.errors import PhasetraceError
from phasetrace.keys import HELD_OUT, LAST
from phasetrace.runs.lineage import counts_at_branch
from phasetrace.runs.run import Run
from phasetrace.runs.storage.manifest import read_entries, training_of

# The arguments of `RunCurves.curve`: a variant, a metric and a measure.
CurveKey = tuple[str, str, str]

RANKME, ALPHA, LOSS = (LAST, "rankme", "geometry"), (LAST, "alpha", "geometry"), (HELD_OUT, "loss", "loss")


@dataclass(frozen=True)
class RunCurves:
    """Everything that a finished run measured, as lists with one entry for each measured checkpoint.

    Attributes:
        steps: Each checkpoint's training step.
        sequences: The sequences that it was trained on, including those of the trainings that it branched from.
        tokens: The tokens that it was trained on.
        values: The curves, by measure, variant and metric. A missing value, or a stale copy's, is NaN.
    """

    steps: list[int]
    sequences: list[int]
    tokens: list[int]
    values: dict[tuple[str, str, str], list[float]]

    def curve(self, variant: str, metric: str = "accuracy", measure: str = "accuracy") -> list[float]:
        """Return a metric's value at each checkpoint, or NaNs if the run did not measure it."""
        return self.values.get((measure, variant, metric), [math.nan] * len(self.steps))

    def final(self, variant: str, metric: str = "accuracy", measure: str = "accuracy") -> float:
        """Return a metric's value at the last checkpoint."""
        return self.curve(variant, metric, measure)[-1]


def read_curves(run: Run) -> RunCurves:
    """Read a run's curves. A failed checkpoint is an error, so that no claim is judged on a part of the data."""
    if failures := run.failures():
        address, reason = next(iter(failures.items()))
        raise PhasetraceError(f"No verdict is given from a part of the data, and {address} failed: {reason}")
    rows = [row for row in run.rows() if row["measure"] != "training"]
    addresses = {row["checkpoint"] for row in rows}
    entries = [entry for entry in read_entries(run) if entry.checkpoint.address in addresses]
    indices = {entry.checkpoint.address: index for index, entry in enumerate(entries)}
    values: dict[tuple[str, str, str], list[float]] = {}
    # In a training, equal weights are no faulty copy. RL that has nothing to learn from leaves them as they were.
    is_training = bool(training_of(run))
    for row in rows:
        curve = values.setdefault((row["measure"], row["variant"], row["metric"]), [math.nan] * len(indices))
        curve[indices[row["checkpoint"]]] = math.nan if row.get("stale") and not is_training else row["value"]
    inherited = counts_at_branch(run)["sequences"] if is_training else 0
    steps, tokens = ([getattr(entry.checkpoint, name) or 0 for entry in entries] for name in ("step", "tokens"))
    return RunCurves(steps, [(inherited or 0) + (entry.sequences or 0) for entry in entries], tokens, values)


def final_values(runs: Iterable[RunCurves], *key: str) -> list[float]:
    """Return each run's last value of one curve. `key` is the arguments of `RunCurves.curve`."""
    return [run.final(*key) for run in runs]


def list_values(values: Iterable[float]) -> str:
    """Return the values as text, with "none" for NaN. Claims list every seed's, since a summary could hide one."""
    return ", ".join("none" if math.isnan(value) else number(value) for value in values)
