import json

import numpy as np
import pytest

from phasetrace import Checkpoint, PhasetraceError, Run, compare_stages, find_phases, import_results
from phasetrace.analysis.phases import phases_by_stage
from phasetrace.analysis.traces import read_traces
from phasetrace.data.logs.score import Score, ScoreFile
from phasetrace.report.page_content import page_content
from phasetrace.report.sections.geometry_findings import findings
from phasetrace.report.sections.geometry_tables import checkpoint_table, phase_table
from phasetrace.runs.storage.scores import store_imported

from support.runs import NOISE, STEPS, features, pretraining, simulated_run

FALLING = [0.4, 0.6, 0.8, 1.0, 1.2]


def stages(*pairs):
    return [(Checkpoint(f"lab/{stage}", stage=stage), matrix) for stage, matrix in pairs]


def test_a_runs_phases_and_their_sentences(tmp_path):
    run = simulated_run(tmp_path, pretraining())
    phases = find_phases(run)
    assert [(p.name, p.start, p.stage) for p in phases[:2]] == [
        ("warmup", 0, "pretrain"),
        ("expansion", 16, "pretrain"),
    ]
    assert (phases[2].name, phases[2].start_low, phases[2].start_high) == ("compression", 1000, 4000)
    sentences = findings(read_traces([run])[0])
    assert sentences[0] == "Over 9 checkpoints, the geometry goes through warm-up, then expansion, then compression."
    assert sentences[2].endswith("Its end is uncertain, anywhere from step 1,000 to step 4,000.")


def test_a_phases_levels_have_the_digits_of_the_checkpoints_table(tmp_path):
    (trace,) = read_traces([simulated_run(tmp_path, pretraining())])
    (found,) = phases_by_stage(trace.run, None, None)
    shown = {
        point.checkpoint.step: [cell.split()[0] for cell in row[-2:]]
        for point, row in zip(trace.points, checkpoint_table(trace.points, brief=True).rows, strict=True)
    }
    for phase, sentence, row in zip(found.phases, findings(trace)[1:], phase_table([("", found)]).rows, strict=False):
        rankme, alpha = zip(shown[phase.start], shown[phase.end], strict=True)
        assert row[-2:] == [" → ".join(rankme), " → ".join(alpha)]
        assert "from {} to {}, and alpha goes from {} to {}.".format(*rankme, *alpha) in sentence
    assert len(found.phases) == 3


@pytest.mark.parametrize(
    ("stage", "steps", "name"),
    [
        ("pretrain", STEPS, "warmup"),
        ("pretrain", [100, 400, 1600, 6400, 25_600], "warmup"),
        ("pretrain", [240_000, 480_000, 720_000, 960_000, 1_200_000], "compression"),
        ("my-grpo", STEPS, "compression"),
    ],
)
def test_a_first_fall_is_warmup_only_near_initialisation(tmp_path, stage, steps, name):
    run = simulated_run(tmp_path, pretraining(FALLING, steps, stage))
    assert [phase.name for phase in find_phases(run)] == [name]
    assert find_phases(run, from_init=name != "warmup")[0].name != name


def test_a_low_first_loss_shows_a_fine_tune(tmp_path):
    run = simulated_run(tmp_path, pretraining(FALLING))
    store_imported(run, ScoreFile("log", [Score("log", "loss", 1.9, step=10)]))
    assert find_phases(run)[0].name == "compression"


def test_two_models_under_one_stage_name_are_two_curves(tmp_path):
    rising = [alpha + 0.05 for alpha in reversed(FALLING)]
    run = simulated_run(tmp_path, pretraining(FALLING, repo="lab/small") + pretraining(rising, repo="lab/big"))
    assert [phase.stage for phase in find_phases(run)] == ["pretrain (small)", "pretrain (big)"]


def test_stage_changes_are_judged_by_the_paired_difference(tmp_path):
    nudged = features(0.98) + 1e-3 * np.random.default_rng(1).standard_normal(NOISE.shape)
    unrelated = features(0.98, NOISE[::-1])
    run = simulated_run(tmp_path, stages(("base", features(1)), ("sft", nudged), ("dpo", unrelated)))
    rows = [row for row in run.rows() if row["metric"] == "rankme"]
    assert rows[1]["value"] < rows[0]["high"], "too small a change for the separate intervals to show"
    shifts = [(s.start, s.end, s.significant) for s in compare_stages(run) if s.metric == "rankme"]
    assert shifts == [("base", "sft", True), ("sft", "dpo", False)]
    first, second = findings(read_traces([run])[0])
    assert first.startswith("From base to sft, RankMe rises") and "(95% interval +" in first
    assert "RankMe shows no clear change" in second and "rises" not in second and "falls" not in second


def test_parallel_branches_are_each_compared_with_their_parent(tmp_path):
    names = ["stage1", "stage2-ingredient1", "stage2-ingredient2"]
    run = simulated_run(tmp_path, stages(*((name, features(1 + index / 9)) for index, name in enumerate(names))))
    assert {(shift.start, shift.end) for shift in compare_stages(run)} == {("stage1", names[1]), ("stage1", names[2])}


def test_a_table_is_read_in_any_order_in_the_units_of_its_axis(tmp_path):
    rows = [f"{step},{step * 1000},{rankme}" for step, rankme in zip(STEPS, [400, 90, 20, 200, 800], strict=False)]
    (table := tmp_path / "curve.csv").write_text("\n".join(["step,tokens,RankMe", *rows[::-1]]))
    assert [(p.name, p.end, p.axis) for p in find_phases(table)] == [
        ("warmup", 16e3, "tokens"),
        ("expansion", 256e3, "tokens"),
    ]
    assert find_phases(table, axis="step")[0].end == 16


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("step,rankme\n1,5\n1,6\n", "different values of rankme for the same step"),
        ("step,rankme\n1,0\n", "always positive"),
    ],
)
def test_a_table_that_is_no_curve_is_refused(tmp_path, content, cause):
    (tmp_path / "curve.csv").write_text(content)
    with pytest.raises(PhasetraceError, match=cause):
        find_phases(tmp_path / "curve.csv")


@pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")
def test_a_failing_training_leads_the_findings_and_a_healthy_one_says_so(tmp_path):
    rows = [{"run": f"fine-{seed}", "step": step, "reward": step / 100} for seed in range(6) for step in range(60)]
    rows += [{"run": "broken", "step": step, "reward": float(step < 30)} for step in range(60)]
    import_results(rows, tmp_path / "run")
    first, second, *_ = page_content([Run.open(tmp_path / "run")], None, None, with_texts=False)["findings"]
    assert "broken: reward averages 1.00" in first and "At step" in first and second.endswith("No warning sign shows.")


def findings_of(run):
    return page_content([run], None, None, with_texts=False)


@pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")
def test_the_findings_point_to_the_warnings_only_if_there_are_others(tmp_path):
    rows = [{"step": step, "reward": float(step < 30)} for step in range(60)]
    content = findings_of(import_results(rows, tmp_path / "one"))
    assert len(content["warnings"]) == 1 and not content["has_other_warnings"]
    assert findings_of(import_results([*rows, {"step": 59, "reward": 0.01}], tmp_path / "two"))["has_other_warnings"]


def test_a_short_log_of_rl_is_not_summed_up_by_its_two_ends(tmp_path):
    rows = [
        {"step": step, "reward": 0.2 * (step % 2), "completion_length": 200 if step else 450, "rewards/right": 0}
        for step in range(39)
    ]
    (finding,) = findings_of(import_results(rows, tmp_path / "run"))["findings"]
    assert "reward averages 0.10 over its first 10 values, and 0.10 over its last 10" in finding
    assert "averages 225 over its first 10 values, and 200 over" in finding
    assert "rewards/right is 0 at every step" in finding


def test_rollouts_with_no_step_have_their_accuracy_first(tmp_path, cli):
    for name, right in (("base", 20), ("tuned", 70)):
        rows = [{"question": f"q{n}", "completion": name, "reward": int(n < right)} for n in range(100)]
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    printed = cli("import", tmp_path / "base.jsonl", tmp_path / "tuned.jsonl", "--out", tmp_path / "run").out
    first = findings_of(Run.open(tmp_path / "run"))["findings"][0]
    # Wilson's intervals.
    assert "0.20 (0.13 to 0.29) for base and 0.70 (0.60 to 0.78) for tuned" in first and first in printed


def test_a_late_collapse_is_not_called_warm_up(tmp_path, cli):
    rankmes = [16.6, 13.9, 19.7, 18.5, 5.1, 1.58]
    (curve := tmp_path / "curve.csv").write_text(
        "step,rankme\n" + "".join(f"{10 * number},{value}\n" for number, value in enumerate(rankmes, 1))
    )
    assert [phase.name for phase in find_phases(curve)] == ["compression"]
    assert "It includes a collapse at step 50" in cli("phases", curve).out


def test_a_runs_collapse_is_in_its_phase_and_in_a_warning(tmp_path, cli):
    alphas = [0.8, 0.83, 0.78, 0.82, 0.79, 1.8, 2.6, 3.2]
    entries = [
        (Checkpoint("lab/model", f"step{step}", stage="pretrain", step=step), features(alpha))
        for step, alpha in zip(range(0, 400, 50), alphas, strict=True)
    ]
    result = cli("phases", simulated_run(tmp_path, entries).path)
    assert "RankMe has collapsed at step 250" in result.err and "It includes a collapse at step 250" in result.out
    assert "arm-up" not in result.out
