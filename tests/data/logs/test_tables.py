import json

import pandas
import pytest

from phasetrace import PhasetraceError, PhasetraceWarning
from phasetrace.data.logs.sources import read_scores

EXPECTED = [(0, {"rankme": 57.3, "alpha": 0.93}), (1477, {"rankme": 1041.5, "alpha": 1.125})]


def grouped(source, *fields, **options):
    rows = {}
    for score in read_scores(source, **options)[0].scores:
        rows.setdefault(tuple(getattr(score, name) for name in fields), {})[score.metric] = score.value
    return [(*key, values) for key, values in rows.items()]


def table(tmp_path, content, name="a.csv"):
    (tmp_path / name).write_text(content)
    return grouped(tmp_path / name, "step", geometry_only=True)


@pytest.mark.parametrize(
    "content",
    [
        "step,rankme,alpha\n0,57.3,0.93\n1477,1041.5,1.125\n",
        "Step;RankMe;Alpha\n0;57,3;0,93\n1.477;1.041,5;1,125\n",
        'My run, seed 0\n\nStep,RankMe,alpha-ReQ,note\n0,57.3,0.93,start\n"1,477","1,041.5",1.125,\n',
        "global_step\trankme\talpha\t\n0\t5.73e1\t.93\t\n1\u202f477\t1041.5\t1.125\t\n",
        "step, rankme, alpha\n0, 57.3, 0.93\n1.477k, 1041.5, 1.125\n",
    ],
)
def test_spreadsheet_spellings_give_the_same_numbers(tmp_path, content):
    assert table(tmp_path, content) == EXPECTED


def test_json_rows_are_a_table_too(tmp_path):
    assert table(tmp_path, json.dumps([{"step": step, **values} for step, values in EXPECTED]), "a.json") == EXPECTED


def test_a_row_with_no_step_is_left_out_aloud(tmp_path):
    with pytest.warns(PhasetraceWarning, match="line 3: no step"):
        assert table(tmp_path, "step,rankme\n5,2.5\nBest,2.5\n") == [(5, {"rankme": 2.5})]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("step;rankme\n0;1,234\n", "line 2, column rankme: '1,234' could be 1.234 or 1234"),
        ("step,rankme\n0,high\n", "line 2, column rankme: 'high' is not a number"),
        ("step,rankme\n-1,5\n", "out of range"),
        ("step,rankme\n1,1e999\n", "out of range"),
        (
            "epoch,rankme\n0,5\n",
            "needs a step or tokens column, or checkpoints such as step1000. It has 'epoch' and 'rankme'",
        ),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(tmp_path, content, cause):
    with pytest.raises(PhasetraceError, match=cause):
        table(tmp_path, content)


def test_scores_keep_every_numeric_column_and_skip_gaps(tmp_path):
    (tmp_path / "a.csv").write_text("tokens,loss,SciQ,who\n2B,3.5,,me\n4B,N/A,65%,me\n")
    assert grouped(tmp_path / "a.csv", "tokens") == [
        (2e9, {"loss": 3.5}),
        (4e9, {"sciq": 0.65}),
    ]


def test_a_trainers_log_gives_losses_without_timings(tmp_path):
    history = [
        {"step": 10, "loss": 4.0, "learning_rate": 1e-3, "epoch": 0.1, "num_input_tokens_seen": 640},
        {"step": 20, "loss": float("nan"), "eval_loss": 3.5, "eval_runtime": 2.0},
    ]
    (tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    assert grouped(tmp_path / "trainer_state.json", "step", "tokens") == [
        (10, 640, {"loss": 4}),
        (20, None, {"eval_loss": 3.5}),
    ]


def test_one_table_has_one_way_to_group_digits(tmp_path):
    assert table(tmp_path, "Step;RankMe\n3.000;1.190\n") == [(3000, {"rankme": 1190})]
    (tmp_path / "b.csv").write_text("tokens;loss\n0,268;4\n20,972;3\n")
    assert [tokens for tokens, _ in grouped(tmp_path / "b.csv", "tokens")] == [0.268, 20.972]


@pytest.mark.parametrize(
    "content",
    [
        "step,metric,value\n0,rankme,57.3\n0,alpha,0.93\n1477,rankme,1041.5\n1477,alpha,1.125\n",
        "checkpoint,rankme,alpha\nstep0,57.3,0.93\nstep1477,1041.5,1.125\n",
        "Step,RankMe,Alpha\nstep0,57.3,0.93\nstep1477,1041.5,1.125\n",
        "model,rankme,alpha\nout/checkpoint-0,57.3,0.93\nout/checkpoint-1477,1041.5,1.125\n",
        "_step,train/global_step,rankme,alpha,_runtime\n1,0,57.3,0.93,4\n2,1477,1041.5,1.125,9\n",
        "Step,a - rankme,a - rankme__MIN,a - alpha,a - alpha__MIN\n0,57.3,1,0.93,1\n1477,1041.5,1,1.125,1\n",
    ],
)
def test_long_tables_named_checkpoints_and_exports_give_the_same_numbers(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    assert grouped(tmp_path / "a.csv", "step") == EXPECTED


def test_a_frame_or_a_list_of_dicts_is_a_table():
    rows = [{"Step": step, **values} for step, values in EXPECTED]
    frame = pandas.DataFrame(rows)
    for source in (rows, frame, frame.set_index("Step"), frame.to_dict("list"), frame.convert_dtypes()):
        assert grouped(source, "step") == EXPECTED


def test_any_column_that_tells_curves_apart_names_their_runs(tmp_path):
    rows = "".join(f"{step},{name},{step + len(name)}\n" for step in (1, 2, 3) for name in ("adam", "muon2"))
    (tmp_path / "a.csv").write_text(f"step,optimizer,loss\n{rows}")
    found = [(run.rpartition("/")[2], step, values["loss"]) for run, step, values in grouped(tmp_path, "run", "step")]
    assert found[:3] == [("adam", 1, 5), ("muon2", 1, 6), ("adam", 2, 6)]


@pytest.mark.parametrize(
    "content",
    [
        "step,lr,acc\n1,0.1,1\n2,0.1,2\n3,0.1,3\n1,0.3,4\n2,0.3,5\n3,0.3,6\n",
        "model,step,acc\na,1,1\n,2,2\n,3,3\nb,1,4\n,2,5\n,3,6\n",
    ],
)
def test_a_swept_setting_or_a_merged_cell_names_a_run(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    found = grouped(tmp_path / "a.csv", "run", "step")
    assert [values for *_, values in found] == [{"acc": value} for value in range(1, 7)]
    assert len({run for run, *_ in found}) == 2


def test_nested_json_and_pandas_own_json_are_read(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"step": 1, "train": {"loss": 2}, "epoch": 0}\n')
    pandas.DataFrame([{"step": 1, "train/loss": 2}]).to_json(tmp_path / "b.json")
    series = pandas.Series([2], pandas.Index([1], name="step"), name="train/loss")
    for source in (tmp_path / "a.jsonl", tmp_path / "b.json", series):
        assert grouped(source, "step") == [(1, {"train/loss": 2})]


def test_no_column_is_lost_in_silence(tmp_path):
    with pytest.raises(PhasetraceError, match="two columns named 'acc'"):
        table(tmp_path, ",sciq,arc\nstep,Acc,acc\n1,2,3\n")
    (tmp_path / "b.csv").write_text("step,loss,acc\n1,2,0.25 ± 0.01\n", encoding="utf-8")
    with pytest.warns(PhasetraceWarning, match="more than a number in most cells: 'acc'"):
        read_scores(tmp_path / "b.csv")


def test_curves_that_nothing_tells_apart_are_refused(tmp_path):
    with pytest.raises(PhasetraceError, match="different values of rankme for the same step"):
        table(tmp_path, "step,rankme\n1,5\n1,6\n2,7\n2,8\n")


def test_a_wandb_export_whose_headers_were_rewritten_says_so(tmp_path):
    (path := tmp_path / "a.csv").write_text("Step,A Loss,A Loss Min,A Loss Max\n0,3.5,3.5,3.5\n")
    with pytest.warns(PhasetraceWarning, match="between run and metric"):
        assert read_scores(path)[0].scores[0].value == 3.5
    path.write_text("step,loss,loss_min,loss_max\n0,3.5,3,4\n")
    assert len(read_scores(path)[0].scores) == 3
