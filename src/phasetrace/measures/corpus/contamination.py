"""Which questions and texts a corpus holds, word for word."""

from collections.abc import Callable, Sequence
from itertools import product

from phasetrace.data.row_shapes import common_length
from phasetrace.tasks.continuations import WORD, Continuation, encode_continuations

# Fewer words in a row turn up in a large corpus by chance.
_FEWEST_WORDS = 6
_WORDS_OF_A_TEXT = 13
# A tokenizer spells a passage's first and last word according to what stands beside it.
_STARTS = (("", ""), ("a\n", ""), *(("a", mark) for mark in (*" \t\"'“([*>.:", ' "', " (", " “")))
_ENDS = ("", "\n", "\n\n", "\r\n", *"\t\"'”)]*<,", "**", "\\n", '",', '"\n', '"}', '"}\n', '")', '".', ").", "</")

Ids = list[int]
Encode = Callable[[list[str]], list[Ids]]


def in_corpus(rows: Sequence[Continuation], encode: Encode, occur: Callable[[list[Ids]], list[bool]]) -> list[bool]:
    """For each row, whether the corpus has one of its passages. `occur` says which n-grams it has."""
    passages = {at: own for at, row in enumerate(rows) if (own := _passages(row))}
    # Most rows are cleared by one query, for the tokens that all their spellings share.
    shortest = _spellings([own[0] for own in passages.values()], encode, ends=("",))
    cores = dict(zip(passages, map(_shared_tokens, shortest), strict=True))
    asked = [at for at in cores if cores[at]]
    cleared = {at for at, found in zip(asked, occur([cores[at] for at in asked]), strict=True) if not found}
    doubtful = [(at, passage) for at, own in passages.items() if at not in cleared for passage in own]
    spelled = _spellings([passage for _, passage in doubtful], encode, _ENDS)
    queries = [(at, ids) for (at, _), spellings in zip(doubtful, spelled, strict=True) for ids in spellings if ids]
    held = {at for (at, _), found in zip(queries, occur([ids for _, ids in queries]), strict=True) if found}
    return [at in held for at in range(len(rows))]


def _passages(row: Continuation) -> list[str]:
    """Those that would show a row to be in the corpus. The first is a part of the others."""
    whole = row.context + row.text
    if row.question is None:
        words = list(WORD.finditer(whole))
        start = max(0, len(WORD.findall(row.context)) - _WORDS_OF_A_TEXT)
        own = words[start : start + _WORDS_OF_A_TEXT]
        return [whole[own[0].start() : own[-1].end()]] if len(own) >= _FEWEST_WORDS else []
    size = len(WORD.findall(row.question))
    # However short a question is, it does not turn up by chance with its prompt or its answer.
    framed = row.context if len(WORD.findall(row.context)) > size else whole
    return [*[row.question] * (size >= _FEWEST_WORDS), framed.strip()]


def _spellings(passages: list[str], encode: Encode, ends: Sequence[str]) -> list[list[Ids]]:
    """Each passage's distinct sequences of tokens."""
    # A tokenizer of whole words makes one unknown token of any word with a mark on it, which would match all such.
    reads_marks = len(set(map(tuple, encode(['"a"', '"b"'])))) > 1
    ways = [
        encode_continuations(encode, [Continuation(before, mark + passage + end) for passage in passages])[1]
        for (before, mark), end in product(_STARTS, ends)
        if passages and (reads_marks or not (mark + end).strip())
    ]
    return [list(map(list, dict.fromkeys(map(tuple, own)))) for own in zip(*ways, strict=True)]


def _shared_tokens(spellings: list[Ids]) -> Ids:
    """Their common ending, without the last token, which may merge with what follows."""
    size = min(common_length(spellings[0][::-1], other[::-1]) for other in spellings)
    return spellings[0][len(spellings[0]) - size : -1]
