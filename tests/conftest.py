import gc
import json
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from hypothesis import settings

from phasetrace.checkpoints import hub as hub_client
from phasetrace.cli import main

from support import tiny
from support.hub import StandInHub

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
# A shell ignores Ctrl-C in a job that it puts in the background, and the commands that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patched:
        patched.setenv("PHASETRACE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """A sweep collects garbage after each checkpoint, which would walk all that earlier tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def public_data():
    folder = Path(os.environ.get("PHASETRACE_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs the public data sets that docs/development.md lists; set PHASETRACE_DATA")
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in hub and an empty cache, for this process and any that it starts."""
    server = StandInHub()
    server.home = tmp_path / "hf-home"
    values = {"HF_HOME": str(server.home), "HF_HUB_CACHE": str(server.home / "hub")}
    for name, value in {**values, "HF_ENDPOINT": server.url, "HF_HUB_DISABLE_TELEMETRY": "1"}.items():
        monkeypatch.setenv(name, value)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in {**values, "ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template}.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hub_client, "RETRY_SECONDS", (0.01, 0.01))
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def cli(capfd):
    """Run a command in this process."""

    def run(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        sys.stdout.flush()
        out, err = capfd.readouterr()
        return SimpleNamespace(status=ended.value.code, out=out, err=err, json=lambda: json.loads(out))

    return run


@pytest.fixture
def loads(monkeypatch):
    """One entry for each model that a sweep loads."""
    from phasetrace.sweep import runner
    from phasetrace.sweep.references import planned

    calls, load = [], runner.load_from_files
    for module in (runner, planned):
        monkeypatch.setattr(module, "load_from_files", lambda *arguments: calls.append(1) or load(*arguments))
    return calls


@pytest.fixture
def work(tmp_path):
    """A Trainer's folder of three checkpoints, a probe, and a place for the run."""
    folders = tiny.save_series(tmp_path / "sft", [0, 30, 270])
    probe = tiny.write_texts(tmp_path / "probe.jsonl")
    return SimpleNamespace(series=tmp_path / "sft", folders=folders, probe=probe, out=tmp_path / "run")
