"""Sample the records of files that are too large to read whole, in a seeded random order.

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

from phasetrace.data.formats.byte_ranges import content_of_start, lines_starting_in
from phasetrace.data.formats.file_kinds import COLUMNAR, DELIMITED
from phasetrace.data.formats.parquet_arrow import RowGroup, row_groups
from phasetrace.data.formats.text_files import checked_text, has_plain_lines, is_compressed, read_lines, reading
from phasetrace.data.records import DataFile, Record, delimited_values, is_line_based, line_record, records_in
from phasetrace.data.seeded_random import in_random_order, seeded_generator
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

_NumberedRows = Callable[[], Iterable[tuple[int, Any]]]


class _Part(Protocol):
    """Some files, a file, or a row group, whose records have keys in [0, 1)."""

    def between(self, low: float, high: float) -> Iterable[Record]:
        """Return the records with keys from `low` up to `high`. Each call starts where the last one ended."""


class LargeSource:
    """Files to sample from. `costs` estimate the work of reading each, and `columns` are those that are wanted."""

    def __init__(self, files: Sequence[DataFile], costs: Sequence[float], columns: Collection[str]) -> None:
        self._files, self._costs, self._columns = files, costs, columns
        self._total = math.fsum(costs)
        self._first = _power_of_two(FIRST_ROUND / self._total)
        self._has_warned = False

    @classmethod
    def of(cls, files: Sequence[DataFile], columns: Collection[str]) -> "LargeSource | None":
        """Return a sampler for the files, or None if they are small enough to read whole."""
        costs = _costs(files)
        return cls(files, costs, columns) if math.fsum(costs) > READ_WHOLE else None

    def in_random_order(self) -> Iterator[Record]:
        """Yield every record once, in a seeded random order, reading only as much as is taken."""
        shares = [self._probability(cost, FILES) for cost in self._costs]
        files = _PartGroup(shares, lambda index: self._open_file(index, shares[index]), ("files",))
        low, high = 0.0, self._first
        while low < 1:
            yield from in_random_order(list(files.between(low, high)), "round", high)
            low, high = high, 2 * high

    def _probability(self, cost: float, wanted: int) -> float:
        """Return the probability that the first round opens a file or row group, if it opens about `wanted`."""
        return _power_of_two(max(cost * wanted / self._total, self._first))

    def _open_file(self, index: int, share: float) -> _Part:
        """Return the cheapest way to sample a file whose keys fill an interval of width `share`."""
        file, cost, first = self._files[index], self._costs[index], self._first / share
        path, kind = file.path, file.kind
        whole = partial(_RowStream, lambda: enumerate(records_in([file], self._columns)), lambda _, row: row, (index,))
        if first == 1:
            return whole(first)
        if kind == COLUMNAR and not is_compressed(path):
            return self._row_groups(index, share)
        if kind == DELIMITED:
            return self._streamed(index, partial(delimited_values, path, self._columns), file.record, first)
        if not is_line_based(file, self._columns):
            chance = min(share, max(self._probability(cost, DOCUMENTS), _power_of_two(MOST_STREAMED / self._total)))
            return _PartGroup([chance / share], lambda _: whole(self._first / chance), ("document", index))
        if has_plain_lines(path):
            return _LineBlocks(file, max(1, int(BLOCK * path.stat().st_size / max(1, cost))), round(1 / first), index)

        def lines() -> Iterator[tuple[int, str]]:
            return ((number, line) for number, line in enumerate(read_lines(path), 1) if not line.isspace() and line)

        return self._streamed(index, lines, partial(line_record, file), first)

    def _streamed(self, index: int, rows: _NumberedRows, record: Callable[[str, Any], Record], first: float) -> _Part:
        """Return a file that can only be read from its start. `record` makes a record from a place and a row."""
        path, stream = (
            self._files[index].path,
            _RowStream(rows, lambda n, row: record(f"line {n}", row), (index,), first),
        )
        stream.segments = self._count_segments(self._costs[index], min(FILES, len(self._files)))
        if stream.segments > 1:
            stream.segment_rows = max(1, content_of_start(path, path.stat().st_size // stream.segments)[1])
            self._warn_of_start(path, stream.segments, "it")
        return stream

    def _row_groups(self, file_index: int, share: float) -> _Part:
        file, groups = self._files[file_index], row_groups(self._files[file_index].path)
        probabilities = [min(share, self._probability(_group_cost(group), ROW_GROUPS)) for group in groups]

        def opened(index: int) -> _Part:
            group = groups[index]

            def record(number: int, place: tuple[Any, int]) -> Record:
                batch, row = place
                return file.record(f"{group.label} {group.rows_before + number}", batch.slice(row, 1).to_pylist()[0])

            def rows() -> Iterator[tuple[int, Any]]:
                return enumerate(((batch, row) for batch in group.batches() for row in range(batch.num_rows)), 1)

            stream = _RowStream(rows, record, (file_index, index), self._first / probabilities[index])
            if group.is_streamed:
                stream.segments = self._count_segments(
                    _group_cost(group), min(ROW_GROUPS, len(self._files) * len(groups))
                )
                stream.segment_rows = max(1, group.rows // stream.segments)
                # The starts of many groups are spread over the whole file.
                if stream.segments > 1 and len(groups) < _FEW_GROUPS:
                    self._warn_of_start(file.path, stream.segments, "each of its row groups")
            return stream

        return _PartGroup([chance / share for chance in probabilities], opened, ("groups", file_index))

    def _count_segments(self, cost: float, parts: int) -> int:
        """Return into how many segments to cut one of `parts` streams, so that all their first fit the budget."""
        return max(1, math.ceil(min(self._total, cost * parts) / MOST_STREAMED))

    def _warn_of_start(self, path: Path, segments: int, what: str) -> None:
        if not self._has_warned:
            also = ", as for other such files" if len(self._files) > 1 else ""
            warn(
                f"{path} is large and can only be read from the start, so the sample comes from the first "
                f"1/{segments:,} of {what}{also}. That is fair unless the rows are sorted. Uncompressed JSON Lines is "
                "sampled throughout."
            )
        self._has_warned = True


class _PartGroup:
    """Parts whose keys each fill one interval, as wide as the part's share. Each is opened only when it is reached."""

    def __init__(self, shares: Sequence[float], opened: Callable[[int], _Part], purpose: tuple[object, ...]) -> None:
        # Steps of the golden ratio from a random start: each is uniform, and those that come first are evenly spread.
        start = seeded_generator(*purpose).random()
        self._starts = [(start + index * _GOLDEN) % 1 // share * share for index, share in enumerate(shares)]
        self._shares, self._open_part = shares, opened
        self._open: dict[int, _Part] = {}

    def between(self, low: float, high: float) -> Iterator[Record]:
        for index, (start, share) in enumerate(zip(self._starts, self._shares, strict=True)):
            if start < high and low < start + share:
                part = self._open.pop(index, None) or self._open_part(index)
                yield from part.between(max(0, (low - start) / share), min(1, (high - start) / share))
                if high < start + share:
                    self._open[index] = part


class _LineBlocks:
    """Plain lines, each with the key of the block that it starts in. The first round reads one block in `period`."""

    def __init__(self, file: DataFile, block: int, period: int, number: int) -> None:
        self._file, self._block, self._period = file, block, period
        self._size, uniform = file.path.stat().st_size, seeded_generator("blocks", number).random
        # An odd stride meets each block of a period once. One stride for all could keep step with the lines' lengths.
        periods = range(0, self._size, block * period)
        self._walks = [(int(uniform() * period), int(uniform() * period) | 1) for _ in periods]

    def between(self, low: float, high: float) -> Iterator[Record]:
        period = self._period
        steps = range(int(low * period), int(high * period))
        with reading(self._file.path), self._file.path.open("rb", buffering=0) as raw:
            for index, (offset, stride) in enumerate(self._walks):
                for block in sorted(index * period + (offset + step * stride) % period for step in steps):
                    if block * self._block >= self._size:
                        break
                    for number, line in lines_starting_in(raw, block * self._block, self._block):
                        place, text = f"byte {number}", line.decode(errors="surrogateescape")
                        if (text := checked_text(self._file.path, place, text)).strip():
                            yield line_record(self._file, place, text)


@dataclass
class _RowStream:
    """Numbered rows that can only be read in order. Only the chosen ones are made into records.

    If there are too many, they are cut into `segments` of `segment_rows`. Each segment has higher keys than the one
    before, and so is read only when that one is used up.
    """

    rows: _NumberedRows
    record: Callable[[int, Any], Record]
    purpose: tuple[object, ...]
    first: float
    segments: int = 1
    segment_rows: int = 1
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
        uniform = seeded_generator("rows", *self.purpose).random
        for number, row in self.rows():
            segment = min(max(0, number - 1) // self.segment_rows, self.segments - 1)
            if segment / self.segments >= high:
                return
            if low <= (key := (segment + uniform()) / self.segments) < high:
                yield key, self.record(number, row)


def _power_of_two(least: float) -> float:
    """Return the smallest of 1, 1/2, 1/4 and so on that is at least `least`, or else 1."""
    share = 1.0
    while share / 2 >= least:
        share /= 2
    return share


def _costs(files: Sequence[DataFile]) -> list[float]:
    """Estimate the cost of reading each file. That decides how much is read, and not which records are likely.

    The largest files are tried, and each of the others is taken to be like the largest of its kind.
    """
    sizes = [file.path.stat().st_size for file in files]
    kinds = [(file.kind, file.path.suffix.lower().rstrip("0123456789")) for file in files]
    by_size = sorted(range(len(files)), key=sizes.__getitem__)
    largest = {kinds[i]: i for i in by_size}
    rates = {i: _cost_of_a_byte(files[i], sizes[i]) for i in sorted({*by_size[-_TRIAL_FILES:], *largest.values()})}
    return [size * rates.get(i, rates[largest[kinds[i]]]) for i, size in enumerate(sizes)]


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
