"""What a run keeps beside its rows: each measurement's arrays, samples and details, and imported scores."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from phasetrace.errors import InputError
from phasetrace.runs.records import Measurement, Row, Sample, digest
from phasetrace.runs.storage.atomic_files import read_json, replacing, write_file, write_json
from phasetrace.runs.storage.samples import lines_of, samples_in

Folder = os.PathLike[str]


def write_results(run: Folder, key: str, measurement: Measurement) -> None:
    if measurement.arrays:
        arrays = {name: np.ascontiguousarray(array) for name, array in measurement.arrays.items()}
        write_file(Path(run) / "arrays" / f"{key}.safetensors", safetensors.numpy.save(arrays))
    if measurement.samples:
        with replacing(Path(run) / "samples" / f"{key}.jsonl") as stream:
            stream.writelines(lines_of(measurement.samples))
    write_json(Path(run) / "details" / f"{key}.json", {"details": measurement.details, "notes": measurement.notes})


def read_details(run: Folder, key: str) -> tuple[dict[str, Any], list[str]]:
    stored = read_json(Path(run) / "details" / f"{key}.json")
    return stored["details"], stored["notes"]


def read_samples(run: Folder, key: str) -> Iterator[Sample]:
    return samples_in(Path(run) / "samples" / f"{key}.jsonl")


def read_arrays(run: Folder, key: str) -> dict[str, NDArray[Any]]:
    path = Path(run) / "arrays" / f"{key}.safetensors"
    try:
        return dict(safetensors.numpy.load(path.read_bytes()))
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is damaged or missing: {error}.") from None


def store_scores(run: Folder, source: str, rows: Sequence[Row]) -> None:
    """Keep scores made elsewhere. Importing the same source again replaces them."""
    write_json(Path(run) / "scores" / f"{digest(source)}.json", {"source": source, "rows": rows})


def read_stored_scores(run: Folder) -> list[Row]:
    """Rows of `stage`, `step`, `tokens`, `metric` and `value`."""
    return [row for path in sorted((Path(run) / "scores").glob("*.json")) for row in read_json(path)["rows"]]
