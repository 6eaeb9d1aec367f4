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
from phasetrace.distributed import process_group
from phasetrace.errors import CheckpointError
from phasetrace.measures.base import Measure, requested_features, requested_reference
from phasetrace.measures.feature_store import SharedFeatures
from phasetrace.models.device_memory import release_memory
from phasetrace.models.from_files import load_from_files
from phasetrace.models.lm import LM
from phasetrace.models.remote.served_model import served_model
from phasetrace.models.remote.server import Server
from phasetrace.models.remote.server_command import ServerCommand
from phasetrace.runs import manifest_updates
from phasetrace.runs.checkpoint_labels import short_names
from phasetrace.runs.records import Series, Weights, digest
from phasetrace.runs.run import Run
from phasetrace.sweep.failures import failure_reason
from phasetrace.sweep.plan import Plan
from phasetrace.sweep.planned_checkpoint import PlannedCheckpoint
from phasetrace.sweep.references.live import compare_live
from phasetrace.sweep.references.planned import SweepReferences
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
        self._references = SweepReferences(plan, self._measures, options, downloads)

    def run(self) -> None:
        """Measure all pending checkpoints. The failure of a single one is recorded in the run, and is not raised."""
        processes = process_group()
        try:
            if len(self._jobs) >= processes.world_size:
                processes.on_every_process("a sweep", self._work_through_queue)
            else:
                self._work_through_queue()
        finally:
            self._references.close()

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
        self._references.prepare_for(job, missing)
        key = digest([address, weights.fingerprint, [series.id for series in self._plan.series]])
        sample_cache = self._run.path / "cache" / "samples" / key
        with self._downloads.borrow(job.needed_files, paths), ExitStack() as serving:
            lm, notes = processes.collectively("loading", partial(self._load, job, sample_cache, serving))
            requests = [requested_features(self._measures[series.id]) for series in missing]
            features = SharedFeatures(lm, [*requests, *self._references.feature_requests(job)])
            model = LoadedCheckpoint(job.checkpoint, weights, lm, features, notes)
            self._references.keep(job, model)
            if reasons := [reason for series in missing if (reason := self._try_measure(job, series, model))]:
                raise CheckpointError(" ".join(dict.fromkeys(reasons)))
        shutil.rmtree(sample_cache, ignore_errors=True)
        if processes.is_main and address in self._run.failures():
            manifest_updates.record_checkpoints(self._run, {address: weights})

    def _try_measure(self, job: PlannedCheckpoint, series: Series, model: LoadedCheckpoint) -> str | None:
        """Take one measurement. If it fails, return why, so that the checkpoint's other measures are still taken."""
        try:
            measure, reference = self._measures[series.id], self._references.get(job, series)
            # A followed training's checkpoints come a few at a time, so the plan has no reference for them.
            if reference is None and requested_reference(measure):
                compare_live(self._run, series, measure, model)
            else:
                measure_and_store(self._run, series, measure, model, reference)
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
