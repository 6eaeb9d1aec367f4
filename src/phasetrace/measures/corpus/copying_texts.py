"""The texts that `Copying` tests: a user's own, or documents of the index. Each must be long enough to recite."""

from typing import Any

from phasetrace import keys
from phasetrace.data.dataset_splits import Use
from phasetrace.data.probes.probe_texts import texts_in, wanted_columns
from phasetrace.data.seeded_random import seed_of
from phasetrace.data.sources import name_of, records_of
from phasetrace.errors import InputError
from phasetrace.ngram.index import NgramIndex
from phasetrace.ngram.text.documents import document_tokens

# Up to this many texts are looked at for each one that is wanted, since many may be too short.
_CANDIDATES = 50


def read_texts(source: Any, kind: str, index: NgramIndex, limit: int, least: int, characters: int) -> list[str]:
    """Return the first `characters` of a sample of distinct texts that have `least` of the index's tokens."""
    use: Use = "training" if kind == keys.TRAINING else "testing"
    records = records_of(source, wanted_columns(None), _CANDIDATES * limit, None, use, sample=True)
    candidates = list(dict.fromkeys(record.value[:characters] for record, _ in texts_in(records, None)))
    # A source that is read whole keeps its order, and its first texts would be no sample.
    candidates, texts = sorted(candidates, key=seed_of), list[str]()
    for start in range(0, len(candidates), limit):
        batch = candidates[start : start + limit]
        texts += [text for text, ids in zip(batch, index.encode(batch), strict=True) if len(ids) >= least]
        if len(texts) >= limit:
            break
    return _required(texts[:limit], f"{kind} text of {name_of(source)}", least)


def sample_documents(index: NgramIndex, limit: int, least: int, characters: int, seed: int) -> list[str]:
    """Return the first `characters` of up to `limit` documents, at random, that have `least` tokens.

    Repeats stay, so that a text's share of the sample is its share of the corpus, whatever the limit.
    """
    total, texts = index.documents, list[str]()
    if total <= _CANDIDATES * limit:
        numbers = sorted(range(total), key=lambda number: seed_of("document", seed, number))
    else:
        numbers = [seed_of("document", seed, draw) % total for draw in range(_CANDIDATES * limit)]
    for number in numbers:
        if len(texts) < limit and len(ids := document_tokens(index.shards, number)) >= least:
            texts.append(index.document_text(ids[:characters])[:characters])
    return _required(texts, "document of the index", least)


def _required(texts: list[str], kind: str, least: int) -> list[str]:
    if not texts:
        raise InputError(
            f"No {kind} has {least} tokens. Give longer texts, or lower prefix_tokens and continuation_tokens."
        )
    return texts
