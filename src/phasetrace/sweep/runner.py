"""Loading and measuring each checkpoint of a plan, alone or together with the other processes of a launch."""

import shutil
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from phasetrace.checkpoints.downloads import Downloads
from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.console import Progress, log
from phasetrace.distributed import ProcessGroupError, process_group
from phasetrace.errors import CheckpointError, DiskFullError, InputError, first_line, is_disk_full
from phasetrace.measures.base import Measure, requested_features, requested_reference
from phasetrace.measures.feature_request import FeatureRequest
from phasetrace.measures.feature_store import SharedFeatures
from phasetrace.models.device_memory import release_memory
from phasetrace.models.lm import LM, load_from_files
from phasetrace.models.remote.served_model import served_model
from phasetrace.models.remote.server import Server, ServerError
from phasetrace.models.remote.server_command import ServerCommand
from phasetrace.runs import manifest_updates
from phasetrace.runs.checkpoint_labels import short_names
from phasetrace.runs.records import Series, Weights, digest
from phasetrace.runs.run import Run
from phasetrace.sweep.plan import Plan, PlannedCheckpoint
from phasetrace.sweep.shared_tokenization import format_for_other_model
from phasetrace.sweep.store import LoadedCheckpoint, measure_and_store
from phasetrace.sweep.work_queue import WorkQueue


class Sweep:
    """Carries out a plan. `measures` are in the order of the plan's series."""

    def __init__(
        self,
        run: Run,
        plan: Plan,
        measures: Sequence[Measure],
        options: LoadOptions,
        downloads: Downloads,
        server: Server | ServerCommand | None,
    ) -> None:
        self._run, self._plan, self._options, self._downloads, self._server = run, plan, options, downloads, server
        self._measures = {series.id: measure for series, measure in zip(plan.series, measures, strict=True)}
        self._jobs = [item for item in plan.items if item.pending]
        self._fetch = Future[Weights]()
        # The models that stay in memory as references, by address.
        self._references: dict[str, tuple[PlannedCheckpoint, LoadedCheckpoint]] = {}

    def run(self) -> None:
        """Measure all pending checkpoints. The failure of a single one is recorded in the run, and is not raised."""
        processes = process_group()
        try:
            if len(self._jobs) >= processes.world_size:
                processes.on_every_process("a sweep", self._work_through_queue)
            else:
                self._work_through_queue()
        finally:
            self._drop_references(keep=set())

    def _work_through_queue(self) -> None:
        """In a process group, the main process takes each checkpoint from the queue, and all measure it together."""
        processes, progress = process_group(), Progress(len(self._jobs))
        names = short_names([item.checkpoint for item in self._plan.items])
        queue = WorkQueue(self._run, self._jobs, self._downloads)

        def next_job() -> int | None:
            index, self._fetch = next(claims, (None, self._fetch))
            return index

        with closing(iter(queue)) as claims:
            while (index := processes.on_main_process("the next checkpoint", next_job)) is not None:
                address = self._jobs[index].checkpoint.address
                with progress.item(names[address], len(self._jobs) - queue.remaining - 1):
                    try:
                        processes.collectively("measuring", partial(self._measure, self._jobs[index]))
                    except Exception as error:
                        reason = failure_reason(error)
                        log.info("  Failed: %s", reason)
                        record = partial(manifest_updates.record_checkpoints, self._run, {}, {address: reason})
                        processes.on_main_process("a failure", record)
                release_memory()

    def _measure(self, job: PlannedCheckpoint) -> None:
        processes, address = process_group(), job.checkpoint.address

        def await_files() -> tuple[Weights, list[Series], dict[str, Path]]:
            weights = self._fetch.result()
            missing = job.missing_series(self._run, weights)
            manifest_updates.record_checkpoints(self._run, {address: weights}, unfinished=[address] if missing else [])
            return weights, missing, self._downloads.paths(job.needed_files)

        weights, missing, paths = processes.on_main_process("fetching", await_files)
        if not missing:
            return
        self._drop_references(keep=_reference_addresses([job]))
        key = digest([address, weights.fingerprint, [series.id for series in self._plan.series]])
        sample_cache = self._run.path / "cache" / "samples" / key
        with self._downloads.borrow(job.needed_files, paths), ExitStack() as serving:
            lm, notes = processes.collectively("loading", partial(self._load, job, sample_cache, serving))
            is_reference = address in _reference_addresses(self._jobs)
            requests = [requested_features(self._measures[series.id]) for series in missing]
            features = SharedFeatures(lm, [*requests, *(self._reference_requests() if is_reference else ())])
            model = LoadedCheckpoint(job.checkpoint, weights, lm, features, notes)
            if is_reference and address not in self._references:
                self._downloads.reserve(job.needed_files)
                self._references[address] = job, model
            if reasons := [reason for series in missing if (reason := self._try_measure(job, series, model))]:
                raise CheckpointError(" ".join(dict.fromkeys(reasons)))
        shutil.rmtree(sample_cache, ignore_errors=True)
        if processes.is_main and address in self._run.failures():
            manifest_updates.record_checkpoints(self._run, {address: weights})

    def _try_measure(self, job: PlannedCheckpoint, series: Series, model: LoadedCheckpoint) -> str | None:
        """Take one measurement. If it fails, return why, so that the checkpoint's other measures are still taken."""
        try:
            reference = None
            if planned := job.references.get(series.id):
                reference = process_group().collectively("its reference", partial(self._reference, planned))
            measure_and_store(self._run, series, self._measures[series.id], model, reference)
        except Exception as error:
            reason = failure_reason(error)
            return reason if isinstance(error, CheckpointError) else f"{series.measure}: {reason}"
        return None

    def _load(self, job: PlannedCheckpoint, sample_cache: Path, serving: ExitStack) -> tuple[LM, list[str]]:
        files = job.needed_files
        if not process_group().is_main:
            self._downloads.fetch(files)
        if self._server:
            server = served_model(files, self._downloads, self._options, self._server, job.checkpoint, sample_cache)
            lm, notes = serving.enter_context(server)
        else:
            lm, notes = load_from_files(files, self._downloads, self._options)
        return lm, [*notes, *(job.format.apply(lm) if job.format else ())]

    def _reference(self, planned: PlannedCheckpoint) -> LoadedCheckpoint:
        """Return a reference model, which is loaded unless it is still in memory."""
        address = planned.checkpoint.address
        if address in self._references:
            return self._references[address][1]
        if not (planned.files and planned.weights):
            raise CheckpointError(f"Its reference {address} cannot be used. {planned.error}")
        try:
            with self._downloads.borrow(planned.files, {}):
                self._downloads.fetch(planned.files)
                lm, _ = load_from_files(planned.files, self._downloads, self._options)
                self._downloads.reserve(planned.files)
        except CheckpointError as error:
            raise CheckpointError(f"Its reference {address} cannot be used. {error}") from error
        features = SharedFeatures(lm, self._reference_requests())
        self._references[address] = planned, LoadedCheckpoint(planned.checkpoint, planned.weights, lm, features)
        if shared := planned.format or format_for_other_model(lm, [item.format for item in self._plan.items]):
            shared.apply(lm)
        return self._references[address][1]

    def _reference_requests(self) -> list[FeatureRequest | None]:
        return [requested_features(measure) for measure in self._measures.values() if requested_reference(measure)]

    def _drop_references(self, keep: set[str]) -> None:
        for address in self._references.keys() - keep:
            self._downloads.release(self._references.pop(address)[0].needed_files)
            release_memory()


def _reference_addresses(jobs: Sequence[PlannedCheckpoint]) -> set[str]:
    return {reference.checkpoint.address for job in jobs for reference in job.references.values()}


def failure_reason(error: Exception) -> str:
    """Return why one checkpoint failed. An error that would fail every other checkpoint too is raised again."""
    if isinstance(error, DiskFullError | InputError | ServerError | ProcessGroupError):
        raise error
    if is_disk_full(error):
        raise DiskFullError("The disk is full. Everything finished is kept: free some space and run again.") from error
    return str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {first_line(error)}"
