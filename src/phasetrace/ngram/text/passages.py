"""Find the few passages of a corpus that might hold each of many texts, for a closer look at their words.

A passage is proposed where some of a text's tokens occur in a row, or where its rarest word does. The first finds
copies in part, and the second copies whose white space differs throughout.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, dropwhile
from typing import TYPE_CHECKING

import numpy as np

from phasetrace.errors import InputError
from phasetrace.ngram.queries import joined_ids
from phasetrace.ngram.text.documents import Ints, Occurrences, documents_at, occurrences
from phasetrace.ngram.text.spellings import MAX_PHRASE_CHARACTERS, find_spellings

if TYPE_CHECKING:
    from phasetrace.ngram.index import NgramIndex

# Five words in a row have four tokens that the text before them cannot change.
_FIRST_NGRAM = 4
# An n-gram that occurs more often is made longer, and a rarest word gives way to a search for the whole text.
_MOST_PER_NGRAM, _MOST_PER_WORD = 200, 5000
# The forms of a word that have other tokens: after a space or a line break, and in another case.
_FORMS: tuple[Callable[[str], str], ...] = (
    " {}".format,
    "\n{}".format,
    lambda word: " " + word.lower(),
    lambda word: " " + word.upper(),
)
# A passage is kept if it has a token of this share of the words.
_MIN_SHARE_SEEN = 0.6


class _Words:
    """The distinct words of some texts, as the index has them in each form.

    Attributes:
        numbers: Each word's number.
        spans: Each word's spans in each form, of shape (words, forms, shards, 2).
        counts: How often each word occurs.
        last_tokens: Each word's last token in each form, of shape (words, forms).
    """

    def __init__(self, index: "NgramIndex", words: Iterator[str]) -> None:
        self.numbers = {word: number for number, word in enumerate(dict.fromkeys(words))}
        # Most forms are alike, as texts or as tokens, and each is encoded and looked up once.
        joins_tabs = any(piece[:1] == b"\t" and piece.strip() for piece in index.token_bytes.pieces)
        forms = [*_FORMS, "\t{}".format] if joins_tabs else _FORMS
        texts = [form(word) for word in self.numbers for form in forms]
        distinct, is_blank = list(dict.fromkeys(texts)), index.token_bytes.is_blank.tolist()
        tokens = (tuple(dropwhile(is_blank.__getitem__, ids)) or tuple(ids) for ids in index.encode(distinct))
        spellings: dict[tuple[int, ...], int] = {}
        numbers = {text: spellings.setdefault(ids, len(spellings)) for text, ids in zip(distinct, tokens, strict=True)}
        table = np.sort(np.fromiter(map(numbers.__getitem__, texts), np.int64).reshape(-1, len(forms)))
        self.spans = index.spans(list(spellings))[table]
        self.spans[(np.diff(table, prepend=-1) == 0) | (table == spellings.get(()))] = 0
        self.counts = np.diff(self.spans).sum(axis=(1, 2, 3))
        self.last_tokens = np.array([ids[-1] if ids else 0 for ids in spellings], np.int64)[table]


def likely_passages(
    index: "NgramIndex",
    texts: Sequence[str],
    words: Sequence[Sequence[str]],
    telling: Sequence[Sequence[str]],
    extra: Sequence[int],
) -> Iterator[tuple[int, int, int, int]]:
    """Yield the number of a text, and the shard, start and end of a passage that may hold it. The best come first.

    Args:
        index: The corpus.
        texts: The texts, with single spaces.
        words: Each text's words that follow a space in it.
        telling: Each text's words of which a copy must have most.
        extra: How many more tokens each text's passages should reach, for what may follow it.
    """
    from phasetrace.ngram import search

    encoded = index.encode([" " + text for text in texts])
    known = _Words(index, chain.from_iterable([*words, *telling]))
    found = [_at_ngrams(index, encoded), *_at_rarest_words(index, texts, words, known)]
    owners, shards, positions = (np.concatenate([getattr(part, name) for part in found]) for name in vars(found[0]))
    # Places in one document that lie closer together than the text is long give nearly the same passage.
    stretches = positions // np.maximum(1, np.array(list(map(len, encoded))))[owners]
    groups = np.stack([stretches, documents_at(index.shards, shards, positions), owners])
    order = np.lexsort(groups)
    distinct = order[np.diff(groups[:, order], prepend=-1).any(axis=0)]
    owners, shards, positions = owners[distinct], shards[distinct], positions[distinct]
    # In capitals or without its spaces, a copy may have several times as many tokens.
    reach = 3 * np.array(list(map(len, encoded))) + 32 + np.array(extra)
    keys = known.last_tokens[[known.numbers[word] for word in chain.from_iterable(telling)]]
    edges, seen = np.cumsum([0, *map(len, telling)]), np.zeros(len(index.token_bytes.pieces), np.int64)
    results = np.empty((len(owners), 3), np.int64)
    for number, shard in enumerate(index.shards):
        here = np.flatnonzero(shards == number)
        places, part = np.column_stack([positions[here], owners[here]]), results[here]
        seen[:] = -1
        search.count_words_near(shard.tokens, index.token_bytes.is_blank, places, reach, keys, edges, seen, part)
        results[here] = part
    # The first word's tokens may be other ones, so it need not be seen.
    kept = np.flatnonzero(results[:, 0] + 1 >= _MIN_SHARE_SEEN * np.diff(edges)[owners])
    kept = kept[np.lexsort((positions[kept], shards[kept], -results[kept, 0], owners[kept]))]
    return zip(*(column[kept].tolist() for column in (owners, shards, results[:, 1], results[:, 2])), strict=True)


def _at_ngrams(index: "NgramIndex", encoded: list[list[int]]) -> Occurrences:
    """Return the places of each text's n-grams, with the text's number in place of the n-gram's."""
    ids, edges = joined_ids(encoded, "texts")
    owners = np.repeat(np.arange(len(encoded)), np.diff(edges))
    ends = edges[1:][owners]
    starts = np.flatnonzero(np.arange(len(ids)) + _FIRST_NGRAM <= ends)
    spans, common, length = (
        np.empty((len(starts), len(index.shards), 2), np.int64),
        np.arange(len(starts)),
        _FIRST_NGRAM,
    )
    while len(common):
        first, last = starts[common], ends[starts[common]]
        spans[common] = index.spans_within(ids, np.column_stack([first, np.minimum(first + length, last)]))
        common = common[(np.diff(spans[common]).sum(axis=(1, 2)) > _MOST_PER_NGRAM) & (first + length < last)]
        length *= 2
    return _owned(occurrences(index.shards, spans, _MOST_PER_NGRAM), owners[starts])


def _at_rarest_words(
    index: "NgramIndex", texts: Sequence[str], words: Sequence[Sequence[str]], known: _Words
) -> list[Occurrences]:
    """Return the places of each text's rarest word, or if that is common, of the whole text."""
    counts = dict(zip(known.numbers, known.counts.tolist(), strict=True))
    rarest = {number: min(own, key=counts.__getitem__) for number, own in enumerate(words) if own}
    rarest = {number: word for number, word in rarest.items() if counts[word] <= _MOST_PER_WORD}
    spans = known.spans[[known.numbers[word] for word in rarest.values()]].reshape(-1, len(index.shards), 2)
    spellings = []
    for number, text in enumerate(texts):
        # A text that the tokenizer cannot spell is in no document.
        with suppress(InputError):
            if number not in rarest:
                spellings += [(number, ids) for ids in find_spellings(index, text[:MAX_PHRASE_CHARACTERS])]
    whole = occurrences(index.shards, index.spans([ids for _, ids in spellings]), _MOST_PER_WORD)
    return [
        _owned(
            occurrences(index.shards, spans, _MOST_PER_WORD),
            np.repeat(np.fromiter(rarest, np.int64), known.spans.shape[1]),
        ),
        _owned(whole, np.array([number for number, _ in spellings], np.int64)),
    ]


def _owned(places: Occurrences, owners: Ints) -> Occurrences:
    return Occurrences(owners[places.ngrams], places.shards, places.positions)
