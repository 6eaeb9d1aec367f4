"""Other people's real logs, with the values that docs/development.md's sources hold."""

import json

import numpy as np
import pytest

from phasetrace import PhasetraceWarning, correlate, import_results

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")


@pytest.fixture
def imported(public_data, tmp_path):
    def curves(name):
        found = {}
        for row in import_results(public_data / "runs" / name, tmp_path / "run").rows():
            found.setdefault((row["stage"], row["variant"], row["metric"]), {})[row["step"]] = row["value"]
        return found

    return curves


def ends(curve):
    return pytest.approx([curve[min(curve)], curve[max(curve)]], abs=5e-4)


def test_old_lm_eval_results_of_two_models(imported):
    found = imported("pythia_evals")
    for model, sciq, lambada in [("70m", [0.194, 0.592, 0.601], 0.1846), ("410m", [0.205, 0.703, 0.811], 0.5162)]:
        curve = found[f"pythia-v1.1-{model}", "sciq", "acc"]
        assert len(curve) == 27 and [curve[step] for step in (0, 3000, 143000)] == sciq
        assert found[f"pythia-v1.1-{model}", "lambada_openai", "acc"][143000] == pytest.approx(lambada, abs=1e-4)
    assert len({task for _, task, _ in found}) == 87


def test_new_lm_eval_results_and_inspect_logs(imported):
    imported("lm_eval")
    with pytest.warns(PhasetraceWarning, match="its 10 samples were not scored"):
        found = {(task, metric): curve[None] for (_, task, metric), curve in imported("inspect").items()}
    assert found == {
        ("math_perturbed_full", "exact_match"): 0,
        ("math_rephrased_full", "exact_match"): 0.0004,
        ("arc_easy", "accuracy"): 1 / 3,
        ("pubmedqa", "accuracy"): 1,
        ("mmlu_0_shot", "accuracy"): 0,
    }


def test_tensorboard_events(imported):
    found = {metric: curve for (_, _, metric), curve in imported("tensorboard_grpo").items()}
    assert len(found) == 10 and all(list(curve) == list(range(1, 40)) for curve in found.values())
    assert ends(found["train/completion_length"]) == [449.375, 169.375] and ends(found["train/reward"]) == [0, 0]


def test_a_wandb_export_of_eight_runs(imported):
    found = imported("wandb_export")
    assert len(found) == 8 and {metric for _, _, metric in found} == {"train/loss"}
    assert ends(found["gpt2", "all", "train/loss"]) == [10.9540, 3.2849]


def test_trainer_states(imported):
    imported("trainer_state_grpo")
    found = imported("trainer_state_pretraining")
    reward = found["trainer_state_grpo", "all", "reward"]
    assert (len(reward), min(reward), max(reward)) == (200, 5, 1000) and ends(reward) == [0.335, 0.48125]
    assert ends(found["trainer_state_pretraining", "all", "loss"]) == [2.3432, 0.1254]
    assert ends(found["trainer_state_pretraining", "all", "eval_loss"]) == [1.4642, 0.1356]


def test_four_logs_of_which_one_was_restarted(imported):
    with pytest.warns(PhasetraceWarning, match=r"7_3\w+ has 5 steps more than once \(step 1 to 5\)"):
        found = {(name[:3], metric): curve for (name, _, metric), curve in imported("grpo_logs").items()}
    expected = {"7_3": [15.6, 33.0], "7_4": [15.6, 41.6], "7_5": [15.6, 0], "7_6": [50.8, 35.0]}
    assert all(ends(found[name, "eval_acc"]) == values for name, values in expected.items())
    assert {len(found[name, "loss"]) for name in expected} == {500}


def test_long_tables_of_many_runs(imported):
    with pytest.warns(PhasetraceWarning, match="human_cot has 24 steps more than once"):
        found = imported("rl_curves_countdown")
    assert ends(found["qwen_results/base_ppo", "all", "accuracy"]) == [0.0059, 0.535]
    assert ends(found["llama_results/all_strategies", "all", "accuracy"]) == [0.352, 0.736]


def test_evaluations_are_correlated_with_a_table_of_rankme(public_data, tmp_path, cli):
    folder = public_data / "runs" / "pythia_evals"
    files = {int(path.stem.partition("step")[2]): path for path in (folder / "pythia-70m").glob("*step*.json")}
    steps = sorted(files)
    rankme = 100 + 10 * np.random.default_rng(0).normal(size=27).cumsum()
    rows = "".join(f"step{step},{value}\n" for step, value in zip(steps, rankme, strict=True))
    sciq = [json.loads(files[step].read_text())["results"]["sciq"]["acc"] for step in steps]
    expected = pytest.approx(np.corrcoef(rankme, sciq)[0, 1])
    for name, titles in [("rankme", ["pythia-v1.1-70m", "pythia-v1.1-410m"]), ("pythia-70m", ["imported"])]:
        (table := tmp_path / f"{name}.csv").write_text(f"checkpoint,rankme\n{rows}")
        found = [result for result in correlate([table, folder], "sciq acc") if result.scope == "all"]
        assert [result.behaviour for result in found] == [f"sciq acc ({title})" for title in titles]
        assert (found[0].n, found[0].pearson) == (27, expected)
    assert (
        cli("correlate", table, "--scores", folder, "--metric", "sciq acc", "--json").json()[0]["pearson"] == expected
    )
