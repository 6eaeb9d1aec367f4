"""Binary search in the shards' suffix arrays, compiled by numba and run without the GIL.

`shards` has a row for each shard: the addresses of its tokens and of its suffix array, the size of its tokens in bytes,
and the size of a pointer. `width` is the size of a token. A key is a token's bytes read from first to last, so that
keys are ordered as the suffix array is. A rank is a position in a suffix array, and a span is the range of ranks whose
suffixes begin with some n-gram.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic
from numpy.typing import NDArray

Ints = NDArray[np.int64]

# The key beyond the end of a shard's tokens.
END = -1
_TEXT, _TABLE, _SIZE, _POINTER = range(4)


def _compile(function: Callable[..., Any]) -> Any:
    # Without reference counts, which threads would fight over. So these functions allocate nothing.
    options = {"nogil": True, "_nrt": False, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:
        # There is no folder in which compiled code may be kept.
        return numba.njit(**options)(function)


def _load_byte(_: Any, address: Any) -> Any:
    """Generate the machine code that reads the byte at an address."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], context.get_value_type(numba.uint8).as_pointer())
        return builder.zext(builder.load(pointer), context.get_value_type(numba.int64))

    return numba.int64(numba.int64), emit


_byte_at = intrinsic(_load_byte)


@_compile
def _suffix_at(shard: Ints, rank: int) -> int:
    """Return the byte offset at which the suffix of this rank starts."""
    entry, offset = shard[_TABLE] + rank * shard[_POINTER], 0
    for index in range(shard[_POINTER]):
        offset |= _byte_at(entry + index) << (8 * index)
    return offset


@_compile
def _key_at(shard: Ints, width: int, offset: int) -> int:
    """Return the key at a byte offset, or `END`. Whatever a damaged table holds, nothing outside the text is read."""
    if offset < 0 or offset + width > shard[_SIZE]:
        return END
    key = 0
    for index in range(width):
        key = key << 8 | _byte_at(shard[_TEXT] + offset + index)
    return key


@_compile
def _compare(shard: Ints, width: int, rank: int, keys: Ints, known: int) -> tuple[int, int]:
    """Compare the suffix of this rank with `keys`, of which the first `known` are known to match.

    Returns -1 or 1 for its order, or 0 if it begins with them; and how many of them it has in common.
    """
    offset = _suffix_at(shard, rank)
    for depth in range(known, len(keys)):
        key = _key_at(shard, width, offset + depth * width)
        if key != keys[depth]:
            return (-1 if key < keys[depth] else 1), depth
    return 0, len(keys)


@_compile
def _any_match(shard: Ints, width: int, keys: Ints, known: int, low: int, high: int) -> tuple[int, int, int]:
    """Search the ranks from `low` to `high` for any suffix that begins with `keys`. All share the first `known`.

    Returns the narrowed lower bound, the rank or -1, and the narrowed upper bound.
    """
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


@_compile
def _first_rank(shard: Ints, width: int, keys: Ints, known: int, low: int, high: int, sign: int) -> int:
    """Return the first rank from `low` to `high` for which `_compare` gives at least `sign`, or else `high`."""
    while low < high:
        middle = (low + high) >> 1
        if _compare(shard, width, middle, keys, known)[0] < sign:
            low = middle + 1
        else:
            high = middle
    return low


@_compile
def _find_span(shard: Ints, width: int, keys: Ints, known: int, low: int, high: int) -> tuple[int, int]:
    """Return the span of the suffixes that begin with `keys`, among the ranks from `low` to `high`."""
    low, rank, high = _any_match(shard, width, keys, known, low, high)
    if rank < 0:
        return 0, 0
    first = _first_rank(shard, width, keys, known, low, rank, 0)
    return first, _first_rank(shard, width, keys, known, rank + 1, high, 1)


@_compile
def _count_in_shards(shards: Ints, width: int, keys: Ints, spans: Ints) -> int:
    """Return the count of an n-gram over all shards, and leave its span in each shard in `spans`."""
    count = 0
    for index in range(len(shards)):
        spans[index, 0], spans[index, 1] = _find_span(shards[index], width, keys, 0, 0, shards[index, _SIZE] // width)
        count += spans[index, 1] - spans[index, 0]
    return count


@_compile
def _longest_suffix(shards: Ints, width: int, keys: Ints) -> int:
    """Return the length of the longest suffix of `keys` that occurs in any shard.

    Each shard is only asked whether it can do better than those before it.
    """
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


@_compile
def match_each(shards: Ints, width: int, keys: Ints, bounds: Ints, max_suffix: int, spans: Ints, rows: Ints) -> None:
    """Fill `rows` with the longest known suffix before each token: its length, its count, and its count with the token.

    A suffix has at most `max_suffix` tokens. Each row of `bounds` has where, in `keys`, a context starts, its
    continuation starts, and that ends; and then the first of its `rows`. `spans` is scratch space.
    """
    for start, first, end, first_row in bounds:
        length, count, is_matched = min(first - start, max_suffix), 0, False
        for position in range(first, end):
            if not is_matched:
                length, count = match_context(shards, width, keys[position - length : position], spans)
            longer, extended = keys[position - length : position + 1], 0
            for index in range(len(shards)):
                span = spans[index]
                span[0], span[1] = _find_span(shards[index], width, longer, length, span[0], span[1])
                extended += span[1] - span[0]
            row = rows[first_row + position - first]
            row[0], row[1], row[2] = length, count, extended
            # A suffix that goes on with this token is the next token's longest. Otherwise that one is no longer.
            is_matched = extended > 0 and length < max_suffix
            length, count = length + is_matched, extended


@_compile
def match_context(shards: Ints, width: int, keys: Ints, spans: Ints) -> tuple[int, int]:
    """Return the length and the count of the longest suffix of `keys` that occurs, and leave its spans in `spans`."""
    length = _longest_suffix(shards, width, keys)
    return length, _count_in_shards(shards, width, keys[len(keys) - length :], spans)


@_compile
def tally_next(shards: Ints, width: int, depth: int, spans: Ints, rows: Ints) -> int:
    """Fill `rows` with each key that follows a suffix of `depth` tokens, and its count. Returns the rows filled.

    The suffix's `spans` are used up as it goes, so another call goes on where this one ran out of rows.
    """
    filled = 0
    for index in range(len(shards)):
        shard, low, end = shards[index], spans[index, 0], spans[index, 1]
        while low < end and filled < len(rows):
            key = _key_at(shard, width, _suffix_at(shard, low) + depth * width)
            last, high, step = low + 1, end, 1
            while last < high:
                middle = min(last + step, high) - 1 if step else (last + high) >> 1
                if _key_at(shard, width, _suffix_at(shard, middle) + depth * width) == key:
                    last, step = middle + 1, step * 2
                else:
                    high, step = middle, 0
            rows[filled, 0], rows[filled, 1] = key, last - low
            low, filled = last, filled + 1
        spans[index, 0] = low
    return filled


@_compile
def span_each(shards: Ints, width: int, keys: Ints, bounds: Ints, spans: Ints) -> None:
    """Fill `spans`, of shape (n-grams, shards, 2). Each row of `bounds` has an n-gram's start and end in `keys`."""
    for index in range(len(bounds)):
        _count_in_shards(shards, width, keys[bounds[index, 0] : bounds[index, 1]], spans[index])


@_compile
def count_words_near(
    tokens: NDArray[Any],
    is_blank: NDArray[np.bool_],
    places: Ints,
    reach: Ints,
    words: Ints,
    edges: Ints,
    seen: Ints,
    rows: Ints,
) -> None:
    """Fill `rows` with how many of a text's words occur around each place, and the start and end of that passage.

    Each row of `places` has a position in `tokens` and a text's number. The passage extends the text's `reach` each
    way, blank tokens aside, within one document. The text's rows of `words`, between its `edges`, list the
    tokens that stand for each word. `seen` is scratch space with an entry for each token, and starts out negative.
    """
    for index in range(len(places)):
        position, text = places[index, 0], places[index, 1]
        start = end = position
        before = after = reach[text]
        # A separator's id lies beyond the vocabulary.
        while before and start and tokens[start - 1] < len(seen):
            start -= 1
            seen[tokens[start]], before = index, before - 1 + is_blank[tokens[start]]
        while after and end < len(tokens) and tokens[end] < len(seen):
            seen[tokens[end]], after = index, after - 1 + is_blank[tokens[end]]
            end += 1
        count = 0
        for word in range(edges[text], edges[text + 1]):
            is_seen = False
            for token in words[word]:
                is_seen |= seen[token] == index
            count += is_seen
        rows[index, 0], rows[index, 1], rows[index, 2] = count, start, end
