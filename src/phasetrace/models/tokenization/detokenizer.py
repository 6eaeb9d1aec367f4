"""Decode sampled ids to text, and find where a stop string ends a completion."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from phasetrace.grading.reasoning import CLOSING_TAG, OPENING_TAG, opening_tag_at_end, reasoning_end

# Enough of a prompt's end to decide how the next token is spelled, and to hold the longest tag that opens reasoning.
_TAIL_TOKENS = 32
_HIDDEN_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token", "mask_token", "sep_token", "cls_token")


@dataclass(frozen=True)
class StopStrings:
    """Strings that end a completion. They are not looked for in leading white space, so it may begin on a new line.

    With `after_reasoning`, they end only the answer, and are not looked for in the reasoning before it.
    """

    strings: Sequence[str] = ()
    after_reasoning: bool = False

    def find_in(self, text: str, opening: str = "") -> int | None:
        """Return the index in `text` of the first stop string, or None if there is none.

        `opening` is the tag, such as "<think>", with which the prompt has already opened the reasoning, if it has.
        """
        begin = 0
        if self.after_reasoning and (opening or OPENING_TAG.match(text.lstrip())):
            if not (closing := CLOSING_TAG.search(text)):
                return None
            begin = closing.end()
        begin = len(text) - len(text[begin:].lstrip())
        return min((index for string in self.strings if (index := text.find(string, begin)) >= 0), default=None)


class Detokenizer:
    """Turns sampled ids into text. It drops BOS, EOS and padding, but keeps other special tokens, such as <think>."""

    def __init__(self, tokenizer: Any, stops: StopStrings | None = None) -> None:
        self._tokenizer, self.stops = tokenizer, stops or StopStrings()
        hidden = {str(token) for name in _HIDDEN_TOKENS if (token := getattr(tokenizer, name, None))}
        self._hidden = sorted(token for token in hidden if not any(token in stop for stop in self.stops.strings))
        self._hidden_ids = set(tokenizer.convert_tokens_to_ids(self._hidden))
        # A vocabulary of whole words has no spaces of its own: any two words are shown with one between them.
        self._has_spaces = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", True) is not None
        self._decode_once, self._may_end_stop_once = cache(self._decode), cache(self._may_end_stop)

    def text(self, prompt: Sequence[int], ids: Sequence[int]) -> str:
        """Return what `ids` add to the prompt's text. Decoded alone, SentencePiece's would lose their first space."""
        visible = [token for token in ids if token not in self._hidden_ids]
        if self._has_spaces:
            before, whole = self._prompt_tail(prompt), self._decode([*prompt[-_TAIL_TOKENS:], *visible])
            if whole.startswith(before):
                return whole[len(before) :]
        return self._decode(visible)

    def remove_hidden_tokens(self, text: str) -> str:
        """Remove BOS, EOS and padding from a text that was decoded elsewhere, such as by a server."""
        for token in self._hidden:
            text = text.replace(token, "")
        return text

    def opening(self, prompt: Sequence[int]) -> str:
        """Return the tag that opens reasoning, such as "<think>", if the prompt ends with one, and otherwise ""."""
        return opening_tag_at_end(self._prompt_tail(prompt))

    def has_stopped(self, prompt: Sequence[int], ids: Any) -> bool:
        """Return whether the last of the ids sampled so far completes a stop string."""
        if not self._may_end_stop_once(int(ids[-1])):
            return False
        return self.stops.find_in(self.text(prompt, list(map(int, ids))), self.opening(prompt)) is not None

    def reasoning_length(self, prompt: Sequence[int], ids: Sequence[int], text: str) -> int:
        """Return how many of the sampled ids are reasoning, its tags included. `text` is what they decode to."""
        end = reasoning_end((opening := self.opening(prompt)) + text)
        if not end:
            return len(ids) if end is None else 0
        return bisect_left(range(len(ids)), end - len(opening), key=lambda count: len(self.text(prompt, ids[:count])))

    def _prompt_tail(self, prompt: Sequence[int]) -> str:
        return self._decode_once(tuple(prompt[-_TAIL_TOKENS:]))

    def _may_end_stop(self, token: int) -> bool:
        # After another token, since some tokenizers drop a text's first space; and a token may be half a character.
        piece = self._decode([token, token])
        return "\ufffd" in piece or any(string[-1] in piece for string in self.stops.strings)

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False))
