"""Cutting texts at a number of tokens without splitting a character.

Byte-level tokenizers spend several tokens on a rare character. A model that has read only some of them is in a state
unlike any other, and one such text can move RankMe by a fifth.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from phasetrace.models.tokenization import tokens

_TEXTS_AT_ONCE = 256
# A character of UTF-8 has at most four bytes, so this many tokens on each side of a cut hold all of it.
_WINDOW = 8


class TruncatedIds(list[int]):
    """A text's token ids. `ends` maps each shorter limit that was asked for to the number of tokens that it keeps."""

    def __init__(self, ids: Sequence[int], ends: dict[int, int]) -> None:
        super().__init__(ids)
        self.ends = ends


def truncated(tokenizer: Any, texts: Sequence[str], limit: int, shorter_limits: Sequence[int] = ()) -> list[list[int]]:
    """Each text's ids, with a BOS where the tokenizer adds one, up to the last whole character within `limit` tokens.

    A first character that alone needs more tokens than that is kept whole.
    """
    found: list[list[int]] = []
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        batch = tokens.tokenized(tokenizer, list(texts[start : start + _TEXTS_AT_ONCE]))
        encodings = batch.encodings or [None] * len(batch["input_ids"])
        marked = tokens.prefixed(tokenizer, batch["input_ids"])
        for ids, whole, encoding in zip(batch["input_ids"], marked, encodings, strict=True):
            added = len(whole) - len(ids)
            ends = {cut: added + _end(tokenizer, ids, encoding, cut - added) for cut in (*shorter_limits, limit)}
            found.append(TruncatedIds(whole[: ends[limit]], ends))
    return found


def end_of(ids: list[int], limit: int | None) -> int:
    """How many of these ids to read under a shorter `limit`."""
    if limit is None:
        return len(ids)
    return ids.ends[limit] if isinstance(ids, TruncatedIds) else min(len(ids), limit)


def _end(tokenizer: Any, ids: list[int], encoding: Any, limit: int) -> int:
    if not 0 < limit < len(ids):
        return min(limit, len(ids))
    return next((end for end in _nearest_first(limit, len(ids)) if _is_whole(tokenizer, ids, encoding, end)), len(ids))


def _nearest_first(limit: int, length: int) -> Iterator[int]:
    yield from range(limit, 0, -1)
    yield from range(limit + 1, length)


def _is_whole(tokenizer: Any, ids: list[int], encoding: Any, end: int) -> bool:
    if encoding is not None:
        # The tokens of one character all point at that character.
        return bool(encoding.token_to_chars(end - 1)[1] <= encoding.token_to_chars(end)[0])
    # A tokenizer written in Python gives no offsets, but the halves of a character do not decode to that character.
    before, after = ids[max(0, end - _WINDOW) : end], ids[end : end + _WINDOW]
    apart, together = tokenizer.decode(before) + tokenizer.decode(after), tokenizer.decode(before + after)
    return [sign for sign in apart if not sign.isascii()] == [sign for sign in together if not sign.isascii()]
