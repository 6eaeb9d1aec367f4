"""Work out at which step a monitored training began, since a loop does not say whether it has resumed.

The weights at the start are step 0 only if the loop's first step is the first of its training. That shows only when
the loop reports that step, and by then the weights have changed.
"""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack

from phasetrace.checkpoints.downloads import Downloads
from phasetrace.measures.base import Measure, requested_reference
from phasetrace.models.lm import LM
from phasetrace.runs.records import Series
from phasetrace.runs.run import Run, finished_keys, open_or_create
from phasetrace.runs.storage.manifest import read_entries
from phasetrace.runs.unsaved_steps import read_measurement
from phasetrace.sweep.recorder import Recorder
from phasetrace.sweep.references.live import reference_folder


class UnplacedMeasurement:
    """The measurements of a model whose step is not known yet. They wait in a temporary run."""

    def __init__(self, lm: LM, measures: Sequence[tuple[Series, Measure]]) -> None:
        # Not in the system's temporary folder, which is often memory itself, since a reference is as large as a model.
        self._cleanup, self._measures = ExitStack(), measures
        folder = self._cleanup.enter_context(Downloads().scratch())
        self._recorder = Recorder(open_or_create(folder), measures)
        self._recorder.begin({"stage": ""}, None, None)
        self._entry = self._recorder.enter(lm, 0, None, None, saved=False)
        self._recorder.measure(lm, self._entry)

    def place(self, recorder: Recorder, step: int, tokens: int | None) -> None:
        """Store them in the recorder's run, as those of this step."""
        assert self._entry.weights
        scratch, entry = (
            self._recorder.run,
            recorder.enter_weights(self._entry.weights, step, None, tokens, saved=False),
        )
        for series, measure in self._measures:
            key, against = series.key(self._entry.checkpoint, self._entry.weights), requested_reference(measure)
            # In the temporary run it was the first checkpoint, and so its own reference.
            if against == "first" and step:
                continue
            if rows := finished_keys(scratch).get(key):
                measurement = read_measurement(scratch, key, rows)
                measurement.details |= {"reference": entry.checkpoint.address} if against == "first" else {}
                recorder.store(series, entry, measurement)
            target = reference_folder(recorder.run, series, series.key(entry.checkpoint, self._entry.weights))
            if (saved := reference_folder(scratch, series, key)).exists() and not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(saved, unfinished := target.with_suffix(".partial"))
                unfinished.rename(target)

    def discard(self) -> None:
        """Delete the temporary run."""
        self._cleanup.close()


def step_before(run: Run, step: int) -> int:
    """Return the step that a loop was at before it reported this one, judged by how often it has reported before."""
    logged = sorted({0, *(int(row["step"]) for row in run.steps() if row["step"] < step)})
    measured = [earlier for entry in read_entries(run) if (earlier := entry.checkpoint.step or 0) < step]
    # A kill may have cost the log its last steps.
    usual = step - (logged[-1] - logged[-2]) if logged[1:] else 0
    return max(logged[-1], usual, *measured)
