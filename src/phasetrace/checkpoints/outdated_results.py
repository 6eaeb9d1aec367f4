"""Keep a sweep from reusing results that an earlier version measured after dropping some of the saved tensors."""

from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import replace

from phasetrace.checkpoints.model_files import ModelFiles
from phasetrace.errors import InputError
from phasetrace.runs.records import Checkpoint, Series
from phasetrace.runs.run import Run
from phasetrace.runs.storage.results import read_details

# Earlier versions loaded such a checkpoint anyway, and stored this note with its results. It now fails to load.
_NOTE = "It has tensors that its config does not use"


def refingerprint_if_outdated(
    files: ModelFiles, checkpoint: Checkpoint, run: Run, series: Iterable[Series], finished: Container[str]
) -> ModelFiles:
    """Return `files`, with a new fingerprint if the run holds results that were measured with tensors dropped.

    The sweep then measures the checkpoint again. `finished` holds the keys of the run's stored results.
    """
    weights = files.weights()
    for key in (measured.key(checkpoint, weights) for measured in series):
        # A damaged file of details is reported later, by the code that needs its content.
        with suppress(InputError):
            if key in finished and any(note.startswith(_NOTE) for note in read_details(run, key)[1]):
                return replace(files, corrected=True)
    return files
