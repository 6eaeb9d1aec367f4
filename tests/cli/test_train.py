"""`phasetrace train`, its settings file, and the examples at a small size."""

import csv
import io
import json
from pathlib import Path

import pytest

from phasetrace import Run
from phasetrace.runs.records import COLUMNS

from support import tiny
from support import training as small

EXAMPLES = Path(__file__).parents[2] / "examples"
PARITY = 'steps = 2\n[model]\nwidth = 16\n[task]\nname = "parity"\nbits = 8\n[objective]\nname = "ntp"\np_long = 0.5\n'


def changed(*changes):
    return [f"--set={change}" for change in changes]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_the_parity_examples_branch_print_and_export(cli, tmp_path):
    small_task = changed("task.bits=8", "steps=3")
    pre = cli("train", EXAMPLES / "parity-pretrain.toml", "--out", tmp_path / "pre", *small_task)
    assert pre.status == 0 and "Greedy accuracy" in pre.out and "3 steps of NTP from scratch" in pre.out
    for name, overrides in [
        ("rl", ["objective.name=star", "objective.prompts=40"]),
        ("rl", []),
        ("more-pretraining", []),
    ]:
        arguments = [
            "--from",
            tmp_path / "pre",
            "--out",
            tmp_path / f"{name}{len(overrides)}",
            *small_task,
            *changed(*overrides),
        ]
        rows = cli("train", EXAMPLES / f"parity-{name}.toml", *arguments, "--json").json()
        assert {tuple(row) for row in rows} == {COLUMNS}
    logged = {"entropy", "kl", "groups_all_wrong", "groups_all_right", "groups_truncated", "reward", "length"}
    rows = cli("export", tmp_path / "rl0", "--json").json()
    assert logged <= {row["metric"] for row in rows if row["measure"] == "training"}
    assert {"rankme", "accuracy", "share"} <= {row["metric"] for row in rows if row["step"] == 0}
    steps = list(csv.DictReader(io.StringIO(cli("export", tmp_path / "rl0", "--steps").out)))
    assert [step["sequences"] for step in steps] == ["64", "128", "192"]
    assert cli("export", tmp_path / "rl0", "--steps", "--out", tmp_path / "steps.parquet").status == 0
    assert json.loads((tmp_path / "rl0" / "run.json").read_text())["training"]["config"]["task"]["bits"] == 8


def test_the_english_example_and_a_sweep_that_adds_to_its_run(cli, tmp_path):
    run, probe = tmp_path / "run", tiny.write_texts(tmp_path / "probe.jsonl")
    changes = changed("steps=4", "save_at=[2]", "data.limit=120", "data.held_out=40", "model.width=16")
    before = cli("train", EXAMPLES / "english.toml", "--out", run, *changes, "--json").json()
    assert [row["step"] for row in before if row["metric"] == "rankme"] == [0, 1, 2, 3, 4]
    swept = cli("trace", run, "--texts", probe, "--out", run, "--json")
    assert [row["tokens"] for row in swept.json() if row["metric"] == "rankme"] == [0, 2048, 4096]
    assert "gone" not in swept.err and all(
        row in [{k: r[k] for k in COLUMNS} for r in Run.open(run).rows(all_series=True)] for row in before
    )
    assert cli("trace", run, "--texts", probe, "--out", tmp_path / "other").status == 0
    assert '"Score": "training loss"' in (tmp_path / "other" / "report.html").read_text()


def test_the_fine_tuning_examples(cli, tmp_path):
    rows, model = write_rows(tmp_path / "pairs.jsonl", small.pairs(40)), tiny.save(tmp_path / "model")
    changes = changed(f"data.source={rows}", "data.held_out=10", "steps=2")
    sft = cli("train", EXAMPLES / "sft-lora.toml", "--from", model, "--out", tmp_path / "sft", *changes)
    dpo = cli("train", EXAMPLES / "dpo.toml", "--from", tmp_path / "sft", "--out", tmp_path / "dpo", *changes)
    assert (sft.status, dpo.status) == (0, 0) and "30 rows to train on, 10 held out" in sft.err
    assert "DPO from step 2 of sft" in dpo.out and "Preference margin" in dpo.out


def test_a_users_task_reward_and_problem_file_are_found_beside_the_settings(cli, tmp_path):
    (tmp_path / "mine.py").write_text((EXAMPLES / "own_task.py").read_text())
    task = '[model]\nwidth = 16\n[task]\nname = "mine.py:SumOfDigits"\ntest_size = 20\n'
    rewards = '[objective]\nname = "grpo"\nreward = ["answer", "mine.py:one_marker"]\n'
    (tmp_path / "own.toml").write_text(f"steps = 1\n{task}{rewards}")
    assert cli("train", tmp_path / "own.toml", "--out", tmp_path / "own").status == 0
    assert 0 < Run.open(tmp_path / "own").steps()[0]["reward_one_marker"] < 1
    write_rows(tmp_path / "problems.jsonl", [{"question": text, "answer": "w3"} for text in tiny.texts(30)])
    (tmp_path / "file.toml").write_text('epochs = 1\n[task]\nsource = "problems.jsonl"\n[objective]\nname = "grpo"\n')
    result = cli("train", tmp_path / "file.toml", "--from", tiny.save(tmp_path / "model"), "--out", tmp_path / "file")
    assert result.status == 0 and "27 to train on, 3 to test on" in result.err and "2 steps of GRPO" in result.out


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (["learning_rat=1"], "no setting 'learning_rat'. Did you mean learning_rate?"),
        (["objective.group_size=4"], "[objective] has no setting 'group_size'"),
        (["objective.name=ppo"], "one of: ntp, sft, dpo, star, reinforce, grpo"),
        (["objective.name=dpo"], "needs [data] and not [task]"),
        (["steps=many"], "steps should be a valid integer; not 'many'"),
        (["steps="], "either steps or epochs"),
        (["steps=", "epochs=1"], "endless training set has no epochs"),
        (["learning_rate=nan"], "learning_rate should be a finite number"),
        (["save_at=often"], 'save_at is a number of steps, "linear:N"'),
        (["steps=1000000", "measure_at=1"], "the limit is 10,000"),
        (["schedule=step"], "'constant', 'linear', 'cosine' or 'wsd'"),
        (["model.architecture=llama"], "'gpt2', 'mistral' or 'gpt_neox'"),
        (["model.source=x"], "[model] with a source has no setting 'width'"),
        (["model.config.n_layers=2"], "Did you mean n_layer?"),
        (["model="], "Name the model: with --from"),
        (["task.name=absent.py:Task"], "absent.py cannot be imported"),
        (["data.source=builtin"], "either a [task] or a [data] table, not both"),
        (["measures.geometry.layer=1"], "Did you mean layers?"),
        (["measures.acuracy.limit=5"], "Did you mean accuracy?"),
        (["lora.rank=0"], "[lora]: rank should be greater than or equal to 1"),
        (["task=3"], "task is a table"),
        (["steps"], "--set takes key=value"),
        (["device=tpu"], "no device 'tpu'"),
    ],
)
def test_a_wrong_setting_is_named_and_no_run_is_made(cli, tmp_path, changes, words):
    (config := tmp_path / "c.toml").write_text(PARITY)
    result = cli("train", config, "--out", tmp_path / "run", *changed(*changes))
    assert (result.status, result.out) == (2, "") and words in result.err and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("steps = ", "not valid TOML"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("a." * 30 + "b = 1", "nested more than 20"),
    ],
    ids=["broken", "deep list", "deep key"],
)
def test_a_broken_file_is_named(cli, tmp_path, content, words):
    (config := tmp_path / "c.toml").write_text(content)
    result = cli("train", config, "--out", tmp_path / "run")
    assert result.status == 2 and "c.toml" in result.err and words in result.err


def test_a_settings_file_from_windows_is_the_same_training(cli, tmp_path):
    (tmp_path / "a.toml").write_text(PARITY)
    (tmp_path / "b.toml").write_bytes(PARITY.replace("\n", "\r\n").encode("utf-16"))
    first, second = (
        cli("train", tmp_path / name, "--out", tmp_path / "run", "--json") for name in ("a.toml", "b.toml")
    )
    assert first.json() == second.json() and "Resuming from step 2" in second.err
