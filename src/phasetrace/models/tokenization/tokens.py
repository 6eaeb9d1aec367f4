"""Encode texts as token ids, and find a model's special ids."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

from phasetrace.errors import InputError
from phasetrace.models.tokenization.chat_template import turn_ends

TEXTS_PER_BATCH = 256
# Texts to put before another text. At least one of them is unlikely to merge with that text's first token.
_ANCHORS = ("\n", "0", "☺", "a")


@dataclass(frozen=True, slots=True)
class Tokens:
    """A sequence of token ids, with the positions whose log-probabilities count. Every objective trains on these.

    Attributes:
        ids: The token ids.
        scored: Positions in `ids`, in rising order. It never holds 0, since nothing predicts the first token.
    """

    ids: list[int]
    scored: Sequence[int]

    @property
    def inputs(self) -> list[int]:
        """The ids that the model must read. The last scored token is only a target."""
        return self.ids[: self.scored[-1]]

    def first(self, count: int) -> "Tokens":
        """Return the sequence cut after `count` tokens."""
        if len(self.ids) <= count:
            return self
        return Tokens(self.ids[:count], [position for position in self.scored if position < count])

    def last(self, count: int, keep: int = 0) -> "Tokens":
        """Return the sequence shortened to `count` tokens: its first `keep` tokens, and then its last ones."""
        if not (cut := max(0, len(self.ids) - count)):
            return self
        scored = [position - cut for position in self.scored if position > keep + cut]
        return Tokens(self.ids[:keep] + self.ids[keep + cut :], scored)


def encode(tokenizer: Any, texts: Sequence[str], max_tokens: int | None) -> list[list[int]]:
    """Return each text's first `max_tokens` ids: after a BOS if the tokenizer adds one, and never with an added EOS."""
    batches = (list(texts[start : start + TEXTS_PER_BATCH]) for start in range(0, len(texts), TEXTS_PER_BATCH))
    encoded = chain.from_iterable(tokenize(tokenizer, batch)["input_ids"] for batch in batches)
    return [ids[:max_tokens] for ids in add_prefix(tokenizer, encoded)]


def add_prefix(tokenizer: Any, encoded: Iterable[list[int]]) -> Iterator[list[int]]:
    """Put the tokenizer's BOS, if it adds one, before each list of ids that does not start with it already."""
    prefix = prefix_ids(tokenizer)
    return (ids if not ids or ids[: len(prefix)] == prefix else prefix + ids for ids in encoded)


def encode_continuation(tokenizer: Any, text: str) -> list[int]:
    """Return the ids of a text that continues another. Encoded alone, it would gain a space from SentencePiece."""
    alone = tokenize(tokenizer, [text])["input_ids"][0]
    for anchor in _ANCHORS:
        with suppress(InputError):
            before, whole = tokenize(tokenizer, [anchor, anchor + text])["input_ids"]
            if whole[: len(before)] == before and tokenizer.decode(whole) == tokenizer.decode(before) + text:
                return list(whole[len(before) :])
    return list(alone)


def tokenize(tokenizer: Any, texts: list[str]) -> Any:
    """Call the tokenizer on texts without adding special tokens, and return its `BatchEncoding`."""
    try:
        return tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
    except Exception as error:
        if "[UNK]" not in str(error):
            raise
        # One at a time, to name the text at fault.
        for text in texts[:-1]:
            tokenize(tokenizer, [text])
        words = " ".join(sorted(tokenizer.get_vocab())[:20])
        raise InputError(f"The text {texts[-1]!r:.60} has a word outside the model's vocabulary: {words}") from None


def tokenizer_digest(tokenizer: Any) -> str | None:
    """Return a hash that is equal for tokenizers that encode alike, or None for a tokenizer written in Python."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return None
    settings = json.dumps([prefix_ids(tokenizer), getattr(tokenizer, "split_special_tokens", False)])
    return hashlib.sha256((settings + backend.to_str()).encode()).hexdigest()


def prefix_ids(tokenizer: Any) -> list[int]:
    """Return the special ids that the tokenizer puts before every text: usually one BOS, or none."""
    try:
        encoded = tokenizer("a 1", return_special_tokens_mask=True)
    except Exception:
        # A task's own small vocabulary has neither word.
        encoded = tokenizer(tokenizer.convert_ids_to_tokens(len(tokenizer) - 1), return_special_tokens_mask=True)
    mask = encoded["special_tokens_mask"]
    return list(encoded["input_ids"][: mask.index(0) if 0 in mask else 0])


def eos_ids(model: Any, tokenizer: Any) -> list[int]:
    """Return every EOS id that the tokenizer, the generation config and the model's config declare, in that order."""
    sources = (tokenizer, getattr(model, "generation_config", None), model.config.get_text_config())
    declared = [getattr(source, "eos_token_id", None) for source in sources]
    flat = [token for ids in declared if ids is not None for token in ([ids] if isinstance(ids, int) else ids)]
    return list(dict.fromkeys(flat))


def stop_ids(model: Any, tokenizer: Any) -> list[int]:
    """Return the ids that end a completion: every EOS, then any other with which the chat template ends a turn."""
    return list(dict.fromkeys([*eos_ids(model, tokenizer), *turn_ends(tokenizer)]))
