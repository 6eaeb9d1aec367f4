"""`phasetrace trace`: its table, JSON, dry run and exit status."""

from pathlib import Path

import pytest

from phasetrace import Run
from phasetrace.runs.records import COLUMNS

from support import tiny


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def traced(cli, tmp_path):
    tiny.save_series(tmp_path / "out", [30, 270])
    tiny.write_texts(tmp_path / "probe.jsonl")
    return lambda *options: cli("trace", "out", "--texts", "probe.jsonl", "--out", "run", *options)


def test_trace_prints_a_table_and_keeps_progress_off_standard_output(traced):
    result = traced("--layers", "1,last")
    assert result.status == 0
    assert [line.split()[:3] for line in result.out.splitlines()[2:6]] == [
        [f"checkpoint-{step}", str(step), layer] for step in (30, 270) for layer in ("layer-1", "last")
    ]
    assert "[2/2] checkpoint-270 (about" in result.err and "Report: run" in result.err


def test_trace_json_is_the_runs_rows_under_this_calls_settings(traced):
    first, second = traced("--json").json(), traced("--json", "--max-tokens", 4).json()
    assert {tuple(row) for row in first} == {COLUMNS}
    assert first != second == Run.open("run").rows()


def test_a_failed_checkpoint_gives_status_1_and_the_others_rows(traced):
    Path("out/checkpoint-30/model.safetensors").unlink()
    result = traced("--json")
    assert (result.status, {row["step"] for row in result.json()}) == (1, {270})
    assert "checkpoint-30: Failed" in result.err


def test_a_dry_run_shows_the_plan(traced):
    assert "2 checkpoints: 2 to measure" in traced("--dry-run").out
    assert [row["state"] for row in traced("--dry-run", "--json", "--checkpoints", 1).json()] == ["to measure"]
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--layers", "top"], "`last-prenorm`, `all`, or numbers"),
        (["--layers", "9"], "no layer 9"),
        (["--pooling", "max"], "no pooling 'max'"),
        (["--dtype", "int8"], "no dtype 'int8'"),
        (["--device", "tpu"], "no device 'tpu'"),
        (["--limit", "1"], "at least 2 texts"),
        (["--checkpoints", "0"], "at least 1"),
        (["--alpha-window", "9"], "two ranks"),
        (["--alpha-window", "9,3"], "cannot be fitted"),
        (["--scores", "gone.csv"], "no file or folder gone.csv"),
        (["--column", "prompt"], "no column 'prompt'"),
    ],
)
def test_a_wrong_option_gives_status_2_and_its_cause(traced, options, cause):
    result = traced(*options)
    assert (result.status, result.out) == (2, "")
    assert cause in result.err


def test_export_says_when_its_rows_are_not_all_or_not_the_last_tried(traced, cli):
    traced(), traced("--max-tokens", 4)
    assert "of earlier settings" in cli("export", "run").err
    assert len({row["series"] for row in cli("export", "run", "--json", "--all-series").json()}) == 2
    traced("--layers", 9)
    assert "last settings of geometry gave no rows" in cli("export", "run").err
