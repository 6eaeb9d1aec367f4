import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phasetrace import Checkpoint, PhasetraceError, PhasetraceWarning, checkpoints
from phasetrace.checkpoints.series import log_spaced
from phasetrace.data.step_names import stage_and_step

PYTHIA_STEPS = [0, *(2**power for power in range(10)), *range(1000, 143_001, 1000)]


def folders(root, *names):
    for name in names:
        (root / name).mkdir(parents=True)
        (root / name / "config.json").write_text("{}")
    return root


def branches(hub, repo, *names):
    hub.repos[repo] = {name: {} for name in ["main", *sorted(names)]}


def places(series):
    return [(checkpoint.stage, checkpoint.step) for checkpoint in series]


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        (["step1000", "step128", "step16", "step2", "step0"], [0, 2, 16, 128, 1000]),
        (["checkpoint-270", "checkpoint-30", "tmp-checkpoint-300"], [30, 270]),
        (["epoch=1-step=2k", "epoch=0-step=500"], [500, 2000]),
        (["step1.5M", "step500k", "step1M"], [500_000, 1_000_000, 1_500_000]),
        (["global_step_10/actor/huggingface", "global_step_5/actor"], [5, 10]),
    ],
)
def test_a_folder_is_ordered_by_step(tmp_path, names, steps):
    series = checkpoints(folders(tmp_path / "sft", *names))
    assert places(series) == [("sft", step) for step in steps]
    assert all(checkpoint.source.endswith(tuple(names)) for checkpoint in series)


def test_stages_come_in_training_order(tmp_path):
    expected = [("pretrain", 9), ("sft", 2), ("sft", 10), ("dpo", 1)]
    assert (
        places(checkpoints(folders(tmp_path / "a", *(f"{stage}/step{step}" for stage, step in expected)))) == expected
    )
    assert (
        places(checkpoints(folders(tmp_path / "b", *(f"{stage}-step{step}" for stage, step in expected)))) == expected
    )


def test_an_explicit_list_keeps_its_order_and_its_stage_names(tmp_path):
    folders(tmp_path, "step2", "step16", "lr=3")
    series = checkpoints(f"rl={tmp_path}/step16", f"base={tmp_path}/step2", tmp_path / "lr=3", "dpo=lab/model@v2")
    assert places(series) == [("rl", 16), ("base", 2), ("lr=3", None), ("dpo", None)]
    assert series[-1].address == "lab/model@v2"


def test_a_trainers_final_model_is_left_out_aloud_and_can_be_named(tmp_path):
    root = folders(tmp_path, "out", "out/checkpoint-5") / "out"
    (root / "model.safetensors").touch()
    (root / "checkpoint-5" / "trainer_state.json").write_text(json.dumps({"num_input_tokens_seen": 640}))
    with pytest.warns(PhasetraceWarning, match="the model at its top"):
        assert [(checkpoint.step, checkpoint.tokens) for checkpoint in checkpoints(root)] == [(5, 640)]
    assert checkpoints(root / "config.json")[0].source == str(root.resolve())


def test_pythia_by_short_name_has_tokens_and_thins_on_a_log_axis(hub):
    branches(hub, "EleutherAI/pythia-1b", *(f"step{step}" for step in PYTHIA_STEPS))
    series = checkpoints("pythia-1b")
    assert [(checkpoint.step, checkpoint.tokens) for checkpoint in series] == [
        (step, step * 2_097_152) for step in PYTHIA_STEPS
    ]
    assert [checkpoint.step for checkpoint in checkpoints("pythia-1b", count=7)] == [
        0,
        4,
        32,
        256,
        2000,
        17_000,
        143_000,
    ]
    assert [checkpoint.step for checkpoint in checkpoints("EleutherAI/pythia-1b@step8,step2")] == [8, 2]
    assert checkpoints("EleutherAI/pythia-1b") == [Checkpoint("EleutherAI/pythia-1b", stage="pythia-1b")]


def test_olmo_counters_restart_and_ingredients_are_parallel(hub):
    names = ["stage1-step300-tokens1B", "stage1-step1907359-tokens4001B"]
    names += [f"stage2-ingredient{k}-step{step}-tokens3B" for k in (1, 2) for step in (1000, 11_000)]
    branches(hub, "allenai/OLMo-2-0425-1B", *names)
    series = checkpoints("olmo-2-1b")
    assert [checkpoint.revision for checkpoint in series] == names
    assert series[0].tokens == 300 * 2_097_152
    assert series[2].tokens == series[4].tokens == (1_907_359 + 1000) * 2_097_152
    assert (series[2].stage, series[4].stage) == ("stage2-ingredient1", "stage2-ingredient2")
    assert [checkpoint.revision for checkpoint in checkpoints("olmo-2-1b", count=4)] == [
        names[0],
        names[1],
        names[3],
        names[5],
    ]


def test_tulu_and_smollm(hub):
    branches(hub, "allenai/Llama-3.1-Tulu-3.1-8B", "step_2440", "step_40")
    branches(hub, "HuggingFaceTB/SmolLM2-135M-intermediate-checkpoints", "step-240000")
    assert places(checkpoints("tulu-3.1-8b")) == [
        ("base", None),
        ("sft", None),
        ("dpo", None),
        ("rlvr", 40),
        ("rlvr", 2440),
    ]
    assert checkpoints("smollm2-135m")[0].tokens == 240_000 * 1_048_576


@given(st.sets(st.integers(0, 10**6), min_size=2, max_size=60), st.integers(2, 70))
def test_thinning_gives_the_count_in_order_with_both_ends(steps, count):
    series = [Checkpoint("a/b", f"step{step}", "s", step) for step in sorted(steps)]
    chosen = log_spaced(series, count)
    assert len(set(chosen)) == min(count, len(series))
    assert (chosen[0], chosen[-1], chosen) == (
        series[0],
        series[-1],
        sorted(chosen, key=lambda checkpoint: checkpoint.step),
    )


def test_what_is_no_model_is_refused(tmp_path, hub):
    branches(hub, "lab/model")
    for model, cause in [(tmp_path, "holds no model"), ("./gone", "no folder"), ("lab/model@step*", "no revision")]:
        with pytest.raises(PhasetraceError, match=cause):
            checkpoints(model)


def test_a_link_to_a_checkpoint_is_no_second_one_and_a_shells_list_is_thinned(tmp_path):
    folders(tmp_path, *(f"checkpoint-{step}" for step in (1, 10, 20, 100)))
    (tmp_path / "checkpoint-100" / "trainer_state.json").write_text('{"global_step": 100}')
    (tmp_path / "last").symlink_to("checkpoint-100")
    with pytest.warns(PhasetraceWarning, match="no step of their own: last"):
        assert [checkpoint.step for checkpoint in checkpoints(tmp_path)] == [1, 10, 20, 100]
    assert [checkpoint.step for checkpoint in checkpoints(sorted(tmp_path.glob("checkpoint-*")), count=3)] == [
        1,
        10,
        100,
    ]


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("checkpoint-7b", None),
        ("checkpoint-70m", None),
        ("checkpoint-1e-4", None),
        ("ckpt-0.5", None),
        ("checkpoint-2025-03-01", None),
        ("20250301", None),
        ("step-1740787200", None),
        ("checkpoint-3-epochs", None),
        ("max_steps500", None),
        ("lr1e-4-step300", 300),
        ("step143000", 143000),
        ("iter_0002000", 2000),
        ("stage1-step500-tokens3B", 500),
        ("iter2_step50", 50),
        ("step_10_000", 10000),
        ("2000", 2000),
    ],
)
def test_a_step_is_read_only_from_a_number_that_is_one(name, step):
    assert stage_and_step(name)[1] == step


def test_two_trainings_in_one_folder_are_two_stages_and_a_resumed_one_is_one(tmp_path):
    def save(step, loss):
        state = folders(tmp_path / "sft", f"checkpoint-{step}") / f"checkpoint-{step}" / "trainer_state.json"
        log = [{"step": logged, "loss": loss / logged} for logged in range(1, step + 1)]
        state.write_text(json.dumps({"global_step": step, "max_steps": 2 * step, "log_history": log}))
        os.utime(state, (100 * loss + step,) * 2)

    save(6, loss=1)
    save(8, loss=1)
    assert places(checkpoints(tmp_path / "sft")) == [("sft", 6), ("sft", 8)]
    save(2, loss=2)
    save(4, loss=2)
    with pytest.warns(PhasetraceWarning, match="holds two trainings"):
        found = places(checkpoints(tmp_path / "sft"))
    assert found == [("sft", 2), ("sft", 4), ("sft-earlier", 6), ("sft-earlier", 8)]
