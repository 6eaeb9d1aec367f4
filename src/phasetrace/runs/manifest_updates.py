"""Record a command's start, progress and end in the run's manifest."""

import platform
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from phasetrace.runs.records import Checkpoint, Entry, Series, Weights
from phasetrace.runs.run import Run, pin_series
from phasetrace.runs.storage.atomic_files import remove_temporary_files
from phasetrace.runs.storage.manifest import edit_manifest, read_entries
from phasetrace.version import __version__

_LIBRARIES = ("torch", "transformers", "tokenizers", "peft", "huggingface_hub", "numpy")


def begin_command(
    run: Run, checkpoints: Sequence[Checkpoint], series: Sequence[Series], options: Mapping[str, Any]
) -> None:
    """Mark the run as running, and record the command's checkpoints, series, options and library versions."""
    pin_series(run, series)
    with edit_manifest(run) as manifest:
        manifest["status"] = "running"
        manifest["checkpoints"] = [asdict(entry) for entry in merge_entries(read_entries(run), checkpoints)]
        ids = [used.id for used in series]
        manifest["series"] = [item for item in manifest["series"] if item["id"] not in ids]
        manifest["series"] += [{"id": used.id, **asdict(used)} for used in series]
        versions = {"phasetrace": __version__, "python": platform.python_version()}
        versions |= {name: metadata.version(name) for name in _LIBRARIES}
        started = datetime.now(UTC).isoformat(timespec="seconds")
        manifest["commands"].append({"started": started, "series": ids, "options": options, "versions": versions})


def record_checkpoints(
    run: Run,
    seen: Mapping[str, Weights | None],
    errors: Mapping[str, str] | None = None,
    *,
    unfinished: Collection[str] = (),
) -> None:
    """Record the weights that were just `seen` and the `errors`, both by the checkpoint's address.

    Weights of None say that the old ones are gone. An earlier error stays while its checkpoint is `unfinished`, since
    another worker may end meanwhile.
    """
    with edit_manifest(run) as manifest:
        items = {Checkpoint(**item["checkpoint"]).address: item for item in manifest["checkpoints"]}
        for address, weights in seen.items():
            before = items[address]["weights"]
            if weights and before and before["files"] != weights.files:
                _retire_deleted_siblings(items[address], items.values())
            items[address]["weights"] = asdict(weights) if weights else None
            items[address]["error"] = items[address]["error"] if address in unfinished else None
        for address, error in (errors or {}).items():
            items[address]["error"] = error


def _retire_deleted_siblings(replaced: dict[str, Any], items: Iterable[dict[str, Any]]) -> None:
    """Take the deleted checkpoints off the curve of a training whose weights were replaced.

    A folder that was trained into again holds another training, to which they do not belong.
    """
    origin = Checkpoint(**replaced["checkpoint"]).origin
    for item in items:
        other = Checkpoint(**item["checkpoint"])
        if other.origin == origin and item.get("saved", True) and other.is_deleted():
            item.update(weights=None, error=None)


def end_command(run: Run, status: str) -> None:
    """Record how the command ended, and delete the temporary files that killed processes left."""
    remove_temporary_files(run.path, *filter(Path.is_dir, run.path.iterdir()))
    with edit_manifest(run) as manifest:
        manifest["status"] = status


def merge_entries(known: list[Entry], given: Sequence[Checkpoint]) -> list[Entry]:
    """Return the run's entries with the given checkpoints added or updated.

    A list that covers the whole run sets its order. Otherwise each new checkpoint joins its stage, by step.
    """
    before = {entry.checkpoint.address: entry for entry in known}
    updated = {new.address: replace(before.get(new.address, Entry(new)), checkpoint=new) for new in given}
    if before.keys() <= updated.keys():
        return list(updated.values())
    merged = [updated.get(address, entry) for address, entry in before.items()]
    for new in (checkpoint for checkpoint in given if checkpoint.address not in before):
        stage = [index for index, entry in enumerate(merged) if entry.checkpoint.stage == new.stage]
        later = [index for index in stage if new.step is not None and (merged[index].checkpoint.step or 0) > new.step]
        merged.insert(later[0] if later else stage[-1] + 1 if stage else len(merged), updated[new.address])
    return merged
