"""Public rollouts give their authors' counts, and the forecast holds on runs that it was not fitted to."""

import numpy as np
import pytest

from phasetrace import PhasetraceError, compare_runs, forecast_rollouts, grade, import_results
from phasetrace.analysis.forecast.public_runs import PUBLIC_RUNS
from phasetrace.ingest.rollouts.options import RolloutOptions
from phasetrace.ingest.rollouts.reader import read_rollouts

from support import real_rl


@pytest.fixture(scope="module")
def runs(public_data):
    return public_data / "runs"


@pytest.fixture(scope="module")
def fifty(runs):
    return real_rl.read(runs / "rl_50_samples")


def counts(rollouts):
    return int(rollouts.right.sum()), len(rollouts.problem), int((rollouts.right > 0).sum()), len(rollouts.keys)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("rl_before_after/original_to_geometry.json.gz", (5, 600, 5, 200)),
        ("rl_before_after/games_qwen_3b_500_to_geometry.json.gz", (41, 600, 32, 200)),
        ("think_maths/gsm8k_before.jsonl.gz", (262, 300, 262, 300)),
        ("think_maths/gsm8k_after.jsonl.gz", (262, 300, 262, 300)),
        ("think_maths/olympiadbench_before.jsonl.gz", (10, 100, 10, 100)),
        ("think_maths/olympiadbench_after.jsonl.gz", (14, 100, 14, 100)),
        ("think_maths/aqua_before.jsonl.gz", (75, 100, 75, 100)),
        ("think_maths/aqua_after.jsonl.gz", (73, 100, 73, 100)),
        ("mmlu_pro/model_outputs_Mistral-7B-v0.1_5shots.json.gz", (67, 201, 67, 201)),
        ("mmlu_pro/model_outputs_Mixtral-8x7B-Instruct-v0.1_5shots.json.gz", (78, 201, 78, 201)),
        ("lm_eval/samples_math_perturbed_full_2026-01-21T03-44-18.458309.jsonl", (0, 10, 0, 10)),
        ("inspect/data_arc_qwen.json", (1, 3, 1, 3)),
        ("inspect/data_pubmedqa_gpt4o_mini.json", (2, 2, 2, 2)),
        ("inspect/mmlu-summary-choices.eval", (0, 1, 0, 1)),
        ("trl_completions/completions_00001.parquet", (0, 8, 0, 2)),
    ],
)
def test_a_file_gives_its_authors_counts(runs, name, expected):
    assert [counts(rollouts) for rollouts in real_rl.read(runs / name)] == [expected]


@pytest.mark.slow
def test_a_folder_of_models_is_not_pooled(runs):
    found = {each.source.rpartition("/")[2]: counts(each)[::2] for each in real_rl.read(runs / "rl_before_after")}
    assert {name.split("_")[0] + name.split("_to")[1]: pair for name, pair in found.items()} == {
        **{"original_algebra": (422, 215), "algorithmic_algebra": (952, 366), "games_algebra": (820, 313)},
        **{"original_geometry": (5, 5), "algorithmic_geometry": (139, 77), "games_geometry": (41, 32)},
        **{"original_graphs": (209, 117), "logic_graphs": (372, 166), "games_graphs": (275, 128)},
    }


def test_accuracies_at_each_visit(runs):
    first, *others, last = real_rl.read(runs / "one_shot_rlvr")
    assert [round(each.right.sum() / 8 / 1209, 4) for each in (first, last)] == [0.3348, 0.4897]
    assert ((first.right == 0).sum(), len(others)) == (439, 42)


@pytest.mark.filterwarnings("ignore:.*left out")
def test_peoples_verdicts_in_columns_of_their_own(runs):
    found = []
    for system in ("fid", "gpt35", "chatgpt", "gpt4", "newbing"):
        options = RolloutOptions(columns={"completion": f"answer_{system}", "correct": f"judge_{system}"})
        found += read_rollouts(runs / "evouna" / "TQ_first400.json", options)
    assert np.sum([counts(each)[:2] for each in found], axis=0).tolist() == [1505, 1945]


def test_a_batch_has_lengths_and_needs_answers(runs, tmp_path):
    path = runs / "openai_batch" / "batch_output.jsonl"
    assert real_rl.read(path)[0].length.tolist() == [76, 2003, 12]
    assert {row["metric"]: row["value"] for row in import_results(path, tmp_path / "run").rows()} == {
        "length": 697,
        "truncated": 0,
    }
    with pytest.raises(PhasetraceError, match="--answers"):
        grade(path)


def test_trls_rewards_are_summed(runs):
    assert real_rl.read(runs / "trl_completions")[0].reward.sum() == pytest.approx(0.1)


def test_pass_at_50_from_10_samples(fifty):
    assert [(each.step, *counts(each)) for each in fifty] == [(400, 288, 2000, 27, 40), (800, 283, 2000, 26, 40)]
    rng = np.random.default_rng(0)
    for rollouts in fifty:
        truth, results = (
            (rollouts.right > 0).mean(),
            [forecast_rollouts(real_rl.subsample(rollouts, 10, rng))[0] for _ in range(20)],
        )
        pairs = [(result.row("pass@50", "forecast:extrapolated"), result.row("pass@10", "given")) for result in results]
        assert sum(far["low"] <= truth <= far["high"] for far, _ in pairs) >= 18
        assert sum(abs(far["value"] - truth) < abs(near["value"] - truth) for far, near in pairs) >= 18


def test_a_plateau_is_called_no_different(runs):
    accuracy, passes = compare_runs(*sorted((runs / "rl_50_samples").glob("*.gz")))
    assert accuracy.split.verdict == "no different" and passes.low < 0 < passes.high and not passes.crossing_is_clear
    assert accuracy.split.gained <= accuracy.split.gained_by_noise["high"]


def test_halves_of_the_samples_never_get_contrary_verdicts(fifty):
    rng = np.random.default_rng(0)
    for rollouts in fifty:
        rows = [
            {
                "problem_id": int(rollouts.problem[index]),
                "score": int(rollouts.correct[index]),
                "completion": "a" * length,
            }
            for index, length in enumerate(rollouts.length)
        ]
        halves = [[rows[index] for index in rng.permutation(2000)[:1000]] for _ in range(10)]
        assert {forecast_rollouts(half)[0].verdict for half in halves} == {"ready"}


@pytest.mark.slow
def test_the_forecast_beats_its_baselines_and_its_table_is_the_datas(runs):
    results = real_rl.public_results(runs)
    effects, found = real_rl.held_out(results)
    for name, effect in effects.items():
        assert PUBLIC_RUNS[name] == pytest.approx(tuple(effect), abs=0.02)
    by_runs = np.mean([real_rl.rms(errors) for errors, _ in found.values()], axis=0)
    by_problems = np.mean([real_rl.rms(result.errors_on_other_problems()) for result in results.values()], axis=0)
    assert by_runs.argmin() == by_problems.argmin() == real_rl.METHODS.index("forecast")
