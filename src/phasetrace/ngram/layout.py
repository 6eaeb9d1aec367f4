"""infini-gram's version 4: the three files of a shard. docs/indexes.md gives the format."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

PARTS = ("tokenized", "table", "offset")
# infini-gram's engine takes any path with one of these words in it for a part of a shard.
RESERVED_WORDS = (*PARTS, "metadata", "metaoff", "unigram")
_PART_NAME = re.compile(rf"(?:{'|'.join(PARTS)})\.(0|[1-9]\d{{0,8}})")
_CHUNK = 2**20


def part_names(shard: int) -> list[str]:
    return [f"{part}.{shard}" for part in PARTS]


def shard_numbers(folder: Path) -> list[int]:
    """Those of which any part is there."""
    return sorted({int(match[1]) for file in folder.iterdir() if (match := _PART_NAME.fullmatch(file.name))})


def token_type(width: int) -> np.dtype[Any]:
    return np.dtype(f"<u{width}")


def separator(width: int) -> int:
    return int(256**width - 1)


def width_for(vocabulary: int) -> int:
    """Never one byte: two are what infini-gram's engine assumes."""
    return 2 if vocabulary <= separator(2) else 4


def pointer_bytes(text_bytes: int) -> int:
    return max(1, ((text_bytes - 1).bit_length() + 7) // 8)


def contents(tokens: NDArray[Any]) -> Iterator[Iterable[NDArray[Any]]]:
    """The chunks of each part in turn, for `tokens` that have a separator before each document."""
    yield [tokens]
    yield _table(tokens)
    yield _document_offsets(tokens)


def _table(tokens: NDArray[Any]) -> Iterator[NDArray[Any]]:
    from pydivsufsort import divsufsort

    # The format orders suffixes by their bytes, so sorting all of those and keeping whole tokens gives its table.
    order, size = divsufsort(tokens.view(np.uint8)), pointer_bytes(tokens.nbytes)
    for start in range(0, len(order), _CHUNK):
        chunk = order[start : start + _CHUNK]
        kept = chunk[(chunk & (tokens.itemsize - 1)) == 0].astype(f"<u{chunk.itemsize}")
        yield np.ascontiguousarray(kept.view(np.uint8).reshape(-1, chunk.itemsize)[:, :size])


def _document_offsets(tokens: NDArray[Any]) -> Iterator[NDArray[Any]]:
    for start in range(0, len(tokens), _CHUNK):
        found = np.flatnonzero(tokens[start : start + _CHUNK] == separator(tokens.itemsize))
        yield ((start + found) * tokens.itemsize).astype("<u8")
