"""Revisions, through the real huggingface_hub client and a stand-in hub."""

import threading
import time

import pytest
from huggingface_hub import constants, snapshot_download

from phasetrace import LM, Geometry, PhasetraceError, PhasetraceWarning, Run, plan_trace, trace
from phasetrace.checkpoints import downloads
from phasetrace.runs import manifest_updates
from phasetrace.sweep import runner

from support import tiny
from support.adapters import save_adapter

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")

REPO = "EleutherAI/pythia-14m"
REVISIONS = ["step0", "step2", "step16", "step1000"]


@pytest.fixture
def size(hub, tmp_path):
    """Publishes four revisions, and gives the size of one's weights."""
    for seed, revision in enumerate(REVISIONS):
        folder = tiny.save(tmp_path / "source" / revision, seed=seed)
        (folder / "pytorch_model.bin").write_bytes(b"the same weights again %d" % seed)
        hub.publish(REPO, revision, folder)
    hub.publish(REPO, "main", folder)
    return (folder / "model.safetensors").stat().st_size


def traced(tmp_path, models="pythia-14m", **options):
    return trace(models, Geometry(tiny.texts()), tmp_path / "run", **options)


def weights_on_disk(hub, size):
    return [
        path for path in hub.home.rglob("*") if not path.is_symlink() and path.is_file() and path.stat().st_size == size
    ]


def values(run):
    return [row["value"] for row in run.rows()]


@pytest.mark.parametrize("file_metadata", [True, False])
def test_a_family_gives_the_rows_of_its_files_and_resumes_with_no_download(hub, size, tmp_path, file_metadata):
    hub.gives_file_metadata = file_metadata
    run = traced(tmp_path)
    assert values(run) == values(trace(tmp_path / "source", Geometry(tiny.texts()), tmp_path / "local"))
    assert (run.rows()[-1]["checkpoint"], run.rows()[-1]["tokens"]) == (f"{REPO}@step1000", 1000 * 2_097_152)
    assert hub.weight_downloads() == [(revision, "model.safetensors") for revision in REVISIONS]
    assert not weights_on_disk(hub, size)
    hub.downloads.clear()
    assert traced(tmp_path).rows() == run.rows()
    assert not hub.downloads


def test_the_plan_states_download_and_disk_without_fetching_weights(hub, size, tmp_path):
    plan = plan_trace("pythia-14m", Geometry(), tmp_path / "run")
    small_files = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
    shared = sum(len(hub.repos[REPO]["main"][name]) for name in small_files)
    assert (plan.download_bytes, plan.disk_bytes) == (4 * size + shared, 2 * size + shared)
    assert {name for _, name in hub.downloads} == {"config.json"} and plan.memory_bytes > size
    assert not list((hub.home / "phasetrace").iterdir())


def test_the_next_checkpoint_is_fetched_meanwhile_and_disk_holds_two(hub, size, tmp_path, monkeypatch):
    fetched, held = threading.Semaphore(0), []
    fetch, load = downloads.Downloads.fetch, runner.load_from_files

    def while_measuring(*arguments):
        # The fetch after this one ends although this checkpoint is not finished.
        for _ in range([2, 1, 1, 0][len(held)]):
            assert fetched.acquire(timeout=30)
        held.append(len(weights_on_disk(hub, size)))
        return load(*arguments)

    def counted_fetch(self, files):
        fetch(self, files)
        # Tokenizers are fetched on their own, beforehand.
        if files != files.without_weights():
            fetched.release()

    monkeypatch.setattr(downloads.Downloads, "fetch", counted_fetch)
    monkeypatch.setattr(runner, "load_from_files", while_measuring)
    assert (traced(tmp_path).failures(), held) == ({}, [2, 2, 2, 1])


def test_the_users_cache_is_used_and_kept_also_after_a_failure(hub, size, tmp_path):
    snapshot_download(REPO, revision="step2", endpoint=hub.url)
    cached = weights_on_disk(hub, size)
    hub.repos[REPO]["step16"]["model.safetensors"] = bytes(size)
    hub.downloads.clear()
    assert list(traced(tmp_path).failures()) == [f"{REPO}@step16"]
    assert weights_on_disk(hub, size) == cached != []
    assert ("step2", "model.safetensors") not in hub.downloads


def test_kept_downloads_serve_offline_with_the_same_fingerprint(hub, size, tmp_path, monkeypatch, loads):
    rows = traced(tmp_path, f"{REPO}@step0,step2", keep_downloads=True).rows()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(PhasetraceWarning, match="comes from the local cache"):
        assert traced(tmp_path, f"{REPO}@step0,step2").rows() == rows
    assert (len(loads), LM.load(f"{REPO}@step2").features(["w1"]).shape) == (2, (1, 32))


def test_what_is_transient_is_retried(hub, size, tmp_path):
    troubles = {
        ("step0", ""): [503],
        ("step2", "model.safetensors"): [500],
        ("step16", "model.safetensors"): [bytes(size)],
    }
    hub.interfere = lambda method, *request: (
        troubles[request].pop() if method == "GET" and troubles.get(request) else None
    )
    assert values(traced(tmp_path)) == values(trace(tmp_path / "source", Geometry(tiny.texts()), tmp_path / "local"))
    assert not any(troubles.values())


def test_a_lasting_failure_costs_one_checkpoint(hub, size, tmp_path):
    hub.interfere = lambda method, revision, name: {"step2": 500, "step16": 403}.get(revision)
    failures = traced(tmp_path).failures()
    assert list(failures) == [f"{REPO}@step2", f"{REPO}@step16"]
    assert "is gated" in failures[f"{REPO}@step16"]


def test_a_revision_that_moves_is_measured_again(hub, size, tmp_path):
    before = values(traced(tmp_path, REPO))
    hub.publish(REPO, "main", tmp_path / "source" / "step0")
    assert values(traced(tmp_path, REPO))[0] != pytest.approx(before[0])


def test_stale_revisions_are_known_before_anything_is_fetched(hub, size, tmp_path):
    hub.repos[REPO]["step16"] = hub.repos[REPO]["step1000"]
    assert (
        "step1000: The same weights as step16"
        in plan_trace("pythia-14m", Geometry(), tmp_path / "run").list_warnings()[0]
    )


def test_adapters_fetch_their_base_once(hub, size, tmp_path):
    for step in (1, 2, 3):
        save_adapter(tmp_path / "lora" / f"checkpoint-{step}", f"{REPO}@step0", seed=step)
    run = traced(tmp_path, tmp_path / "lora")
    assert len({row["value"] for row in run.rows() if row["metric"] == "rankme"}) == 3
    assert hub.weight_downloads() == [("step0", "model.safetensors")]


def test_a_mistyped_name_is_the_calls_fault(hub, size, tmp_path):
    for name, cause in (("lab/typo", "no such model"), (f"{REPO}@step3", "no such revision")):
        with pytest.raises(PhasetraceError, match=cause):
            traced(tmp_path, name)
    assert not (tmp_path / "run").exists()


def test_no_room_for_a_download_stops_the_sweep(hub, size, tmp_path, monkeypatch):
    monkeypatch.setattr(downloads.shutil, "disk_usage", lambda _: type("Usage", (), {"free": size - 1}))
    with pytest.raises(PhasetraceError, match=r"disk is full: model\.safetensors needs"):
        traced(tmp_path)


@pytest.mark.parametrize("headers", [{"RateLimit": '"api";r=0;t=280'}, {"Retry-After": "280"}, {}])
@pytest.mark.parametrize("limited", ["", "model.safetensors"])
def test_a_rate_limit_is_waited_out(hub, size, tmp_path, monkeypatch, headers, limited):
    waited = []
    monkeypatch.setattr(time, "sleep", waited.append)
    hub.interfere = lambda method, revision, name: headers if name == limited and sum(waited) < 280 else None
    assert not traced(tmp_path, f"{REPO}@step2").failures()
    assert 280 <= sum(waited) < 400


def test_a_rate_limit_that_never_lifts_costs_only_its_checkpoint(hub, size, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    hub.interfere = lambda method, revision, name: {"RateLimit": '"api";r=0;t=1'} if revision == "step2" else None
    assert list(traced(tmp_path).failures()) == [f"{REPO}@step2"]


def test_a_checkpoint_that_another_worker_could_not_fetch_is_still_measured(hub, size, tmp_path, monkeypatch):
    measure = runner.Sweep._measure

    def beside_a_failing_worker(self, position):
        measure(self, position)
        reason = "model.safetensors could not be fetched: 429 Too Many Requests."
        manifest_updates.record_checkpoints(Run.open(tmp_path / "run"), {}, {f"{REPO}@step1000": reason})

    monkeypatch.setattr(runner.Sweep, "_measure", beside_a_failing_worker)
    run = traced(tmp_path)
    assert {row["step"] for row in run.rows()} == {0, 2, 16, 1000} and not run.failures()
