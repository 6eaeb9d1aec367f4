"""The records of files too large to read whole, in a seeded random order.

Every record has a key, uniform in [0, 1) whatever its length or its file. A first round reads the records whose keys
are below some small share, and each further round doubles that share. Records that lie together get their keys
together, so that a round reads little else. The rounds do not depend on how many records are wanted, and so a smaller
sample is the start of a larger one. Shares are powers of two, which floats hold exactly on every machine.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from phasetrace.data.formats.detection import COLUMNAR, DELIMITED
from phasetrace.data.formats.file_parts import RowGroup, content_of_start, lines_starting_in, row_groups
from phasetrace.data.formats.text_files import checked, has_plain_lines, is_compressed, read_lines, reading
from phasetrace.data.records import DataFile, Record, delimited_values, has_a_record_a_line, line_record, records_in
from phasetrace.data.sampling import generator, in_random_order
from phasetrace.errors import warn

# These are costs: bytes once decompressed, and a charge for each record, since short ones are slow for their size.
RECORD_COST = 200
READ_WHOLE = 32 * 2**20
FIRST_ROUND = 8 * 2**20
BLOCK = 2**11
MOST_STREAMED = 512 * 2**20
# About how many of each a first round opens, where there are more.
FILES, ROW_GROUPS, DOCUMENTS = 1024, 256, 16
_ROUNDS_AHEAD = 3
_TRIAL_FILES, _TRIAL_BYTES = 16, 2**16
_FEW_GROUPS = 16
_GOLDEN = 0.6180339887498949


class _Part(Protocol):
    def between(self, low: float, high: float) -> Iterable[Record]:
        """The records with keys from `low` up to `high`. Each call starts where the last one ended."""


class LargeSource:
    def __init__(self, files: Sequence[DataFile], costs: Sequence[float], columns: Collection[str]) -> None:
        self._files, self._costs, self._columns = files, costs, columns
        self._total = math.fsum(costs)
        self._first = _share(FIRST_ROUND / self._total)
        self._has_warned = False

    @classmethod
    def of(cls, files: Sequence[DataFile], columns: Collection[str]) -> "LargeSource | None":
        """None if the files are small enough to read whole."""
        costs = _costs(files)
        return cls(files, costs, columns) if math.fsum(costs) > READ_WHOLE else None

    def in_random_order(self) -> Iterator[Record]:
        shares = [self._chance(cost, FILES) for cost in self._costs]
        files = _Several(shares, lambda at: self._opened(at, shares[at]), ("files",))
        low, high = 0.0, self._first
        while low < 1:
            yield from in_random_order(list(files.between(low, high)), "round", high)
            low, high = high, 2 * high

    def _chance(self, cost: float, wanted: int) -> float:
        """That of a file or a row group to be opened in the first round, if `wanted` of them are to be."""
        return _share(max(cost * wanted / self._total, self._first))

    def _opened(self, at: int, share: float) -> _Part:
        file, cost, first = self._files[at], self._costs[at], self._first / share
        path, kind = file.path, file.kind
        whole = partial(_Stream, lambda: enumerate(records_in([file], self._columns)), lambda _, one: one, (at,))
        if first == 1:
            return whole(first)
        if kind == COLUMNAR and not is_compressed(path):
            return self._row_groups(at, share)
        if kind == DELIMITED:
            rows = partial(delimited_values, path, self._columns)
            return self._streamed(at, _Stream(rows, lambda line, row: file.record(f"line {line}", row), (at,), first))
        if not has_a_record_a_line(file, self._columns):
            chance = min(share, max(self._chance(cost, DOCUMENTS), _share(MOST_STREAMED / self._total)))
            return _Several([chance / share], lambda _: whole(self._first / chance), ("document", at))
        if has_plain_lines(path):
            return _Blocks(file, max(1, int(BLOCK * path.stat().st_size / max(1, cost))), round(1 / first), at)

        def lines() -> Iterator[tuple[int, str]]:
            return ((number, line) for number, line in enumerate(read_lines(path), 1) if not line.isspace() and line)

        return self._streamed(at, _Stream(lines, lambda n, line: line_record(file, f"line {n}", line), (at,), first))

    def _streamed(self, at: int, stream: "_Stream") -> _Part:
        path = self._files[at].path
        stream.stretches = self._stretches(self._costs[at], min(FILES, len(self._files)))
        if stream.stretches > 1:
            stream.stretch = max(1, content_of_start(path, path.stat().st_size // stream.stretches)[1])
            self._warn_of_start(path, stream.stretches, "it")
        return stream

    def _row_groups(self, at: int, share: float) -> _Part:
        file, groups = self._files[at], row_groups(self._files[at].path)
        chances = [min(share, self._chance(_group_cost(group), ROW_GROUPS)) for group in groups]

        def opened(index: int) -> _Part:
            group = groups[index]

            def record(number: int, place: tuple[Any, int]) -> Record:
                batch, row = place
                return file.record(f"{group.label} {group.rows_before + number}", batch.slice(row, 1).to_pylist()[0])

            def rows() -> Iterator[tuple[int, Any]]:
                return enumerate(((batch, row) for batch in group.batches() for row in range(batch.num_rows)), 1)

            stream = _Stream(rows, record, (at, index), self._first / chances[index])
            if group.is_streamed:
                stream.stretches = self._stretches(_group_cost(group), min(ROW_GROUPS, len(self._files) * len(groups)))
                stream.stretch = max(1, group.rows // stream.stretches)
                # The starts of many groups are spread over the whole file.
                if stream.stretches > 1 and len(groups) < _FEW_GROUPS:
                    self._warn_of_start(file.path, stream.stretches, "each of its row groups")
            return stream

        return _Several([chance / share for chance in chances], opened, ("groups", at))

    def _stretches(self, cost: float, parts: int) -> int:
        """How many times as large one of so many parts is as its share of what may be streamed."""
        return max(1, math.ceil(min(self._total, cost * parts) / MOST_STREAMED))

    def _warn_of_start(self, path: Path, stretches: int, what: str) -> None:
        if not self._has_warned:
            warn(
                f"{path} is large and can only be read from the start, so the sample comes from the first "
                f"1/{stretches:,} of {what}{', as for other such files' * (len(self._files) > 1)}. That is fair unless "
                "the rows are sorted. Uncompressed JSON Lines is sampled throughout."
            )
        self._has_warned = True


class _Several:
    """Parts whose keys each fill one interval, as wide as the part's share. None is opened before its turn."""

    def __init__(self, shares: Sequence[float], opened: Callable[[int], _Part], purpose: tuple[object, ...]) -> None:
        # Steps of the golden ratio from a random start: each is uniform, and those that come first are evenly spread.
        start = generator(*purpose).random()
        self._starts = [(start + at * _GOLDEN) % 1 // share * share for at, share in enumerate(shares)]
        self._shares, self._opened = shares, opened
        self._open: dict[int, _Part] = {}

    def between(self, low: float, high: float) -> Iterator[Record]:
        for at, (start, share) in enumerate(zip(self._starts, self._shares, strict=True)):
            if start < high and low < start + share:
                part = self._open.pop(at, None) or self._opened(at)
                yield from part.between(max(0, (low - start) / share), min(1, (high - start) / share))
                if high < start + share:
                    self._open[at] = part


class _Blocks:
    """Plain lines, which take the key of the block that they start in. A first round reads one block in `period`."""

    def __init__(self, file: DataFile, block: int, period: int, number: int) -> None:
        self._file, self._block, self._period = file, block, period
        self._size, uniform = file.path.stat().st_size, generator("blocks", number).random
        # An odd stride meets each block of a period once. One stride for all could keep step with the lines' lengths.
        periods = range(0, self._size, block * period)
        self._walks = [(int(uniform() * period), int(uniform() * period) | 1) for _ in periods]

    def between(self, low: float, high: float) -> Iterator[Record]:
        period = self._period
        steps = range(int(low * period), int(high * period))
        with reading(self._file.path), self._file.path.open("rb", buffering=0) as raw:
            for at, (offset, stride) in enumerate(self._walks):
                for block in sorted(at * period + (offset + step * stride) % period for step in steps):
                    if block * self._block >= self._size:
                        break
                    for number, line in lines_starting_in(raw, block * self._block, self._block):
                        place = f"byte {number}"
                        if (text := checked(self._file.path, place, line.decode(errors="surrogateescape"))).strip():
                            yield line_record(self._file, place, text)


@dataclass
class _Stream:
    """Numbered rows that can only be read in order. Only those that are chosen are made into records.

    Where there are too many, they form `stretches` of `stretch` rows. Each has higher keys than the one before, and so
    is read only when that one is used up.
    """

    rows: Callable[[], Iterable[tuple[int, Any]]]
    record: Callable[[int, Any], Record]
    purpose: tuple[object, ...]
    first: float
    stretches: int = 1
    stretch: int = 1
    _reach: float = 0
    _ahead: list[tuple[float, Record]] = field(default_factory=list)

    def between(self, low: float, high: float) -> list[Record]:
        if high > self._reach:
            # One pass serves several rounds.
            self._reach = min(1, max(high, self.first * 2**_ROUNDS_AHEAD))
            self._ahead = list(self._keyed(low, self._reach))
        found = [record for key, record in self._ahead if key < high]
        self._ahead = [(key, record) for key, record in self._ahead if key >= high]
        return found

    def _keyed(self, low: float, high: float) -> Iterator[tuple[float, Record]]:
        uniform = generator("rows", *self.purpose).random
        for number, row in self.rows():
            stretch = min(max(0, number - 1) // self.stretch, self.stretches - 1)
            if stretch / self.stretches >= high:
                return
            if low <= (key := (stretch + uniform()) / self.stretches) < high:
                yield key, self.record(number, row)


def _share(least: float) -> float:
    """The smallest of 1, 1/2, 1/4 and so on that is at least `least`, or else 1."""
    share = 1.0
    while share / 2 >= least:
        share /= 2
    return share


def _costs(files: Sequence[DataFile]) -> list[float]:
    """Estimates, which decide how much is read and not which records are likely.

    The largest files are tried, and each of the others is taken to be like the largest of its kind.
    """
    sizes = [file.path.stat().st_size for file in files]
    kinds = [(file.kind, file.path.suffix.lower().rstrip("0123456789")) for file in files]
    by_size = sorted(range(len(files)), key=sizes.__getitem__)
    largest = {kinds[at]: at for at in by_size}
    rates = {at: _cost_of_a_byte(files[at], sizes[at]) for at in sorted({*by_size[-_TRIAL_FILES:], *largest.values()})}
    return [size * rates.get(at, rates[largest[kinds[at]]]) for at, size in enumerate(sizes)]


def _cost_of_a_byte(file: DataFile, size: int) -> float:
    path = file.path
    if not size:
        return 1
    if file.kind == COLUMNAR and not is_compressed(path):
        return max(1, sum(map(_group_cost, row_groups(path))) / size)
    content, lines = content_of_start(path, _TRIAL_BYTES)
    return max(1, (content + RECORD_COST * lines) / min(size, _TRIAL_BYTES))


def _group_cost(group: RowGroup) -> int:
    return group.size + RECORD_COST * group.rows
