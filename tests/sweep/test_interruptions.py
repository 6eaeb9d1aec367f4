"""Kills, full disks and a second copy of the command."""

import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
import threading

import pytest

from phasetrace import Geometry, PhasetraceError, Run, trace
from phasetrace.report import page
from phasetrace.sweep import runner

from support import tiny

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")


@pytest.fixture
def quick(work, monkeypatch):
    """The sweep into a given folder, without the megabyte of chart code that every report would hold."""
    monkeypatch.setattr(page, "_vega", str)
    return lambda out: trace(work.folders[:2], Geometry(work.probe), out)


def finished_in(path):
    return {row["checkpoint"] for row in Run.open(path).rows()} if (path / "run.json").exists() else set()


def stored_lines(path):
    return sum(len(file.read_text().splitlines()) for file in (path / "metrics").iterdir())


def start(*arguments):
    command = [sys.executable, "-m", "phasetrace", "trace", *map(str, arguments), "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_the_folder_as_it_is_at_every_write_resumes_to_the_same_rows(quick, work, loads, monkeypatch):
    """A kill leaves the folder as it was at that moment, so each moment is copied and resumed."""
    moments = []

    def copy_the_folder(_):
        moments.append(shutil.copytree(work.out, work.out.with_name(f"moment-{len(moments)}")))

    with monkeypatch.context() as patched:
        patched.setattr(os, "fsync", copy_the_folder)
        rows = quick(work.out).rows()
    assert {len(finished_in(moment)) for moment in moments} == {0, 1, 2}
    for moment in moments:
        left = 2 - len(finished_in(moment))
        loads.clear()
        assert (quick(moment).rows(), len(loads), stored_lines(moment)) == (rows, left, len(rows))


@pytest.mark.parametrize("cut", [-1, -2, -400, 0.75, 0.25, 0.0])
def test_a_torn_log_repeats_only_the_torn_measurements(quick, work, loads, cut):
    rows = quick(work.out).rows()
    log = next((work.out / "metrics").iterdir())
    content = log.read_bytes()
    log.write_bytes(content[: cut if cut < 0 else int(cut * len(content))])
    loads.clear()
    assert quick(work.out).rows() == rows
    assert len(loads) == (0 if cut == -1 else 1 if cut < 0 or cut > 0.5 else 2)


def test_a_disk_that_fills_at_any_write_says_so_and_loses_nothing(quick, work, loads, monkeypatch):
    rows = quick(work.out).rows()
    for room in itertools.count():
        out, writes = work.out.with_name(f"room-{room}"), itertools.count()

        def fsync(_, writes=writes, room=room):
            if next(writes) >= room:
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patched:
            patched.setattr(os, "fsync", fsync)
            try:
                quick(out)
                break
            except PhasetraceError as error:
                assert "The disk is full" in str(error)
        left = 2 - len(finished_in(out))
        loads.clear()
        assert not list(out.rglob("*.tmp"))
        assert (quick(out).rows(), len(loads)) == (rows, left)
    assert room > 10


def test_ctrl_c_keeps_what_is_finished_and_reports_it(quick, work, monkeypatch):
    calls, load = itertools.count(), runner.load_from_files

    def interrupted(*arguments):
        if next(calls):
            raise KeyboardInterrupt
        return load(*arguments)

    monkeypatch.setattr(runner, "load_from_files", interrupted)
    with pytest.raises(KeyboardInterrupt):
        quick(work.out)
    assert (Run.open(work.out).status, len(finished_in(work.out))) == ("interrupted", 1)
    assert "has not finished" in (work.out / "report.html").read_text()


def test_a_real_kill_during_a_download_resumes_and_clears_what_it_left(hub, work):
    for folder in [*work.folders, tiny.save(work.series / "checkpoint-999", seed=9)]:
        hub.publish("lab/model", folder.name, folder)
    reached, killed = threading.Event(), threading.Event()

    def hang(method, revision, name):
        if (method, revision, name) == ("GET", "checkpoint-999", "model.safetensors"):
            reached.set()
            killed.wait(120)

    hub.interfere = hang
    process = start("lab/model@*", "--texts", work.probe, "--out", work.out)
    assert reached.wait(120)
    process.kill()
    process.communicate()
    killed.set()
    done = finished_in(work.out)
    assert len(done) >= 2 and list((hub.home / "phasetrace").iterdir())
    before = len(hub.downloads)
    run = trace("lab/model@*", Geometry(work.probe), work.out)
    whole = trace(work.series, Geometry(work.probe), work.out.with_name("whole"))
    assert [row["value"] for row in run.rows()] == pytest.approx([row["value"] for row in whole.rows()])
    assert not done & {f"lab/model@{revision}" for revision, _ in hub.downloads[before:]}
    assert not list((hub.home / "phasetrace").iterdir())


@pytest.mark.slow
def test_the_same_command_started_twice_measures_each_checkpoint_once(work):
    processes = [start(work.series, "--texts", work.probe, "--out", work.out) for _ in range(2)]
    outputs = [process.communicate(timeout=300) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    rows = Run.open(work.out).rows()
    assert json.loads(outputs[0][0]) == json.loads(outputs[1][0]) == rows
    assert stored_lines(work.out) == len(rows)
