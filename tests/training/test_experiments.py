"""The examples at full size. Each prints its figures, which `pytest -m slow -rP` shows."""

import runpy
import sys
from pathlib import Path

import pytest

from phasetrace import LM, Accuracy, Parity, Run, find_phases

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.slow


@pytest.fixture
def example(cli, tmp_path):
    def run(name, out, *changes, start=None):
        arguments = [f"--set={change}" for change in changes] + (["--from", start] if start else [])
        done = cli("train", EXAMPLES / name, "--out", tmp_path / out, *arguments)
        assert done.status == 0, done.err
        return Run.open(tmp_path / out)

    return run


def curve(run, variant, metric):
    return [row["value"] for row in run.rows() if (row["variant"], row["metric"]) == (variant, metric)]


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_rl_solves_parity_and_more_pretraining_does_not(example, seed):
    def final(run):
        rows = Accuracy(Parity(50), samples=4)(LM.load(run.checkpoints()[-1])).rows
        found = {f"{row['variant']} {row['metric']}": round(row["value"], 3) for row in rows}
        names = ("greedy accuracy", "greedy length", "sampled accuracy", "sampled:long share")
        return {"sequences": run.steps()[-1]["sequences"]} | {name: found[name] for name in names}

    pre = example("parity-pretrain.toml", "pre", f"seed={seed}")
    found = {"pretraining": final(pre)}
    for method in ("star", "reinforce", "grpo"):
        found[method] = final(
            example("parity-rl.toml", method, f"seed={seed}", f"objective.name={method}", start=pre.path)
        )
    steps = max(found[method]["sequences"] for method in ("star", "reinforce", "grpo")) // 64
    found["more"] = final(
        example("parity-more-pretraining.toml", "more", f"seed={seed}", f"steps={steps}", start=pre.path)
    )
    print(*found.items(), sep="\n")
    assert found["pretraining"]["sampled accuracy"] == pytest.approx(0.625, abs=0.04)
    assert found["pretraining"]["greedy accuracy"] == pytest.approx(0.5, abs=0.05)
    assert found["pretraining"]["greedy length"] == pytest.approx(1, abs=0.5)
    for method in ("star", "reinforce", "grpo"):
        assert found[method]["greedy accuracy"] >= 0.99 and found[method]["greedy length"] == pytest.approx(50, abs=0.5)
    assert found["more"]["greedy accuracy"] < 0.6


def test_the_english_example_collapses_and_expands(example):
    assert [phase.name for phase in find_phases(example("english.toml", "english"))][:2] == ["warmup", "expansion"]


def test_smollm_learns_from_hh_rlhf(example, public_data):
    source = f"data.source={public_data / 'hh_rlhf' / 'harmless-base' / 'test.jsonl.gz'}"
    sft = example("sft-lora.toml", "sft", source)
    dpo = example("dpo.toml", "dpo", source, start=sft.path)
    losses, margins = curve(sft, "held-out", "loss"), curve(dpo, "held-out", "margin")
    first, last = (dpo.arrays(dpo.checkpoints()[index], "loss")["held-out/logprobs"] @ [1, -1] for index in (0, -1))
    error = (last - first).std(ddof=1) / len(last) ** 0.5
    print(f"{losses=} {margins=} {error=} pairs={len(last)} raised={(last > first).mean()}")
    assert losses[-1] < losses[0] - 0.1 and margins[-1] > margins[0] + 2 * error


def test_the_python_example(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["own_task.py", str(tmp_path)])
    runpy.run_path(str(EXAMPLES / "own_task.py"), run_name="__main__")
    greedy = curve(Run.open(tmp_path / "grpo"), "greedy", "accuracy")
    assert greedy[0] < 0.2 and greedy[-1] > 0.9
