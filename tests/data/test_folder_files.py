"""Which files of a folder are read."""

import bz2
import gzip
import json
import logging
import lzma

import pytest

from phasetrace import Examples, PhasetraceError, PhasetraceWarning, Problems, load_task
from phasetrace.data.examples import held_out_examples
from phasetrace.data.probes.probe_texts import read_probe
from phasetrace.ngram.corpus import Corpus

DATA = [
    *("a.txt", "licensed_books/b.txt", "notices/c.txt", "d.txt.bz2", "e.txt.xz", "wiki.raw", "no_extension"),
    *("readme_corpus.txt", "license_plates.txt", "_drafts/f.txt", "copying_machines.md", "g.en.gz", "state/h.txt"),
]
NOT_DATA = [
    *("README.md", "LICENSE", "LICENSE.CC-BY-3.0.txt", "LICENSE-MIT", "DATA_LICENSE", "Notice.txt", ".hidden.txt"),
    *(".git/config", "__MACOSX/a.txt", "_SUCCESS", "a.txt~", "download.py", "SHA256SUMS", "dataset_info.json"),
]


def fill(folder, names, content=lambda name: f"from {name}\n"):
    for name in names:
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        compress = {".bz2": bz2.compress, ".xz": lzma.compress, ".gz": gzip.compress}.get(path.suffix, bytes)
        path.write_bytes(compress(content(name).encode()))
    return folder


def rows(name):
    row = {"question": name, "answer": "1", "prompt": name, "completion": "1"}
    return json.dumps(row) + "\n"


READERS = {
    "index": lambda folder: [record.value for record in Corpus(folder, None)],
    "probe": lambda folder: read_probe(str(folder)).texts,
    "examples": lambda folder: Examples(folder).texts(),
}


@pytest.mark.parametrize("reader", READERS)
def test_all_data_is_read_once_and_the_rest_is_listed(tmp_path, reader, caplog):
    folder = fill(tmp_path / "corpus", [*DATA, *NOT_DATA])
    (folder / "linked").symlink_to(fill(tmp_path / "elsewhere", ["far.txt"]))
    (folder / "notices" / "loop").symlink_to(folder)
    (folder / "again.txt").symlink_to(folder / "a.txt")
    with caplog.at_level(logging.INFO, "phasetrace"):
        assert sorted(READERS[reader](folder)) == sorted(f"from {name}" for name in [*DATA, "far.txt"])
    (message,) = caplog.messages
    read, skipped = message.split("Skipped: ")
    assert "14 files" in read and all(name in read for name in DATA)
    assert all(name.split("/")[0] in skipped for name in [*NOT_DATA, "again.txt"])


def test_what_may_be_data_and_cannot_be_read_is_a_warning(tmp_path):
    fill(tmp_path, ["a.txt", "b.txt"])
    (tmp_path / "more.zip").write_bytes(b"PK\x03\x04" + bytes(100))
    (tmp_path / "gone.txt").symlink_to(tmp_path / "nowhere")
    with pytest.warns(PhasetraceWarning, match=r"gone\.txt \(a broken link\); more\.zip \(not text"):
        assert len(read_probe(str(tmp_path)).texts) == 2


def test_a_corpus_of_code_is_read_with_its_indentation(tmp_path):
    fill(tmp_path, ["a.py"], lambda _: "def f():\r\n    return 1\r\n\r\n\tpass\r\n")
    assert READERS["index"](tmp_path) == ["def f():", "    return 1", "\tpass"]


@pytest.mark.parametrize(
    ("names", "tested", "trained"),
    [
        (["train.jsonl", "test.jsonl"], ["test.jsonl"], ["train.jsonl"]),
        (["train/a.jsonl", "val/a.jsonl", "dev/a.jsonl"], ["val/a.jsonl"], ["train/a.jsonl"]),
        (["x_train.jsonl", "test-0.jsonl", "test-1.jsonl", "all.jsonl"], ["test-0.jsonl", "test-1.jsonl"], None),
        (["contest.jsonl", "trains.jsonl"], ["contest.jsonl", "trains.jsonl"], ["contest.jsonl", "trains.jsonl"]),
        (["train.jsonl"], ["train.jsonl"], ["train.jsonl"]),
        (["data.jsonl", "validation.jsonl", "test.jsonl"], ["test.jsonl"], ["data.jsonl"]),
    ],
)
def test_splits_are_never_pooled(tmp_path, names, tested, trained):
    fill(tmp_path, names, rows)
    assert [item.question for item in load_task("math-answer", tmp_path).test_problems] == tested
    assert [item.prompt for item in held_out_examples(tmp_path).rows] == tested
    if trained:
        assert [item.prompt for item in Examples(tmp_path).rows] == trained
        assert [item.prompt for item in Problems(tmp_path, test_size=0)._rows] == trained


def test_a_corpus_has_splits_only_if_one_is_for_training(tmp_path):
    assert len(READERS["index"](fill(tmp_path, ["a.txt", "test_results.txt"]))) == 2
    with pytest.warns(PhasetraceWarning, match="the test split"):
        assert READERS["index"](fill(tmp_path / "wiki", ["wiki.train.raw", "wiki.test.raw"])) == ["from wiki.train.raw"]


def test_gsm8k_has_its_own_number_of_test_problems(public_data):
    assert len(load_task("gsm8k", public_data / "gsm8k").test_problems) == 1319


@pytest.mark.parametrize("format", ["jsonl", "json", "csv", "parquet"])
def test_verdicts_in_an_input_folder_are_not_graded_next_time(cli, tmp_path, format):
    fill(tmp_path, ["a.jsonl", "b.jsonl"], rows)
    first, second = (cli("grade", tmp_path, "--out", tmp_path / f"v.{format}", "--json") for _ in range(2))
    assert first.json() == second.json() and first.json()[0]["n"] == 2
    assert f"v.{format} (written by phasetrace)" in second.err


def test_a_folder_with_no_data_says_what_it_has(tmp_path):
    with pytest.raises(PhasetraceError, match=r"Skipped: README\.md \(documentation\)"):
        read_probe(str(fill(tmp_path, ["README.md"])))


@pytest.mark.parametrize(
    "pattern",
    ["{} set.jsonl", "split={}/a.jsonl", "{} (1).jsonl", "{}set.jsonl", "gsm8k{C}.jsonl", "{}/eval_0.jsonl"],
)
def test_splits_are_told_apart_however_they_are_spelled(tmp_path, pattern):
    names = [pattern.format(split, C=split.capitalize()) for split in ("train", "test")]
    assert [item.question for item in load_task("short-answer", fill(tmp_path, names, rows)).test_problems] == names[1:]


def test_a_column_of_splits_is_not_pooled(tmp_path):
    lines = [
        {"question": f"{split} {number}", "answer": "1", "split": split}
        for split in ("train", "test")
        for number in (1, 2)
    ]
    (path := tmp_path / "all.jsonl").write_text("\n".join(map(json.dumps, lines)))
    with pytest.warns(PhasetraceWarning, match="by its column split"):
        task = load_task("short-answer", path, train=path)
        assert [item.question for item in task.test_problems] == ["test 1", "test 2"]
        assert {item.question for item in task.training_problems(0, 2)} == {"train 1", "train 2"}


@pytest.mark.parametrize("reader", ["index", "probe"])
def test_titles_of_books_name_no_splits(tmp_path, reader):
    names = ["the_great_train_robbery.txt", "the_acid_test.txt", "val_kilmer.txt"]
    assert len(READERS[reader](fill(tmp_path, names))) == 3


def test_examples_as_a_probe_keep_their_indentation(tmp_path):
    (tmp_path / "a.txt").write_text("  indented\nplain\n")
    assert Examples(tmp_path).texts() == ["  indented", "plain"]
