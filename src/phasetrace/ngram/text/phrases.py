"""Count a phrase in an index, and return the documents that hold it."""

import re
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

import numpy as np

from phasetrace.errors import InputError
from phasetrace.ngram.text.documents import Source, document_tokens, documents_at, occurrences, sources_of
from phasetrace.ngram.text.spellings import find_spellings

if TYPE_CHECKING:
    from phasetrace.ngram.index import NgramIndex

# Of a phrase that occurs more often than this, only about as many occurrences are traced to their documents.
MAX_TRACED = 1_000_000
_CONTEXT_CHARACTERS = 60


@dataclass(frozen=True, kw_only=True)
class FoundDocument(Source):
    """A document that holds a phrase. It has `document`, `file`, `place`, `line` and `id` too.

    Attributes:
        count: How often it holds the phrase.
        before: The text just before the first match.
        match: That match, as the document has it.
        after: The text just after it.
        text: The whole document.
    """

    count: int
    before: str
    match: str
    after: str
    text: str


@dataclass(frozen=True)
class FoundPhrase:
    """Where a corpus holds a phrase.

    Attributes:
        count: How often it occurs. This is always exact.
        document_count: How many documents hold it, or None if it is too common to count those.
        documents: The first of those documents, in the corpus's order. For a phrase that is too common, some of them.
    """

    count: int
    document_count: int | None
    documents: list[FoundDocument]


def find_phrase(index: "NgramIndex", phrase: str, limit: int) -> FoundPhrase:
    """Do what `NgramIndex.find` describes."""
    if not isinstance(phrase, str) or limit < 0:
        raise InputError("Give one phrase as a string, and a limit of 0 or more.")
    spans = index.spans(find_spellings(index, phrase))
    count = int(np.diff(spans).sum())
    places = occurrences(index.shards, spans, MAX_TRACED if count <= MAX_TRACED else 1 + MAX_TRACED // len(spans))
    documents = np.unique(documents_at(index.shards, places.shards, places.positions))
    words = index.token_bytes.as_indexed(" ".join(phrase.split())).split()
    # A lookahead, so that matches that overlap are counted, as they are in the index.
    pattern = re.compile("(?=(" + r"\s+".join(map(re.escape, words)) + "))")
    found = [_with_match(index, source, pattern) for source in sources_of(index.shards, documents[:limit].tolist())]
    return FoundPhrase(count, len(documents) if count <= MAX_TRACED else None, found)


def _with_match(index: "NgramIndex", source: Source, pattern: re.Pattern[str]) -> FoundDocument:
    text = index.document_text(document_tokens(index.shards, source.document))
    matches = pattern.finditer(text)
    start, end = next((match.span(1) for match in matches), (0, 0))
    return FoundDocument(
        **asdict(source),
        count=1 + sum(1 for _ in matches),
        before=text[max(0, start - _CONTEXT_CHARACTERS) : start],
        match=text[start:end],
        after=text[end : end + _CONTEXT_CHARACTERS],
        text=text,
    )
