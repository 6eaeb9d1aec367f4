import bz2
import csv
import gzip
import io
import json
import lzma

import datasets
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from phasetrace import PhasetraceError, PhasetraceWarning
from phasetrace.data.formats import json_values, text_files
from phasetrace.data.probes.probe_texts import FINEWEB, read_probe
from phasetrace.data.seeded_random import in_random_order

TEXTS = ("Café, “quoted”; and more", 'a "b" c', "line\u2028separator and\x85next", "007")
PROBE = tuple(in_random_order(TEXTS))
ROWS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]


def as_csv(texts=TEXTS, header=("id", "text"), **dialect):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **dialect).writerows([header, *enumerate(texts)])
    return out.getvalue()


CLEAN = {
    "a.txt": "\n".join(TEXTS) + "\n",
    "a.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
    "a.json": json.dumps(ROWS, indent=2, ensure_ascii=False) + "\n",
    "a.csv": as_csv(),
    "a.tsv": as_csv(delimiter="\t"),
}
MESSES = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def probe_from(folder, name, content, **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_probe(str(folder / name), **options)


def shuffled(*texts):
    return tuple(in_random_order(texts))


@pytest.mark.parametrize("mess", MESSES)
@pytest.mark.parametrize("name", CLEAN)
def test_a_messy_file_gives_the_clean_texts(tmp_path, name, mess):
    assert probe_from(tmp_path, f"{name}.gz" if mess == "gzip" else name, MESSES[mess](CLEAN[name])).texts == PROBE


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", as_csv(delimiter=";")),
        ("a.csv", "sep=;\n" + as_csv(delimiter=";")),
        ("a.csv", "Our probe, second draft\n,\n" + as_csv(header=("ID", " Text "))),
        ("a.csv", "Text\n" + CLEAN["a.txt"]),
        ("a.json", json.dumps(TEXTS)),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("a.json", json.dumps({"text": TEXTS})),
        ("a.json", CLEAN["a.jsonl"]),
        ("a.JSONL", CLEAN["a.json"]),
        ("a.jsonl", CLEAN["a.jsonl"].replace('"text"', '"question"')),
    ],
)
def test_other_shapes_give_the_same_texts(tmp_path, name, content):
    assert probe_from(tmp_path, name, content).texts == PROBE


def test_columnar_files_and_saved_data_sets(tmp_path):
    table = pyarrow.Table.from_pylist(ROWS)
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    pyarrow.feather.write_feather(table, tmp_path / "a.arrow")
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    for name in ("a.parquet", "a.arrow", "saved"):
        assert read_probe(str(tmp_path / name)).texts == PROBE


def test_a_folder_is_read_in_natural_order_without_its_licence(tmp_path):
    for name in ("part10.txt", "part2.txt", "LICENSE.txt", "README.md"):
        (tmp_path / name).write_text(f"from {name}\n")
    probe = read_probe(str(tmp_path))
    assert probe.texts == shuffled("from part2.txt", "from part10.txt")
    assert probe.places == shuffled("part2.txt, line 1", "part10.txt, line 1")


def test_empty_texts_are_dropped_and_counted_and_places_are_lines(tmp_path):
    probe = probe_from(tmp_path, "a.jsonl", '{"text": "a"}\n\n{"text": " "}\n{"text": "b"}\n', limit=2)
    assert (probe.texts, probe.places, probe.dropped) == (shuffled("a", "b"), shuffled("line 1", "line 4"), 1)
    assert "1 empty text" in probe.notes()[0]


def test_a_column_can_be_named(tmp_path):
    assert probe_from(tmp_path, "a.csv", as_csv(header=("n", "My Prompt")), column="my prompt").texts == PROBE


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Столица России — Москва.", "cp1251"),
        ("Janet’s café sells “crème brûlée” at the CAFÉ” for 5 €.", "cp1252"),
        ("Łódź leży w środkowej części kraju.", "cp1250"),
        ("Η Αθήνα είναι η πρωτεύουσα.", "cp1253"),
        ("中国的首都是北京。", "gbk"),
        ("日本の首都は東京です。", "cp932"),
    ],
)
@pytest.mark.parametrize("plain_lines", [1, 30_000])
def test_a_windows_file_is_read_in_its_encoding_however_late_that_shows(tmp_path, text, encoding, plain_lines):
    content = "A line of plain text.\r\n" * plain_lines + text
    with pytest.warns(PhasetraceWarning, match="is read as"):
        assert text in probe_from(tmp_path, "a.txt", content.encode(encoding), limit=None).texts


@pytest.mark.parametrize("start", ["# coding: latin-1\n", '<meta charset="windows-1251">\n', "\x1b[1m%PDF-1.4\n"])
def test_utf8_is_read_as_such_whatever_its_text_declares(tmp_path, start):
    assert "Café ½" in probe_from(tmp_path, "a.txt", start + "plain\n" * 5000 + "Café ½", limit=None).texts


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.jsonl.xz", "a.jsonl.bz2", "a.jsonl", "part-00000", "a.zst"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress, text_files.zstd.compress])
def test_the_content_says_how_a_file_is_compressed(tmp_path, name, compress):
    assert probe_from(tmp_path, name, compress(CLEAN["a.jsonl"].encode())).texts == PROBE


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, text_files.zstd.compress])
@pytest.mark.parametrize("damage", [lambda data: data[:-20], lambda data: data[:12] + b"\xff" * 40 + data[52:]])
def test_a_damaged_compressed_file_is_named(tmp_path, compress, damage):
    with pytest.raises(PhasetraceError, match=r"a\.txt"):
        probe_from(tmp_path, "a.txt", damage(compress("".join(f"line {index}\n" for index in range(500)).encode())))


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=30),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=5), inner, max_size=4),
)


@given(st.lists(JSON_VALUES, max_size=8), st.sampled_from([None, 1]), st.integers(1, 9))
def test_a_list_is_streamed_to_the_same_items_wherever_its_pieces_end(tmp_path_factory, items, indent, piece):
    (path := tmp_path_factory.mktemp("json") / "a.json").write_text(json.dumps(items, indent=indent))
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(text_files, "_BLOCK", piece)
        patched.setattr(json_values, "_AHEAD", 1)
        assert [value for _, value in json_values.read_json_values(path)] == items


def test_half_a_character_is_replaced(tmp_path):
    assert probe_from(tmp_path, "a.json", '["cut \\ud83d", "b"]').texts == shuffled("cut \ufffd", "b")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": null}\n', r"a\.jsonl, line 2: the text is null"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b\n', "line 2: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', "line 2: no column 'text'"),
        ("a.jsonl", '{"q": "a", "r": "b"}\n', "Choose one with --column; it has 'q' and 'r'"),
        ("a.json", "[" * 100_000, "nested deeper than the limit"),
        ("a.json", "[" * 300 + "]" * 300, "nested deeper than the limit"),
        ("a.csv", "first text\nsecond\nthird\n", "no column is named `text`"),
        ("a.csv", "prompt,type\na,text\nb,code\nc,math\n", "no column is named `text`"),
        ("a.jsonl", '{"key": "x1", "messages": []}\n', "no column is named `text`"),
        ("a.csv", "id,text\n1,a,b\n", "line 2: 3 cells under a header of 2"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "line 2: broken quoting"),
        ("a.csv", "text,Text\na,b\n", "two columns named 'text'"),
        ("a.txt", "", "at least two texts"),
        ("a.txt", "déjà “vu”\n".encode() + b"caf\xe9\n", "mixes UTF-8"),
        ("a.txt", "é\n".encode() * 50_000 + b"caf\xe9\n", "line 50001: is not in the encoding of the rest"),
        ("a.json", '[\n"a",\n"b"\n"c"]', "line 4: not valid JSON"),
        ("a.json", '["a", "b",', "not valid JSON"),
        ("a.txt.gz", gzip.compress(b"a\n" * 1000, mtime=0)[:-10], "cannot be read"),
        ("a.parquet", "not parquet", "not a readable Parquet"),
        ("a.xlsx", b"PK\x03\x04\x14\x00" + bytes(40), "is not text or a table"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_names_its_cause(tmp_path, name, content, cause):
    with pytest.raises(PhasetraceError, match=cause):
        probe_from(tmp_path, name, content)


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_LINE", 100)
    with pytest.raises(PhasetraceError, match="line 2: longer than the limit"):
        probe_from(tmp_path, "a.txt", "a\n" + "b" * 1000)


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff")).filter(str.strip), min_size=2))
def test_any_texts_survive_csv_and_jsonl(tmp_path_factory, texts):
    folder = tmp_path_factory.mktemp("texts")
    jsonl = "\n".join(json.dumps({"text": text}, ensure_ascii=False) for text in texts)
    assert (
        probe_from(folder, "a.csv", as_csv(texts)).texts
        == probe_from(folder, "a.jsonl", jsonl).texts
        == shuffled(*texts)
    )


def test_the_builtin_probe_is_distinct_prose_in_a_fixed_order():
    probe = read_probe("builtin")
    assert len(set(probe.texts)) == len(probe.texts) > 1000
    assert min(len(text.split()) for text in probe.texts) >= 30
    assert read_probe("builtin", limit=50).texts == probe.texts[:50]


def test_fineweb_is_streamed_from_the_hub_only_as_far_as_needed(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", hub.url)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    # The dataset viewer is another host, which the stand-in does not play.
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
    (folder := tmp_path / "fineweb").mkdir()
    card = "---\nconfigs:\n- config_name: sample-10BT\n  data_files:\n  - split: train\n    path: '*.parquet'\n---\n"
    (folder / "README.md").write_text(card)
    for name in ("0.parquet", "1.parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), folder / name)
    hub.publish("HuggingFaceFW/fineweb", "main", folder)
    probe = read_probe(FINEWEB, limit=3)
    assert (probe.texts, probe.places[-1]) == (TEXTS[:3], "row 3")
    assert ("main", "1.parquet") not in hub.downloads
    with pytest.raises(PhasetraceError, match="could not be streamed from the hub"):
        read_probe("nobody/nothing")
