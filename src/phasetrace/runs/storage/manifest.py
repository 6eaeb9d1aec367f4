"""Read and edit run.json, the manifest that lists a run's checkpoints, series, inputs and commands."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from phasetrace.errors import InputError
from phasetrace.folder_kinds import RUN_MANIFEST
from phasetrace.machine import can_lock
from phasetrace.runs.records import Checkpoint, Entry, Weights
from phasetrace.runs.storage.atomic_files import explain_write_errors, read_json, write_json

# A `Run`, or the path of its folder.
RunFolder = os.PathLike[str]

FORMAT = 1


def is_run(path: Path) -> bool:
    """Return whether a folder has a manifest."""
    return (path / RUN_MANIFEST).is_file()


def lock(run: RunFolder, name: str) -> FileLock:
    """Return the run's lock of this name, not yet acquired. The system frees it when its holder dies."""
    path = Path(run, ".locks", name)
    with explain_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        if not can_lock(path):
            raise InputError(
                f"{Path(run)} is on a file system with no locks. Mount it with flock, or name another place."
            )
    return FileLock(path)


def create_manifest(folder: Path) -> None:
    """Write the manifest of an empty run, unless another process has just done so."""
    with lock(folder, "manifest"):
        if not is_run(folder):
            empty: dict[str, Any] = {"checkpoints": [], "series": [], "inputs": {}, "commands": []}
            write_json(folder / RUN_MANIFEST, {"format": FORMAT, "status": "running", "parent": None, **empty})


def read_manifest(run: RunFolder) -> dict[str, Any]:
    """Return the manifest's content, or raise an `InputError` if it is damaged or from a later release."""
    manifest = read_json(path := Path(run, RUN_MANIFEST))
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
        raise InputError(f"{path} was not written by phasetrace: it has no format version.")
    if manifest["format"] > FORMAT:
        raise InputError(f"{Path(run)} has format {manifest['format']}, from a later phasetrace. Upgrade to open it.")
    if missing := {"status", "checkpoints", "series", "inputs", "commands"} - manifest.keys():
        raise InputError(f"{path} is damaged: it lacks {', '.join(sorted(missing))}.")
    return manifest


@contextmanager
def edit_manifest(run: RunFolder) -> Iterator[dict[str, Any]]:
    """Yield the manifest's content under a lock, and write it back after the block.

    The checkpoints that the edit drops, or gives other weights, are kept under `earlier` as one curve.
    """
    with lock(run, "manifest"):
        manifest = read_manifest(run)
        before = [dict(item) for item in manifest["checkpoints"] if item["weights"]]
        yield manifest
        after = set(map(_address_and_fingerprint, manifest["checkpoints"]))
        if replaced := [item for item in before if _address_and_fingerprint(item) not in after]:
            manifest["earlier"] = [*manifest.get("earlier", []), replaced]
        write_json(Path(run, RUN_MANIFEST), manifest)


def _address_and_fingerprint(item: Mapping[str, Any]) -> tuple[str, str | None]:
    return Checkpoint(**item["checkpoint"]).address, item["weights"] and item["weights"]["fingerprint"]


def read_entries(run: RunFolder) -> list[Entry]:
    """Return the run's current checkpoints, in training order."""
    return list(map(_parse_entry, read_manifest(run)["checkpoints"]))


def read_earlier_entries(run: RunFolder) -> list[list[Entry]]:
    """Return the checkpoints that were dropped or replaced, as one list for each earlier curve, oldest first."""
    return [list(map(_parse_entry, curve)) for curve in read_manifest(run).get("earlier", [])]


def _parse_entry(item: dict[str, Any]) -> Entry:
    checkpoint, weights = Checkpoint(**item["checkpoint"]), item["weights"] and Weights(**item["weights"])
    return replace(Entry(**item), checkpoint=checkpoint, weights=weights)


def training_of(run: RunFolder) -> dict[str, Any]:
    """Return the manifest's record of the training, with its settings. It is empty for a run that only measured."""
    return dict(read_manifest(run).get("training") or {})
