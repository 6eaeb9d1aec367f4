"""The three files of a shard, in version 4 of infini-gram's format, which docs/reference/runs.md describes.

A `width` is the number of bytes that one token takes.
"""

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


def file_names(shard: int) -> list[str]:
    """Return the names of a shard's files: its tokens, its suffix array and its documents' offsets."""
    return [f"{part}.{shard}" for part in PARTS]


def shard_numbers(folder: Path) -> list[int]:
    """Return the numbers of the shards that have any file in the folder, in order."""
    return sorted({int(match[1]) for file in folder.iterdir() if (match := _PART_NAME.fullmatch(file.name))})


def token_type(width: int) -> np.dtype[Any]:
    """Return the little-endian dtype of tokens of this width."""
    return np.dtype(f"<u{width}")


def separator(width: int) -> int:
    """Return the id that stands before each document, whose bytes are all 0xFF."""
    return int(256**width - 1)


def width_for(vocab_size: int) -> int:
    """Return the bytes a token for a vocabulary. It is never 1, since infini-gram's engine assumes 2."""
    return 2 if vocab_size <= separator(2) else 4


def pointer_bytes(text_bytes: int) -> int:
    """Return the size of one entry of the suffix array, for a file of tokens of this size."""
    return max(1, ((text_bytes - 1).bit_length() + 7) // 8)


def file_contents(tokens: NDArray[Any]) -> list[Iterable[NDArray[Any]]]:
    """Return the chunks of each of a shard's files. `tokens` have a separator before each document."""
    return [[tokens], _suffix_array(tokens), _document_offsets(tokens)]


def _suffix_array(tokens: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Yield the suffix array in chunks: each token's byte offset, in the order of the suffixes that start there."""
    from pydivsufsort import divsufsort

    # The format orders suffixes by their bytes, so sorting all of those and keeping whole tokens gives its table.
    order, size = divsufsort(tokens.view(np.uint8)), pointer_bytes(tokens.nbytes)
    for start in range(0, len(order), _CHUNK):
        chunk = order[start : start + _CHUNK]
        kept = chunk[(chunk & (tokens.itemsize - 1)) == 0].astype(f"<u{chunk.itemsize}")
        yield np.ascontiguousarray(kept.view(np.uint8).reshape(-1, chunk.itemsize)[:, :size])


def _document_offsets(tokens: NDArray[Any]) -> Iterator[NDArray[Any]]:
    for start in range(0, len(tokens), _CHUNK):
        separators = np.flatnonzero(tokens[start : start + _CHUNK] == separator(tokens.itemsize))
        yield ((start + separators) * tokens.itemsize).astype("<u8")
