"""`phasetrace phases`."""

from pathlib import Path

import pytest

from support.runs import pretraining, simulated_run


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_phases_of_a_run_and_of_a_flat_table(cli):
    simulated_run("run", pretraining())
    assert [(p["name"], p["start"]) for p in cli("phases", "run", "--json").json()[:2]] == [
        ("warmup", 0),
        ("expansion", 16),
    ]
    Path("flat.csv").write_text("step,rankme\n1,100\n2,101\n4,99\n8,100\n")
    assert cli("phases", "flat.csv", "--json").json() == []
    assert "too few checkpoints to tell" in cli("phases", "flat.csv").out
    Path("flat.csv").write_text("step,rankme\n" + "".join(f"{step},{100 + step % 3}\n" for step in range(10)))
    assert "shows no phase" in cli("phases", "flat.csv").out
