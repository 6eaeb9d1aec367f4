"""`phasetrace export`."""

import csv
import io

import pyarrow.parquet
import pytest

from support.runs import pretraining, simulated_run


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_export_gives_the_same_rows_in_each_format(cli):
    rows = simulated_run("run", pretraining()).rows()
    assert cli("export", "run", "--format", "json").json() == rows
    assert [float(row["value"]) for row in csv.DictReader(io.StringIO(cli("export", "run").out))] == [
        r["value"] for r in rows
    ]
    cli("export", "run", "--out", "rows.parquet")
    assert pyarrow.parquet.read_table("rows.parquet").to_pylist() == rows
