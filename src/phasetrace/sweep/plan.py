"""What a sweep will measure and download, worked out from metadata before it starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from phasetrace.analysis.warnings import weight_warnings
from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.model_files import ModelFiles, locate
from phasetrace.console import byte_size, join_and, plural
from phasetrace.measures.base import Measure, requested_reference
from phasetrace.runs.duplicate_weights import find_copies
from phasetrace.runs.manifest_updates import merge_entries
from phasetrace.runs.records import TOKEN_IDS, Checkpoint, Entry, Series, digest
from phasetrace.runs.run import Run
from phasetrace.runs.stage_starts import stage_starts_of
from phasetrace.runs.storage.manifest import read_entries
from phasetrace.sweep.planned_checkpoint import PlannedCheckpoint, locate_all
from phasetrace.sweep.references.choice import choose_references, unnamed_checkpoints
from phasetrace.sweep.shared_tokenization import RunTokenizers
from phasetrace.sweep.store import find_same_comparison, with_reference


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

    items = locate_all(checkpoints, run, find, read_now=compared)
    items += unnamed_checkpoints(order, items, wanted, find)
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
            chosen = choose_references(measure, in_run, find)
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
