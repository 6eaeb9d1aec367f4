"""What only the CUDA path does: its precision, its waits, its memory, and transformers' kernels."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from phasetrace import LM, Geometry, Judge, Loss, PhasetraceError, Run, trace, train
from phasetrace.models.precision import precast_weights, use_compute_dtype
from phasetrace.models.self_check import is_exact
from phasetrace.runs.run import every_series, finished_keys
from phasetrace.runs.storage.results import read_details

from support import tiny
from support import training as small

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")

SHORTCUTS = ["batches of texts", "a trimmed last block", "logits in chunks", "shared prompts", "a preallocated cache"]


@pytest.fixture
def folder(tmp_path):
    return tiny.save(tmp_path / "model", built=tiny.model("llama"))


def dtypes(run):
    return [series.settings["dtype"] for series in every_series(run) if "dtype" in series.settings]


def used(lm):
    texts = tiny.texts(6, longest=8)
    lm.features(texts), lm.logprobs(texts, texts), lm.sample(texts, 2, max_new_tokens=3)
    return {name: lm.self_checks.outcomes[name] for name in SHORTCUTS}


def test_no_kernel_comes_from_the_hub(tmp_path, folder, device, hub):
    hub.interfere = lambda *request: pytest.fail(f"The hub was asked: {request}")
    config = tiny.model("llama").config
    config.num_labels, config.pad_token_id = 1, 2
    reward = tiny.save(tmp_path / "reward", built=transformers.AutoModelForSequenceClassification.from_config(config))
    models = LM.load(folder).model, Judge(reward)._reward_model[0]
    assert [(model.device.type, bool(getattr(model, "use_kernels", False))) for model in models] == [
        (device, False)
    ] * 2


def test_the_default_is_tf32_and_a_run_keeps_the_precision_that_it_began_in(tmp_path, folder, device):
    def traced(out, **how):
        return trace(folder, Geometry(tiny.texts()), tmp_path / out, **how)

    def rankme(run):
        return next(row["value"] for row in run.rows() if row["metric"] == "rankme")

    fast, exact = traced("fast"), traced("exact", device="cpu")
    assert 0 < abs(rankme(fast) / rankme(exact) - 1) < 2e-3
    assert torch.backends.cuda.matmul.fp32_precision != "tf32"
    traced("both"), traced("both", dtype="bfloat16")
    assert [dtypes(traced("both"))[-1] for _ in range(2)] == ["tf32"] * 2
    assert (dtypes(traced("fast", device="cpu")), dtypes(traced("exact"))) == (["tf32"], ["float32"])
    with pytest.raises(PhasetraceError, match="began in tf32"):
        trace(folder, Loss(small.answers()), tmp_path / "fast", device="cpu")


def test_float32_is_exact_whatever_a_trainer_has_switched_on(folder, device):
    texts = tiny.texts(10)
    exact = LM.load(folder, dtype="float32").features(texts)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    np.testing.assert_array_equal(LM.load(folder, dtype="float32").features(texts), exact)
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.parametrize("dtype", ["float32", "tf32", "bfloat16", "a trainer's tf32"])
def test_no_shortcut_is_dropped_for_rounding(folder, device, dtype):
    lm = LM.load(folder, dtype="float32" if " " in dtype else dtype)
    if " " in dtype:
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        lm = LM(lm.model, lm.tokenizer)
    assert used(lm) == dict.fromkeys(SHORTCUTS, "used")


def test_the_checks_of_a_rotary_model_stay_exact_under_tf32(folder, device):
    lm = LM.load(folder, dtype="tf32")
    with use_compute_dtype(lm.model, "tf32"):
        with lm.self_checks.full_precision():
            lm.model(torch.arange(8, device=device)[None])
            assert is_exact(lm.model)
        lm.model(torch.arange(8, device=device)[None])
        assert not is_exact(lm.model)


def test_a_run_records_which_shortcuts_it_took_and_why_not(tmp_path, device):
    bloom = tiny.save(tmp_path / "bloom", built=tiny.model("bloom"))
    run = trace(bloom, Loss(small.pairs()), tmp_path / "run")
    (key,) = finished_keys(run)
    shortcuts = read_details(run, key)[0]["shortcuts"]
    assert shortcuts["logits in chunks"] == "used" and shortcuts["shared prompts"].startswith("it ")


def test_tf32_leaves_rotary_angles_exact(folder, device):
    lm, seen = LM.load(folder, dtype="tf32"), set()
    rotary = lm.model.model.rotary_emb
    forward = rotary.forward
    rotary.forward = lambda *given, **more: (
        seen.add(torch.backends.cuda.matmul.fp32_precision) or forward(*given, **more)
    )
    lm.features(tiny.texts(4))
    assert seen and "tf32" not in seen


@pytest.mark.parametrize("pooling", ["last", "mean", "tokens"])
def test_the_host_waits_once_a_batch(folder, counting_waits, pooling, monkeypatch):
    # This waits at most once a layer, but how often depends on which texts are the extreme ones.
    monkeypatch.setattr("phasetrace.measures.geometry.directions.largest_activations", lambda *_: [])

    def waits(batches):
        lm, texts = (
            LM.load(folder, batch_tokens=40),
            [" ".join(text.split()[:10]) for text in tiny.texts(900, longest=60)],
        )
        with counting_waits() as seen:
            Geometry([text for text in texts if text.count(" ") == 9][: 4 * batches], layers="all", pooling=pooling)(lm)
        return seen.count

    assert waits(100) - waits(70) <= 30


def test_the_host_waits_once_a_step(folder, counting_waits):
    lm = LM.load(folder)
    lm.model.generation_config.eos_token_id = lm.model.config.eos_token_id = lm.tokenizer.eos_token = None

    def waits(steps):
        with counting_waits() as seen:
            lm.sample(tiny.texts(5, longest=8), 3, max_new_tokens=steps)
        return seen.count

    waits(2)
    assert waits(30) - waits(10) == 20


@pytest.mark.parametrize("pooling", ["last", "tokens"])
def test_statistics_run_on_the_device_unless_it_has_no_room(folder, simulated, pooling):
    def measured():
        before = simulated.state.calls["_linalg_eigh"]
        rows = Geometry(tiny.texts(), pooling=pooling)(lm).rows
        return [row["value"] for row in rows], simulated.state.calls["_linalg_eigh"] > before

    lm = LM.load(folder)
    roomy, simulated.state.free = measured(), 1000
    assert (roomy[1], measured()) == (True, (pytest.approx(roomy[0]), False))


def test_the_samplers_batch_follows_the_free_memory(folder, simulated):
    room = LM.load(folder).sampler.cache_budget
    sizes = []
    for simulated.state.free in (10**7, 10**8):
        sizes.append(room.rows(20, 40))
    assert sizes[0] > 1 and sizes[1] // 10 == sizes[0]


def test_weights_are_cast_once_a_call_and_tied_embeddings_are_left_alone(device):
    model, ids = tiny.model("llama", tie_word_embeddings=True).to(device), torch.arange(12, device=device)[None]
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        usual = model(ids).logits
        with precast_weights(model):
            assert (model.lm_head.weight.dtype, model.get_input_embeddings().weight.dtype) == (
                torch.bfloat16,
                torch.float32,
            )
            assert torch.equal(model(ids).logits, usual)
    assert model.lm_head.weight is model.get_input_embeddings().weight


def test_no_room_for_the_optimizer_is_explained_and_changes_no_weight(tmp_path, folder, simulated):
    def is_a_norms_moment(name, args):
        # Norms are in AdamW's second group, and their gradients have been clipped by then.
        seen.add(name)
        return (
            name == "zero_"
            and args[0].shape == (32,)
            and "linalg_vector_norm" in seen
            and "failed" not in seen
            and not seen.add("failed")
        )

    seen, settings = set(), {"steps": 2, "out": tmp_path / "run", "measures": Loss(small.answers())}
    with (
        simulated.out_of_memory(is_a_norms_moment),
        pytest.raises(PhasetraceError, match=r"Step 1: .* does not fit .* LoRA"),
    ):
        train(folder, small.objective("sft"), **settings)
    assert not Run.open(tmp_path / "run").steps()
    resumed = train(folder, small.objective("sft"), **settings)
    assert resumed.steps() == train(folder, small.objective("sft"), **settings | {"out": tmp_path / "whole"}).steps()


@pytest.mark.slow
def test_the_gpu_benchmark_runs(device, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["gpu.py", "--tiny"])
    runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "gpu.py"), run_name="__main__")
    assert capsys.readouterr().out.count("Dropped: nothing.") == 2
