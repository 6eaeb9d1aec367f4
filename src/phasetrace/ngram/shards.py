"""One shard, mapped into memory, and the checks that its three files belong together."""

import errno
import mmap
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phasetrace.errors import InputError
from phasetrace.ngram import file_format

_SPOT_CHECKS = 16
_BYTES_COMPARED = 64


def damage_error(folder: Path, reason: str) -> InputError:
    """Return the error for an index whose files are damaged or incomplete."""
    return InputError(f"The index {folder} is damaged or incomplete: {reason}. Build it, or download it, again.")


class Shard:
    """One part of an index, with its files mapped into memory and spot-checked.

    Attributes:
        folder: The folder that it lies in.
        number: Its number there.
        tokens: Its token ids, with a separator before each document.
        width: The size of a token, in bytes.
        pointer_bytes: The size of an entry of its suffix array.
        documents: The number of its documents.
    """

    def __init__(self, folder: Path, number: int) -> None:
        self.folder, self.number, self._names = folder, number, file_format.file_names(number)
        self._text, self._table, offsets = self._maps = [self._map_file(name) for name in self._names]
        self.pointer_bytes = file_format.pointer_bytes(len(self._text))
        widths = [width for width in (1, 2, 4) if len(self._text) * self.pointer_bytes == len(self._table) * width]
        if not widths or len(self._text) % widths[0]:
            raise damage_error(folder, f"the sizes of {self._names[0]} and {self._names[1]} do not fit each other")
        self.width = widths[0]
        self.tokens: NDArray[Any] = np.frombuffer(self._text, file_format.token_type(self.width))
        self.documents = len(offsets) // 8
        self._check_documents(offsets)
        self._check_order()
        self._maps.pop().close()

    def addresses(self) -> tuple[int, int, int, int]:
        """Return its row of the search's `shards`. The addresses hold for as long as this object lives."""
        table = np.frombuffer(self._table, np.uint8)
        return self.tokens.ctypes.data, table.ctypes.data, len(self._text), self.pointer_bytes

    def expect_random_reads(self) -> None:
        """Tell the system not to read ahead, which only wastes time in an index that does not fit in memory."""
        for mapped in self._maps if hasattr(mmap, "MADV_RANDOM") else []:
            mapped.madvise(mmap.MADV_RANDOM)

    def sample(self) -> NDArray[Any]:
        """Return some tokens from all over the shard, without separators."""
        tokens: NDArray[Any] = np.concatenate([self.tokens[start : start + 512] for start in _spots(len(self.tokens))])
        return np.compress(tokens != file_format.separator(self.width), tokens)

    def positions(self, ranks: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the position in `tokens` at which the suffix of each rank starts."""
        entries = np.frombuffer(self._table, np.uint8).reshape(-1, self.pointer_bytes)[ranks]
        positions = entries @ 256 ** np.arange(self.pointer_bytes) // self.width
        if (positions >= len(self.tokens)).any():
            raise damage_error(self.folder, f"{self._names[1]} points beyond the end of {self._names[0]}")
        return np.asarray(positions, np.int64)

    def documents_at(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the number, within this shard, of the document at each position."""
        offsets = (positions * self.width).astype(np.uint64)
        return np.searchsorted(self._offsets, offsets, side="right").astype(np.int64) - 1

    def bounds_of(self, document: int) -> tuple[int, int]:
        """Return the positions at which a document's tokens start and end."""
        separators = [int(offset) // self.width for offset in self._offsets[document : document + 2]]
        return separators[0] + 1, [*separators, len(self.tokens)][1]

    @cached_property
    def _offsets(self) -> NDArray[np.uint64]:
        """The byte offset of each document's separator. It is mapped only when needed, since that opens a file."""
        return np.frombuffer(self._map_file(self._names[2]), "<u8")

    def _map_file(self, name: str) -> mmap.mmap:
        try:
            with (self.folder / name).open("rb") as stream:
                return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        except FileNotFoundError:
            raise damage_error(self.folder, f"{name} is missing") from None
        except ValueError:
            raise damage_error(self.folder, f"{name} is empty") from None
        except OSError as error:
            advice = " Each shard keeps two files open: raise `ulimit -n`." if error.errno == errno.EMFILE else ""
            raise InputError(f"{self.folder / name} cannot be read: {error.strerror}.{advice}") from None

    def _check_documents(self, offsets: mmap.mmap) -> None:
        """Spot-check that the three files agree on how many documents there are, and where they start."""
        separator = b"\xff" * self.width
        starts = [int.from_bytes(offsets[8 * index : 8 * index + 8], "little") for index in _spots(self.documents)]
        are_rising = starts[:1] == [0] and starts == sorted(set(starts))
        are_separators = all(self._text[start : start + self.width] == separator for start in starts)
        # Separators sort last, so the table says how many documents there are.
        last_token = len(self.tokens) - self.documents - 1
        count_agrees = last_token >= -1 and self._suffix(last_token + 1).startswith(separator)
        count_agrees = count_agrees and not (last_token >= 0 and self._suffix(last_token).startswith(separator))
        if len(offsets) % 8 or not (are_rising and are_separators and count_agrees):
            raise damage_error(self.folder, f"{', '.join(self._names)} do not agree on where the documents start")

    def _check_order(self) -> None:
        """Spot-check that the suffix array is sorted, and has no entry twice."""
        ranks = _spots(len(self.tokens))
        suffixes = [self._suffix(rank) for rank in ranks]
        repeats = len(set(map(self._pointer, ranks))) < len(ranks)
        if repeats or not all(suffixes) or any(first > second for first, second in pairwise(suffixes)):
            raise damage_error(self.folder, f"{self._names[1]} does not put the text of {self._names[0]} in order")

    def _pointer(self, rank: int) -> int:
        return int.from_bytes(self._table[rank * self.pointer_bytes : (rank + 1) * self.pointer_bytes], "little")

    def _suffix(self, rank: int) -> bytes:
        """Return the first bytes of the suffix of this rank, or none if its pointer falls inside a token."""
        offset = self._pointer(rank)
        return b"" if offset % self.width else self._text[offset : offset + _BYTES_COMPARED]


def _spots(count: int) -> list[int]:
    """Return the indices below `count` to spot-check, evenly spaced from the first to the last."""
    return sorted({(count - 1) * check // (_SPOT_CHECKS - 1) for check in range(_SPOT_CHECKS)}) if count else []
