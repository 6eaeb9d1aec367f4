"""From ranks in the suffix arrays to places in the corpus, and from those to documents and their sources."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phasetrace.ngram.shards import Shard
from phasetrace.ngram.sources_file import read_sources

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Occurrences:
    """Places at which n-grams occur. Each array has a value for each place.

    Attributes:
        ngrams: Which of the n-grams it is.
        shards: The shard that it lies in.
        positions: The position of its first token in that shard.
    """

    ngrams: Ints
    shards: Ints
    positions: Ints


@dataclass(frozen=True, kw_only=True)
class Source:
    """Where a document came from. All but its number are None in an index that does not record its sources.

    Attributes:
        document: Its number in the whole corpus, counted from 0.
        file: The file or data set that it was read from.
        place: Where it is in that, such as `line 3` or `row 7`.
        line: The number of its line, if the file has lines.
        id: Its row's id, if it has one.
    """

    document: int
    file: str | None = None
    place: str | None = None
    line: int | None = None
    id: str | int | None = None


def occurrences(shards: Sequence[Shard], spans: Ints, most: int) -> Occurrences:
    """Return the places in some spans of shape (n-grams, shards, 2). Of more than `most`, an even sample is taken."""
    sizes = spans[..., 1] - spans[..., 0]
    totals = sizes.sum(axis=1, keepdims=True)
    taken = np.where(totals > most, np.ceil(sizes * (most / np.maximum(totals, 1))), sizes).astype(np.int64)
    ngrams, positions = [], []
    for number, shard in enumerate(shards):
        counts = taken[:, number]
        owners = np.repeat(np.arange(len(spans)), counts)
        steps = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
        ngrams.append(owners)
        positions.append(shard.positions(spans[owners, number, 0] + steps * sizes[owners, number] // counts[owners]))
    return Occurrences(
        np.concatenate(ngrams), np.repeat(range(len(shards)), taken.sum(axis=0)), np.concatenate(positions)
    )


def documents_at(shards: Sequence[Shard], in_shards: Ints, positions: Ints) -> Ints:
    """Return the number in the whole corpus of the document at each place."""
    documents, firsts = np.empty(len(positions), np.int64), _first_documents(shards)
    for number in np.unique(in_shards).tolist():
        here = in_shards == number
        documents[here] = firsts[number] + shards[number].documents_at(positions[here])
    return documents


def document_tokens(shards: Sequence[Shard], document: int) -> NDArray[Any]:
    """Return the tokens of the document with this number in the whole corpus."""
    number, within = _in_shard(_first_documents(shards), document)
    start, end = shards[number].bounds_of(within)
    return shards[number].tokens[start:end]


def sources_of(shards: Sequence[Shard], documents: Sequence[int]) -> list[Source]:
    """Return where each of these documents came from."""
    firsts = _first_documents(shards)
    places = [_in_shard(firsts, document) for document in documents]
    recorded = {
        number: read_sources(shards[number].folder, shards[number].number, {at for n, at in places if n == number})
        for number in {number for number, _ in places}
    }
    sources = []
    for document, (number, within) in zip(documents, places, strict=True):
        file, place, identifier = recorded[number].get(within, (None, None, None))
        kind, _, count = (place or "").partition(" ")
        line = int(count) if kind == "line" and count.isdecimal() else None
        sources.append(Source(document=document, file=file, place=place, line=line, id=identifier))
    return sources


def _first_documents(shards: Sequence[Shard]) -> list[int]:
    return list(accumulate((shard.documents for shard in shards), initial=0))


def _in_shard(firsts: list[int], document: int) -> tuple[int, int]:
    number = int(np.searchsorted(firsts, document, side="right")) - 1
    return number, document - firsts[number]
