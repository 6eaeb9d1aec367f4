"""Texts to token ids."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

from phasetrace.errors import InputError
from phasetrace.models.tokenization.chat_template import turn_ends

_TEXTS_AT_ONCE = 256
# Texts to stand before another, of which one is unlikely to merge with its first token.
_ANCHORS = ("\n", "0", "☺", "a")


@dataclass(frozen=True, slots=True)
class Tokens:
    """The one record that every objective trains on. `scored` are positions in `ids`, rising, and never 0."""

    ids: list[int]
    scored: Sequence[int]

    def first(self, count: int) -> "Tokens":
        return self if len(self.ids) <= count else Tokens(self.ids[:count], [at for at in self.scored if at < count])

    def last(self, count: int, keep: int = 0) -> "Tokens":
        """`count` tokens in all: the first `keep`, and then the last ones."""
        if not (cut := max(0, len(self.ids) - count)):
            return self
        return Tokens(self.ids[:keep] + self.ids[keep + cut :], [at - cut for at in self.scored if at > keep + cut])


def encode(tokenizer: Any, texts: Sequence[str], max_tokens: int | None) -> list[list[int]]:
    """Each text's first tokens: after a BOS where the tokenizer adds one, and never with an EOS added."""
    batches = (bare(tokenizer, list(texts[at : at + _TEXTS_AT_ONCE])) for at in range(0, len(texts), _TEXTS_AT_ONCE))
    return [ids[:max_tokens] for ids in prefixed(tokenizer, chain.from_iterable(batches))]


def prefixed(tokenizer: Any, encoded: Iterable[list[int]]) -> Iterator[list[int]]:
    """With one BOS where the tokenizer adds one."""
    prefix = prefix_ids(tokenizer)
    return (ids if not ids or ids[: len(prefix)] == prefix else prefix + ids for ids in encoded)


def continuation(tokenizer: Any, text: str) -> list[int]:
    """The ids of a text that goes on from another. Encoded alone, it would gain a space from SentencePiece."""
    alone = bare(tokenizer, [text])[0]
    for anchor in _ANCHORS:
        with suppress(InputError):
            before, whole = bare(tokenizer, [anchor, anchor + text])
            if whole[: len(before)] == before and tokenizer.decode(whole) == tokenizer.decode(before) + text:
                return whole[len(before) :]
    return alone


def identity(tokenizer: Any) -> str | None:
    """Equal for tokenizers that encode alike; None where that cannot be told."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return None
    settings = json.dumps([prefix_ids(tokenizer), getattr(tokenizer, "split_special_tokens", False)])
    return hashlib.sha256((settings + backend.to_str()).encode()).hexdigest()


def stop_ids(model: Any, tokenizer: Any) -> list[int]:
    """Every EOS, the tokenizer's first, and then any other token with which the chat template ends a turn."""
    return list(dict.fromkeys([*eos_ids(model, tokenizer), *turn_ends(tokenizer)]))


def eos_ids(model: Any, tokenizer: Any) -> list[int]:
    """Every EOS that is declared anywhere, the tokenizer's first."""
    holders = (tokenizer, getattr(model, "generation_config", None), model.config.get_text_config())
    declared = [getattr(holder, "eos_token_id", None) for holder in holders]
    found = [token for ids in declared if ids is not None for token in ([ids] if isinstance(ids, int) else ids)]
    return list(dict.fromkeys(found))


def bare(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    return list(tokenized(tokenizer, texts)["input_ids"])


def tokenized(tokenizer: Any, texts: list[str]) -> Any:
    """The tokenizer's whole result for these texts, with no special tokens added."""
    try:
        return tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
    except Exception as error:
        if "[UNK]" not in str(error):
            raise
        # One at a time, to name the text at fault.
        for text in texts[:-1]:
            tokenized(tokenizer, [text])
        words = " ".join(sorted(tokenizer.get_vocab())[:20])
        raise InputError(f"The text {texts[-1]!r:.60} has a word outside the model's vocabulary: {words}") from None


def prefix_ids(tokenizer: Any) -> list[int]:
    try:
        marked = tokenizer("a 1", return_special_tokens_mask=True)
    except Exception:
        # A task's vocabulary has neither word.
        marked = tokenizer(tokenizer.convert_ids_to_tokens(len(tokenizer) - 1), return_special_tokens_mask=True)
    mask = marked["special_tokens_mask"]
    return list(marked["input_ids"][: mask.index(0) if 0 in mask else 0])
