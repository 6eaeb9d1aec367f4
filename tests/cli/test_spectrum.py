"""`phasetrace spectrum`."""

import numpy as np
import pytest

from phasetrace import Spectrum
from phasetrace.runs.records import COLUMNS

from support.runs import features


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_spectrum_equals_the_library(cli):
    np.save("features.npy", features(1))
    rows = {row["metric"]: row for row in cli("spectrum", "features.npy", "--json").json()}
    assert rows["rankme"]["value"] == Spectrum.from_features(features(1)).rankme()
    assert tuple(rows["alpha"]) == COLUMNS
    assert f"{rows['alpha']['low']:.3f} to" in cli("spectrum", "features.npy").out
