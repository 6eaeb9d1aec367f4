"""`find` against a search of the texts themselves."""

import json
import random
import re
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from phasetrace import NgramIndex, PhasetraceError, build_index
from phasetrace.ngram.text import phrases

from support.ngrams import trained_tokenizer

FIXTURES = Path(__file__).parents[2] / "fixtures"
PARTS = [
    "ab",
    "a",
    "ba",
    "b",
    "Ab",
    "é",
    "中",
    "“",
    '"',
    ".",
    "(",
    *[" "] * 6,
    "  ",
    "\n",
    "\t",
    "\u00a0",
    "\u2009",
    "\r\n",
]


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_counts_and_documents_equal_brute_force(tmp_path, kind):
    rng = random.Random(0)
    texts = ["a" + "".join(rng.choices(PARTS, k=rng.randint(1, 60))) for _ in range(150)]
    tokenizer = trained_tokenizer(tmp_path / "tokenizer.json", kind, texts)
    index = build_index(iter(texts), tokenizer, tmp_path / "index", shard_tokens=900)
    assert len(index.shards) > 2
    for trial in range(150):
        text = rng.choice(texts)
        start = rng.randrange(len(text))
        phrase = text[start : start + rng.randint(1, 14)] if trial % 4 else "".join(rng.choices(PARTS, k=5))
        if not phrase.strip():
            continue
        pattern = re.compile("(?=" + r"\s+".join(map(re.escape, phrase.split())) + ")")
        counts = {number: count for number, text in enumerate(texts) if (count := len(pattern.findall(text)))}
        found = index.find(phrase, limit=len(texts))
        assert (found.count, found.document_count) == (sum(counts.values()), len(counts)), phrase
        assert {item.document: item.count for item in found.documents} == counts
        assert all(item.text == texts[item.document] for item in found.documents)
        assert all(item.match.split() == phrase.split() for item in found.documents)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    (folder / "texts").mkdir()
    rows = [
        {"id": "x-1", "text": "Nothing here."},
        {"id": 0, "text": 'She asked:\n"Who wrote\nEmma?" \x1b[31m Who wrote Emma?'},
    ]
    (folder / "texts" / "a.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    (folder / "texts" / "b.txt").write_text("\nWho wrote Emma? Austen did.\n")
    build_index(folder / "texts", "gpt2", folder / "index", shard_tokens=20)
    return folder


def test_the_command_names_the_file_line_and_id(corpus, cli):
    items = cli("find", "Who wrote Emma?", "--index", corpus / "index", "--json").json()
    assert [(Path(item["file"]).name, item["line"], item["id"], item["count"]) for item in items] == [
        ("a.jsonl", 3, 0, 2),
        ("b.txt", 2, None, 1),
    ]
    assert items[1]["text"] == "Who wrote Emma? Austen did." and items[0]["corpus_count"] == 3
    shown = cli("find", "Who wrote Emma?", "--index", corpus / "index", "--limit", "1").out
    assert "3 times, in 2 documents" in shown and "line 3 (id 0)" in shown and '"[[Who wrote Emma?]]"' in shown
    assert "\x1b" not in shown and "b.txt" not in shown
    assert "does not hold it" in cli("find", "Who wrote Persuasion?", "--index", corpus / "index").out
    assert cli("find", " ", "--index", corpus / "index").status == 2


def test_a_phrase_too_common_to_trace_still_has_its_exact_count(corpus, monkeypatch):
    monkeypatch.setattr(phrases, "MAX_TRACED", 2)
    found = NgramIndex.open(corpus / "index").find("wrote")
    assert (found.count, found.document_count) == (3, None) and found.documents


def test_building_again_follows_texts_that_moved_and_mends_the_sources(corpus, tmp_path):
    moved, index = (
        shutil.copytree(corpus / "texts", tmp_path / "moved"),
        shutil.copytree(corpus / "index", tmp_path / "index"),
    )
    (moved / "b.txt").write_text("\n\n\nWho wrote Emma? Austen did.\n")
    (index / "sources.0").write_bytes(b"damaged")
    with pytest.raises(PhasetraceError, match=r"sources\.0"):
        NgramIndex.open(index)
    build_index(moved, "gpt2", index)
    (document,) = NgramIndex.open(index).find("Austen").documents
    assert (document.file, document.line) == (str(moved / "b.txt"), 4)


def test_sources_are_found_far_into_a_shard(tmp_path, numbers):
    index = build_index([{"text": f"{n // 100} {n % 100}", "id": n} for n in range(8192)], numbers, tmp_path / "index")
    assert [index.find(text).documents[0].id for text in ("40 95", "40 96", "81 91")] == [4095, 4096, 8191]


@pytest.mark.parametrize(("version", "place"), [(1, None), (2, "row 1")])
def test_the_stored_index_of_each_format_is_searched(version, place):
    found = NgramIndex.open(FIXTURES / f"index-format-{version}").find("1 2")
    assert (found.count, found.documents[0].document, found.documents[0].place) == (2, 0, place)


def test_a_tokenizer_that_changes_case_finds_and_one_that_lacks_a_word_says_so(tmp_path):
    backend = Tokenizer(models.WordLevel({"[UNK]": 0, "the": 1, "cat": 2}, unk_token="[UNK]"))
    backend.normalizer, backend.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.WhitespaceSplit()
    backend.save(str(tmp_path / "tokenizer.json"))
    index = build_index(iter(["The Cat", "the dog"]), tmp_path / "tokenizer.json", tmp_path / "index")
    assert index.find("THE cat").count == 1
    with pytest.raises(PhasetraceError, match="has no token"):
        index.find("the bird")
