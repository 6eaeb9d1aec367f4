"""What a sweep will measure and download, worked out from metadata before it starts."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise

from phasetrace.analysis.warnings import weight_warnings
from phasetrace.checkpoints import hub
from phasetrace.checkpoints.dropped_tensors import apart_from_dropped
from phasetrace.checkpoints.file_digests import HubFile
from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.model_files import ModelFiles, locate
from phasetrace.console import byte_size, counted, listed
from phasetrace.errors import CheckpointError, InputError, PhasetraceError
from phasetrace.runs.duplicate_weights import find_copies
from phasetrace.runs.records import Checkpoint, Entry, Series, Weights
from phasetrace.runs.run import Run, every_series, finished_keys, read_entries
from phasetrace.runs.stage_starts import stage_starts_of
from phasetrace.sweep.shared_tokenization import SharedFormat, Tokenizers

_LISTINGS_AT_ONCE = 8


@dataclass(frozen=True)
class Planned:
    """`weights` is None for local files that the run has not seen: reading those waits until their turn."""

    checkpoint: Checkpoint
    files: ModelFiles | None = None
    weights: Weights | None = None
    done: bool = False
    error: str | None = None
    served: bool = False
    format: SharedFormat | None = None

    def read_weights(self) -> Weights:
        assert self.files
        return self.format.marked(self.files.weights()) if self.format else self.files.weights()

    @property
    def pending(self) -> bool:
        return not (self.done or self.error)

    @property
    def needed(self) -> ModelFiles:
        """The files that must be on disk."""
        assert self.files
        return self.files.without_weights() if self.served else self.files

    def downloads(self) -> dict[str, int]:
        """Sizes by digest."""
        needed = self.needed.hub_files() if self.files and self.pending else []
        return {file.digest: file.size for file in needed if not hub.cached_path(file)}


@dataclass(frozen=True)
class Plan:
    """`download_bytes` is fetched in all, and `disk_bytes` is the most of it on disk at one time.

    The rest are estimates for one process, where a dry run could make them. `scratch_bytes` is for features that wait
    on disk, and `placement` says where the blocks of a model go that does not fit on one device.
    """

    items: list[Planned]
    download_bytes: int
    disk_bytes: int
    memory_bytes: int | None = None
    gpu_bytes: int | None = None
    scratch_bytes: int | None = None
    placement: str = ""

    def cautions(self) -> list[str]:
        """What the metadata already shows: unusable checkpoints, shared weights, stale files."""
        planned = [Entry(item.checkpoint, item.weights, item.error) for item in self.items]
        return weight_warnings(planned, find_copies(planned, {}, stage_starts_of(one.checkpoint for one in planned)))

    def __str__(self) -> str:
        done, failed = sum(item.done for item in self.items), sum(bool(item.error) for item in self.items)
        parts = [f"{len(self.items) - done - failed} to measure", *[f"{done} done"] * bool(done)]
        size = "Nothing to download."
        if self.download_bytes:
            size = f"Download: {byte_size(self.download_bytes)}; on disk at once: {byte_size(self.disk_bytes)}."
        states = ", ".join([*parts, *[f"{failed} unusable"] * bool(failed)])
        needs = {"memory": self.memory_bytes, "GPU memory": self.gpu_bytes, "scratch disk": self.scratch_bytes}
        if held := [f"{byte_size(count)} of {name}" for name, count in needs.items() if count]:
            size += f" It takes about {listed(held)}. {self.placement}".rstrip()
        return f"{counted(len(self.items), 'checkpoint')}: {states}. {size}"


def make_plan(
    checkpoints: Sequence[Checkpoint],
    series: Sequence[Series],
    run: Run | None,
    options: LoadOptions,
    tokenizers: Tokenizers | None,
    keep: bool,
    *,
    served: bool = False,
) -> Plan:
    finished = set(finished_keys(run)) if run else set()
    known = {entry.checkpoint.address for entry in read_entries(run) if entry.weights} if run else set()
    stored = every_series(run) if run else []
    absent: dict[Checkpoint, str] = {}

    def plan(checkpoint: Checkpoint) -> Planned:
        try:
            files = locate(checkpoint, options)
            if run and checkpoint.address in known:
                files = apart_from_dropped(files, checkpoint, run, stored, finished)
            on_hub = all(isinstance(file, HubFile) for file in files.files.values())
            weights = files.weights() if on_hub or checkpoint.address in known else None
        except (CheckpointError, InputError, OSError) as error:
            if isinstance(error, hub.NotOnHubError):
                absent[checkpoint] = str(error)
            return Planned(checkpoint, error=str(error) if isinstance(error, PhasetraceError) else repr(error))
        return Planned(checkpoint, files, weights, served=served)

    def in_format(item: Planned, shared: SharedFormat | None) -> Planned:
        weights = shared.marked(item.weights) if shared and item.weights else item.weights
        done = bool(series) and all(weights and one.key(item.checkpoint, weights) in finished for one in series)
        return replace(item, weights=weights, done=done, format=shared)

    pool = ThreadPoolExecutor(_LISTINGS_AT_ONCE)
    try:
        items = list(pool.map(plan, checkpoints))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    # A mistyped name is the call's fault. One revision missing from a series is not.
    for checkpoint, reason in absent.items():
        if checkpoint.revision is None or len(absent) == len(items):
            raise InputError(reason)
    located = {item.checkpoint: item.files for item in items if item.files}
    formats = tokenizers.shared_formats(located) if tokenizers else {}
    items = [in_format(item, formats.get(item.checkpoint)) for item in items]
    return Plan(items, *_sizes([item.downloads() for item in items if item.pending], keep))


def _sizes(downloads: list[dict[str, int]], keep: bool) -> tuple[int, int]:
    if keep:
        total = sum({digest: size for files in downloads for digest, size in files.items()}.values())
        return total, total
    # A file that the next checkpoint also needs stays on disk for it.
    pairs = list(pairwise([{}, *downloads]))
    total = sum(size for before, now in pairs for digest, size in now.items() if digest not in before)
    return total, max((sum((before | now).values()) for before, now in pairs), default=0)
