import numpy as np
import pytest

from phasetrace import PhasetraceError, Run, find_phases, spectrum_rows, trace_features

from support.runs import STEPS, THREE_PHASES, features

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "jax").mkdir()
    for step, alpha in zip(STEPS, THREE_PHASES, strict=True):
        np.save(tmp_path / "jax" / f"features_{step}.npy", features(alpha))
    return tmp_path / "jax"


def test_a_series_of_files_gives_each_ones_rows_and_the_phases(folder, tmp_path, cli):
    result = cli("spectrum", *sorted(folder.iterdir()), "--out", tmp_path / "run")
    assert result.status == 0 and "warm-up, then expansion, then compression" in result.out
    run = Run.open(tmp_path / "run")
    assert [checkpoint.step for checkpoint in run.checkpoints()] == STEPS and len(find_phases(run)) == 3
    expected = spectrum_rows(features(THREE_PHASES[2]))
    assert [{name: row[name] for name in expected[0]} for row in run.rows() if row["step"] == 16] == expected
    assert "another program saved" in (run.path / "report.html").read_text()
    logs = list((run.path / "metrics").iterdir())
    assert trace_features(folder, run).rows() == run.rows() and list((run.path / "metrics").iterdir()) == logs


def test_files_with_other_numbers_of_rows_are_refused_and_nan_fails_one(folder, tmp_path):
    np.save(folder / "features_4.npy", features(1)[:99])
    with pytest.raises(PhasetraceError, match=r"features_4\.npy has 99"):
        trace_features(folder, tmp_path / "run")
    assert not (tmp_path / "run").exists()
    np.save(folder / "features_4.npy", features(1) * np.nan)
    assert list(trace_features(folder, tmp_path / "run").failures()) == [str(folder / "features_4.npy")]
