"""Store what a run keeps besides its rows: each measurement's arrays, samples and details."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from phasetrace.errors import InputError
from phasetrace.runs.records import Measurement, Sample
from phasetrace.runs.storage.atomic_files import atomic_write, read_json, write_file, write_json
from phasetrace.runs.storage.manifest import RunFolder
from phasetrace.runs.storage.samples import lines_of


def write_results(run: RunFolder, key: str, measurement: Measurement) -> None:
    """Write all of a measurement but its rows, in files that are named by its key."""
    if measurement.arrays:
        arrays = {name: np.ascontiguousarray(array) for name, array in measurement.arrays.items()}
        write_file(Path(run) / "arrays" / f"{key}.safetensors", safetensors.numpy.save(arrays))
    if measurement.samples:
        with atomic_write(Path(run) / "samples" / f"{key}.jsonl") as stream:
            stream.writelines(lines_of(measurement.samples))
    write_json(Path(run) / "details" / f"{key}.json", {"details": measurement.details, "notes": measurement.notes})


def read_details(run: RunFolder, key: str) -> tuple[dict[str, Any], list[str]]:
    """Return the details and the notes of the measurement with this key."""
    stored = read_json(Path(run) / "details" / f"{key}.json")
    return stored["details"], stored["notes"]


def read_samples(run: RunFolder, key: str) -> Iterator[Sample]:
    """Yield the samples of the measurement with this key, if it has any."""
    try:
        if (path := Path(run) / "samples" / f"{key}.jsonl").is_file():
            with path.open("rb") as lines:
                yield from map(json.loads, lines)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is damaged or unreadable: {error}.") from None


def read_arrays(run: RunFolder, key: str) -> dict[str, NDArray[Any]]:
    """Return the arrays of the measurement with this key, or raise an `InputError` if they cannot be read."""
    path = Path(run) / "arrays" / f"{key}.safetensors"
    try:
        return dict(safetensors.numpy.load(path.read_bytes()))
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is damaged or missing: {error}.") from None
