"""Measure each checkpoint of a plan once, alone or with the other processes of a launch."""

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
from phasetrace.measures.base import Measure
from phasetrace.models.device_memory import release_memory
from phasetrace.models.lm import LM, load_from_files
from phasetrace.models.remote.served_model import served
from phasetrace.models.remote.server import Server, ServerError
from phasetrace.models.remote.server_command import ServerCommand
from phasetrace.runs import manifest_updates
from phasetrace.runs.checkpoint_labels import short_names
from phasetrace.runs.records import Series, Weights, digest
from phasetrace.runs.run import Run
from phasetrace.sweep.plan import Planned
from phasetrace.sweep.store import measure_and_store
from phasetrace.sweep.work_queue import WorkQueue


class Sweep:
    def __init__(
        self,
        run: Run,
        measures: Sequence[tuple[Series, Measure]],
        options: LoadOptions,
        downloads: Downloads,
        server: Server | ServerCommand | None,
    ) -> None:
        self._run, self._measures, self._options, self._downloads = run, measures, options, downloads
        self._server = server

    def __call__(self, items: Sequence[Planned]) -> None:
        """Failures of single checkpoints are noted in the run, not raised."""
        self._names = short_names([item.checkpoint for item in items])
        self._jobs = [item for item in items if item.pending]
        processes = process_group()
        if len(self._jobs) >= processes.world_size:
            processes.on_every_process("a sweep", self._take_turns)
        else:
            self._take_turns()

    def _take_turns(self) -> None:
        """A team takes each turn together, and its first process speaks for it."""
        processes, progress = process_group(), Progress(len(self._jobs))
        self._turns = WorkQueue(self._run, self._jobs, [series for series, _ in self._measures], self._downloads)
        self._fetch = Future[Weights]()

        def next_turn() -> int | None:
            at, self._fetch = next(turns, (None, self._fetch))
            return at

        with closing(iter(self._turns)) as turns:
            while (at := processes.on_main_process("the next checkpoint", next_turn)) is not None:
                address = self._jobs[at].checkpoint.address
                with progress.item(self._names[address], len(self._jobs) - self._turns.left - 1):
                    try:
                        processes.collectively("measuring", partial(self._measure, at))
                    except Exception as error:
                        reason = failure_reason(error)
                        log.info("  Failed: %s", reason)
                        processes.on_main_process(
                            "a failure", partial(manifest_updates.note_checkpoints, self._run, {}, {address: reason})
                        )
                release_memory()

    def _measure(self, at: int) -> None:
        processes, job = process_group(), self._jobs[at]

        def fetched() -> tuple[Weights, list[int], dict[str, Path]]:
            weights = self._fetch.result()
            missing, seen = self._turns.missing(at, weights), {job.checkpoint.address: weights}
            manifest_updates.note_checkpoints(self._run, seen, unfinished=seen if missing else ())
            return weights, missing, self._downloads.paths(job.needed)

        weights, missing, paths = processes.on_main_process("fetching", fetched)
        if not missing:
            return
        key = digest([job.checkpoint.address, weights.fingerprint, [series.id for series, _ in self._measures]])
        drawn = self._run.path / "cache" / "samples" / key
        with self._downloads.borrowing(job.needed, paths), ExitStack() as serving:
            lm, notes = processes.collectively("loading", partial(self._load, job, drawn, serving))
            for series, measure in (self._measures[place] for place in missing):
                measure_and_store(self._run, series, measure, lm, job.checkpoint, weights, notes)
        shutil.rmtree(drawn, ignore_errors=True)
        if processes.is_main and job.checkpoint.address in self._run.failures():
            manifest_updates.note_checkpoints(self._run, {job.checkpoint.address: weights})

    def _load(self, job: Planned, drawn: Path, serving: ExitStack) -> tuple[LM, list[str]]:
        if not process_group().is_main:
            self._downloads.fetch(job.needed)
        if self._server:
            where = (job.needed, self._downloads, self._options, self._server, job.checkpoint, drawn)
            lm, notes = serving.enter_context(served(*where))
        else:
            lm, notes = load_from_files(job.needed, self._downloads, self._options)
        return lm, [*notes, *(job.format.apply(lm) if job.format else ())]


def failure_reason(error: Exception) -> str:
    """Why one checkpoint failed. What would fail every other one too is raised."""
    if isinstance(error, DiskFullError | InputError | ServerError | ProcessGroupError):
        raise error
    if is_disk_full(error):
        raise DiskFullError("The disk is full. Everything finished is kept: free some space and run again.") from error
    return str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {first_line(error)}"
