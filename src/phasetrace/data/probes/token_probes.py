"""Make a probe from token ids: a seeded sample of the rows of an array, or of the windows of a stream."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phasetrace.data.dataset_splits import split_of
from phasetrace.data.folder_files import natural_order
from phasetrace.data.formats.file_kinds import BY_EXTENSION, TEXT
from phasetrace.data.formats.text_files import file_format
from phasetrace.data.formats.token_files import TOKEN_SUFFIXES, read_token_file
from phasetrace.data.probes.probe_texts import Probe, as_token_ids, probe_of, read_probe
from phasetrace.data.records import TEXT_COLUMNS, files_of, records_in
from phasetrace.data.seeded_random import random_order
from phasetrace.data.training_rows import COLUMNS
from phasetrace.errors import InputError, warn

_IN_MEMORY = "the given token ids"


def token_files(source: str) -> list[Path]:
    """Return the files of token ids that a source names: itself, or those of a folder that has no other data."""
    path = Path(source).expanduser()
    files = sorted(path.iterdir(), key=lambda file: natural_order(file.name)) if path.is_dir() else [path]
    found = [file for file in files if file.suffix.lower() in TOKEN_SUFFIXES and file.is_file()]
    if any(BY_EXTENSION.get(file_format(file), TEXT) != TEXT and file.stem != "meta" for file in files):
        return []
    if len({split_of(Path(file.name)) for file in found}) > 1:
        raise InputError(f"{source} holds the token ids of several splits. Name one file, such as {found[-1].name}.")
    return found


def holds_token_ids(source: str) -> bool:
    """Return whether a source is files of token ids, or a table that has `input_ids` and nothing else to read."""
    path = Path(source).expanduser()
    if token_files(source) or not (path.is_file() and BY_EXTENSION.get(file_format(path), TEXT) != TEXT):
        return bool(token_files(source))
    first = next(records_in(files_of(source, "testing"), [*COLUMNS, *TEXT_COLUMNS, "input_ids"]), None)
    columns = first.value.keys() if first and isinstance(first.value, dict) else set()
    return "input_ids" in columns and columns.isdisjoint([*COLUMNS, *TEXT_COLUMNS, "labels"])


def read_any_probe(source: str, limit: int | None, column: str | None, window: int, dtype: str | None) -> Probe:
    """Sample texts or token ids from a source. A stream of ids is cut into windows of `window` tokens."""
    if files := token_files(source):
        arrays = [(f"{file.name}, " if files[1:] else "", read_token_file(file, dtype)) for file in files]
        return _sample_rows(source, arrays, limit, window)
    return read_probe(source, limit=limit, column=column)


def probe_of_ids(given: Any, limit: int | None, window: int) -> Probe | None:
    """Return a probe of token ids that are in memory, or None if `given` is something else, such as texts."""
    if isinstance(given, Mapping) and "input_ids" in given:
        names = [name for name in ("input_ids", "attention_mask") if name in given]
        rows = zip(*(given[name] for name in names), strict=True)
        return probe_of([dict(zip(names, row, strict=True)) for row in rows], limit=limit)
    if hasattr(given, "detach"):
        given = (given.float() if given.is_floating_point() else given).detach().cpu().numpy()
    if isinstance(given, Sequence) and not isinstance(given, str) and given and isinstance(given[0], int):
        given = np.asarray(given)
    if isinstance(given, np.ndarray) and given.dtype.kind not in "OUST":
        return _sample_rows(_IN_MEMORY, [("", given)], limit, window)
    is_listed = isinstance(given, Sequence) and given and not isinstance(given[0], str)
    if is_listed or "input_ids" in getattr(given, "column_names", ()):
        first = given[0]
        if isinstance(first, Mapping) and ("input_ids" not in first or first.keys() & {*COLUMNS, *TEXT_COLUMNS}):
            return None
        return probe_of(given, limit=limit) if isinstance(first, Mapping) or _starts_with_id(first) else None
    return None


def _starts_with_id(row: Any) -> bool:
    return hasattr(row, "tolist") or (
        isinstance(row, list | tuple) and bool(row) and isinstance(row[0], int | np.integer)
    )


def _sample_rows(source: str, arrays: list[tuple[str, NDArray[Any]]], limit: int | None, window: int) -> Probe:
    """Sample from named arrays, which may be mapped from disk. Only the chosen rows are read."""
    tables = []
    for _, array in arrays:
        if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
            raise InputError(
                f"{source}: token ids are whole numbers, in one stream or in a row for each text; "
                f"not {array.dtype.name} of shape {array.shape}."
            )
        tables.append(array if array.ndim == 2 else array[: len(array) // window * window].reshape(-1, window))
    starts = [0, *accumulate(map(len, tables))]
    if starts[-1] < 2:
        size = sum(array.size for _, array in arrays)
        raise InputError(f"{source} has {size:,} tokens, too few for two texts of {window:,}. Lower --max-tokens.")
    rows, places = [], []
    for index in islice(random_order(starts[-1]), limit):
        (prefix, array), row = arrays[part := bisect_right(starts, index) - 1], index - starts[part]
        places.append(prefix + (f"row {row + 1}" if array.ndim == 2 else f"token {row * window:,}"))
        rows.append(as_token_ids(tables[part][row], f"{source}, {places[-1]}"))
    ending, count = Counter(row[-3:] for row in rows).most_common(1)[0]
    if len(ending) == 3 and len(set(ending)) == 1 and count > max(2, len(rows) / 4):
        warn(
            f"{count:,} of the {len(rows):,} rows of {source} end in a run of the id {ending[0]}. If that is "
            "padding, it is measured as text: give the rows without it, or with their attention_mask."
        )
    return Probe(source, tuple(rows), tuple(places))
