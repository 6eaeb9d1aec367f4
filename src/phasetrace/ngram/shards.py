"""One shard, mapped into memory, and the checks that its three files belong together."""

import errno
import mmap
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phasetrace.errors import InputError
from phasetrace.ngram import layout

_SPOT_CHECKS = 16
_BYTES_COMPARED = 64


def damaged(folder: Path, reason: str) -> InputError:
    return InputError(f"The index {folder} is damaged or incomplete: {reason}. Build it, or download it, again.")


class Shard:
    def __init__(self, folder: Path, number: int) -> None:
        self._folder, self._names = folder, layout.part_names(number)
        self._text, self._table, offsets = self._maps = [self._mapped(name) for name in self._names]
        self.pointer_bytes = layout.pointer_bytes(len(self._text))
        widths = [one for one in (1, 2, 4) if len(self._text) * self.pointer_bytes == len(self._table) * one]
        if not widths or len(self._text) % widths[0]:
            raise damaged(folder, f"the sizes of {self._names[0]} and {self._names[1]} do not fit each other")
        self.width = widths[0]
        self.tokens: NDArray[Any] = np.frombuffer(self._text, layout.token_type(self.width))
        self.documents = len(offsets) // 8
        self._check_documents(offsets)
        self._check_order()
        self._maps.pop().close()

    def addresses(self) -> tuple[int, int, int, int]:
        """As the search wants them. They hold for as long as this object lives."""
        table = np.frombuffer(self._table, np.uint8)
        return self.tokens.ctypes.data, table.ctypes.data, len(self._text), self.pointer_bytes

    def expect_random_reads(self) -> None:
        for mapped in self._maps if hasattr(mmap, "MADV_RANDOM") else []:
            mapped.madvise(mmap.MADV_RANDOM)

    def sample(self) -> NDArray[Any]:
        """Some tokens from all over the shard, without separators."""
        found: NDArray[Any] = np.concatenate([self.tokens[at : at + 512] for at in _spread(len(self.tokens))])
        return np.compress(found != layout.separator(self.width), found)

    def _mapped(self, name: str) -> mmap.mmap:
        try:
            with (self._folder / name).open("rb") as stream:
                return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        except FileNotFoundError:
            raise damaged(self._folder, f"{name} is missing") from None
        except ValueError:
            raise damaged(self._folder, f"{name} is empty") from None
        except OSError as error:
            mend = " Each shard keeps two files open: raise `ulimit -n`." * (error.errno == errno.EMFILE)
            raise InputError(f"{self._folder / name} cannot be read: {error.strerror}.{mend}") from None

    def _check_documents(self, offsets: mmap.mmap) -> None:
        mark = b"\xff" * self.width
        starts = [int.from_bytes(offsets[8 * at : 8 * at + 8], "little") for at in _spread(self.documents)]
        rising = starts[:1] == [0] and starts == sorted(set(starts))
        # Separators sort last, so the table says how many documents there are.
        last_token = len(self.tokens) - self.documents - 1
        counted = last_token >= -1 and self._suffix(last_token + 1).startswith(mark)
        counted = counted and not (last_token >= 0 and self._suffix(last_token).startswith(mark))
        if (
            len(offsets) % 8
            or not rising
            or not counted
            or any(self._text[at : at + self.width] != mark for at in starts)
        ):
            raise damaged(self._folder, f"{', '.join(self._names)} do not agree on where the documents start")

    def _check_order(self) -> None:
        ranks = _spread(len(self.tokens))
        suffixes = [self._suffix(rank) for rank in ranks]
        repeats = len(set(map(self._pointer, ranks))) < len(ranks)
        if repeats or not all(suffixes) or any(first > second for first, second in pairwise(suffixes)):
            raise damaged(self._folder, f"{self._names[1]} does not put the text of {self._names[0]} in order")

    def _pointer(self, rank: int) -> int:
        return int.from_bytes(self._table[rank * self.pointer_bytes : (rank + 1) * self.pointer_bytes], "little")

    def _suffix(self, rank: int) -> bytes:
        at = self._pointer(rank)
        return b"" if at % self.width else self._text[at : at + _BYTES_COMPARED]


def _spread(count: int) -> list[int]:
    return sorted({(count - 1) * at // (_SPOT_CHECKS - 1) for at in range(_SPOT_CHECKS)}) if count else []
