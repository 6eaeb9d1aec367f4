"""Tokenizing each distinct word once, for the tokenizers whose tokens that is known not to change.

The byte-level pre-tokenizers below never look back. They always end a piece between a visible ASCII character and a
space, and between an ASCII letter and any other ASCII character but a letter or an apostrophe. So the stretches between
such places, here called words, encode independently.
"""

import json
import re
from collections.abc import Sequence
from itertools import chain, pairwise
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
_WORDS_PER_TEXT = 256
# The pattern of Llama 3 and OLMo 2, and Qwen's, which takes digits one at a time.
SPLIT_PATTERNS = tuple(
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in ("{1,3}", "")
)
# Finding the words takes one core, so on many the tokenizer's own threads are faster.
_MAX_CORES = 16
_MAX_CACHED_WORDS = 400_000
_MAX_WORD_LENGTH = 40
_CHECKED_CHARACTERS = 2000


class WordCache:
    """Turns texts into the bytes of their tokens, `width` bytes to a token, and caches each word's where that is safe.

    The start of each batch is also tokenized the plain way. At any difference the cache stops being `active`.
    """

    def __init__(self, encoder: IndexTokenizer, width: int) -> None:
        self._encoder, self.width, self._dtype = encoder, width, file_format.token_type(width)
        self._cache: dict[str, bytes] = {}
        pipeline = json.loads(encoder.pipeline()) if cores() <= _MAX_CORES else {}
        self.active = _splits_at_words(pipeline)
        if self.active:
            # An added token is found before anything is split, so a text that has one is encoded whole.
            added = [token["content"] for token in pipeline["added_tokens"] if _may_span_words(token)]
            self._added = re.compile("|".join(map(re.escape, [_DIVIDER, *added])))
            backend = Tokenizer.from_str(encoder.pipeline())
            backend.add_special_tokens([_DIVIDER])
            self._word_encoder = IndexTokenizer(encoder.name, backend)
            self._divider_id = backend.token_to_id(_DIVIDER) or 0
            self.active = self._divider_id >= encoder.vocab_size

    def __call__(self, texts: Sequence[str]) -> list[bytes]:
        """Return the bytes of each text's tokens."""
        if self.active:
            trial = texts[0][:_CHECKED_CHARACTERS]
            *encoded, trial_tokens = self._encode_with_cache([*texts, trial])
            self.active = [trial_tokens] == self._encode_whole([trial])
        return encoded if self.active else self._encode_whole(texts)

    def _encode_whole(self, texts: Sequence[str]) -> list[bytes]:
        return [np.array(ids, self._dtype).tobytes() for ids in self._encoder(texts)]

    def _encode_with_cache(self, texts: Sequence[str]) -> list[bytes]:
        """Encode word by word. Arrow finds the distinct words and joins their tokens, so Python sees no repeat."""
        whole = {index: text for index, text in enumerate(texts) if self._added.search(text)}
        words, edges = _split_words(["" if index in whole else text for index, text in enumerate(texts)])
        coded = words.dictionary_encode()
        distinct_tokens = pyarrow.array(self._look_up(coded.dictionary.to_pylist()), pyarrow.large_binary())
        _, offsets, content = distinct_tokens.take(coded.indices).buffers()
        ends = np.frombuffer(offsets, np.int64)[edges].tolist()
        encoded = [content[start:end].to_pybytes() for start, end in pairwise(ends)]
        for index, tokens in zip(whole, self._encode_whole(list(whole.values())), strict=True):
            encoded[index] = tokens
        return encoded

    def _look_up(self, words: list[str]) -> list[bytes]:
        """Return each word's tokens from the cache, and encode those that it lacks."""
        if len(self._cache) > _MAX_CACHED_WORDS:
            self._cache.clear()
        encoded: list[Any] = list(map(self._cache.get, words))
        missing = [index for index, tokens in enumerate(encoded) if tokens is None]
        for index, tokens in zip(missing, self._encode_words([words[index] for index in missing]), strict=True):
            encoded[index] = tokens
            if len(words[index]) <= _MAX_WORD_LENGTH:
                self._cache[words[index]] = tokens
        return encoded

    def _encode_words(self, words: list[str]) -> list[bytes]:
        """Encode each word by itself, by joining many with the divider and cutting their tokens apart again."""
        starts = range(0, len(words), _WORDS_PER_TEXT)
        texts = [_DIVIDER.join([*words[start : start + _WORDS_PER_TEXT], ""]) for start in starts]
        ids = np.fromiter(chain.from_iterable(self._word_encoder(texts)), np.uint32)
        content, ends = ids.astype(self._dtype).tobytes(), np.flatnonzero(ids == self._divider_id) * self.width
        return [content[last + self.width : end] for last, end in pairwise([-self.width, *ends.tolist()])]


def _split_words(texts: Sequence[str]) -> tuple[Any, Any]:
    """Return the words of all texts as one Arrow array, and the indices in it at which the texts start and end."""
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
    """Whether an added token may reach over the end of a word, or depends on the text beside it."""
    return bool(_MAY_END_A_WORD.search(added["content"]) or added["lstrip"] or added["rstrip"] or added["single_word"])


def _splits_at_words(pipeline: dict[str, Any]) -> bool:
    """Whether the content of a tokenizer.json shows a tokenizer whose words encode independently."""
    first, normalizer = pipeline.get("pre_tokenizer") or {}, pipeline.get("normalizer") or {}
    *steps, last = first.get("pretokenizers") or [first]
    if any(step.get("type") not in (None, "NFC") for step in normalizer.get("normalizers", [normalizer])):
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
