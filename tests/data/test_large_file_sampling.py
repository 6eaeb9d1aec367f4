"""A limit takes a fair, seeded sample of all of a source, and reads little of a large one."""

import csv
import gzip
import io
import itertools
import json
import random
import shutil
from collections import Counter
from pathlib import Path

import datasets
import pandas
import psutil
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from phasetrace import Examples, PhasetraceError, PhasetraceWarning
from phasetrace.data import large_file_sampling, seeded_random
from phasetrace.data.examples import held_out_examples
from phasetrace.data.formats.byte_ranges import lines_starting_in
from phasetrace.data.formats.text_files import zstd
from phasetrace.data.probes.probe_texts import probe_of, read_probe
from phasetrace.data.seeded_random import random_order

FORMATS = [
    *("txt", "crlf.txt", "cr.txt", "utf16.txt", "jsonl", "lines.json", "json", "csv", "jsonl.gz", "txt.zst", "csv.gz"),
    *("parquet", "one-group.parquet", "feather", "arrow"),
]


def texts_of(count, start=0, lengths=(10, 400)):
    """Each begins with its number. Odd ones are long."""
    noise = random.Random(start)
    return [f"{index} é{noise.randbytes(lengths[index % 2] // 2).hex()}" for index in range(start, start + count)]


def numbers_of(texts):
    return [int(text.split()[0]) for text in texts]


def write(path, texts):
    name, rows = path.name, [{"text": text} for text in texts]
    if name.endswith(".parquet"):
        size = len(rows) if "one-group" in name else 20
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=size, use_dictionary=False)
    elif name.endswith(".feather"):
        pyarrow.feather.write_feather(pyarrow.Table.from_pylist(rows), path, chunksize=20)
    elif name.endswith(".arrow"):
        table = pyarrow.Table.from_pylist(rows)
        with pyarrow.ipc.new_stream(str(path), table.schema) as writer:
            writer.write_table(table, max_chunksize=20)
    else:
        content = _as_text(name, texts).encode("utf-16" if "utf16" in name else "utf-8")
        path.write_bytes({".gz": gzip.compress, ".zst": zstd.compress}.get(path.suffix, bytes)(content))
    return str(path)


def _as_text(name, texts):
    if ".csv" in name:
        csv.writer(out := io.StringIO()).writerows([("id", "text"), *enumerate(texts)])
        return out.getvalue()
    if ".jsonl" in name or "lines.json" in name:
        return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    if ".json" in name:
        return json.dumps({"data": texts})
    return ("\r\n" if "crlf" in name else "\r" if "cr." in name else "\n").join(texts)


def is_even_over(numbers, count, parts=4):
    """The number in each part of the source passes a chi-squared test against equal shares."""
    found = Counter(number * parts // count for number in numbers)
    return stats.chisquare([found[part] for part in range(parts)]).pvalue > 0.001


def long_share(numbers):
    return sum(number % 2 for number in numbers) / len(numbers)


@pytest.fixture
def scaled_down(monkeypatch):
    """A few hundred kilobytes count as a large source."""
    for name, value in {"READ_WHOLE": 2**17, "FIRST_ROUND": 2**15, "BLOCK": 2**8}.items():
        monkeypatch.setattr(large_file_sampling, name, value)


def test_every_order_is_equally_likely():
    orders = Counter(tuple(random_order(4, trial)) for trial in range(4800))
    assert set(orders) == set(itertools.permutations(range(4)))
    assert stats.chisquare(list(orders.values())).pvalue > 0.001


def test_a_folders_second_file_gives_its_share(tmp_path):
    write(tmp_path / "a.txt", texts_of(1000))
    write(tmp_path / "b.jsonl", texts_of(1000, start=1000))
    whole, sample = read_probe(str(tmp_path)), read_probe(str(tmp_path), limit=400)
    assert sorted(numbers_of(whole.texts)) == list(range(2000))
    assert is_even_over(numbers_of(sample.texts), 2000)
    assert whole.first(400) == sample
    assert all(
        place == f"{'a.txt' if number < 1000 else 'b.jsonl'}, line {number % 1000 + 1}"
        for number, place in zip(numbers_of(sample.texts), sample.places, strict=True)
    )
    assert sample.digest != probe_of(iter(texts_of(1000)), limit=400).digest


@pytest.mark.parametrize("kind", FORMATS)
def test_a_large_file_gives_a_fair_sample_and_in_the_end_each_text_once(tmp_path, scaled_down, kind):
    texts = texts_of(3000)
    path = write(tmp_path / f"a.{kind}", texts)
    sample, whole = read_probe(path, limit=500), read_probe(path, limit=3001)
    assert sorted(whole.texts) == sorted(texts)
    assert whole.first(500) == sample
    assert is_even_over(numbers_of(sample.texts), 3000)
    # Going by the byte would give 0.96.
    assert long_share(numbers_of(sample.texts)) == pytest.approx(0.5, abs=0.07)


def test_files_of_any_format_and_any_length_of_text_give_their_share(tmp_path, scaled_down):
    kinds = {"txt": 10, "jsonl": 1000, "jsonl.gz": 100, "csv": 10, "parquet": 500, "json": 50}
    for index, (kind, length) in enumerate(kinds.items()):
        write(tmp_path / f"{index}.{kind}", texts_of(1000, 1000 * index, (length, length)))
    assert is_even_over(numbers_of(read_probe(str(tmp_path), limit=900).texts), 6000, parts=6)


@pytest.mark.parametrize("kind", ["txt", "jsonl.gz", "parquet"])
def test_of_many_files_only_some_are_opened_from_all_over(tmp_path, scaled_down, monkeypatch, kind):
    monkeypatch.setattr(large_file_sampling, "FILES", 32)
    for index in range(200):
        write(tmp_path / f"{index}.{kind}", texts_of(10, 10 * index))
    opened, open_file = set(), Path.open
    monkeypatch.setattr(Path, "open", lambda path, *how, **more: opened.add(path) or open_file(path, *how, **more))
    assert is_even_over(numbers_of(read_probe(str(tmp_path), limit=60).texts), 2000)
    assert 32 <= len(opened) <= 66
    assert sorted(numbers_of(read_probe(str(tmp_path)).texts)) == list(range(2000))


def test_the_sample_is_the_same_wherever_the_folder_lies(tmp_path, scaled_down):
    (first := tmp_path / "here").mkdir()
    for index, name in enumerate(["part01.txt", "part1.txt", "part2.jsonl.gz", "part10.parquet"]):
        write(first / name, texts_of(500, 500 * index))
    second = shutil.copytree(first, tmp_path / "far" / "away 2")
    here, there = (read_probe(str(folder), limit=100) for folder in (first, second))
    assert (here.texts, here.places) == (there.texts, there.places)


def test_the_seeded_order_never_changes(tmp_path, scaled_down):
    """A change would give every stored run a new series the next time that its file is read."""
    assert list(itertools.islice(random_order(1000), 5)) == [428, 249, 672, 17, 970]
    path = write(tmp_path / "a.txt", [f"{index} text" for index in range(5000)])
    assert numbers_of(read_probe(path, limit=5).texts) == [1626, 2792, 3313, 460, 4003]


@pytest.mark.skipif(not hasattr(getattr(psutil.Process(), "io_counters", list)(), "read_chars"), reason="needs Linux")
@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "csv", "parquet"])
@pytest.mark.filterwarnings("ignore:.*can only be read from the start")
def test_little_of_a_large_source_is_read(tmp_path, scaled_down, monkeypatch, kind):
    for name, value in {"MOST_STREAMED": 2**18, "ROW_GROUPS": 16, "_TRIAL_BYTES": 2**12}.items():
        monkeypatch.setattr(large_file_sampling, name, value)
    for index in range(2):
        write(tmp_path / f"{index}.{kind}", texts_of(6000, 6000 * index, (1500, 1500)))
    # The first call may import, which reads too.
    sample = read_probe(str(tmp_path), limit=16)
    before = psutil.Process().io_counters().read_chars
    assert read_probe(str(tmp_path), limit=16) == sample
    assert psutil.Process().io_counters().read_chars - before < sum(f.stat().st_size for f in tmp_path.iterdir()) / 4
    assert {number // 6000 for number in numbers_of(sample.texts)} == {0, 1}


@pytest.mark.parametrize("kind", ["jsonl.gz", "csv", "one-group.parquet"])
def test_streams_past_the_budget_give_their_shares_from_their_starts(tmp_path, scaled_down, monkeypatch, kind):
    monkeypatch.setattr(large_file_sampling, "MOST_STREAMED", 2**19)
    write(tmp_path / f"a.{kind}", texts_of(3000, 0, (20, 20)))
    write(tmp_path / f"b.{kind}", texts_of(3000, 3000, (300, 300)))
    with pytest.warns(PhasetraceWarning, match="can only be read from the start"):
        sample, whole = (numbers_of(read_probe(str(tmp_path), limit=limit).texts) for limit in (500, 6000))
    assert is_even_over(sample, 6000, parts=2) and max(number % 3000 for number in sample) < 1500
    assert sorted(whole) == list(range(6000))


@given(st.lists(st.sampled_from([b"\n", b"\r", b"a", b"bcd" * 300])).map(b"".join), st.integers(1, 700))
def test_each_line_is_in_one_block(content, size):
    blocks = range(0, len(content), size)
    found = [line for start in blocks for line in lines_starting_in(io.BytesIO(content), start, size)]
    assert [line for _, line in found] == content.split()
    assert all(content[number - 1 :].startswith(line) for number, line in found)


def test_a_bad_line_of_a_large_file_is_named_by_its_byte(tmp_path, scaled_down):
    (path := tmp_path / "a.jsonl").write_text('{"text": "a"}\n' * 1000 + '{"text": \n')
    with pytest.raises(PhasetraceError, match=r"a\.jsonl, byte 14001: not valid JSON"):
        read_probe(str(path))


@pytest.mark.parametrize("container", [list, tuple, pandas.Series])
def test_texts_given_in_python_give_the_sample_of_their_file(tmp_path, container):
    texts = texts_of(300)
    assert probe_of(container(texts), limit=50).texts == read_probe(write(tmp_path / "a.txt", texts), limit=50).texts


def test_a_long_data_set_is_sampled_by_row_number_and_a_stream_gives_its_first(monkeypatch):
    rows = datasets.Dataset.from_dict({"text": texts_of(300)})
    expected = probe_of(texts_of(300), limit=50)
    monkeypatch.setattr(seeded_random, "_LONG", 100)
    assert probe_of(rows["text"], limit=50) == expected and probe_of(rows, limit=50).texts == expected.texts
    assert probe_of(map(str, itertools.count()), limit=3).texts == ("0", "1", "2")


def test_rows_to_measure_on_are_sampled_and_rows_to_train_on_are_the_first(tmp_path):
    texts = texts_of(1000)
    halves = [write(tmp_path / "a.jsonl", texts[:500]), write(tmp_path / "b.jsonl", texts[500:])]
    samples = [held_out_examples(data, 200).texts() for data in (str(tmp_path), halves, texts, Examples(texts))]
    assert is_even_over(numbers_of(samples[0]), 1000) and samples == [samples[0]] * 4
    assert held_out_examples(halves, 1000).texts() == texts
    assert Examples(halves, limit=200).texts() == texts[:200]


def test_rows_to_measure_on_are_sampled_from_a_large_file_too(tmp_path, scaled_down):
    assert is_even_over(numbers_of(held_out_examples(write(tmp_path / "a.jsonl", texts_of(3000)), 200).texts()), 3000)
