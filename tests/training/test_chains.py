"""A chain of trainings is one experiment: one probe, one test split, one point at each joint."""

import json
import re
import shutil
import warnings
from dataclasses import dataclass
from itertools import pairwise

import pytest

from phasetrace import (
    DPO,
    GRPO,
    NTP,
    SFT,
    Ablation,
    Accuracy,
    Forecast,
    Geometry,
    Intervention,
    Loss,
    Parity,
    PhasetraceError,
    PhasetraceWarning,
    Problem,
    Problems,
    Run,
    Scratch,
    Task,
    compare_stages,
    find_phases,
    load_task,
    trace,
    train,
    write_report,
)
from phasetrace.analysis.traces import latest_geometry
from phasetrace.cli import main
from phasetrace.console import number
from phasetrace.runs.run import latest_series
from phasetrace.runs.storage.manifest import edit_manifest

from support import tiny, training
from support.runs import pretraining, simulated_run

SMALL = Scratch(layers=1, width=16)
PARITY = '[task]\nname = "parity"\nbits = 8\n'


def values(run, step):
    rows = [row for row in run.rows() if row["step"] == step and row["measure"] != "training"]
    return {(row["measure"], row["variant"], row["metric"]): row["value"] for row in rows}


def assert_joined(parent, child):
    end, start = values(parent, parent.checkpoints()[-1].step), values(child, 0)
    assert end
    assert {key: start.get(key) for key in end} == pytest.approx(end)


def prompts_of(run, measure="accuracy"):
    return {sample["prompt"] for sample in run.samples(run.checkpoints()[-1], measure)}


def rankme(runs):
    rows = [row for run in runs for row in run.rows() if (row["measure"], row["metric"]) == ("geometry", "rankme")]
    return {(row["stage"], row["step"]): row["value"] for row in rows}


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """Every stage would pick other held-out problems if left to itself."""
    folder = tmp_path_factory.mktemp("chain")
    problems = Parity(8, test_size=0).training_problems(0, 200)
    pairs = [
        {"prompt": problem.prompt, "chosen": f" {problem.long}", "rejected": f" {problem.answer}"}
        for problem in problems
    ]
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    files = {
        "sft": f'steps = 60\n[model]\nlayers = 1\nwidth = 16\n{PARITY}[objective]\nname = "sft"\n',
        "dpo": 'steps = 6\n[data]\nsource = "pairs.jsonl"\n[objective]\nname = "dpo"\n',
        "grpo": f'steps = 4\n{PARITY}seed = 5\ntest_size = 9\n[objective]\nname = "grpo"\nmax_new_tokens = 12\n',
    }
    start = []
    for stage, text in files.items():
        (folder / f"{stage}.toml").write_text(text)
        with pytest.raises(SystemExit) as ended:
            main(["train", str(folder / f"{stage}.toml"), *start, "--out", str(folder / stage)])
        assert not ended.value.code
        start = ["--from", str(folder / stage)]
    return [Run.open(folder / stage) for stage in files]


def test_every_measure_has_one_value_at_each_joint(chain):
    for parent, child in pairwise(chain):
        assert_joined(parent, child)
    assert {measure for measure, _, _ in values(chain[-1], 0)} == {"geometry", "accuracy", "loss", "loss-dpo"}
    assert "differ in their settings" not in write_report(chain[-1]).read_text()


def test_tracing_the_chain_gives_its_curve_and_phases(chain, tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        traced = trace([run.path for run in chain], Geometry(), tmp_path / "traced")
    assert not [
        warning for warning in caught if "stale" in str(warning.message) or "same weights" in str(warning.message)
    ]
    assert rankme([traced]) == pytest.approx(rankme(chain))
    assert find_phases(traced) == [phase for run in chain for phase in find_phases(run)]
    assert "stale" not in traced.rows()[0]
    curve = latest_geometry(traced)
    assert [stage.from_init for stage in curve.stages] == [True, False, False]
    assert [point.checkpoint.stage for point in curve.points if point.checkpoint.step == 0] == ["sft"]
    assert {shift.start for shift in compare_stages(traced)} == {"the end of sft", "the end of dpo"}


def test_a_branch_that_learned_nothing_is_no_stale_copy_of_its_parent(chain, tmp_path):
    rl = GRPO(Parity(8), reward=lambda prompts, **_: [0.0] * len(prompts), prompts=2, max_new_tokens=2)
    idle = train(chain[0], rl, steps=2, weight_decay=0, out=tmp_path / "idle")
    traced = trace([chain[0].checkpoints()[-1], idle.checkpoints()[-1]], Geometry(), tmp_path / "traced")
    assert len(set(rankme([traced]).values())) == 1 and "stale" not in traced.rows()[0]


def test_a_first_fall_from_scratch_is_warm_up_whatever_the_stage_is_called(chain, tmp_path):
    moved = shutil.copytree(chain[0].path, tmp_path / "sft")
    traced = trace(moved, Geometry(Parity(8).probe()[:40]), tmp_path / "traced")
    shutil.rmtree(moved)
    assert latest_geometry(traced).stages[0].from_init


def test_a_branch_trains_on_nothing_that_its_parents_held_out(chain, tmp_path):
    held_out, asked = prompts_of(chain[0]), []

    def reward(prompts, **_):
        asked.extend(prompts)
        return [float(index % 2) for index in range(len(prompts))]

    rl = GRPO(Parity(8, seed=3, test_size=2), reward=reward, prompts=200, group_size=2, max_new_tokens=2)
    train(chain[1], rl, steps=1, out=tmp_path)
    assert len(set(asked)) > 50
    assert not held_out & set(asked)


def test_evaluate_uses_the_split_of_the_run(cli, tmp_path):
    task = Parity(9, seed=4, test_size=30)
    run = train(SMALL, NTP(task.demonstrations()), steps=1, save_at=[], out=tmp_path / "run")
    assert cli("evaluate", run.path, "--task", "parity:9", "--out", tmp_path / "scores").status == 0
    scores = Run.open(tmp_path / "scores")
    assert prompts_of(scores, latest_series(scores)[0].measure) == {problem.prompt for problem in task.test_problems}


def test_a_checkpoint_keeps_its_split_when_it_is_copied_out_of_its_run(tmp_path):
    task = Parity(9, seed=4, test_size=30)
    run = train(SMALL, NTP(task.demonstrations()), steps=1, out=tmp_path / "run")
    copied = shutil.copytree(run.checkpoints()[-1].source, tmp_path / "copied")
    shutil.rmtree(run.path)
    scores = trace(copied, Accuracy(Parity(9)), tmp_path / "scores")
    branch = train(
        copied, NTP(Parity(9).demonstrations()), measures=[Accuracy(Parity(9))], steps=1, out=tmp_path / "branch"
    )
    assert prompts_of(scores) == prompts_of(branch) == {problem.prompt for problem in task.test_problems}


def test_only_a_series_that_starts_early_is_from_initialisation(tmp_path):
    measured = pretraining([0.4, 0.6, 0.8, 1.0, 1.2], [3000, 4000, 5000, 6000, 7000])
    run = simulated_run(tmp_path, measured)
    with edit_manifest(run) as content:
        content["stages"] = {measured[0][0].origin: {"from_init": True, "parent": None}}
    assert [phase.name for phase in find_phases(run)] == ["compression"]


def test_a_training_is_measured_on_its_own_split(tmp_path):
    task, other = Parity(8, test_size=10), Parity(8, seed=1)
    watched = [Accuracy(other), Loss(other.demonstrations())]
    run = train(SMALL, NTP(task.demonstrations()), measures=watched, steps=1, out=tmp_path)
    assert prompts_of(run) == {problem.prompt for problem in task.test_problems}
    assert [series.settings.get("rows") for series in latest_series(run)] == [None, 10]


def test_runs_with_different_splits_share_only_what_all_held_out(tmp_path):
    tasks = [Parity(6, seed=seed, test_size=size) for seed, size in ((0, 30), (1, 30), (2, 0))]
    runs = [
        train(SMALL, NTP(seeded_task.demonstrations()), steps=1, out=tmp_path / str(seeded_task.seed))
        for seeded_task in tasks
    ]
    with pytest.warns(PhasetraceWarning, match="held out different problems"):
        both = trace([run.checkpoints()[-1] for run in runs[:2]], Accuracy(Parity(6)), tmp_path / "both")
    assert prompts_of(both) == set.intersection(
        *({problem.prompt for problem in task.test_problems} for task in tasks[:2])
    )
    with pytest.raises(PhasetraceError, match="No problem of parity was held out"):
        trace(runs[2].checkpoints()[-1], Accuracy(Parity(6)), tmp_path / "none")


def test_a_task_with_ample_problems_needs_no_split(tmp_path):
    run = train(SMALL, NTP(Parity(50, test_size=0).demonstrations()), steps=1, out=tmp_path / "run")
    scored = trace(run.checkpoints()[-1], Accuracy(Parity(50, test_size=5), temperatures=[0]), tmp_path / "scored")
    assert len(prompts_of(scored)) == 5


def test_problems_from_a_file_are_split_as_the_parent_split_them(tmp_path):
    rows = [{"prompt": text, "answer": "w1"} for text in tiny.texts(60)]
    first = Problems(rows, test_size=12)
    parent = train(tiny.save(tmp_path / "model"), SFT(first.demonstrations(p_long=0)), steps=1, out=tmp_path / "sft")
    held_out, again = {problem.prompt for problem in first.test_problems}, Problems(rows, test_size=12, seed=7)
    scored = trace(parent.checkpoints()[-1], Accuracy(again, max_new_tokens=2), tmp_path / "scored")
    assert prompts_of(scored) == held_out
    given = Problems(rows[:5], test=rows[:30])
    with pytest.warns(PhasetraceWarning, match="left out as trained on"):
        scored = trace(parent.checkpoints()[-1], Accuracy(given, max_new_tokens=2), tmp_path / "given")
    assert prompts_of(scored) == held_out & {row["prompt"] for row in rows[:30]}


def test_every_built_in_measure_is_inherited_without_its_files(tmp_path):
    questions = [{"question": text, "answer": "w2"} for text in tiny.texts(6, longest=4)]
    task, short = load_task("short-answer", questions, shots=1), {"max_new_tokens": 2}
    measures = [
        Geometry(tiny.texts(40), max_tokens=7, layers="all", other_texts=[tiny.texts(40, 1)], robustness=True),
        Loss(training.pairs(), name="pairs"),
        Accuracy(task, samples=2, name="questions", **short),
        Forecast(Problems(questions, test_size=3), samples=4, **short),
        Ablation(task, top=[2], bands=[(3, 4)], **short),
        Intervention(task, tiny.texts(40, 2), head=2, scales=[0], **short),
    ]
    common = {"steps": 1, "measure_at": [], "save_at": []}
    parent = train(
        tiny.save(tmp_path / "model"),
        NTP(tiny.texts(9, 5), block_tokens=5),
        measures=measures,
        out=tmp_path / "a",
        **common,
    )
    child = train(parent, NTP(tiny.texts(9, 6), block_tokens=5), out=tmp_path / "b", **common)
    assert latest_series(child) == latest_series(parent)
    assert_joined(parent, child)


def test_a_measure_of_the_same_name_on_other_examples_does_not_continue_the_curve(tmp_path):
    first, second = (Loss(tiny.texts(8, seed)) for seed in (7, 8))
    parent = train(training.lm(), SFT(training.answers()), measures=first, steps=1, out=tmp_path / "sft")
    child = train(parent, DPO(training.pairs()), measures=second, steps=1, out=tmp_path / "dpo")
    end, start = values(parent, 1), values(child, 0)
    assert start["loss-sft", "held-out", "loss"] == pytest.approx(end["loss", "held-out", "loss"])
    assert start["loss", "held-out", "loss"] != pytest.approx(end["loss", "held-out", "loss"])
    alone = train(parent, DPO(training.pairs()), inherit=False, steps=1, out=tmp_path / "alone")
    assert not values(alone, 0)


def test_rows_that_the_parent_held_out_are_not_trained_on(tmp_path):
    rows = training.answers(12)
    parent = train(training.lm(), SFT(rows[:8]), measures=Loss(rows[6:]), steps=1, out=tmp_path / "sft")
    with pytest.warns(PhasetraceWarning, match="4 rows of the given rows also in what the parent held out"):
        child = train(parent, DPO(training.pairs(12)), steps=1, out=tmp_path / "dpo")
    assert json.loads((child.path / "run.json").read_text())["training"]["objective"]["rows"] == 8


@dataclass(eq=False)
class Successor(Task):
    largest: int = 90

    def draw(self, rng):
        number = rng.randrange(self.largest)
        return Problem(f"w{number}", f"w{number + 1}")


def test_a_users_task_is_inherited_only_if_its_class_is_loaded(tmp_path):
    task = Successor(largest=50)
    shown = SFT(task.demonstrations(p_long=0))
    parent = train(training.lm(), shown, measures=Accuracy(task, max_new_tokens=2), steps=1, out=tmp_path / "sft")
    assert_joined(parent, train(parent, DPO(training.pairs()), steps=1, out=tmp_path / "loaded"))
    with edit_manifest(parent) as content:
        for about in content["training"]["inputs"].values():
            about["class"] = "NotLoaded"
    with pytest.warns(PhasetraceWarning, match="The parent's accuracy needs code"):
        train(parent, DPO(training.pairs()), steps=1, out=tmp_path / "unloaded")


def test_a_branch_that_began_without_inheriting_resumes_as_it_was(tmp_path):
    parent = train(SMALL, NTP(Parity(8).demonstrations()), steps=1, out=tmp_path / "parent")
    other = NTP(Parity(8, seed=1).demonstrations())
    branch = train(parent, other, steps=2, schedule="constant", inherit=False, out=tmp_path / "branch")
    with edit_manifest(branch) as content:
        del content["training"]["settings"]["inherit"]
    assert len(train(parent, other, steps=3, schedule="constant", out=tmp_path / "branch").steps()) == 3


def test_each_loss_goes_by_its_own_name(tmp_path, caplog):
    losses = [Loss(training.answers()), Loss(tiny.texts(12, 9), name="ood")]
    with caplog.at_level("INFO", "phasetrace"):
        run = train(
            training.lm(),
            SFT(training.answers()),
            measures=[Geometry(tiny.texts(30)), *losses],
            steps=4,
            learning_rate=0.01,
            out=tmp_path / "run",
        )
    before, after = (number(values(run, step)["ood", "held-out", "loss"]) for step in (0, 4))
    assert f"ood loss {after}" in caplog.text
    page = write_report(run, charts=tmp_path, chart_formats=["svg"]).read_text()
    shown = re.search(r"ood loss (?:rises|falls|shows no clear change) from ([\d.]*\d)", page)[1]
    assert float(shown) == pytest.approx(float(before), abs=10.0 ** -len(shown.partition(".")[2]))
    assert all(name in (tmp_path / "trajectory.svg").read_text() for name in (">ood loss<", ">held-out loss<"))
