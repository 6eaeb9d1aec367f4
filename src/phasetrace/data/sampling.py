"""Seeded samples of rows that are in memory. A smaller sample is the start of a larger one."""

import random
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

from phasetrace.data.seeding import seed_of

T = TypeVar("T")

_LONG = 100_000


def generator(*purpose: object) -> random.Random:
    """Use only its `random()`: that is the one stream which Python promises to keep across its versions."""
    return random.Random(seed_of("sample", *purpose))


def random_order(count: int, *purpose: object) -> Iterator[int]:
    """A Fisher-Yates shuffle of `range(count)`, whose cost grows only with the number of places taken."""
    uniform = generator(*purpose).random
    moved: dict[int, int] = {}
    for at in range(count):
        other = at + int(uniform() * (count - at))
        yield moved.get(other, other)
        moved[other] = moved.pop(at, at)


def in_random_order(items: Sequence[T], *purpose: object) -> Iterator[T]:
    return (items[at] for at in random_order(len(items), *purpose))


def sample_of(items: Sequence[T], limit: int | None) -> list[T]:
    """All the items in their own order if they fit the limit, and otherwise a sample in random order."""
    return list(items if limit is None or len(items) <= limit else islice(in_random_order(items), limit))


def is_long(rows: Any) -> bool:
    """Whether to pick rows by their number and leave the rest unread, as for a data set that is mapped from disk."""
    # A pandas Series has a length too, but goes by its labels.
    return (isinstance(rows, Sequence) or hasattr(rows, "iter")) and hasattr(rows, "__len__") and len(rows) > _LONG


def rows_in_random_order(rows: Any) -> Iterator[tuple[int, Any]]:
    """Each row with its number, counted from 1."""
    return ((at + 1, rows[at]) for at in random_order(len(rows)))
