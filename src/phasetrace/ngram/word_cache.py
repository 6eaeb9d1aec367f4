"""Tokenizing each distinct word once, for the tokenizers whose tokens that is known not to change.

The byte-level pre-tokenizers below never look back. They always end a piece between a visible ASCII character and a
space, and between an ASCII letter and any other ASCII character but a letter or an apostrophe. So the stretches between
such places, here called words, encode independently.
"""

import json
import re
from collections.abc import Sequence
from itertools import chain, compress, pairwise
from typing import Any

import numpy as np
import pyarrow
from tokenizers import Tokenizer

from phasetrace.machine import cores
from phasetrace.ngram import file_format
from phasetrace.ngram.index_tokenizer import IndexTokenizer

_MAY_END_A_WORD = re.compile("[A-Za-z]|[!-~] ")
# Not a character. As an added token it keeps new words apart, which is faster than encoding each as a text.
_DIVIDER = "\U0010fffe"
_WORDS_A_TEXT = 256
# The pattern of Llama 3 and OLMo 2, and Qwen's, which takes digits one at a time.
SPLIT_PATTERNS = tuple(
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in ("{1,3}", "")
)
# Finding the words takes one core, so on many the tokenizer's own threads are faster.
_MOST_CORES = 16
_MOST_KEPT = 400_000
_LONGEST_KEPT = 40
_CHECKED_CHARACTERS = 2000


class WordCache:
    """Texts to their tokens' bytes. With a tokenizer that is not known to allow it, nothing is cached."""

    def __init__(self, encoder: IndexTokenizer, width: int) -> None:
        self._encoder, self.width, self._type = encoder, width, file_format.token_type(width)
        self._known: dict[str, bytes] = {}
        pipeline = json.loads(encoder.pipeline()) if cores() <= _MOST_CORES else {}
        self.active = _splits_at_words(pipeline)
        if self.active:
            # An added token is found before anything is split, so a text that has one is encoded whole.
            added = [one["content"] for one in pipeline["added_tokens"] if _may_span_words(one)]
            self._added = re.compile("|".join(map(re.escape, [_DIVIDER, *added])))
            backend = Tokenizer.from_str(encoder.pipeline())
            backend.add_special_tokens([_DIVIDER])
            self._dividing, self._divider = IndexTokenizer(encoder.name, backend), backend.token_to_id(_DIVIDER) or 0
            self.active = self._divider >= encoder.vocab_size

    def __call__(self, texts: Sequence[str]) -> list[bytes]:
        if not self.active:
            return self._plainly(texts)
        trial = texts[0][:_CHECKED_CHARACTERS]
        every = [*texts, trial]
        is_whole = [bool(self._added.search(text)) for text in every]
        whole = iter(self._plainly(list(compress(every, is_whole))))
        split = self._by_words(["" if skipped else text for text, skipped in zip(every, is_whole, strict=True)])
        *found, tried = [next(whole) if skipped else own for own, skipped in zip(split, is_whole, strict=True)]
        self.active = [tried] == self._plainly([trial])
        return found if self.active else self._plainly(texts)

    def _by_words(self, texts: Sequence[str]) -> list[bytes]:
        """Arrow finds the distinct words and lays their tokens out, so that Python never sees a repeated one."""
        words, edges = _words_of(texts)
        coded = words.dictionary_encode()
        tokens = pyarrow.array(self._looked_up(coded.dictionary.to_pylist()), pyarrow.large_binary()).take(
            coded.indices
        )
        _, offsets, content = tokens.buffers()
        ends = np.frombuffer(offsets, np.int64)[edges].tolist()
        return [content[start:end].to_pybytes() for start, end in pairwise(ends)]

    def _looked_up(self, words: list[str]) -> list[bytes]:
        if len(known := self._known) > _MOST_KEPT:
            known.clear()
        found: list[Any] = list(map(known.get, words))
        new = [at for at, tokens in enumerate(found) if tokens is None]
        for at, tokens in zip(new, self._each_of([words[at] for at in new]), strict=True):
            found[at] = tokens
            if len(words[at]) <= _LONGEST_KEPT:
                known[words[at]] = tokens
        return found

    def _each_of(self, words: list[str]) -> list[bytes]:
        texts = [_DIVIDER.join([*words[at : at + _WORDS_A_TEXT], ""]) for at in range(0, len(words), _WORDS_A_TEXT)]
        ids = np.fromiter(chain.from_iterable(self._dividing(texts)), np.uint32)
        content, ends = ids.astype(self._type).tobytes(), np.flatnonzero(ids == self._divider) * self.width
        return [content[last + self.width : end] for last, end in pairwise([-self.width, *ends.tolist()])]

    def _plainly(self, texts: Sequence[str]) -> list[bytes]:
        return [np.array(ids, self._type).tobytes() for ids in self._encoder(texts)]


def _words_of(texts: Sequence[str]) -> tuple[Any, Any]:
    """All texts' words in a row, and where among them each text starts."""
    encoded = [text.encode() for text in texts]
    content, starts = np.frombuffer(b"".join(encoded), np.uint8), np.cumsum([0, *map(len, encoded)])
    letter, visible = (content | 32) - ord("a") < 26, content - ord("!") <= ord("~") - ord("!")
    ends_letters = ~letter & (content < 128) & (content != ord("'"))
    is_cut = np.zeros(len(content) + 1, bool)
    is_cut[1:-1] = (letter[:-1] & ends_letters[1:]) | (visible[:-1] & (content[1:] == ord(" ")))
    is_cut[starts] = True
    cuts = np.flatnonzero(is_cut).astype(np.int64, copy=False)
    words = pyarrow.LargeStringArray.from_buffers(len(cuts) - 1, pyarrow.py_buffer(cuts), pyarrow.py_buffer(content))
    return words, np.searchsorted(cuts, starts)


def _may_span_words(added: dict[str, Any]) -> bool:
    return bool(_MAY_END_A_WORD.search(added["content"]) or added["lstrip"] or added["rstrip"] or added["single_word"])


def _splits_at_words(pipeline: dict[str, Any]) -> bool:
    first, normalizer = pipeline.get("pre_tokenizer") or {}, pipeline.get("normalizer") or {}
    *steps, last = first.get("pretokenizers") or [first]
    if any(one.get("type") not in (None, "NFC") for one in normalizer.get("normalizers", [normalizer])):
        return False
    if last.get("type") != "ByteLevel" or last["add_prefix_space"]:
        return False
    if last["use_regex"]:
        return all(step["type"] == "Digits" for step in steps)
    keeps_matches = [("Isolated", False), ("Removed", True)]
    return (
        len(steps) == 1
        and steps[0].get("pattern", {}).get("Regex") in SPLIT_PATTERNS
        and (steps[0]["behavior"], steps[0]["invert"]) in keeps_matches
    )
