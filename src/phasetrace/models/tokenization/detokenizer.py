"""Sampled ids to text, and the place in it where a stop string ends the completion."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from phasetrace.grading.reasoning import CLOSING, OPENING, opening_at_end, reasoning_end

# Enough of a prompt to decide how the next token is spelled, and to hold the longest opening tag.
_TAIL = 32
_UNSPOKEN = ("bos_token", "eos_token", "pad_token", "unk_token", "mask_token", "sep_token", "cls_token")


@dataclass(frozen=True)
class StopStrings:
    """White space at the start stops nothing, so an answer may begin on a new line.

    With `after_reasoning`, the strings end the answer, and are not looked for in the reasoning before it.
    """

    strings: Sequence[str] = ()
    after_reasoning: bool = False

    def start_in(self, text: str, opening: str = "") -> int | None:
        """`opening` is the tag with which the prompt ends, if it opens the reasoning."""
        begin = 0
        if self.after_reasoning and (opening or OPENING.match(text.lstrip())):
            if not (closing := CLOSING.search(text)):
                return None
            begin = closing.end()
        begin = len(text) - len(text[begin:].lstrip())
        return min((at for string in self.strings if (at := text.find(string, begin)) >= 0), default=None)


class Detokenizer:
    """Tags that the model wrote are kept, though they may be special tokens. Its BOS, EOS and padding are not."""

    def __init__(self, tokenizer: Any, stops: StopStrings | None = None) -> None:
        self._tokenizer, self.stops = tokenizer, stops or StopStrings()
        unspoken = {str(token) for name in _UNSPOKEN if (token := getattr(tokenizer, name, None))}
        self._unspoken = sorted(one for one in unspoken if not any(one in stop for stop in self.stops.strings))
        self._hidden = set(tokenizer.convert_tokens_to_ids(self._unspoken))
        # A vocabulary of whole words has no spaces of its own: any two words are shown with one between them.
        self._has_spaces = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", True) is not None
        self._may_end: dict[int, bool] = {}
        self._tails: dict[tuple[int, ...], str] = {}

    def text(self, prompt: Sequence[int], ids: Sequence[int]) -> str:
        """What `ids` add to the prompt's text. Decoded alone, SentencePiece's would lose their first space."""
        spoken = [token for token in ids if token not in self._hidden]
        if self._has_spaces:
            before, whole = self._tail(prompt), self._decoded([*prompt[-_TAIL:], *spoken])
            if whole.startswith(before):
                return whole[len(before) :]
        return self._decoded(spoken)

    def cleaned(self, text: str) -> str:
        """A server's text, as `text` would have given it."""
        for token in self._unspoken:
            text = text.replace(token, "")
        return text

    def opening(self, prompt: Sequence[int]) -> str:
        return opening_at_end(self._tail(prompt))

    def has_stopped(self, prompt: Sequence[int], ids: Any) -> bool:
        if (last := int(ids[-1])) not in self._may_end:
            # After another token, since some tokenizers drop a text's first space; and a token may be half a character.
            piece = self._decoded([last, last])
            self._may_end[last] = "\ufffd" in piece or any(string[-1] in piece for string in self.stops.strings)
        if not self._may_end[last]:
            return False
        return self.stops.start_in(self.text(prompt, list(map(int, ids))), self.opening(prompt)) is not None

    def reasoning_length(self, prompt: Sequence[int], ids: Sequence[int], text: str) -> int:
        """How many of the ids, which spell `text`, are reasoning, with its tags."""
        end = reasoning_end((opening := self.opening(prompt)) + text)
        if not end:
            return len(ids) if end is None else 0
        return bisect_left(range(len(ids)), end - len(opening), key=lambda count: len(self.text(prompt, ids[:count])))

    def _tail(self, prompt: Sequence[int]) -> str:
        if (tail := tuple(prompt[-_TAIL:])) not in self._tails:
            self._tails[tail] = self._decoded(list(tail))
        return self._tails[tail]

    def _decoded(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))
