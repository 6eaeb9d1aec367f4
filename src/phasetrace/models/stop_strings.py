"""Ending a completion at a string."""

from collections.abc import Sequence
from typing import Any


class StopStrings:
    """White space at a completion's start stops nothing, so an answer may begin on a new line."""

    def __init__(self, tokenizer: Any, strings: Sequence[str]) -> None:
        self._tokenizer, self.strings = tokenizer, strings
        self._may_end: dict[int, bool] = {}

    def reached(self, ids: Any) -> bool:
        if (last := int(ids[-1])) not in self._may_end:
            # After another token, since some tokenizers drop a text's first space; and a token may be half a character.
            piece = self._tokenizer.decode([last, last])
            self._may_end[last] = "\ufffd" in piece or any(string[-1] in piece for string in self.strings)
        return self._may_end[last] and self.start_in(decoded(self._tokenizer, [list(map(int, ids))])[0]) is not None

    def start_in(self, text: str) -> int | None:
        after = len(text) - len(text.lstrip())
        return min((at for string in self.strings if (at := text.find(string, after)) >= 0), default=None)


def decoded(tokenizer: Any, sequences: Sequence[list[int]]) -> list[str]:
    return list(tokenizer.batch_decode(sequences, skip_special_tokens=True, clean_up_tokenization_spaces=False))
