"""`phasetrace forecast`, and its forecasts beside what STaR then does."""

import json
import re

import pytest

from phasetrace import (
    GRPO,
    NTP,
    Accuracy,
    Forecast,
    Geometry,
    Loss,
    Parity,
    Scratch,
    STaR,
    compare_runs,
    grade,
    readiness,
    trace,
    train,
    write_report,
)
from phasetrace.measures.behaviour import accuracy

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")

TASK = Parity(8)


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    objective, out = NTP(TASK.demonstrations(p_long=0.15)), tmp_path_factory.mktemp("forecast") / "ntp"
    return train(Scratch("gpt2", init_std=0.1), objective, steps=300, warmup_steps=20, save_at=[15], out=out)


def specs_of(page):
    return json.loads(re.search(r'id="specs">(.*?)</script>', page.read_text(), re.S)[1])


@pytest.mark.slow
def test_a_series_names_its_earliest_ready_checkpoint_and_star_bears_it_out(pretrained, cli, tmp_path):
    result = cli("forecast", pretrained.path, "--task", "parity:8", "--samples", 64, "--out", tmp_path / "told")
    *earlier, last = readiness(tmp_path / "told")
    assert result.status == 0 and re.search(r"earliest checkpoint that is ready for RL is \S*300", result.out)
    assert last.verdict == "ready" and "ready" not in {checkpoint.verdict for checkpoint in earlier}

    watch = {"measures": Accuracy(TASK, temperatures=[0]), "measure_at": [0, 20, 40, 60]}
    star = train(pretrained, STaR(TASK, prompts=1000, round_steps=20), steps=60, out=tmp_path / "star", **watch)
    long = [row["value"] > 0.5 for row in star.rows() if (row["variant"], row["metric"]) == ("greedy:long", "share")]
    assert abs(long.index(True) - last.switch_round) <= 1

    grpo = train(pretrained, GRPO(TASK), steps=2, out=tmp_path / "grpo")
    other = train(pretrained.checkpoints()[0], GRPO(Parity(7)), steps=1, out=tmp_path / "elsewhere")
    page = write_report([tmp_path / "told", star, grpo, other], tmp_path / "both.html")
    curves = set(re.findall(r'"Curve": "(\w+)"', json.dumps(specs_of(page)["forecast"])))
    assert curves == {"forecast", "measured", "baseline", "star", "grpo"}


def test_stored_samples_are_reused_and_can_be_graded_again(pretrained, tmp_path, monkeypatch):
    start = pretrained.checkpoints()[-1]
    fresh = trace(start, Forecast(TASK, samples=8), tmp_path / "fresh").rows()
    trace(start, Accuracy(TASK, samples=8), tmp_path / "run")
    monkeypatch.setattr(accuracy, "written_answers", None)
    run = trace(start, Forecast(TASK, samples=8), tmp_path / "run")
    assert [row for row in run.rows() if row["measure"] == "forecast"] == fresh
    assert grade(tmp_path / "fresh") == fresh


def test_candidates_and_branches_are_set_side_by_side(pretrained, tmp_path, cli):
    measures = [Accuracy(TASK, samples=8), Geometry(TASK.probe()), Loss(TASK.probe()[:20])]
    _, early, late = pretrained.checkpoints()
    runs = [trace(start, measures, tmp_path / name) for name, start in (("early", early), ("late", late))]
    rankme = [next(row["value"] for row in run.rows() if row["metric"] == "rankme") for run in runs]
    header, _, line, *_ = cli("forecast", runs[1].path).out.splitlines()
    assert {"Verdict", "pass@8", "loss", "RankMe"} <= set(header.split()) and "ready" in line
    assert float(line[header.index("RankMe") :].split()[0]) == round(rankme[1], 1)
    found = {(change.variant, change.metric): change for change in compare_runs(*runs)}
    assert [found["last", "rankme"].before, found["last", "rankme"].after] == rankme
    accuracy = found["sampled", "accuracy"]
    assert found["held-out", "loss"].low is not None
    assert accuracy.split.total["value"] == pytest.approx(accuracy.after - accuracy.before)


def test_a_forecast_by_the_first_releases_method_is_worked_out_anew(pretrained, tmp_path):
    run = trace(pretrained.checkpoints()[-1], Forecast(TASK, samples=8), tmp_path / "run")
    fresh, (path,) = readiness(run)[0], (run.path / "details").iterdir()
    stored = json.loads(path.read_text())
    stored["details"] = {name: stored["details"][name] for name in ("kind", "truncations", "formats")}
    stored["details"] |= {"verdict": "too early", "reason": "Wrong.", "found_by": "median"}
    path.write_text(json.dumps(stored))
    assert (readiness(run)[0].verdict, readiness(run)[0].rows) == ("ready", fresh.rows)


def test_it_is_a_measure_of_a_training(pretrained, tmp_path, cli):
    (tmp_path / "rl.toml").write_text(
        'steps = 2\n[task]\nname = "parity:8"\n[objective]\nname = "grpo"\n[measures.forecast]\nsamples = 8\n'
    )
    rows = cli("train", tmp_path / "rl.toml", "--from", pretrained.path, "--out", tmp_path / "rl", "--json").json()
    assert {row["step"] for row in rows if row["metric"] == "ready"} == {0, 1, 2}
    assert "forecast" in specs_of(tmp_path / "rl" / "report.html")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--samples", "2"], "samples should be greater than or equal to 4"),
        (["--temperature", "0"], "temperature should be greater than 0"),
        (["--reward", "length"], "'answer' or 'trace'"),
        (["--group-sizes", "1,8"], "group_sizes should be greater than or equal to 2"),
        (["--group-sizes", "many"], "whole numbers"),
        (["--rounds", "1000"], "rounds should be less than or equal to 100"),
    ],
)
def test_a_wrong_call_is_refused(pretrained, cli, tmp_path, arguments, message):
    result = cli("forecast", pretrained.path, "--task", "parity:8", "--out", tmp_path / "run", *arguments)
    assert result.status == 2 and message in result.err and not (tmp_path / "run").exists()
