"""What a command notes in run.json as it goes."""

import platform
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from phasetrace.runs.records import Checkpoint, Entry, Series, Weights
from phasetrace.runs.run import Run, edit_manifest, keep_to, read_entries
from phasetrace.runs.storage.atomic_files import clear_leftovers
from phasetrace.version import __version__

_LIBRARIES = ("torch", "transformers", "tokenizers", "peft", "huggingface_hub", "numpy")


def begin(run: Run, checkpoints: Sequence[Checkpoint], series: Sequence[Series], options: Mapping[str, Any]) -> None:
    keep_to(run, series)
    with edit_manifest(run) as content:
        content["status"] = "running"
        content["checkpoints"] = [asdict(entry) for entry in _merged(read_entries(run), checkpoints)]
        ids = [one.id for one in series]
        content["series"] = [item for item in content["series"] if item["id"] not in ids]
        content["series"] += [{"id": one.id, **asdict(one)} for one in series]
        versions = {name: metadata.version(name) for name in _LIBRARIES}
        content["commands"].append(
            {
                "started": datetime.now(UTC).isoformat(timespec="seconds"),
                "series": ids,
                "options": options,
                "versions": {"phasetrace": __version__, "python": platform.python_version(), **versions},
            }
        )


def note_checkpoints(
    run: Run,
    seen: Mapping[str, Weights | None],
    errors: Mapping[str, str] | None = None,
    *,
    unfinished: Collection[str] = (),
) -> None:
    """Record, by address, the weights just seen and the failures. None says that the old weights are gone.

    An earlier failure stands while its checkpoint is `unfinished`, since another worker may end meanwhile.
    """
    with edit_manifest(run) as content:
        items = {Checkpoint(**item["checkpoint"]).address: item for item in content["checkpoints"]}
        for address, weights in seen.items():
            before = items[address]["weights"]
            if weights and before and before["files"] != weights.files:
                _retire_deleted_siblings(items[address], items.values())
            items[address]["weights"] = asdict(weights) if weights else None
            items[address]["error"] = items[address]["error"] if address in unfinished else None
        for address, error in (errors or {}).items():
            items[address]["error"] = error


def _retire_deleted_siblings(replaced: dict[str, Any], items: Iterable[dict[str, Any]]) -> None:
    """A folder that was trained into again holds another training, so its deleted checkpoints leave the curve."""
    origin = Checkpoint(**replaced["checkpoint"]).origin
    for item in items:
        other = Checkpoint(**item["checkpoint"])
        if other.origin == origin and item.get("saved", True) and other.is_deleted():
            item.update(weights=None, error=None)


def end(run: Run, status: str) -> None:
    clear_leftovers(run.path, *filter(Path.is_dir, run.path.iterdir()))
    with edit_manifest(run) as content:
        content["status"] = status


def _merged(known: list[Entry], given: Sequence[Checkpoint]) -> list[Entry]:
    """A list that covers the run sets its order. Otherwise new checkpoints join their stage, by step."""
    before = {entry.checkpoint.address: entry for entry in known}
    now = {one.address: replace(before.get(one.address, Entry(one)), checkpoint=one) for one in given}
    if before.keys() <= now.keys():
        return list(now.values())
    merged = [now.get(address, entry) for address, entry in before.items()]
    for new in (one for one in given if one.address not in before):
        stage = [at for at, entry in enumerate(merged) if entry.checkpoint.stage == new.stage]
        later = [at for at in stage if new.step is not None and (merged[at].checkpoint.step or 0) > new.step]
        merged.insert(later[0] if later else stage[-1] + 1 if stage else len(merged), now[new.address])
    return merged
