"""Answers that are cut off: their number, their cause and the bound on accuracy, for each variant."""

import json
import re
import warnings

import pytest
import torch

from phasetrace import GRPO, LM, Ablation, Accuracy, Forecast, Problems, Run, grade, readiness, trace, train
from phasetrace.analysis.traces import read_behaviour
from phasetrace.analysis.training.seed_groups import read_studies
from phasetrace.analysis.truncation_warnings import training_truncation_warnings
from phasetrace.analysis.warnings import behaviour_warnings, study_warnings
from phasetrace.grading.truncation import Truncation, count_truncations
from phasetrace.report.sections.behaviour_tables import behaviour_tables
from phasetrace.tasks.scores import score_samples

from support import tiny

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")

CONTEXT = 16


def babbler(eos_logit=-100.0):
    """A model with a context of 16 tokens that prefers `w1` at every place, with a logit of 10."""
    model = tiny.model("gpt2", max_position_embeddings=CONTEXT, tie_word_embeddings=False)
    with torch.no_grad():
        model.transformer.ln_f.weight[0], model.transformer.ln_f.bias[0] = 0, 1
        model.lm_head.weight.zero_()
        model.lm_head.weight[0, 0], model.lm_head.weight[4, 0] = eos_logit, 10
    return model


def prompts_of(*lengths):
    return [{"prompt": " ".join([f"w{10 + index}"] * length), "answer": "w2"} for index, length in enumerate(lengths)]


def task_of(*lengths):
    return Problems(prompts_of(3), test=prompts_of(*lengths))


def traced(folder, measure, eos_logit=-100.0):
    return trace([tiny.save(folder / "model", built=babbler(eos_logit))], [measure], out=folder / "run")


def cautions_of(run):
    return [warning for found in read_behaviour([Run.open(run.path)]) for warning in behaviour_warnings(found)]


def forget_causes(run):
    """Leave a run with only what runs held before causes were recorded."""
    for path in (run.path / "details").iterdir():
        stored = json.loads(path.read_text())
        stored["details"] = {
            key: value for key, value in stored["details"].items() if key not in ("truncations", "context")
        }
        path.write_text(json.dumps(stored))
    for path in (run.path / "samples").iterdir():
        path.write_text(re.sub(r'"cut_by": "\w+", ', "", path.read_text()))


@pytest.mark.parametrize(
    ("prompt_length", "cause", "length"),
    [(2, "max_new_tokens", 8), (8, "max_new_tokens", 8), (9, "context", 8), (14, "context", 3)],
)
def test_the_cause_is_the_limit_that_an_answer_met_first(prompt_length, cause, length):
    result = Accuracy(task_of(prompt_length), temperatures=[0], max_new_tokens=8)(LM(babbler(), tiny.tokenizer()))
    assert [(sample["cut_by"], sample["length"]) for sample in result.samples] == [(cause, length)]


def test_the_context_is_named_and_max_new_tokens_is_not_blamed(tmp_path):
    (warning,) = cautions_of(traced(tmp_path, Accuracy(task_of(12, 14), temperatures=[0], max_new_tokens=8)))
    assert "2 of 2 greedy answers were cut off by the model's context of 16 tokens" in warning
    assert "could be at most 1.000" in warning and "max_new_tokens" not in warning


def test_cut_greedy_answers_are_not_hidden_by_many_finished_samples(tmp_path):
    run = traced(tmp_path, Accuracy(task_of(2, 3), samples=64, max_new_tokens=13), eos_logit=9.99)
    (warning,) = cautions_of(run)
    assert "2 of 2 greedy answers were cut off by max_new_tokens (13)" in warning
    bounds = {row["variant"]: row["value"] for row in run.rows() if row["metric"] == "accuracy_at_most"}
    assert bounds == {"greedy": 1, "sampled": 0}
    assert "accuracy at most" in behaviour_tables(read_behaviour([run])[0])[0].header


def test_the_bound_counts_a_cut_answer_that_is_right_once():
    outcomes = [(True, True), (True, False), (False, False), (False, True), (False, True)]
    samples = [
        {"variant": "greedy", "problem": index, "correct": correct, "finished": finished, "length": 4}
        for index, (correct, finished) in enumerate(outcomes)
    ]
    assert {row["metric"]: row["value"] for row in score_samples(samples, 4).rows}["accuracy_at_most"] == 3 / 5
    assert count_truncations(samples, 4) == {"greedy": Truncation(5, 2, 1, {"max_new_tokens": 2})}
    assert count_truncations(samples, None)["greedy"].causes == {"unknown": 2}


def test_stored_samples_show_their_cause_by_their_lengths(tmp_path):
    settings = {"temperatures": [0, 0.5], "max_new_tokens": 8}
    run = traced(tmp_path, Accuracy(task_of(2, 12, 14), **settings))
    forget_causes(run)
    greedy, sampled = cautions_of(run)
    assert "3 of 3 greedy answers were cut off: 1 by max_new_tokens (8) and 2 by the model's context." in greedy
    assert "3 of 3 answers (sampled at temperature 0.5)" in sampled
    more = trace([tmp_path / "model"], [Accuracy(task_of(2, 12, 14), samples=2, **settings)], out=run.path)
    assert "2 by max_new_tokens (8) and 4 by the model's context of 16 tokens" in cautions_of(more)[1]


def test_each_ablation_variant_has_its_own_caution(tmp_path):
    run = traced(tmp_path, Ablation(task_of(14, 15), tiny.texts(40), top=[2], max_new_tokens=8))
    variants = {row["variant"] for row in run.rows() if row["metric"] == "accuracy_at_most"}
    named = {re.search(r"2 of 2 answers \((.+)\) were cut off by the model's", text)[1] for text in cautions_of(run)}
    assert len(named) == len(variants) and named >= {"unedited", "only the top 2", "without the top 2"}


def test_a_forecast_gives_the_advice_that_fits(tmp_path):
    (found,) = readiness(traced(tmp_path, Forecast(task_of(*[14] * 20), samples=4, max_new_tokens=8)).path)
    assert "100% of its samples are cut off. They were cut by the model's context of 16 tokens" in found.reason
    assert "Raise" not in found.reason


def test_a_file_of_completions_has_cut_answers_of_no_known_cause():
    rows = [
        {"completion": "#### 7\nSo", "answer": "7", "finish_reason": "length"},
        {"completion": "First take 7", "answer": "7", "finish_reason": "MAX_TOKENS"},
        {"completion": "It is 7", "answer": "7", "finished": False},
        {"completion": "8", "answer": "7", "finish_reason": "stop"},
    ]
    with pytest.warns(UserWarning, match="3 of 4 given answers were cut off by a limit that was not recorded"):
        values = {row["metric"]: row["value"] for row in grade(rows)}
    assert (values["accuracy"], values["truncated"], values["accuracy_at_most"]) == (0.25, 0.75, 0.75)
    with warnings.catch_warnings(action="error"):
        assert "truncated" not in {row["metric"] for row in grade([{"completion": "7", "answer": "7"}])}


@pytest.mark.parametrize("how", [{"finished": [True, False]}, {"finish_reason": '["stop", "length"]'}])
def test_each_completion_of_a_row_has_its_own_ending(how):
    values = {row["metric"]: row["value"] for row in grade([{"completions": ["7", "So 7"], "answer": "7", **how}])}
    assert (values["accuracy"], values["truncated"], values["accuracy_at_most"]) == (0.5, 0.5, 1)


def test_a_training_names_what_cut_its_samples(tmp_path):
    objective = GRPO(Problems(prompts_of(13, 14), test_size=0), prompts=2, group_size=2, max_new_tokens=8)
    run = train(LM(babbler(), tiny.tokenizer()), objective, steps=1, measures=[], out=tmp_path)
    no_signal, cut = study_warnings(read_studies([run])[0])
    assert "100% of the samples were cut off by the model's context of 16 tokens" in cut and "at most 1.000" in cut
    assert "context of 16 tokens" in no_signal and "max_new_tokens" not in no_signal + cut


def test_a_trainings_shares_are_split_by_cause():
    steps = [
        {"truncated": 0.5, "truncated_by_context": 0.25, "context": 64},
        {"truncated": 0.25, "truncated_by_context": 0},
    ]
    (warning,) = training_truncation_warnings("rl", [*steps, {"truncated": 0, "truncated_by_context": 0}])
    assert "25% of the samples were cut off: 17% by max_new_tokens and 8% by the model's context of 64" in warning
    assert "not recorded" in training_truncation_warnings("rl", [{"truncated": 0.5}])[0]
