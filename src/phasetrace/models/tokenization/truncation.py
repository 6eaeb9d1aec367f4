"""Cut texts at a number of tokens without splitting a character.

Byte-level tokenizers spend several tokens on a rare character. A model that has read only some of them is in a state
unlike any other, and one such text can move RankMe by a fifth.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

from phasetrace.models.tokenization import tokens

# A character of UTF-8 has at most four bytes, so this many tokens on each side of a cut hold all of it.
_WINDOW = 8


class TruncatedIds(list[int]):
    """A text's token ids. `ends` maps each token limit that was asked for to the number of ids kept under it."""

    def __init__(self, ids: Sequence[int], ends: dict[int, int]) -> None:
        super().__init__(ids)
        self.ends = ends


def encode_truncated(
    tokenizer: Any, texts: Sequence[str], limit: int, shorter_limits: Sequence[int] = ()
) -> list[list[int]]:
    """Return each text's ids up to the last whole character within `limit` tokens, after the BOS if there is one.

    A first character that alone needs more tokens is kept whole. The cuts for `shorter_limits` are found as well, and
    `length_under` returns them.
    """
    encoded: list[list[int]] = []
    for start in range(0, len(texts), tokens.TEXTS_PER_BATCH):
        batch = tokens.tokenize(tokenizer, list(texts[start : start + tokens.TEXTS_PER_BATCH]))
        encodings = batch.encodings or [None] * len(batch["input_ids"])
        prefixed = tokens.add_prefix(tokenizer, batch["input_ids"])
        for ids, whole, encoding in zip(batch["input_ids"], prefixed, encodings, strict=True):
            added = len(whole) - len(ids)
            ends = {cut: added + _find_cut(tokenizer, ids, encoding, cut - added) for cut in (*shorter_limits, limit)}
            encoded.append(TruncatedIds(whole[: ends[limit]], ends))
    return encoded


def length_under(ids: list[int], limit: int | None) -> int:
    """Return how many of a text's ids to read under a token limit, or all of them if the limit is None."""
    if limit is None:
        return len(ids)
    return ids.ends[limit] if isinstance(ids, TruncatedIds) else min(len(ids), limit)


def _find_cut(tokenizer: Any, ids: list[int], encoding: Any, limit: int) -> int:
    """Return the last character boundary within `limit` tokens, or else the first one beyond it."""
    if not 0 < limit < len(ids):
        return min(limit, len(ids))
    candidates = chain(range(limit, 0, -1), range(limit + 1, len(ids)))
    return next((end for end in candidates if _is_character_boundary(tokenizer, ids, encoding, end)), len(ids))


def _is_character_boundary(tokenizer: Any, ids: list[int], encoding: Any, end: int) -> bool:
    if encoding is not None:
        # The tokens of one character all point at that character.
        return bool(encoding.token_to_chars(end - 1)[1] <= encoding.token_to_chars(end)[0])
    # A tokenizer written in Python gives no offsets, but the halves of a character do not decode to that character.
    before, after = ids[max(0, end - _WINDOW) : end], ids[end : end + _WINDOW]
    apart, together = tokenizer.decode(before) + tokenizer.decode(after), tokenizer.decode(before + after)
    return [char for char in apart if not char.isascii()] == [char for char in together if not char.isascii()]
