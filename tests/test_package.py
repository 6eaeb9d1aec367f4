"""The package's public names, which are imported on first use."""

import subprocess
import sys

import pytest

import phasetrace


def output_of(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip()


def test_importing_the_package_imports_no_torch():
    assert (
        output_of("import sys, phasetrace; phasetrace.Run; dir(phasetrace); print('torch' in sys.modules)") == "False"
    )


def test_every_listed_name_exists_and_no_other():
    assert set(dir(phasetrace)) == {*phasetrace.__all__, "__version__"} > {"Batch", "Measure", "Objective"}
    assert all(callable(getattr(phasetrace, name)) for name in phasetrace.__all__)
    assert phasetrace.__version__[0].isdigit()
    with pytest.raises(AttributeError, match="Geometree"):
        phasetrace.Geometree  # noqa: B018


def test_the_function_checkpoints_is_not_hidden_by_the_subpackage_of_that_name():
    assert output_of("import phasetrace.checkpoints.series; print(callable(phasetrace.checkpoints))") == "True"
