"""Supply a sweep's measures with their references: as models in memory, or as what a measure has saved of one."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from phasetrace.checkpoints.downloads import Downloads
from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.distributed import process_group
from phasetrace.errors import CheckpointError
from phasetrace.measures.base import Measure, SavesReference, requested_features, requested_reference
from phasetrace.measures.feature_request import FeatureRequest
from phasetrace.measures.feature_store import SharedFeatures
from phasetrace.models.device_memory import release_memory
from phasetrace.models.from_files import load_from_files
from phasetrace.runs.records import Series
from phasetrace.sweep.failures import failure_reason
from phasetrace.sweep.plan import Plan
from phasetrace.sweep.planned_checkpoint import PlannedCheckpoint
from phasetrace.sweep.shared_tokenization import format_for_other_model
from phasetrace.sweep.store import LoadedCheckpoint, SavedCheckpoint, save_reference


class SweepReferences:
    """The references of one worker. A checkpoint that it has just measured serves as one without a second load.

    Args:
        plan: The sweep's plan.
        measures: The measures, by the id of their series.
        options: How to load a model.
        downloads: Where its files are fetched to, and where saved references wait.
    """

    def __init__(self, plan: Plan, measures: Mapping[str, Measure], options: LoadOptions, downloads: Downloads) -> None:
        self._plan, self._measures, self._options, self._downloads = plan, measures, options, downloads
        self._needed = {pair for job in plan.items if job.pending for pair in _references_of(job)}
        self._models: dict[str, tuple[PlannedCheckpoint, LoadedCheckpoint]] = {}
        # By the id of the series and the reference's address. A text says why it could not be saved.
        self._saved: dict[tuple[str, str], SavedCheckpoint | str] = {}
        self._folders = ExitStack()
        self._scratch: Path | None = None

    def prepare_for(self, job: PlannedCheckpoint, missing: Sequence[Series]) -> None:
        """Drop what a job does not need, and save the references that it lacks. Its own model is not loaded yet."""
        self._drop(keep=_references_of(job))
        for series in missing:
            planned = job.references.get(series.id)
            if planned and self._is_saved(series.id) and planned.checkpoint.address != job.checkpoint.address:
                self._save(series, planned, None)
                release_memory()

    def feature_requests(self, job: PlannedCheckpoint) -> list[FeatureRequest | None]:
        """Return the features that later comparisons need of a job's model."""
        return [requested_features(self._measures[series.id]) for series in self._served_by(job)]

    def keep(self, job: PlannedCheckpoint, model: LoadedCheckpoint) -> None:
        """Keep a job's model, or what the measures save of it, if it is a reference."""
        for series in self._served_by(job):
            if self._is_saved(series.id):
                self._save(series, job, model)
            elif job.checkpoint.address not in self._models:
                self._downloads.reserve(job.needed_files)
                self._models[job.checkpoint.address] = job, model

    def get(self, job: PlannedCheckpoint, series: Series) -> LoadedCheckpoint | SavedCheckpoint | None:
        """Return a job's reference in a series, if it has one. One that cannot be had raises a `CheckpointError`."""
        if (planned := job.references.get(series.id)) is None:
            return None
        address = planned.checkpoint.address
        if self._is_saved(series.id):
            if isinstance(saved := self._saved[series.id, address], str):
                raise CheckpointError(saved)
            return saved
        if address not in self._models:
            self._models[address] = planned, process_group().collectively("its reference", partial(self._load, planned))
        return self._models[address][1]

    def close(self) -> None:
        """Drop every reference."""
        self._drop(keep=set())
        self._folders.close()

    def _is_saved(self, series_id: str) -> bool:
        return isinstance(self._measures[series_id], SavesReference)

    def _served_by(self, job: PlannedCheckpoint) -> list[Series]:
        return [series for series in self._plan.series if (series.id, job.checkpoint.address) in self._needed]

    def _save(self, series: Series, planned: PlannedCheckpoint, model: LoadedCheckpoint | None) -> None:
        """Save a reference unless that has been tried. Without a `model`, it is loaded for just that long."""
        if (key := (series.id, planned.checkpoint.address)) in self._saved:
            return
        self._scratch = self._scratch or self._folders.enter_context(self._downloads.scratch())
        try:
            with ExitStack() as files:
                if model is None:
                    model = process_group().collectively("its reference", partial(self._load, planned))
                    files.callback(self._downloads.release, planned.needed_files)
                folder = self._scratch / series.key(model.checkpoint, model.weights)
                self._saved[key] = save_reference(series, self._measures[series.id], model, folder)
        except Exception as error:
            reason = failure_reason(error)
            self._saved[key] = reason if model is None else f"Its reference {key[1]} cannot be used. {reason}"

    def _load(self, planned: PlannedCheckpoint) -> LoadedCheckpoint:
        """Load a reference, and reserve its files for the caller to release."""
        address = planned.checkpoint.address
        if not (planned.files and planned.weights):
            raise CheckpointError(f"Its reference {address} cannot be used. {planned.error}")
        try:
            with self._downloads.borrow(planned.files, {}):
                self._downloads.fetch(planned.files)
                lm, _ = load_from_files(planned.files, self._downloads, self._options)
                self._downloads.reserve(planned.files)
        except CheckpointError as error:
            raise CheckpointError(f"Its reference {address} cannot be used. {error}") from error
        if shared := planned.format or format_for_other_model(lm, [item.format for item in self._plan.items]):
            shared.apply(lm)
        requests = [requested_features(measure) for measure in self._measures.values() if requested_reference(measure)]
        return LoadedCheckpoint(planned.checkpoint, planned.weights, lm, SharedFeatures(lm, requests))

    def _drop(self, keep: set[tuple[str, str]]) -> None:
        in_memory = {address for series_id, address in keep if not self._is_saved(series_id)}
        for address in self._models.keys() - in_memory:
            self._downloads.release(self._models.pop(address)[0].needed_files)
            release_memory()
        for key in self._saved.keys() - keep:
            if isinstance(saved := self._saved.pop(key), SavedCheckpoint):
                shutil.rmtree(saved.folder, ignore_errors=True)


def _references_of(job: PlannedCheckpoint) -> set[tuple[str, str]]:
    return {(series_id, reference.checkpoint.address) for series_id, reference in job.references.items()}
