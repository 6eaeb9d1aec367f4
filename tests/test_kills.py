"""A hundred kills at random moments, of the four commands that write the most."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from phasetrace import Run

from support import tiny

TRAINING = """steps = 40
measure_at = 4
[task]
name = "parity:8"
test_size = 20
[model]
layers = 1
width = 16
heads = 2
[objective]
name = "ntp"
"""
COMMANDS = {
    "trace": "trace sft --texts probe.jsonl --layers all",
    "evaluate": "evaluate sft --task short-answer --data questions.jsonl --samples 16 --loss held=probe.jsonl",
    "train": "train train.toml",
    "index": "index corpus.jsonl --tokenizer sft/checkpoint-0 --shard-tokens 8000",
}


def files_in(folder):
    """Without what differs between any two runs: the names of the writers' logs, and the keys made from its path."""
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file() or path.name[0] == ".")
    return {
        name
        for name in names
        if name.parts[0] not in (".locks", "metrics", "earlier", "arrays", "details", "samples") or name.name[0] == "."
    }


def measurements(folder):
    run = Run.open(folder)
    rows = [row | {"checkpoint": Path(row["checkpoint"]).name} for row in run.rows(all_series=True)]
    return run.status, rows, run.steps(all_series=True)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("command", COMMANDS)
def test_kills_lose_nothing_double_nothing_and_leave_nothing(tmp_path, command):
    tiny.save_series(tmp_path / "sft", range(0, 80, 10))
    tiny.write_texts(tmp_path / "probe.jsonl", 200)
    tiny.write_texts(tmp_path / "corpus.jsonl", 20_000)
    (tmp_path / "questions.jsonl").write_text(
        "\n".join(json.dumps({"question": text, "answer": "w1"}) for text in tiny.texts(12))
    )
    (tmp_path / "train.toml").write_text(TRAINING)
    (scratch := tmp_path / "scratch").mkdir()
    variables = {"TMPDIR": str(scratch), "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    call = [sys.executable, "-m", "support.killing", "25", *COMMANDS[command].split()]
    done = subprocess.run(call, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    whole, killed = tmp_path / "whole", list(tmp_path.glob("killed-*"))
    assert len(killed) >= 7
    for folder in killed:
        assert files_in(folder) == files_in(whole)
        if command != "index":
            assert measurements(folder) == measurements(whole)
        for name in files_in(whole):
            if (command == "index" or name.suffix == ".safetensors") and (whole / name).is_file():
                assert (folder / name).read_bytes() == (whole / name).read_bytes(), name
    assert not [path for path in scratch.iterdir() if path.name.startswith(("phasetrace", "tmp"))]
