"""One checkpoint of a sweep's plan, and the finding of its files."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from phasetrace.checkpoints import hub
from phasetrace.checkpoints.file_digests import HubFile
from phasetrace.checkpoints.model_files import ModelFiles
from phasetrace.checkpoints.outdated_results import refingerprint_if_outdated
from phasetrace.errors import CheckpointError, InputError, PhasetraceError
from phasetrace.runs.records import Checkpoint, Series, Weights
from phasetrace.runs.run import Run, every_series, finished_keys
from phasetrace.runs.storage.manifest import read_entries
from phasetrace.sweep.shared_tokenization import SharedFormat

_LISTINGS_AT_ONCE = 8


@dataclass(frozen=True)
class PlannedCheckpoint:
    """One checkpoint of a plan.

    Attributes:
        checkpoint: Its address, stage and step.
        files: Its files, or None if it is unusable.
        weights: Their digests. Reading local files that the run has not seen usually waits until their turn.
        done: Whether the run has all of its measurements.
        error: Why it is unusable, if it is.
        served: Whether a running server has its weights, so that they are not needed here.
        format: How its texts are encoded, if its tokenizer could be read.
        series: The series that are to have a measurement of it.
        references: By the id of a series, the model that it is compared with.
        reusable: By the id of a series, the key under which another series has the same comparison.
    """

    checkpoint: Checkpoint
    files: ModelFiles | None = None
    weights: Weights | None = None
    done: bool = False
    error: str | None = None
    served: bool = False
    format: SharedFormat | None = None
    series: Sequence[Series] = ()
    references: Mapping[str, "PlannedCheckpoint"] = field(default_factory=dict)
    reusable: Mapping[str, str] = field(default_factory=dict)

    @property
    def pending(self) -> bool:
        """Whether it is still to be measured."""
        return not (self.done or self.error)

    @property
    def needed_files(self) -> ModelFiles:
        """The files that must be on disk to measure it."""
        assert self.files
        return self.files.without_weights() if self.served else self.files

    def read_weights(self) -> Weights:
        """Return the digests of its files, which may mean reading all of them."""
        assert self.files
        return self.format.mark(self.files.weights()) if self.format else self.files.weights()

    def missing_series(self, run: Run | None, weights: Weights | None) -> list[Series]:
        """Return those of its series in which the run has no measurement of these weights."""
        finished = finished_keys(run) if run else {}
        return [series for series in self.series if not weights or series.key(self.checkpoint, weights) not in finished]

    def downloads(self) -> dict[str, int]:
        """Return the size of each file that measuring it will download, by digest."""
        models = [model for model in (self, *self.references.values()) if model.files and self.pending]
        files = [file for model in models for file in model.needed_files.hub_files()]
        return {file.digest: file.size for file in files if not hub.cached_path(file)}


def locate_all(
    checkpoints: Sequence[Checkpoint],
    run: Run | None,
    find: Callable[[Checkpoint], ModelFiles],
    read_now: Sequence[Checkpoint],
) -> list[PlannedCheckpoint]:
    """Find each checkpoint's files. Of new local ones, only those in `read_now` have their weights digested."""
    finished = set(finished_keys(run)) if run else set()
    known = {entry.checkpoint.address for entry in read_entries(run) if entry.weights} if run else set()
    stored_series = every_series(run) if run else []
    absent: dict[Checkpoint, str] = {}

    def locate_one(checkpoint: Checkpoint) -> PlannedCheckpoint:
        try:
            files = find(checkpoint)
            if run and checkpoint.address in known:
                files = refingerprint_if_outdated(files, checkpoint, run, stored_series, finished)
            on_hub = all(isinstance(file, HubFile) for file in files.files.values())
            weights = files.weights() if on_hub or checkpoint.address in known or checkpoint in read_now else None
        except (CheckpointError, InputError, OSError) as error:
            if isinstance(error, hub.NotOnHubError):
                absent[checkpoint] = str(error)
            return PlannedCheckpoint(
                checkpoint, error=str(error) if isinstance(error, PhasetraceError) else repr(error)
            )
        return PlannedCheckpoint(checkpoint, files, weights)

    pool = ThreadPoolExecutor(_LISTINGS_AT_ONCE)
    try:
        items = list(pool.map(locate_one, checkpoints))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    # A mistyped name stops the command. One revision that is missing from a series does not.
    for checkpoint, reason in absent.items():
        if checkpoint.revision is None or len(absent) == len(items):
            raise InputError(reason)
    return items
