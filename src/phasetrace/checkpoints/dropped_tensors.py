"""Stored results of a load that dropped some of a checkpoint's tensors, which must not be reused."""

from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import replace

from phasetrace.checkpoints.model_files import ModelFiles
from phasetrace.errors import InputError
from phasetrace.runs.records import Checkpoint, Series
from phasetrace.runs.run import Run
from phasetrace.runs.storage.results import read_details

# Such a load went on, and left this note with its results. Nothing writes it any more.
_NOTE = "It has tensors that its config does not use"


def apart_from_dropped(
    files: ModelFiles, checkpoint: Checkpoint, run: Run, series: Iterable[Series], finished: Container[str]
) -> ModelFiles:
    """The files, under a new fingerprint if one of the run's `series` has such results for them among `finished`."""
    weights = files.weights()
    for key in (one.key(checkpoint, weights) for one in series):
        # Damaged details are named by whatever needs them.
        with suppress(InputError):
            if key in finished and any(note.startswith(_NOTE) for note in read_details(run, key)[1]):
                return replace(files, corrected=True)
    return files
