"""Read a feature matrix that another program made, with one row for each sample."""

import os
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from phasetrace.console import join_and
from phasetrace.data.formats.csv_files import CsvRow, read_rows
from phasetrace.data.formats.file_kinds import BY_EXTENSION, COLUMNAR, DELIMITED
from phasetrace.data.formats.number_parsing import decimal_mark, is_missing, looks_numeric, parse_number
from phasetrace.data.formats.parquet_arrow import read_batches
from phasetrace.data.formats.text_files import file_format, is_compressed, open_bytes
from phasetrace.data.records import column_key
from phasetrace.errors import InputError, first_line, warn
from phasetrace.settings import MAX_WIDTH

FEATURE_SUFFIXES = (".npy", ".safetensors", ".parquet", ".arrow", ".feather", ".csv", ".tsv")
_LABELS = {"id", "idx", "index", "row", "label", "unnamed:_0", "__index_level_0__", "#", "no.", "no"}
_MAX_LABELS = 64
_TENSOR_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4", "I8": "i1", "U8": "u1"}


def read_features(path: str | os.PathLike[str], *, key: str | None = None) -> NDArray[Any]:
    """Read a matrix of features, of shape (samples, width), for `spectrum`.

    Args:
        path: A .npy, .safetensors, .parquet, .arrow, .csv or .tsv file.
        key: The name of the tensor or the column of lists to read, if the file has several.
    """
    file = Path(path).expanduser()
    if not file.is_file():
        raise InputError(f"There is no file {file}.")
    kind = file_format(file)
    if kind == ".npy":
        return _read_npy(file)
    if kind == ".safetensors":
        return _read_safetensors(file, key)
    if BY_EXTENSION.get(kind) == COLUMNAR:
        return _read_columnar(file, key)
    if BY_EXTENSION.get(kind) == DELIMITED:
        return _read_csv(file)
    raise InputError(f"{file}: features are read from .npy, .safetensors, .parquet, .arrow, .csv or .tsv files.")


def _read_npy(path: Path) -> NDArray[Any]:
    with open_bytes(path) as stream:
        try:
            # Mapped where it can be, so that a matrix may be larger than memory.
            matrix = np.load(stream) if is_compressed(path) else np.load(path, mmap_mode="r")
        except ValueError as error:
            raise InputError(f"{path} is not a plain array of numbers (pickles are never opened).") from error
    return np.asarray(matrix)


def _choose(path: Path, names: Sequence[str], key: str | None) -> str:
    """Return the tensor or column that `key` names, or the only one."""
    if key in names or (key is None and len(names) == 1):
        return key or names[0]
    raise InputError(f"{path}: choose the features with --key. It holds {join_and(names, 12) or 'nothing to choose'}.")


def _read_safetensors(path: Path, key: str | None) -> NDArray[Any]:
    with open_bytes(path) as stream:
        try:
            tensors = dict(safetensors.deserialize(stream.read()))
        except safetensors.SafetensorError as error:
            raise InputError(f"{path} is not a readable safetensors file: {first_line(error)}") from None
    matrices = sorted(name for name, tensor in tensors.items() if len(tensor["shape"]) == 2)
    tensor = tensors[_choose(path, matrices, key)]
    if tensor["dtype"] == "BF16":
        # NumPy has no bfloat16, which is the upper half of a float32.
        widened: NDArray[Any] = np.frombuffer(tensor["data"], "<u2").astype("<u4") << 16
        return widened.view("<f4").reshape(*tensor["shape"])
    if tensor["dtype"] not in _TENSOR_TYPES:
        raise InputError(f"{path} holds {tensor['dtype']} values. Save them as float32.")
    return np.frombuffer(tensor["data"], _TENSOR_TYPES[tensor["dtype"]]).reshape(tensor["shape"])


def _read_columnar(path: Path, key: str | None) -> NDArray[Any]:
    import pyarrow

    batches = list(read_batches(path))
    if not sum(map(len, batches)):
        raise InputError(f"{path} has no rows.")
    table = pyarrow.Table.from_batches(batches)
    lists = [field.name for field in table.schema if hasattr(field.type, "value_field")]
    if lists or key:
        column = table[_choose(path, lists, key)].combine_chunks()
        lengths = column.value_lengths().fill_null(0).to_numpy()
        if (uneven := np.flatnonzero(lengths != lengths[0])).size:
            raise InputError(f"{path}, row {uneven[0] + 1}: {lengths[uneven[0]]} values, but row 1 has {lengths[0]}.")
        return np.asarray(column.flatten().to_numpy(zero_copy_only=False)).reshape(len(column), -1)
    numeric = [pyarrow.types.is_floating(field.type) or pyarrow.types.is_integer(field.type) for field in table.schema]
    kept = _feature_columns(path, table.column_names, numeric)
    return _without_counters(path, np.column_stack([table[i].to_numpy() for i in kept]), table.column_names, kept)


def _feature_columns(path: Path, names: Sequence[str], numeric: Sequence[bool]) -> list[int]:
    """Return the indices of the numeric columns that are not labels, and warn of the others."""
    kept = [index for index, name in enumerate(names) if numeric[index] and column_key(name) not in _LABELS]
    if not kept:
        raise InputError(f"{path} has no columns of numbers.")
    if left_out := [repr(name) for index, name in enumerate(names) if name and index not in kept]:
        warn(f"{path}: left out as labels, not features: {join_and(left_out)}.")
    return kept


def _read_csv(path: Path) -> NDArray[Any]:
    rows = []
    for row in read_rows(path, lambda cells: sum(map(looks_numeric, cells[:_MAX_LABELS])) > 1, with_titles=True):
        if (width := len(row[1])) > MAX_WIDTH + _MAX_LABELS:
            raise InputError(f"{path}: features of width {width:,} exceed the limit of {MAX_WIDTH:,}. Transposed?")
        rows.append(row)
    if len(rows) < 2:
        raise InputError(f"{path} has fewer than two rows, and a spectrum needs two samples.")
    names, rows = _split_header(rows)
    width = max(len(cells) for _, cells in rows[:20])
    sampled = [[cells[index] for _, cells in rows[:20] if index < len(cells)] for index in range(width)]
    numeric = [2 * sum(map(looks_numeric, cells)) > len(cells) for cells in sampled]
    if not names:
        names = [f"column {index + 1}" if any(sampled[index]) else "" for index in range(width)]
    elif len(names) == width - 1 and any(sampled[-1]):
        names = ["", *names]
    names = [*names, *[""] * width][:width]
    # A column with no name in the header is the row index that pandas and R write.
    numeric = [is_numeric and bool(name.strip()) for is_numeric, name in zip(numeric, names, strict=True)]
    kept = _feature_columns(path, names, numeric)
    mark = decimal_mark(chain.from_iterable(cells for _, cells in rows[:200]))
    return _without_counters(path, np.array([_parse_row(path, row, kept, width, mark) for row in rows]), names, kept)


def _without_counters(path: Path, matrix: NDArray[Any], names: Sequence[str], kept: list[int]) -> NDArray[Any]:
    """Drop columns of distinct whole numbers among fractions. Such row numbers would hold nearly all the variance."""
    whole = (matrix == np.round(matrix)).all(axis=0)
    counters = [i for i in np.flatnonzero(whole).tolist() if len(np.unique(matrix[:, i])) == len(matrix) >= 8]
    if not counters or whole.mean() >= 0.5:
        return matrix
    warn(f"{path}: left out as row numbers, not features: {join_and([repr(names[kept[i]]) for i in counters])}.")
    return np.delete(matrix, counters, axis=1)


def _split_header(rows: list[CsvRow]) -> tuple[list[str], list[CsvRow]]:
    """Return the column names, which are empty if there is no header, and the rows of numbers."""

    def numbers(cells: list[str]) -> int:
        return sum(looks_numeric(cell) or cell.strip().lower() in ("nan", "na", "inf") for cell in cells)

    most = max(numbers(cells) for _, cells in rows[:60])
    start = next(i for i, (_, cells) in enumerate(rows) if 2 * numbers(cells) >= most)
    filled = [cell.strip() for cell in rows[start][1] if looks_numeric(cell)]
    # pandas names the columns of a bare matrix 0, 1, 2 and so on; others count from 1.
    fractions = any("." in cell or "," in cell for _, cells in rows[start:][:5] for cell in cells)
    if len(filled) > 1 and filled in ([str(i + first) for i in range(len(filled))] for first in {0, int(fractions)}):
        start += 1
    above = rows[start - 1][1] if start else []
    names = above if sum(bool(cell.strip()) for cell in above) >= most - 1 else []
    return names, [row for row in rows[start:] if row[1] != names]


def _parse_row(path: Path, row: CsvRow, kept: list[int], width: int, mark: str | None) -> list[float]:
    line, cells = row
    if len(cells) <= kept[-1] or any(cell.strip() for cell in cells[width:]):
        raise InputError(f"{path}, line {line}: {len(cells)} cells, where other rows have {width}.")
    values = []
    for index in kept:
        try:
            try:
                values.append(float(cells[index]) if mark != "," else parse_number(cells[index], mark))
            except ValueError:
                values.append(parse_number(cells[index], mark))
        except ValueError as error:
            reason = "the value is missing" if is_missing(cells[index]) else error
            raise InputError(f"{path}, line {line}, column {index + 1}: {reason}.") from None
    return values
