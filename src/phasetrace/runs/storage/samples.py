"""Graded completions, kept on disk as JSON Lines so that their number does not decide the memory."""

import json
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, overload

import numpy as np

from phasetrace.errors import InputError
from phasetrace.runs.records import Sample
from phasetrace.runs.storage.atomic_files import writing

_BYTES_IN_MEMORY = 2**22


class SampleFile(Sequence[Sample]):
    """A list of samples that lies in a temporary file with no name. Reading one gives a copy."""

    def __init__(self, samples: Iterable[Sample] = ()) -> None:
        self._file: IO[bytes] = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        self._starts, self._position = array("q", [0]), 0
        weakref.finalize(self, self._file.close)
        self.extend(samples)

    def append(self, sample: Sample) -> None:
        line = encoded(sample)
        try:
            self._go_to(self._starts[-1])
            self._position += self._file.write(line)
        except OSError:
            with writing(Path(tempfile.gettempdir())):
                raise
        self._starts.append(self._position)

    def extend(self, samples: Iterable[Sample]) -> None:
        for sample in samples:
            self.append(sample)

    def line(self, at: int) -> bytes:
        self._go_to(self._starts[at])
        self._position = self._starts[at + 1]
        return self._file.read(self._position - self._starts[at])

    def _go_to(self, position: int) -> None:
        # A seek empties the buffer, even one that goes nowhere.
        if position != self._position:
            self._position = self._file.seek(position)

    def __len__(self) -> int:
        return len(self._starts) - 1

    @overload
    def __getitem__(self, at: int) -> Sample: ...
    @overload
    def __getitem__(self, at: slice) -> list[Sample]: ...
    def __getitem__(self, at: int | slice) -> Sample | list[Sample]:
        if isinstance(at, slice):
            return [self[one] for one in range(len(self))[at]]
        sample: Sample = json.loads(self.line(range(len(self))[at]))
        return sample

    def __iter__(self) -> Iterator[Sample]:
        return (json.loads(self.line(at)) for at in range(len(self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __reduce__(self) -> tuple[Any, ...]:
        return SampleFile, (list(self),)


def encoded(sample: Sample) -> bytes:
    return (json.dumps(sample, default=_plain) + "\n").encode()


def lines_of(samples: Sequence[Sample]) -> Iterator[bytes]:
    return map(samples.line, range(len(samples))) if isinstance(samples, SampleFile) else map(encoded, samples)


def samples_in(path: Path) -> Iterator[Sample]:
    """None if there is no such file."""
    try:
        if path.is_file():
            with path.open("rb") as lines:
                yield from map(json.loads, lines)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is damaged or unreadable: {error}.") from None


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else str(value)
