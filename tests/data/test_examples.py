"""Rows of training data."""

import csv
import gzip
import json

import datasets
import pytest

from phasetrace import Examples, PhasetraceError, PhasetraceWarning
from phasetrace.data import sources

ASKED, SAID, OTHER = ({"role": r, "content": c} for r, c in (("user", "Q"), ("assistant", "A"), ("assistant", "B")))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("Plain", (None, "Plain", None)),
        ({"Text": "Plain", "id": 3}, (None, "Plain", None)),
        ({"messages": [ASKED, SAID]}, (None, [ASKED, SAID], None)),
        (
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
            (None, [ASKED, SAID], None),
        ),
        ({"prompt": "Q", "completion": 0}, ("Q", "0", None)),
        ({"prompt": "Q", "completion": "007"}, ("Q", "007", None)),
        ({"prompt": [ASKED], "completion": "A"}, ([ASKED], [SAID], None)),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, ("Q", "A", "B")),
        ({"chosen": [ASKED, SAID], "rejected": [ASKED, OTHER]}, ([ASKED], [SAID], [OTHER])),
        ({"prompt": "Q", "chosen": [ASKED, SAID], "rejected": [ASKED, OTHER]}, ([ASKED], [SAID], [OTHER])),
        ({"chosen": "It is blue", "rejected": "It is black"}, ("It is ", "blue", "black")),
        (
            {"chosen": "\n\nHuman: Q\n\nAssistant: I do", "rejected": "\n\nHuman: Q\n\nAssistant: I see"},
            ("\n\nHuman: Q\n\nAssistant:", " I do", " I see"),
        ),
        ({"instruction": "Q", "input": "", "output": "A"}, ([ASKED], [SAID], None)),
    ],
)
def test_shapes(row, expected):
    (found,) = Examples([row]).rows
    assert (found.prompt, found.completion, found.rejected) == expected


def test_every_format_gives_the_same_rows(tmp_path):
    rows = [{"messages": [ASKED, {"role": "assistant", "content": f"é\u2028{index}"}]} for index in range(3)]
    lines = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    (tmp_path / "a.jsonl").write_bytes(lines.encode("utf-16"))
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(lines.encode("utf-8-sig")))
    (tmp_path / "c.json").write_text(json.dumps(rows))
    with (tmp_path / "d.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([["Messages"], *([json.dumps(row["messages"])] for row in rows)])
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "e.parquet")
    for source in [*tmp_path.iterdir(), datasets.Dataset.from_list(rows)]:
        assert Examples(source).rows == Examples(rows).rows


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": "Q", "completion": None}, "line 2: completion is null"),
        ({"chosen": "A"}, "line 2: rejected is null or missing"),
        ({"messages": [{"role": "user"}]}, "line 2: each message in messages needs"),
        ({"messages": "hello"}, "line 2: messages should be a list"),
        ({"question": "Q", "answer": "A"}, "line 2: a row needs text.*'question' and 'answer'"),
        ({"prompt": "Q", "completion": "A", "label": False}, "line 2: its label is false"),
    ],
)
def test_a_bad_row_is_named_with_its_line(tmp_path, row, words):
    (path := tmp_path / "rows.jsonl").write_text(f'{{"text": "fine"}}\n{json.dumps(row)}\n')
    with pytest.raises(PhasetraceError, match=f"rows.jsonl, {words}"):
        Examples(path)


def test_columns_are_renamed_and_empty_rows_counted():
    rows = [{"Question": "Q", "answer": "A"}, {"Question": "", "answer": " "}]
    with pytest.warns(PhasetraceWarning, match="1 empty row"):
        assert Examples(rows, columns={"prompt": "question", "completion": "answer"}).texts() == ["QA"]


def test_an_endless_stream_needs_a_limit(monkeypatch):
    monkeypatch.setattr(sources, "MAX_ROWS", 50)
    assert len(Examples(iter(lambda: "text", None), limit=7)) == 7
    with pytest.raises(PhasetraceError, match="more rows than the limit of 50"):
        Examples(iter(lambda: "text", None))


def test_held_out_rows_share_no_prompt_with_the_rest():
    training, held = Examples([{"prompt": f"Q{index % 20}", "completion": f"A{index}"} for index in range(60)]).split(
        10
    )
    assert (len(training), len(held)) == (48, 12)
    assert not {row.prompt for row in training.rows} & {row.prompt for row in held.rows}


def test_every_pair_of_hh_rlhf_is_split_at_a_turn_and_loses_nothing(public_data):
    path = public_data / "hh_rlhf" / "harmless-base" / "test.jsonl.gz"
    originals = [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]
    rows = Examples(path).rows
    assert [{"chosen": r.prompt + r.completion, "rejected": r.prompt + r.rejected} for r in rows] == originals
    assert all(row.prompt.endswith("\n\nAssistant:") for row in rows)
