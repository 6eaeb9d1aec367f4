"""Find the long spans of some texts that occur in a corpus token for token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from phasetrace.ngram.text.documents import Ints, Source, documents_at, occurrences, sources_of

if TYPE_CHECKING:
    from phasetrace.ngram.index import NgramIndex

_MOST_SPANS, _MOST_DOCUMENTS = 10, 3


@dataclass(frozen=True)
class CopiedSpan:
    """A span that the corpus holds: its `text`, its length in `tokens`, its `count` there, and some `documents`."""

    text: str
    tokens: int
    count: int
    documents: list[Source]


@dataclass(frozen=True)
class CopiedText:
    """How much of some texts is copied.

    Attributes:
        copied: Each text's number of tokens that lie in long spans of the corpus.
        tokens: Each text's number of tokens.
        longest: The longest distinct spans of all the texts.
    """

    copied: Ints
    tokens: Ints
    longest: list[CopiedSpan]


def find_copied_spans(index: "NgramIndex", texts: Sequence[str], least: int) -> CopiedText:
    """Return which tokens of each text lie in a span of at least `least` of the index's tokens that the corpus has."""
    encoded, copied, spans = index.encode(texts), [], set[tuple[int, ...]]()
    # The longest suffix before a token is the longest match that ends just before it, so one more token is asked about.
    for ids, match in zip(encoded, index.matches([[]] * len(texts), [[*ids, 0] for ids in encoded]), strict=True):
        lengths, is_copied = match.suffix_lengths, np.zeros(len(ids), bool)
        cannot_grow = np.append(lengths[1:] <= lengths[:-1], True)
        for end in np.flatnonzero(cannot_grow & (lengths >= least)).tolist():
            is_copied[end - lengths[end] : end] = True
            spans.add(tuple(ids[end - lengths[end] : end]))
        copied.append(is_copied.sum())
    longest = sorted(spans, key=lambda span: (-len(span), span))[:_MOST_SPANS]
    sizes = np.array(list(map(len, encoded)), np.int64)
    return CopiedText(np.array(copied, np.int64), sizes, [_with_sources(index, span) for span in longest])


def _with_sources(index: "NgramIndex", span: tuple[int, ...]) -> CopiedSpan:
    ranks = index.spans([span])
    places = occurrences(index.shards, ranks, _MOST_DOCUMENTS)
    documents = np.unique(documents_at(index.shards, places.shards, places.positions))[:_MOST_DOCUMENTS].tolist()
    return CopiedSpan(
        index.token_bytes.text(span), len(span), int(np.diff(ranks).sum()), sources_of(index.shards, documents)
    )
