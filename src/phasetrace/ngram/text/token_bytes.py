"""The bytes that each token of a vocabulary stands for, and lookups of tokens by those bytes."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phasetrace.errors import InputError
from phasetrace.ngram.index_tokenizer import IndexTokenizer

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level BPE writes a byte as itself where that is a visible character, and numbers the others from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_FROM_BYTE_LEVEL = {256 + index: byte for index, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))}


class SortedPieces:
    """Byte strings in order, each with its token, so that those with a common beginning lie together."""

    def __init__(self, pieces: Iterable[tuple[bytes, int]]) -> None:
        pairs = sorted(pieces)
        self.texts, self.tokens = [text for text, _ in pairs], [token for _, token in pairs]

    def starting_with(self, prefix: bytes) -> range:
        """Return the positions of the strings that start with `prefix`. Those that equal it come first."""
        # No UTF-8 text holds the byte 0xFF twice in a row.
        return range(bisect_left(self.texts, prefix), bisect_left(self.texts, prefix + b"\xff\xff"))


class TokenBytes:
    """What each token adds to a text, as UTF-8 that may begin or end inside a character.

    Attributes:
        pieces: The bytes of each token, by its id.
        added_space: The space that the tokenizer puts before every text, if it does.
    """

    def __init__(self, tokenizer: IndexTokenizer) -> None:
        self._tokenizer, self._endings = tokenizer, dict[int, SortedPieces]()
        pipeline = json.loads(tokenizer.pipeline())
        vocabulary, added = tokenizer.vocabulary, tokenizer.added_tokens
        self.pieces = [b""] * tokenizer.vocab_size
        if _has_step(pipeline.get("pre_tokenizer"), "ByteLevel") or _has_step(pipeline.get("decoder"), "ByteLevel"):
            for text, token in vocabulary:
                spelt = text.translate(_FROM_BYTE_LEVEL)
                self.pieces[token] = text.encode() if token in added else spelt.encode("latin-1", "replace")
        else:
            self._decode_each()
        self.added_space = ""
        with suppress(InputError, StopIteration):
            word = next(piece.strip() for piece in self.pieces if piece.strip().isalnum())
            self.added_space = " " if self.text(tokenizer([word.decode()])[0]).startswith(" ") else ""
        model = pipeline.get("model", {})
        self._unknown = dict(vocabulary).get(model.get("unk_token"), model.get("unk_id"))

    def text(self, ids: Iterable[int]) -> str:
        """Return the text of some tokens. A character that is cut at either end is left out."""
        return b"".join(map(self.pieces.__getitem__, ids)).decode(errors="ignore")

    def as_indexed(self, text: str) -> str:
        """Return a text as the index would hold it, since a tokenizer may change case or accents."""
        (ids,) = self._tokenizer.encode_queries([text])
        if self._unknown in ids and self.text([self._unknown]).strip() not in text:
            raise InputError(f"The index's tokenizer has no token for a part of {text!r:.60}, so it cannot find that.")
        return self.text(ids)

    @cached_property
    def is_blank(self) -> NDArray[np.bool_]:
        """Whether each token is white space alone."""
        return np.array([not piece.strip() for piece in self.pieces])

    @cached_property
    def whole_tokens(self) -> SortedPieces:
        """Every token that has any bytes."""
        return SortedPieces((piece, token) for token, piece in enumerate(self.pieces) if piece)

    def endings_from(self, byte: int) -> SortedPieces:
        """Return every ending of a token that starts with this byte, which is where a phrase may begin."""
        if byte not in self._endings:
            holding = ((piece, token) for token, piece in enumerate(self.pieces) if byte in piece)
            self._endings[byte] = SortedPieces(
                (piece[start:], token)
                for piece, token in holding
                for start in range(len(piece))
                if piece[start] == byte
            )
        return self._endings[byte]

    def _decode_each(self) -> None:
        """Decode each token after a word, since a decoder drops the space with which a whole text starts."""
        vocabulary, added = self._tokenizer.vocabulary, self._tokenizer.added_tokens
        ordinary = [(text, token) for text, token in vocabulary if token not in added]
        word = next((token for text, token in ordinary if text.isalnum()), ordinary[0][1])
        skipped = len(self._tokenizer.decode([word]))
        for text, token in vocabulary:
            if byte := _BYTE_FALLBACK.fullmatch(text):
                self.pieces[token] = bytes.fromhex(byte[1])
            else:
                self.pieces[token] = self._tokenizer.decode([word, token])[skipped:].encode()


def _has_step(step: Any, kind: str) -> bool:
    """Return whether a part of a tokenizer.json is of this type, or is a sequence that holds one."""
    inner = (step or {}).get("pretokenizers") or (step or {}).get("decoders") or []
    return bool(step) and (step.get("type") == kind or any(_has_step(part, kind) for part in inner))
