"""Checkpoints that a loop of one's own saved: with a loader, or as state dicts of a Hugging Face architecture."""

import argparse
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.distributed import checkpoint as dcp

from phasetrace import LM, Geometry, PhasetraceError, Run, checkpoints, trace

from support import plain, tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TEXTS = tiny.texts(6)
LOADER = """
import torch
from support import plain

def load(path):
    model = plain.load(path)
    model.norm.weight.data[0] *= {factor}
    return model
"""


@pytest.fixture
def saved(tmp_path):
    (tmp_path / "out").mkdir()
    for step in (0, 200, 1000):
        torch.save(plain.model(seed=step).state_dict(), tmp_path / "out" / f"ckpt_{step}.pt")
        torch.save({}, tmp_path / "out" / f"optim_step{step}.pt")
    plain.IDS.astype(np.uint16).tofile(tmp_path / "val.bin")
    return sorted((tmp_path / "out").glob("ckpt_*.pt"))


def test_a_loader_traces_files_and_its_source_is_part_of_the_fingerprint(saved, tmp_path, cli):
    options = ["--texts", tmp_path / "val.bin", "--max-tokens", 10, "--out", tmp_path / "run"]
    options += ["--loader", f"{tmp_path / 'model.py'}:load"]
    for factor, to_measure in [(1, 3), (1, 0), (9, 3)]:
        (tmp_path / "model.py").write_text(LOADER.format(factor=factor))
        assert f"{to_measure} to measure" in cli("trace", tmp_path / "out", *options, "--dry-run").out
        assert cli("trace", *saved, *options).status == 0
        scale = np.array([factor, *[1] * (plain.SIZE - 1)])
        features = {step: plain.head_inputs(plain.model(seed=step))[:, -1].numpy() for step in (0, 200, 1000)}
        found = plain.curve(Run.open(tmp_path / "run"))
        assert list(found) == [0, 200, 1000]
        assert found == pytest.approx({step: plain.rankme(rows * scale) for step, rows in features.items()}, rel=1e-5)


def test_a_broken_file_fails_alone_and_a_copy_is_stale(saved, tmp_path):
    saved[1].write_bytes(saved[1].read_bytes()[:99])
    saved[0].with_name("ckpt_3000.pt").write_bytes(saved[2].read_bytes())
    run = trace(tmp_path / "out", Geometry(plain.IDS), tmp_path / "run", loader=plain.load)
    assert list(run.failures()) == [str(saved[1])] and "The loader fails with" in run.failures()[str(saved[1])]
    assert {row["step"] for row in run.rows() if row["stale"]} == {3000}


def test_a_loader_that_leaves_weights_random_or_returns_no_module_is_refused(saved, tmp_path):
    def careless(path):
        model = plain.Model()
        model.load_state_dict({f"_orig_mod.{name}": value for name, value in torch.load(path).items()}, strict=False)
        return model

    for loader, cause in [(careless, "leaves weights random"), (torch.load, "must return a torch.nn.Module")]:
        with pytest.raises(PhasetraceError, match=cause):
            trace(saved, Geometry(plain.IDS), tmp_path / "run", loader=loader)
    assert "--loader model.py:load" in next(iter(trace(saved, Geometry(plain.IDS), tmp_path / "b").failures().values()))


@pytest.mark.parametrize(
    "name",
    ["ckpt_{}.pt", "model_{:06}.pt", "epoch={0}-step={0}-loss=2.{0}.ckpt", "iter-{:05}-ckpt.pth", "step-{}/lit.pth"],
)
def test_files_of_one_training_are_one_series(tmp_path, name):
    paths = [tmp_path / name.format(step) for step in (100, 20, 3)]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    series = checkpoints(paths)
    assert [checkpoint.step for checkpoint in series] == [3, 20, 100]
    assert len({(checkpoint.stage, checkpoint.origin) for checkpoint in series}) == 1


@pytest.fixture
def state(tmp_path):
    tiny.save(tmp_path / "base", seed=1)
    return LM.load(tiny.save(tmp_path / "trained", seed=2)).model.state_dict()


def assert_is_the_trained_model(path, **options):
    found = LM.load(path, base=str(path.parent / "base"), **options).features(TEXTS)
    assert (found == LM.load(path.parent / "trained").features(TEXTS)).all()


def prefixed(state, prefix):
    return {prefix + name: value for name, value in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {
            "model": prefixed(state, "module._orig_mod."),
            "optimizer": {"state": {0: {"m": torch.ones(2)}}},
        },
        lambda state: {"state_dict": prefixed(state, "model."), "epoch": 3},
        lambda state: {name.replace(".0.", ".0._checkpoint_wrapped_module."): value for name, value in state.items()},
        lambda state: {"ema": {name: value * 0 for name, value in state.items()}, "net": state},
    ],
)
def test_a_state_dict_loads_whatever_is_around_it(tmp_path, state, wrap):
    torch.save(wrap(state), tmp_path / "ckpt_5.pt")
    assert_is_the_trained_model(tmp_path / "ckpt_5.pt")


def test_safetensors_and_distributed_checkpoints_load(tmp_path, state):
    save_file(
        {name: value.clone() for name, value in prefixed(state, "_orig_mod.").items()}, tmp_path / "w.safetensors"
    )
    beside = {"optimizer": {"state": {name: {"exp_avg": value + 1} for name, value in state.items()}}, "step": 5}
    dcp.save({"app": {"model": state, **beside}}, checkpoint_id=tmp_path / "step-5")
    dcp.save({**state, **beside, "train_state": {"step": torch.tensor(6)}}, checkpoint_id=tmp_path / "step-6")
    for name in ("w.safetensors", "step-5", "step-6"):
        assert_is_the_trained_model(tmp_path / name)
    with pytest.raises(PhasetraceError, match="--base"):
        LM.load(tmp_path / "step-5")
    (shard := next((tmp_path / "step-5").glob("*.distcp"))).write_bytes(shard.read_bytes()[:999])
    with pytest.raises(PhasetraceError, match="cannot be read"):
        assert_is_the_trained_model(tmp_path / "step-5")


def test_no_weight_is_left_random_or_taken_from_the_base(tmp_path, state):
    cases = {
        "Its weights lack": {name: value for name, value in state.items() if ".1." not in name},
        "has no place for": {**state, "adapter.weight": torch.ones(2)},
        "several models": {"policy": state, "critic": state},
        "not a state dict of the model": plain.model().state_dict(),
    }
    for cause, content in cases.items():
        torch.save(content, tmp_path / "ckpt.pt")
        with pytest.raises(PhasetraceError, match=cause):
            assert_is_the_trained_model(tmp_path / "ckpt.pt")


def test_a_pickle_runs_no_code_unless_that_is_allowed(tmp_path, state):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    torch.save({"model": state, "args": argparse.Namespace(lr=1)}, tmp_path / "ckpt.pt")
    dcp.save(state, checkpoint_id=tmp_path / "step-5")
    (tmp_path / "step-5" / ".metadata").write_bytes(pickle.dumps(Touches()))
    for name in ("ckpt.pt", "step-5"):
        with pytest.raises(PhasetraceError, match="--allow-pickle"):
            assert_is_the_trained_model(tmp_path / name)
    assert not (tmp_path / "touched").exists()
    assert_is_the_trained_model(tmp_path / "ckpt.pt", allow_pickle=True)
