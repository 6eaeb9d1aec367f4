"""Each stated limit is refused by its name, in a process whose memory is capped at 2 GB.

benchmarks/limits.py times them.
"""

import sys

import pytest

from support.oversized import CASES, refusal


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's cap on memory")
@pytest.mark.parametrize("name", CASES)
def test_a_limit_is_refused_by_name(tmp_path, name):
    done, _ = refusal(name, tmp_path)
    assert done.returncode == 2 and CASES[name].cause in done.stderr, done.stderr
