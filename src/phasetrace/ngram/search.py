"""Binary search over the shards' suffix arrays, compiled, and free of Python's lock.

`shards` has a row for each shard: the addresses of its text and its table, the text's size in bytes, and the size of a
pointer. A key is a token's bytes read from first to last, so that keys are ordered as the table is. A shard's span is
the stretch of its table whose suffixes begin with some n-gram.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic
from numpy.typing import NDArray

Ints = NDArray[np.int64]

END = -1
_TEXT, _TABLE, _SIZE, _POINTER = range(4)


def _compiled(function: Callable[..., Any]) -> Any:
    # Without reference counts, which threads would fight over. So these functions allocate nothing.
    options = {"nogil": True, "_nrt": False, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:
        # There is no folder in which compiled code may be kept.
        return numba.njit(**options)(function)


def _load_byte(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], context.get_value_type(numba.uint8).as_pointer())
        return builder.zext(builder.load(pointer), context.get_value_type(numba.int64))

    return numba.int64(numba.int64), emit


_byte_at = intrinsic(_load_byte)


@_compiled
def _suffix_at(shard: Ints, rank: int) -> int:
    entry, offset = shard[_TABLE] + rank * shard[_POINTER], 0
    for at in range(shard[_POINTER]):
        offset |= _byte_at(entry + at) << (8 * at)
    return offset


@_compiled
def _key_at(shard: Ints, width: int, offset: int) -> int:
    """Whatever a damaged table holds, nothing outside the text is read."""
    if offset < 0 or offset + width > shard[_SIZE]:
        return END
    key = 0
    for at in range(width):
        key = key << 8 | _byte_at(shard[_TEXT] + offset + at)
    return key


@_compiled
def _compare(shard: Ints, width: int, rank: int, keys: Ints, known: int) -> tuple[int, int]:
    """The sign of a suffix against `keys`, 0 if it begins with them, and how many of them it has in common."""
    offset = _suffix_at(shard, rank)
    for depth in range(known, len(keys)):
        key = _key_at(shard, width, offset + depth * width)
        if key != keys[depth]:
            return (-1 if key < keys[depth] else 1), depth
    return 0, len(keys)


@_compiled
def _any_match(shard: Ints, width: int, keys: Ints, known: int, low: int, high: int) -> tuple[int, int, int]:
    """A rank that matches, or -1, between narrower bounds. All in the span are `known` to share that many keys."""
    below = above = known
    while low < high:
        middle = (low + high) >> 1
        sign, common = _compare(shard, width, middle, keys, min(below, above))
        if sign == 0:
            return low, middle, high
        if sign < 0:
            low, below = middle + 1, common
        else:
            high, above = middle, common
    return low, -1, high


@_compiled
def _span(shard: Ints, width: int, keys: Ints, known: int, low: int, high: int) -> tuple[int, int]:
    low, found, high = _any_match(shard, width, keys, known, low, high)
    if found < 0:
        return 0, 0
    first, last = found, found + 1
    while low < first:
        middle = (low + first) >> 1
        if _compare(shard, width, middle, keys, known)[0] == 0:
            first = middle
        else:
            low = middle + 1
    while last < high:
        middle = (last + high) >> 1
        if _compare(shard, width, middle, keys, known)[0] == 0:
            last = middle + 1
        else:
            high = middle
    return first, last


@_compiled
def _find(shards: Ints, width: int, keys: Ints, spans: Ints) -> int:
    count = 0
    for at in range(len(shards)):
        spans[at, 0], spans[at, 1] = _span(shards[at], width, keys, 0, 0, shards[at, _SIZE] // width)
        count += spans[at, 1] - spans[at, 0]
    return count


@_compiled
def _longest_suffix(shards: Ints, width: int, keys: Ints) -> int:
    """Each shard is only asked whether it can do better than those before it."""
    best = 0
    for shard in shards:
        limit, step = len(keys), 1
        while best < limit:
            # Most matches are short, so lengths double until one fails, and only then are halved.
            length = min(best + step, limit) if step else (best + limit + 1) >> 1
            if _any_match(shard, width, keys[len(keys) - length :], 0, 0, shard[_SIZE] // width)[1] >= 0:
                best, step = length, step * 2
            else:
                limit, step = length - 1, 0
    return best


@_compiled
def count_each(shards: Ints, width: int, keys: Ints, bounds: Ints, spans: Ints, counts: Ints) -> None:
    """Each row of `bounds` has an n-gram's start and end in `keys`. `spans` is room to work in."""
    for at in range(len(bounds)):
        counts[at] = _find(shards, width, keys[bounds[at, 0] : bounds[at, 1]], spans)


@_compiled
def match_each(shards: Ints, width: int, keys: Ints, bounds: Ints, most: int, spans: Ints, found: Ints) -> None:
    """For each token, its context's longest suffix of up to `most`: the length, the count, and the count with it.

    Each row of `bounds` has where, in `keys`, a context starts, its continuation starts, and that ends; and where its
    rows of `found` start.
    """
    for start, first, end, place in bounds:
        length, count, is_matched = min(first - start, most), 0, False
        for at in range(first, end):
            if not is_matched:
                length = _longest_suffix(shards, width, keys[at - length : at])
                count = _find(shards, width, keys[at - length : at], spans)
            longer, extended = keys[at - length : at + 1], 0
            for one in range(len(shards)):
                spans[one, 0], spans[one, 1] = _span(shards[one], width, longer, length, spans[one, 0], spans[one, 1])
                extended += spans[one, 1] - spans[one, 0]
            row = found[place + at - first]
            row[0], row[1], row[2] = length, count, extended
            # A suffix that goes on with this token is the next token's longest. Otherwise that one is no longer.
            is_matched = extended > 0 and length < most
            length, count = length + is_matched, extended


@_compiled
def match_context(shards: Ints, width: int, keys: Ints, spans: Ints) -> tuple[int, int]:
    """The length and the count of the longest suffix, whose spans are left in `spans`."""
    length = _longest_suffix(shards, width, keys)
    return length, _find(shards, width, keys[len(keys) - length :], spans)


@_compiled
def tally_next(shards: Ints, width: int, depth: int, spans: Ints, found: Ints) -> int:
    """Fill `found` with the keys that follow, and their counts, using the spans up. Returns the rows filled."""
    filled = 0
    for one in range(len(shards)):
        shard, low, end = shards[one], spans[one, 0], spans[one, 1]
        while low < end and filled < len(found):
            key = _key_at(shard, width, _suffix_at(shard, low) + depth * width)
            last, high, step = low + 1, end, 1
            while last < high:
                middle = min(last + step, high) - 1 if step else (last + high) >> 1
                if _key_at(shard, width, _suffix_at(shard, middle) + depth * width) == key:
                    last, step = middle + 1, step * 2
                else:
                    high, step = middle, 0
            found[filled, 0], found[filled, 1] = key, last - low
            low, filled = last, filled + 1
        spans[one, 0] = low
    return filled
