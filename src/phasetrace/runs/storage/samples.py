"""Keep graded completions on disk as JSON Lines, so that memory does not grow with their number."""

import json
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, overload

import numpy as np

from phasetrace.runs.records import Sample
from phasetrace.runs.storage.atomic_files import explain_write_errors

_BYTES_IN_MEMORY = 2**22


class SampleFile(Sequence[Sample]):
    """A list of samples that is held in an unnamed temporary file. Reading a sample returns a copy."""

    def __init__(self, samples: Iterable[Sample] = ()) -> None:
        self._file: IO[bytes] = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        self._starts, self._position = array("q", [0]), 0
        weakref.finalize(self, self._file.close)
        self.extend(samples)

    def append(self, sample: Sample) -> None:
        """Add a sample at the end."""
        line = _encode(sample)
        try:
            self._seek(self._starts[-1])
            self._position += self._file.write(line)
        except OSError:
            with explain_write_errors(Path(tempfile.gettempdir())):
                raise
        self._starts.append(self._position)

    def extend(self, samples: Iterable[Sample]) -> None:
        """Add samples at the end."""
        for sample in samples:
            self.append(sample)

    def line(self, index: int) -> bytes:
        """Return one sample as its line of JSON, without parsing it."""
        self._seek(self._starts[index])
        self._position = self._starts[index + 1]
        return self._file.read(self._position - self._starts[index])

    def _seek(self, position: int) -> None:
        # A seek empties the buffer, even one that goes nowhere.
        if position != self._position:
            self._position = self._file.seek(position)

    def __len__(self) -> int:
        return len(self._starts) - 1

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> list[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | list[Sample]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        return dict(json.loads(self.line(range(len(self))[index])))

    def __iter__(self) -> Iterator[Sample]:
        return (json.loads(self.line(index)) for index in range(len(self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __reduce__(self) -> tuple[Any, ...]:
        return SampleFile, (list(self),)


def _encode(sample: Sample) -> bytes:
    return (json.dumps(sample, default=_json_value) + "\n").encode()


def lines_of(samples: Sequence[Sample]) -> Iterator[bytes]:
    """Yield each sample as a line of JSON."""
    return map(samples.line, range(len(samples))) if isinstance(samples, SampleFile) else map(_encode, samples)


def _json_value(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else str(value)
