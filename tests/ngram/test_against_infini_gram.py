"""The infini-gram package is the reference: its indexer, and its engine on both indexes."""

import json
import tempfile
from pathlib import Path

import pytest

from phasetrace import NgramIndex, build_index
from phasetrace.data.probes.builtin_texts import standard_library_prose
from phasetrace.ngram.text.spellings import find_spellings

from support.ngrams import (
    GPT2_EOS,
    as_texts,
    disagreements,
    mixed_queries,
    number_tokenizer,
    run_their_indexer,
    their_engine,
)

pytest.importorskip("infini_gram")


@pytest.fixture
def folder():
    """Not pytest's own, whose name comes from the test's and could hold a word that their engine looks for."""
    with tempfile.TemporaryDirectory(prefix="ngrams-") as name:
        yield Path(name)


def assert_finds_alike(index, engine, texts):
    """Their engine finds one sequence of tokens, so it is asked for each that spells the phrase."""
    for phrase in (
        "Return the",
        "the given",
        "is not a valid",
        *(" ".join(text.split()[1:5]) for text in texts[:2000:100]),
    ):
        theirs = [engine.find(list(ids)) for ids in find_spellings(index, phrase)]
        ranks = [rank for result in theirs for rank in range(*result["segment_by_shard"][0])]
        found = index.find(phrase, limit=len(texts))
        assert (
            found.count
            == sum(result["cnt"] for result in theirs)
            >= engine.find(index.encode([" " + phrase])[0])["cnt"]
        )
        assert {item.document for item in found.documents} == {
            engine.get_doc_by_rank(0, rank)["doc_ix"] for rank in ranks
        }
        assert found.document_count == sum(phrase in " ".join(text.split()) for text in texts)
        assert all(item.file is None and item.text in texts for item in found.documents)


def test_each_side_reads_the_others_index_and_all_agree(folder):
    texts = [text for _, text in standard_library_prose()][:1500]
    (folder / "corpus").mkdir()
    (folder / "corpus" / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts[:1200]))
    ours = build_index(folder / "corpus", "gpt2", folder / "ours", shard_tokens=20_000)
    theirs = NgramIndex.open(run_their_indexer(folder / "corpus", folder / "theirs", 1), tokenizer="gpt2")
    assert len(list((folder / "ours").glob("table.*"))) > 2
    queries = mixed_queries(ours.encode(texts[:1200]), theirs.encode(texts[1200:]), 400)
    assert disagreements(theirs, their_engine(folder / "theirs"), queries) == 0
    assert_finds_alike(theirs, their_engine(folder / "theirs"), texts[:1200])
    engine = their_engine(folder / "ours")
    assert disagreements(ours, engine, queries) == 0

    for context, result in zip(queries[:40], ours.next_tokens(queries[:40]), strict=False):
        reference = engine.infgram_ntd(context, max_support=10**7)
        # Their engine gives a document's end as the EOS id.
        expected = {
            token: tally["cont_cnt"] for token, tally in reference["result_by_token_id"].items() if token != GPT2_EOS
        }
        assert dict(zip(result.ids.tolist(), result.counts.tolist(), strict=True)) == expected

    build_index(folder / "corpus", "gpt2", folder / "whole")
    for name in ("tokenized.0", "table.0", "offset.0"):
        assert (folder / "whole" / name).read_bytes() == (folder / "theirs" / name).read_bytes()


def test_their_engine_reads_our_tokens_of_four_bytes(folder, documents):
    documents = [[token * 211 for token in ids] for ids in documents]
    tokenizer = number_tokenizer(folder / "t.json", 130_000)
    index = build_index(as_texts(documents[:60]), tokenizer, folder / "index", shard_tokens=600)
    engine = their_engine(folder / "index", token_dtype="u32", vocab_size=130_000)
    assert disagreements(index, engine, mixed_queries(documents[:60], documents[60:], 200)) == 0
