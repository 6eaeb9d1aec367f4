"""Independent workers that share a sweep through its folder."""

import errno
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from phasetrace import Geometry, Measurement, PhasetraceError, PhasetraceWarning, Run, trace
from phasetrace.sweep import runner, work_queue

from support import tiny

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")

# It measures two checkpoints, and hangs in its third.
DOOMED = """
import itertools, sys, time
from phasetrace import Geometry, trace
from phasetrace.sweep import runner
load, loads = runner.load_from_files, itertools.count()
def hanging(*arguments):
    if next(loads) == 2:
        print("hanging", flush=True)
        time.sleep(600)
    return load(*arguments)
runner.load_from_files = hanging
trace(sys.argv[1], Geometry(sys.argv[2]), sys.argv[3])
"""


@pytest.fixture(autouse=True)
def quick_looks(monkeypatch):
    monkeypatch.setattr(work_queue, "_POLL_SECONDS", 0.05)


class Calling:
    name = "calling"

    def __init__(self, call):
        self.call = call

    def prepare(self, inputs):
        return {}

    def __call__(self, lm):
        self.call()
        return Measurement([{"variant": "any", "metric": "one", "value": 1.0}])


def steps_of(out):
    return {row["step"] for row in Run.open(out).rows()}


def test_killing_one_of_two_workers_loses_no_checkpoint_and_repeats_no_row(tmp_path):
    series, probe, out = tmp_path / "sft", tiny.write_texts(tmp_path / "probe.jsonl"), tmp_path / "run"
    tiny.save_series(series, range(1, 7))
    command = [sys.executable, "-c", DOOMED, series, probe, out]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as doomed, ThreadPoolExecutor(1) as pool:
        try:
            assert doomed.stdout.readline() == b"hanging\n" and steps_of(out) == {1, 2}
            survivor = pool.submit(trace, series, Geometry(probe), out)
            # Also the fourth, which the other had only begun to fetch.
            while steps_of(out) != {1, 2, 4, 5, 6}:
                assert not survivor.done()
                time.sleep(0.05)
        finally:
            doomed.kill()
        run = survivor.result()
    assert run.status == "finished" and run.rows() == trace(series, Geometry(probe), tmp_path / "alone").rows()
    lines = [len(file.read_text().splitlines()) for file in sorted((out / "metrics").iterdir())]
    assert lines == [len(run.rows()) // 3, len(run.rows()) * 2 // 3]


def test_two_workers_measure_side_by_side_and_try_a_failing_checkpoint_once(tmp_path):
    folders, both, calls = tiny.save_series(tmp_path / "sft", [1, 2, 3]), threading.Barrier(2, timeout=60), []

    def call():
        calls.append(1)
        if len(calls) <= 2:
            both.wait()
        else:
            raise KeyError("third")

    def worker(_):
        return trace(folders, Calling(call), tmp_path / "run")

    # transformers builds a model under patches that are not safe between threads.
    loading, load = threading.Lock(), runner.load_from_files
    with pytest.MonkeyPatch.context() as patched, ThreadPoolExecutor(2) as pool:

        def in_turn(*arguments):
            with loading:
                return load(*arguments)

        patched.setattr(runner, "load_from_files", in_turn)
        runs = list(pool.map(worker, range(2)))
    assert len(calls) == 3 and [(len(run.rows()), len(run.failures())) for run in runs] == [(2, 1)] * 2


def test_a_failure_stands_until_a_later_worker_has_made_it_good(tmp_path):
    folder, seen = tiny.save(tmp_path / "model"), []
    trace(folder, Calling(lambda: 1 / 0), tmp_path / "run")
    run = trace(folder, Calling(lambda: seen.append(Run.open(tmp_path / "run").failures())), tmp_path / "run")
    assert list(seen[0]) == [str(folder)] and not run.failures() and run.status == "finished"


def test_a_file_system_with_no_locks_is_refused(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", unsupported)
    with pytest.raises(PhasetraceError, match="no locks"):
        trace(tiny.save(tmp_path / "model"), Geometry(tiny.texts()), tmp_path / "run")


def test_a_folder_whose_locks_other_machines_cannot_see_is_named(tmp_path, monkeypatch):
    mounts = [
        SimpleNamespace(mountpoint="/", opts="rw"),
        SimpleNamespace(mountpoint=str(tmp_path), opts="rw,localflock"),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    with pytest.warns(PhasetraceWarning, match="mounted with localflock"):
        trace(tiny.save(tmp_path / "model"), Geometry(tiny.texts()), tmp_path / "run")


def test_the_example_job_runs_as_a_shell_script(tmp_path):
    tiny.save_series(tmp_path / "sft", [1, 2])
    job = Path(__file__).parents[2] / "examples" / "sweep.slurm"
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    arguments = ["sft", "--texts", tiny.write_texts(tmp_path / "probe.jsonl"), "--out", "run"]
    subprocess.run(["bash", job, *arguments], cwd=tmp_path, env=os.environ | path, check=True)
    assert steps_of(tmp_path / "run") == {1, 2}
