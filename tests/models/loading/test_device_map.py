"""Models that do not fit."""

import gc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from phasetrace import LM, Geometry, Measurement, PhasetraceError, plan_trace, trace, train
from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.models.loading import device_map
from phasetrace.models.loading.device_map import ModelShape, Placement, plan_placement

from support import tiny
from support import training as small
from support.adapters import save_adapter

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")

GB = 10**9
# Pythia-12B in float32.
LARGE = ModelShape({f"layers.{index}": 1258 * 10**6 for index in range(36)}, 2076 * 10**6, 5120, 20480, 4)


@pytest.fixture
def offloading(monkeypatch, hub):
    """A call that leaves room for one block, since a tiny model fits any budget that the libraries do."""

    def one_block(shape, main, *_):
        return Placement(shape, main, {name: "disk" if index else "cpu" for index, name in enumerate(shape.blocks)})

    return lambda: monkeypatch.setattr(device_map, "plan_placement", one_block)


def everything(lm):
    texts = tiny.texts(12)
    features = [lm.features(texts, layer=layer).ravel() for layer in (0, 2, "last")]
    return np.concatenate([*features, *lm.logprobs(texts, texts)]), lm.sample(texts[:3], 2, max_new_tokens=12)


@pytest.mark.parametrize("kind", ["gpt_neox", "gpt2", "llama", "mixtral", "bfloat16 shards", "pickle", "adapter"])
def test_an_offloaded_model_gives_the_same_numbers_and_leaves_nothing(tmp_path, offloading, hub, kind):
    folder, built = tmp_path / "model", tiny.model(kind if kind in tiny.ARCHITECTURES else "gpt_neox")
    tiny.save(folder, built=built.bfloat16(), max_shard_size="20KB") if "shards" in kind else tiny.save(
        folder, built=built
    )
    if kind == "pickle":
        (folder / "model.safetensors").unlink()
        torch.save(built.state_dict(), folder / "pytorch_model.bin")
    if kind == "adapter":
        save_adapter(folder := tmp_path / "adapter", str(tmp_path / "model"))
    numbers, samples = everything(LM.load(folder))
    offloading()
    lm = LM.load(folder)
    assert sum(weight.is_meta for weight in lm.model.parameters()) >= 16
    found = everything(lm)
    assert found[0] == pytest.approx(numbers, abs=2e-4) and found[1] == samples
    del lm
    gc.collect()
    assert not list(hub.home.glob("phasetrace/*"))


def test_weights_that_change_under_an_offloaded_model_fail_its_checkpoint(tmp_path, offloading):
    class Overwriting:
        name = "overwriting"

        def prepare(self, inputs):
            return {}

        def __call__(self, lm):
            tiny.save(tmp_path / "model", seed=1)
            return Measurement([{"variant": "any", "metric": "one", "value": 1.0}])

    offloading()
    run = trace(tiny.save(tmp_path / "model"), Overwriting(), tmp_path / "run")
    assert not run.rows() and "changed while it was being read" in next(iter(run.failures().values()))


def test_an_adapter_that_needs_its_base_weights_is_refused_when_they_are_offloaded(tmp_path, offloading):
    save_adapter(tmp_path / "adapter", str(tiny.save(tmp_path / "model")), use_dora=True)
    offloading()
    with pytest.raises(PhasetraceError, match="Only plain LoRA"):
        LM.load(tmp_path / "adapter")


def test_an_offloaded_model_does_not_train(tmp_path, offloading):
    offloading()
    with pytest.raises(PhasetraceError, match="offloaded cannot train"):
        train(LM.load(tiny.save(tmp_path / "model")), small.objective("sft"), out=tmp_path / "run", steps=1)
    with pytest.raises(PhasetraceError, match="memory is for measuring"):
        train(tmp_path / "model", small.objective("sft"), out=tmp_path / "run", steps=1, memory="9GB")


@given(st.lists(st.integers(12, 80), min_size=1, max_size=4))
def test_blocks_fill_the_gpus_in_order_and_none_is_overfilled(sizes):
    gpus = {device: size * GB for device, size in enumerate(sizes)}
    placement = plan_placement(LARGE, torch.device("cuda", 0), gpus, LoadOptions())
    order = [[*gpus, "cpu", "disk"].index(device) for device in placement.devices.values()]
    assert order == sorted(order) and sum(map(placement.bytes_on, [*gpus, "cpu", "disk"])) == LARGE.weights
    assert all(placement.bytes_on(device) < free for device, free in gpus.items())
    assert not placement.devices or sizes[0] < 64


def test_a_budget_that_is_too_small_says_by_how_much(cli, tmp_path):
    tiny.save(tmp_path / "model")
    ended = cli("trace", tmp_path / "model", "--texts", "builtin", "--memory", "100MB", "--out", tmp_path / "run")
    assert ended.status == 1 and "more memory. Raise --memory" in ended.err
    assert "with its unit" in cli("trace", tmp_path / "model", "--memory", "20", "--out", tmp_path / "run").err


def test_the_dry_run_plans_all_layers_of_a_12b_model_within_its_budget(tmp_path, monkeypatch):
    folder = tiny.save(tmp_path / "model")
    config = tiny.model().config
    config.update({"hidden_size": 5120, "intermediate_size": 20480, "num_hidden_layers": 36, "vocab_size": 50688})
    config.save_pretrained(folder)
    for module in ("models.loading.device_map", "sweep.memory_estimate"):
        monkeypatch.setattr(f"phasetrace.{module}.process_memory", lambda: GB // 2)
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 100 * GB}))
    small_plan, whole = (
        plan_trace(folder, Geometry(layers="all"), tmp_path / "run", memory=memory) for memory in ("8GB", None)
    )
    assert 6 * GB < small_plan.memory_bytes <= 8 * GB and small_plan.scratch_bytes == 38 * 15_000 * 5120 * 4
    assert "read from disk" in str(small_plan) and not whole.placement and not whole.scratch_bytes
    assert whole.memory_bytes > 4 * 11_846_072_320 + small_plan.scratch_bytes
