import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import transformers
from filelock import FileLock

from phasetrace import NgramIndex, PhasetraceError, build_index
from phasetrace.ngram import memory_budget

from support import tiny
from support.ngrams import as_texts, count, number_tokenizer, write_by_hand


def parts(folder):
    return {file.name: file.read_bytes() for file in folder.glob("*.[0-9]*") if file.stem != "sources"}


def jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


@pytest.fixture
def built(tmp_path, numbers, documents):
    build_index(as_texts(documents), numbers, tmp_path / "index", shard_tokens=700)
    return tmp_path / "index"


@pytest.mark.parametrize(("size", "width"), [(600, 2), (65_535, 2), (65_536, 4), (200_000, 4)])
def test_the_files_are_those_of_the_formats_description(tmp_path, documents, size, width):
    documents = [[*ids, size - 1, size // 2] for ids in documents]
    build_index(as_texts(documents), number_tokenizer(tmp_path / "t.json", size), tmp_path / "index")
    assert parts(tmp_path / "index") == parts(write_by_hand(tmp_path / "by-hand", [documents], width))
    assert NgramIndex.open(tmp_path / "index").counts([[size - 1, size // 2]])[0] == len(documents)


@pytest.mark.parametrize("tokens", [1, 127, 128, 32_767, 32_768])
def test_pointers_grow_at_the_right_size(tmp_path, numbers, tokens):
    index = build_index(
        as_texts([[position * position % 599 for position in range(tokens)]]), numbers, tmp_path / "index"
    )
    pointer_bytes = 1 if tokens <= 127 else 2 if tokens <= 32_767 else 3
    assert ((tmp_path / "index" / "table.0").stat().st_size, index.tokens) == ((tokens + 1) * pointer_bytes, tokens)


def test_shards_keep_to_their_size_and_documents_stay_whole(tmp_path, numbers, documents):
    documents.insert(5, list(range(500)))
    index = build_index(as_texts(documents), numbers, tmp_path / "index", shard_tokens=200)
    sizes = sorted(file.stat().st_size // 2 for file in (tmp_path / "index").glob("tokenized.*"))
    assert len(sizes) > 10 and sizes[-2] <= 200 and sizes[-1] == 501
    assert index.counts(documents).tolist() == [count(documents, ids) for ids in documents]


def test_every_kind_of_corpus_gives_the_same_index(tmp_path, numbers, documents, cli):
    texts, folder = as_texts(documents), tmp_path / "corpus"
    folder.mkdir()
    (folder / "part1.txt").write_text("\ufeff" + "\r\n\r\n".join(texts[:20]))
    (folder / "part2.jsonl.gz").write_bytes(gzip.compress(jsonl(tmp_path / "a", texts[20:40]).read_bytes()))
    (folder / "part10.jsonl.zst").write_bytes(
        pyarrow.compress(jsonl(tmp_path / "a", texts[40:60]).read_bytes(), "zstd")
    )
    pyarrow.parquet.write_table(pyarrow.table({"Content": [*texts[60:], " "]}), tmp_path / "rest.parquet")
    done = cli(
        "index", folder, tmp_path / "rest.parquet", "--tokenizer", numbers, "--out", tmp_path / "index", "--json"
    )
    assert (done.status, done.json()[0]["documents"]) == (0, 80) and "1 empty text left out" in done.err
    assert parts(tmp_path / "index") == parts(write_by_hand(tmp_path / "by-hand", [documents]))


def test_a_tokenizers_bos_eos_cutting_and_padding_stay_out(tmp_path):
    tokenizer = tiny.tokenizer("<bos> $A <eos>", pad_token="<eos>")
    tokenizer.backend_tokenizer.enable_truncation(2)
    tokenizer.backend_tokenizer.enable_padding(length=9)
    tokenizer.save_pretrained(tmp_path / "words")
    build_index(["w0 w1 w2 w3", "w4"], tmp_path / "words", tmp_path / "index")
    shutil.rmtree(tmp_path / "words")
    index = NgramIndex.open(tmp_path / "index")
    assert (index.tokens, index.encode(["w0 w1 w2", "w4"])) == (5, [[3, 4, 5], [7]])


def test_a_tokenizer_written_in_python(tmp_path):
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "bytes")
    build_index(["abcab", "é"], tmp_path / "bytes", tmp_path / "index")
    index = NgramIndex.open(tmp_path / "index")
    assert (index.tokens, index.counts(index.encode(["ab"]))[0]) == (7, 2)


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    tiny.model("gpt2").save_pretrained(tmp_path / "model")
    with pytest.raises(PhasetraceError, match="cannot be loaded"):
        build_index(["some text"], tmp_path / "model", tmp_path / "index")
    assert not (tmp_path / "index").exists()


@pytest.mark.parametrize("renames", [1, 2, 3, 5, 7, 10])
def test_it_resumes_after_a_kill_at_any_point(tmp_path, numbers, documents, built, cli, renames):
    corpus, out = jsonl(tmp_path / "corpus.jsonl", as_texts(documents)), tmp_path / "killed"
    arguments = ["index", corpus, "--tokenizer", numbers, "--out", out, "--shard-tokens", "700"]
    dying = f"""
import os, pathlib, sys
from phasetrace.cli import main
left, replace = [None] * {renames}, pathlib.Path.replace
pathlib.Path.replace = lambda *paths: (left.pop(), replace(*paths)) if left else os.kill(os.getpid(), 9)
main(sys.argv[1:])
"""
    assert subprocess.run([sys.executable, "-c", dying, *arguments], capture_output=True).returncode == -9
    with pytest.raises(PhasetraceError, match="killed is unfinished"):
        NgramIndex.open(out)
    first = (out / "table.0").stat().st_ino if renames >= 7 else None
    assert cli(*arguments).status == 0
    assert parts(out) == parts(built) and not list(out.rglob("*.tmp"))
    assert NgramIndex.open(out).find(as_texts(documents)[0]).documents[0].line == 1
    assert first in (None, (out / "table.0").stat().st_ino)


def test_a_bad_row_is_named_and_the_shards_before_it_are_kept(tmp_path, numbers, documents, built, cli, monkeypatch):
    monkeypatch.setattr("phasetrace.ngram.batch_tokenization.BATCH_BYTES", 200)
    texts = as_texts(documents)
    arguments = [
        "index",
        tmp_path / "c.jsonl",
        "--tokenizer",
        numbers,
        "--out",
        tmp_path / "out",
        "--shard-tokens",
        700,
    ]
    jsonl(tmp_path / "c.jsonl", [*texts[:70], None, *texts[70:]])
    failed = cli(*arguments)
    assert failed.status == 2 and "c.jsonl, line 71: the text is null" in failed.err
    jsonl(tmp_path / "c.jsonl", texts)
    assert "Shard 1 is done" in cli(*arguments).err
    assert parts(tmp_path / "out") == parts(built)


def test_another_corpus_or_tokenizer_leaves_an_index_as_it_is(tmp_path, numbers, documents, built):
    before, texts = parts(built), as_texts(documents)
    for corpus in (texts[:-1], ["5 5", *texts[1:]], [*texts[:-1], "5 5"]):
        with pytest.raises(PhasetraceError, match="an index of other text"):
            build_index(corpus, numbers, built)
    with pytest.raises(PhasetraceError, match="encodes differently"):
        build_index(texts, number_tokenizer(tmp_path / "other.json", 601), built)
    assert parts(built) == before and NgramIndex.open(built).documents == 80


def test_text_added_at_the_end_becomes_new_shards(numbers, documents, built):
    assert build_index([*as_texts(documents), "599 598 597"], numbers, built).counts([[599, 598, 597]])[0] == 1


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 3] ^= 1
    path.write_bytes(content)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-8])


def zero_the_end(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


@pytest.mark.parametrize("harm", [flip_a_byte, cut_short, Path.unlink])
@pytest.mark.parametrize("name", ["tokenized.1", "table.0", "offset.2"])
def test_damage_is_refused_by_name_and_mended_by_building_again(numbers, documents, built, harm, name):
    whole = parts(built)
    harm(built / name)
    with pytest.raises(PhasetraceError, match=f"{built} is damaged.*{name}"):
        NgramIndex.open(built)
    build_index(as_texts(documents), numbers, built)
    assert parts(built) == whole


@pytest.mark.parametrize("harm", [cut_short, zero_the_end, Path.unlink, lambda path: path.write_bytes(b"")])
@pytest.mark.parametrize("name", ["tokenized.0", "table.0", "offset.0"])
def test_a_broken_download_of_their_index_is_refused(tmp_path, documents, harm, name):
    harm(write_by_hand(tmp_path / "theirs", [documents]) / name)
    with pytest.raises(PhasetraceError, match=f"theirs is damaged.*{name}"):
        NgramIndex.open(tmp_path / "theirs")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("phasetrace.json", "{"),
        ("phasetrace.json", "[]"),
        ("phasetrace.json", None),
        ("tokenizer/tokenizer.json", "{}"),
    ],
)
def test_a_damaged_record_is_refused(built, name, content):
    (built / name).unlink() if content is None else (built / name).write_text(content)
    with pytest.raises(PhasetraceError, match="damaged"):
        NgramIndex.open(built)


def test_folders_must_belong_together(tmp_path, numbers, documents, built):
    theirs, few = write_by_hand(tmp_path / "theirs", [documents]), number_tokenizer(tmp_path / "few.json", 10)
    assert NgramIndex.open([built, theirs]).counts([[1]])[0] == 2 * count(documents, [1])
    build_index(["1 2"], few, tmp_path / "other")
    wide = write_by_hand(tmp_path / "wide", [documents], 4)
    for folders, tokenizer, message in [
        ([built, built], None, "once"),
        ([built, shutil.copytree(built, tmp_path / "copy")], None, "the same text"),
        ([built, tmp_path / "other"], None, "encodes differently"),
        ([built], few, "encodes differently"),
        ([theirs], few, "was not built with the tokenizer"),
        ([theirs, wide], None, "different sizes"),
        ([tmp_path], None, "is not an index"),
        ([tmp_path / "absent"], None, "There is no index"),
    ]:
        with pytest.raises(PhasetraceError, match=message):
            NgramIndex.open(folders, tokenizer=tokenizer)
    with pytest.raises(PhasetraceError, match="--index-tokenizer"):
        NgramIndex.open(theirs).encode(["1"])


def test_a_missing_shard_of_theirs_is_refused(tmp_path, documents):
    folder = write_by_hand(tmp_path / "theirs", [documents] * 3)
    for file in folder.glob("*.1"):
        file.unlink()
    with pytest.raises(PhasetraceError, match="no shard 1"):
        NgramIndex.open(folder)


def test_wrong_calls_leave_no_trace(tmp_path, numbers, cli):
    (tmp_path / "corpus").mkdir()
    corpus, out = jsonl(tmp_path / "corpus" / "a.jsonl", ["1 2"]), tmp_path / "index"
    for arguments, message in [
        ([corpus, tmp_path / "absent", "--out", out], "There is no file"),
        ([corpus, corpus.parent, "--out", out], "in the corpus twice"),
        ([jsonl(tmp_path / "blank.jsonl", [" "]), "--out", out], "no text to index"),
        ([corpus, "--out", out, "--memory", "8"], "such as 8GB"),
        ([corpus, "--out", out, "--memory", "50MB"], "too little"),
        ([corpus, "--out", out, "--column", "body"], "no column 'body'"),
        ([corpus, "--out", corpus.parent], "holds other files"),
        ([corpus.parent, "--out", corpus.parent / "index"], "inside the corpus"),
    ]:
        done = cli("index", *arguments, "--tokenizer", numbers)
        assert done.status == 2 and message in done.err
    assert not out.exists() and list(corpus.parent.iterdir()) == [corpus]


def test_two_builders_do_not_share_a_folder(numbers, documents, built):
    with FileLock(built / ".lock"), pytest.raises(PhasetraceError, match="Another process"):
        build_index(as_texts(documents), numbers, built)


def test_a_text_too_long_for_the_budget_is_named(tmp_path, numbers):
    with pytest.raises(PhasetraceError, match=r"row 2: a text of 20\.0 MB .* Raise --memory"):
        build_index(["1", "1 " * 10**7], numbers, tmp_path / "index", memory="2GB")


@pytest.mark.parametrize("width", [2, 4])
@pytest.mark.parametrize("total", [2 * 10**9, 12 * 10**9, 15 * 10**9, 500 * 10**9])
def test_a_shard_and_its_sorting_fit_the_budget(monkeypatch, width, total):
    monkeypatch.setattr(memory_budget, "machine_memory", lambda: total)
    size = memory_budget.plan_memory(total, width, None).shard_tokens * width
    assert 0.3 * total < size * (5 if size < 2**31 else 9) < total


def test_the_stored_index_of_format_1_opens():
    index = NgramIndex.open(Path(__file__).parents[1] / "fixtures" / "index-format-1")
    assert (index.documents, index.tokens) == (3, 9)
    assert index.probabilities(index.encode(["7 1 2"]), index.encode(["3"]))[0].tolist() == [0.5]


def test_a_misspelt_name_in_a_list_is_not_indexed_as_a_text(tmp_path, numbers):
    (tmp_path / "corpus").mkdir()
    jsonl(tmp_path / "corpus" / "a.jsonl", ["1 2"])
    for names in ([str(tmp_path / "corpus"), str(tmp_path / "corpsu")], ["absent.jsonl"]):
        with pytest.raises(PhasetraceError, match="There is no file or folder"):
            build_index(names, numbers, tmp_path / "index")


def test_a_bad_row_costs_neither_a_large_part_of_a_shard_nor_a_finished_index(
    tmp_path, numbers, documents, built, monkeypatch
):
    monkeypatch.setattr("phasetrace.ngram.batch_tokenization.BATCH_BYTES", 200)
    texts = as_texts(documents)
    with pytest.raises(PhasetraceError, match="row 90"):
        build_index([*texts, *texts[:9], None], numbers, built)
    assert NgramIndex.open(built).documents == 80
    monkeypatch.setattr("phasetrace.ngram.building.TOKENS_WORTH_KEEPING", 1000)
    with pytest.raises(PhasetraceError, match="row 71"):
        build_index([*texts[:70], None], numbers, tmp_path / "other")
    kept = (tmp_path / "other" / "table.0").stat().st_ino
    assert build_index(texts, numbers, tmp_path / "other").tokens == NgramIndex.open(built).tokens
    assert (tmp_path / "other" / "table.0").stat().st_ino == kept and (tmp_path / "other" / "table.1").exists()
