"""Rollouts that are imported into a run, and the commands that then read the run."""

import json
import subprocess
import sys

import numpy as np
import pytest

from phasetrace import PhasetraceWarning, forecast_rollouts, import_results, write_report

from support.simulated_rl import simulated_counts


@pytest.fixture
def dump(tmp_path):
    _, right = simulated_counts(0, 1.4, 0, problems=150, samples=8)
    (folder := tmp_path / "dump").mkdir()
    for step, counts in zip((0, 50), right, strict=True):
        rows = [
            {
                "input": f"secret {p}",
                "output": f"<script>{p if draw < hits else -p - 1}",
                "gts": str(p),
                "score": int(draw < hits),
                "step": step,
            }
            for p, hits in enumerate(counts)
            for draw in range(8)
        ]
        (folder / f"{step}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".html"}


def test_a_run_gives_what_its_files_gave_and_a_second_import_changes_nothing(dump, tmp_path, cli):
    run = import_results(dump, tmp_path / "run")
    before = files_in(run.path)
    assert files_in(import_results(dump, run.path).path) == before
    assert [result.rows for result in forecast_rollouts(run)] == [result.rows for result in forecast_rollouts(dump)]
    direct = cli("compare", dump / "0.jsonl", dump / "50.jsonl", "--json").json()
    assert cli("compare", run.path, "--json").json() == cli("compare", run.path, "0", "50", "--json").json() == direct
    assert direct[0]["split"]["verdict"] == "amplified"
    page = (run.path / "report.html").read_text()
    assert "mostly amplified" in page and "secret 1" in page and "<script>1" not in page
    shared = write_report(run, tmp_path / "shared.html").read_text()
    assert "mostly amplified" in shared and "secret" not in shared and str(tmp_path) not in shared


def test_the_candidates_have_the_losses_that_were_logged_at_their_steps(dump, tmp_path, cli):
    import_results([dump, [{"step": 0, "eval_loss": 1.25}, {"step": 50, "eval_loss": 1.125}]], tmp_path / "run")
    lines = cli("forecast", tmp_path / "run").out.splitlines()
    assert [line for line in lines if line.startswith("step 50  ") and "ready" in line and "1.125" in line]


def test_no_command_on_rollouts_loads_torch(dump, tmp_path):
    program = (
        "import sys, phasetrace.cli\n"
        f"for call in (['forecast', '{dump}', '--out', '{tmp_path}/run'], ['compare', '{dump}']):\n"
        "    phasetrace.cli.app(call, standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0 and "After RL" in done.stdout, done.stderr


def test_rollouts_of_other_problems_at_each_step_get_an_unpaired_test_and_warnings(tmp_path, cli):
    rng = np.random.default_rng(0)
    rows = [
        {"input": f"{step} {p}", "output": "a", "score": int(step > 20 or rng.random() < 0.5), "step": step}
        for step in range(40)
        for p in range(20)
        for _ in range(4)
    ]
    with pytest.warns(PhasetraceWarning, match="At step 25, groups no longer teach"):
        run = import_results(rows, tmp_path / "run")
    assert "unpaired" in cli("compare", run.path).out and len(forecast_rollouts(run)) == 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["forecast", "DUMP", "--samples", "8"], "Saved rollouts take none"),
        (["forecast", "gpt2"], "give --task and --out"),
        (["forecast", "DUMP", "--score-by", "me"], "'file' or 'grader'"),
        (["report", "DUMP/0.jsonl"], "phasetrace import"),
        (["compare", "DUMP/0.jsonl"], "Name two checkpoints"),
    ],
)
def test_a_wrong_call_is_refused(dump, cli, arguments, message):
    result = cli(*(argument.replace("DUMP", str(dump)) for argument in arguments))
    assert result.status == 2 and message in result.err


@pytest.mark.parametrize("together", [True, False])
def test_a_validation_is_judged_by_the_reward_of_its_training_however_they_were_imported(tmp_path, cli, together):
    # The fall is too small to count unless reward rises meanwhile.
    shares = {"rollouts": np.linspace(0.2, 0.9, 12), "validation": [0.6] * 8 + [0.48] * 4}
    for name, by_step in shares.items():
        (tmp_path / name).mkdir()
        for step, share in enumerate(by_step, 1):
            rows = [{"input": f"q{p}", "output": "a", "score": int(p <= share * 997), "step": step} for p in range(997)]
            (tmp_path / name / f"{step}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    folders = [tmp_path / name for name in shares]
    if not together:
        assert "has fallen" not in cli("import", folders.pop(0), "--out", tmp_path / "run").err
    result = cli("import", *folders, "--out", tmp_path / "run")
    assert "Reward has risen meanwhile" in result.err
    (line,) = [line for line in result.out.splitlines() if line.startswith("validation:") and "at step 12" in line]
    assert "No warning sign" not in line


def test_a_disagreement_shows_the_decimals_that_the_model_wrote(tmp_path, cli):
    rows = [{"input": f"q{p}", "output": r"\boxed{14.036}", "gts": "14.04", "score": p % 2} for p in range(10)]
    (tmp_path / "dump.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert "3509/250 (14.036)" in cli("grade", tmp_path / "dump.jsonl", "--task", "math-answer").out
