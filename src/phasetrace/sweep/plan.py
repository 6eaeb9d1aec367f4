"""What a sweep will measure and download, worked out from metadata before it starts."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from phasetrace.analysis.warnings import weight_warnings
from phasetrace.checkpoints import hub
from phasetrace.checkpoints.file_digests import HubFile
from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.model_files import ModelFiles, locate
from phasetrace.checkpoints.outdated_results import refingerprint_if_outdated
from phasetrace.checkpoints.series import one_checkpoint
from phasetrace.console import byte_size, join_and, plural
from phasetrace.errors import CheckpointError, InputError, PhasetraceError
from phasetrace.measures.base import Measure, requested_reference
from phasetrace.runs.duplicate_weights import find_copies
from phasetrace.runs.manifest_updates import merge_entries
from phasetrace.runs.records import TOKEN_IDS, Checkpoint, Entry, Series, Weights, digest
from phasetrace.runs.run import Run, every_series, finished_keys
from phasetrace.runs.stage_starts import stage_starts_of
from phasetrace.runs.storage.manifest import read_entries
from phasetrace.sweep.shared_tokenization import RunTokenizers, SharedFormat
from phasetrace.sweep.store import find_same_comparison, with_reference

_LISTINGS_AT_ONCE = 8
_GONE = "It has been deleted. Name another model to compare with, or use --follow, which keeps what it needs."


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


@dataclass(frozen=True)
class Plan:
    """What a sweep will do. Print it for a summary. Only a dry run estimates the memory, which is for one process.

    Attributes:
        items: The checkpoints, in order.
        series: The series of each measure.
        download_bytes: The size of all downloads.
        disk_bytes: The most of them that are on disk at one time.
        memory_bytes: The main memory that the largest model takes to measure.
        gpu_bytes: The GPU memory that it takes.
        scratch_bytes: The size of the features and references that wait on disk.
        placement: Where the blocks of a model go, if it does not fit on one device.
        others: The run's other checkpoints, if one may be a first or previous one. None of them is measured.
    """

    items: list[PlannedCheckpoint]
    series: list[Series]
    download_bytes: int
    disk_bytes: int
    memory_bytes: int | None = None
    gpu_bytes: int | None = None
    scratch_bytes: int | None = None
    placement: str = ""
    others: Sequence[PlannedCheckpoint] = ()

    def list_warnings(self) -> list[str]:
        """Return what the metadata already shows: unusable checkpoints, shared weights, stale files."""
        entries = [Entry(item.checkpoint, item.weights, item.error) for item in self.items]
        stage_starts = stage_starts_of(item.checkpoint for item in self.items)
        return weight_warnings(entries, find_copies(entries, {}, stage_starts))

    def __str__(self) -> str:
        counts = {
            "done": sum(item.done for item in self.items),
            "unusable": sum(bool(item.error) for item in self.items),
        }
        states = [f"{sum(item.pending for item in self.items)} to measure"]
        states += [f"{count} {state}" for state, count in counts.items() if count]
        sizes = "Nothing to download."
        if self.download_bytes:
            sizes = f"Download: {byte_size(self.download_bytes)}; on disk at once: {byte_size(self.disk_bytes)}."
        needs = {"memory": self.memory_bytes, "GPU memory": self.gpu_bytes, "scratch disk": self.scratch_bytes}
        if amounts := [f"{byte_size(size)} of {name}" for name, size in needs.items() if size]:
            sizes += f" It takes about {join_and(amounts)}. {self.placement}".rstrip()
        return f"{plural(len(self.items), 'checkpoint')}: {', '.join(states)}. {sizes}"


def make_plan(
    checkpoints: Sequence[Checkpoint],
    measures: Sequence[tuple[Series, Measure]],
    run: Run | None,
    options: LoadOptions,
    tokenizers: RunTokenizers | None,
    keep_downloads: bool,
    served: bool = False,
    held: Mapping[Checkpoint, ModelFiles] | None = None,
) -> Plan:
    """Locate each checkpoint's files, choose its references, and find out which measurements the run lacks.

    `held` has the files of the newest checkpoints of a followed training. Their first and previous ones are in the run.
    """
    wanted = [requested_reference(measure) for _, measure in measures]
    wanted = [None if held and reference in ("first", "previous") else reference for reference in wanted]
    entries = read_entries(run) if run else []
    order = merge_entries([entry for entry in entries if entry.saved and (entry.weights or entry.error)], checkpoints)
    # A reference's weights are part of a series, so they are read now.
    compared = checkpoints if "previous" in wanted else [order[0].checkpoint, *checkpoints[:1]] * ("first" in wanted)
    needs_tokenizer = not any(TOKEN_IDS.items() <= series.settings.items() for series, _ in measures)

    def find(checkpoint: Checkpoint) -> ModelFiles:
        if files := (held or {}).get(checkpoint):
            # The watcher located them before the loader was imported.
            return replace(files, loader_code=getattr(options.loader, "fingerprint", ""))
        return locate(checkpoint, options, needs_tokenizer=needs_tokenizer)

    items = _locate_all(checkpoints, run, find, read_now=compared)
    items += _earlier_references(order, items, wanted, find)
    formats = (
        tokenizers.shared_formats({item.checkpoint: item.files for item in items if item.files}) if tokenizers else {}
    )
    items = [replace(item, format=formats.get(item.checkpoint), served=served) for item in items]
    items = [replace(item, weights=item.read_weights()) if item.weights and item.files else item for item in items]
    by_address, items = {item.checkpoint.address: item for item in items}, items[: len(checkpoints)]
    in_run = [by_address[entry.checkpoint.address] for entry in order if entry.checkpoint.address in by_address]
    all_series, references = [], {}
    for (series, measure), reference in zip(measures, wanted, strict=True):
        if reference is not None:
            chosen = _choose_references(measure, in_run, find)
            fingerprints = {address: model.weights and model.weights.fingerprint for address, model in chosen.items()}
            # With one reference for all, a checkpoint that is added later joins the same series.
            is_chain = reference == "previous"
            series = with_reference(series, digest(fingerprints if is_chain else list(fingerprints.values())[:1]))
            references[series.id] = chosen
        all_series.append(series)
    items = [_with_work(item, all_series, references, run) for item in items]
    others = [_with_work(item, all_series, references, run) for item in list(by_address.values())[len(items) :]]
    return Plan(
        items, all_series, *_sizes([item.downloads() for item in items if item.pending], keep_downloads), others=others
    )


def _locate_all(
    checkpoints: Sequence[Checkpoint],
    run: Run | None,
    find: Callable[[Checkpoint], ModelFiles],
    read_now: Sequence[Checkpoint],
) -> list[PlannedCheckpoint]:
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


def _earlier_references(
    order: list[Entry], named: list[PlannedCheckpoint], wanted: list[Any], find: Callable[[Checkpoint], ModelFiles]
) -> list[PlannedCheckpoint]:
    """Return the run's checkpoints that are not named, since `first` and `previous` count those too.

    Only those that a named one may be compared with are located. A deleted one keeps its place, unless a named one's
    weights show that its folder has been trained into again.
    """
    now = {item.checkpoint.address: item.weights for item in named}
    if not {"first", "previous"} & set(map(str, wanted)):
        return []
    known = [(entry, now.get(entry.checkpoint.address)) for entry in order]
    replaced = {
        entry.checkpoint.origin for entry, new in known if new and entry.weights and new.files != entry.weights.files
    }
    order = [entry for entry in order if not (entry.is_gone() and entry.checkpoint.origin in replaced)]
    parents = {start.parent for start in stage_starts_of(item.checkpoint for item in named).values()}
    needed = [order[0]] if "first" in wanted else []
    if "previous" in wanted:
        needed += [
            entry
            for entry, after in pairwise(order)
            if after.checkpoint.address in now or entry.checkpoint.address in parents
        ]
    items = []
    for entry in (entry for entry in order if entry.checkpoint.address not in now):
        if entry in needed and not entry.is_gone():
            items += _locate_all([entry.checkpoint], None, find, read_now=[entry.checkpoint])
        else:
            items.append(PlannedCheckpoint(entry.checkpoint, weights=entry.weights, error=_GONE))
    return items


def _choose_references(
    measure: Measure, items: list[PlannedCheckpoint], find: Callable[[Checkpoint], ModelFiles]
) -> dict[str, PlannedCheckpoint]:
    """Return the model that a measure compares each checkpoint with, by the address of the checkpoint."""
    wanted, reference = requested_reference(measure), items[0]
    if wanted == "previous":
        if len(items) < 2:
            raise InputError("To compare each checkpoint with the previous one, name at least two checkpoints.")
        by_address, starts = (
            {item.checkpoint.address: item for item in items},
            stage_starts_of(item.checkpoint for item in items),
        )
        chosen = {}
        for previous, item in pairwise(items):
            # A branch follows its parent, and not the sibling that is listed before it.
            start = starts.get(item.checkpoint.origin) if previous.checkpoint.origin != item.checkpoint.origin else None
            chosen[item.checkpoint.address] = by_address.get((start and start.parent) or "", previous)
        return chosen
    if wanted not in ("first", None):
        checkpoint = one_checkpoint(wanted)
        (reference,) = _locate_all([checkpoint], None, find, read_now=[checkpoint])
        if reference.error:
            raise InputError(f"The reference {checkpoint.address} cannot be used. {reference.error}")
    return {item.checkpoint.address: reference for item in items}


def _with_work(
    item: PlannedCheckpoint,
    all_series: list[Series],
    references: Mapping[str, Mapping[str, PlannedCheckpoint]],
    run: Run | None,
) -> PlannedCheckpoint:
    """Return the checkpoint with its series and references, and whether it is done."""
    address = item.checkpoint.address
    chosen = {series_id: by_address[address] for series_id, by_address in references.items() if address in by_address}
    # The first checkpoint has no previous one, and so no place in such a series.
    applying = [series for series in all_series if series.id in chosen or series.id not in references]
    item = replace(item, series=applying, references=chosen)
    missing = item.missing_series(run, item.weights)
    reusable: dict[str, str] = {}
    for series in missing:
        reference = chosen.get(series.id)
        if run and item.weights and reference and reference.weights:
            reusable |= find_same_comparison(run, series, item.checkpoint, item.weights, reference.weights)
    return replace(item, reusable=reusable, done=bool(all_series and item.weights) and len(reusable) == len(missing))


def _sizes(downloads: list[dict[str, int]], keep: bool) -> tuple[int, int]:
    """Return the bytes downloaded in all, and the most that are on disk at one time."""
    if keep:
        total = sum({file: size for files in downloads for file, size in files.items()}.values())
        return total, total
    # A file that the next checkpoint also needs stays on disk for it.
    pairs = list(pairwise([{}, *downloads]))
    total = sum(size for before, now in pairs for file, size in now.items() if file not in before)
    return total, max((sum((before | now).values()) for before, now in pairs), default=0)
