"""Which questions and texts a corpus behind the web API holds, word for word. Only counts can be asked of it."""

from collections.abc import Callable, Sequence
from itertools import compress, product

from phasetrace.data.training_rows import common_length
from phasetrace.ngram.text.overlap import MIN_WORDS, Question
from phasetrace.tasks.continuations import WORD, Continuation, encode_continuations

# A tokenizer spells a passage's first and last word according to what stands beside it.
_STARTS = (("", ""), ("a\n", ""), *(("a", mark) for mark in (*" \t\"'“([*>.:", ' "', " (", " “")))
_ENDS = ("", "\n", "\n\n", "\r\n", *"\t\"'”)]*<,", "**", "\\n", '",', '"\n', '"}', '"}\n', '")', '".', ").", "</")

Ids = list[int]
Encode = Callable[[list[str]], list[Ids]]


def in_corpus(rows: Sequence[Question], encode: Encode, occur: Callable[[list[Ids]], list[bool]]) -> list[bool]:
    """Return whether the corpus has a passage of each row. `encode` is its tokenizer, and `occur` looks n-grams up."""
    passages = {index: texts for index, row in enumerate(rows) if (texts := _passages(row))}
    # Most rows are cleared by one query, for the tokens that all their spellings share.
    shortest = _spellings([texts[0] for texts in passages.values()], encode, ends=("",))
    cores = dict(zip(passages, map(_shared_tokens, shortest), strict=True))
    cores = {index: ids for index, ids in cores.items() if ids}
    cleared = set(cores) - set(compress(cores, occur(list(cores.values()))))
    doubtful = [(index, passage) for index, texts in passages.items() if index not in cleared for passage in texts]
    spelled = _spellings([passage for _, passage in doubtful], encode, _ENDS)
    queries = [(index, ids) for (index, _), ways in zip(doubtful, spelled, strict=True) for ids in ways if ids]
    found = {index for index, _ in compress(queries, occur([ids for _, ids in queries]))}
    return [index in found for index in range(len(rows))]


def _passages(row: Question) -> list[str]:
    """Return the passages that would show a row to be in the corpus. The first is a part of the others."""
    size = len(WORD.findall(row.text))
    if row.prompt is None:
        return [row.text] if size >= MIN_WORDS else []
    # However short a question is, it does not turn up by chance with its prompt or its answer.
    framed = row.prompt if len(WORD.findall(row.prompt)) > size else row.prompt + row.answers[0]
    return [row.text, framed.strip()] if size >= MIN_WORDS else [framed.strip()]


def _spellings(passages: list[str], encode: Encode, ends: Sequence[str]) -> list[list[Ids]]:
    """Return the distinct sequences of tokens that each passage can have, depending on what stands around it."""
    # A tokenizer of whole words makes one unknown token of any word with a mark on it, which would match all such.
    reads_marks = len(set(map(tuple, encode(['"a"', '"b"'])))) > 1
    ways = [
        encode_continuations(encode, [Continuation(before, mark + passage + end) for passage in passages])[1]
        for (before, mark), end in product(_STARTS, ends)
        if passages and (reads_marks or not (mark + end).strip())
    ]
    return [list(map(list, dict.fromkeys(map(tuple, spellings)))) for spellings in zip(*ways, strict=True)]


def _shared_tokens(spellings: list[Ids]) -> Ids:
    """Return the common ending of these sequences, without the last token, which may merge with what follows."""
    size = min(common_length(spellings[0][::-1], other[::-1]) for other in spellings)
    return spellings[0][len(spellings[0]) - size : -1]
