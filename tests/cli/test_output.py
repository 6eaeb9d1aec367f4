"""What every command prints."""

import csv
import io

import pytest

from phasetrace import Checkpoint
from phasetrace.cli.output import print_rows

from support.runs import features, simulated_run


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_names_stay_text_in_the_terminal_and_in_csv(cli):
    names = ["=SUM(A1)", "[red]\x1b[2J\nx"]
    simulated_run("run", [(Checkpoint(name, stage=name), features(1 + index)) for index, name in enumerate(names)])
    assert "From =SUM(A1) to [red]\\x1b[2J\\nx," in cli("phases", "run").out
    exported = {row["checkpoint"] for row in csv.DictReader(io.StringIO(cli("export", "run").out))}
    assert exported == {"'=SUM(A1)", "[red]_x001B_[2J\nx"}


def test_a_table_of_scores_leaves_out_breakdowns_and_most_values_of_k(capsys):
    names = [("sampled:long", "share"), ("sampled", "pass@k"), *(("sampled", f"pass@{k}") for k in range(1, 7))]
    common = {"checkpoint": "model", "measure": "grade", "value": 0.5, "low": None, "high": None, "n": 6}
    print_rows([common | {"variant": variant, "metric": metric} for variant, metric in names], json=False)
    metrics = [line.split()[0] for line in capsys.readouterr().out.splitlines()[2:] if line]
    assert metrics == ["pass@k", "pass@1", "pass@2", "pass@4", "pass@6"]
