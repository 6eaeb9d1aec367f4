"""Sampling from a server."""

import itertools
import math
from collections import Counter

import pytest

from phasetrace import Accuracy, Forecast, Geometry, PhasetraceError, Problems, Run, Server, trace
from phasetrace.data import http
from phasetrace.tasks.problem import Grade

from support import tiny
from support import training as small
from support.servers import StandInServer, transformers_serve

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")


class LowStart(Problems):
    def grade(self, problem, completion):
        right = completion.split()[:1] in [[f"w{index}"] for index in range(45)]
        return Grade(right, right, "short" if len(completion.split()) == 1 else "long", completion)


def task_of(count=8, stop=()):
    task = LowStart([{**row, "answer": "w1"} for row in small.prompts(count + 1)], test_size=count)
    task.stop = stop
    return task


def saved(folder, seed=0, **generation):
    """With a BOS, which a server must not add twice."""
    lm = small.lm("llama", seed, "<bos> $A")
    lm.model.generation_config.update(**generation)
    lm.model.save_pretrained(folder)
    lm.tokenizer.save_pretrained(folder)
    return lm


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(http, "RETRY_SECONDS", (0.01, 0.01))


@pytest.fixture
def stand_in(tmp_path):
    server = StandInServer({str(tmp_path / "model"): saved(tmp_path / "model")})
    yield server
    server.shutdown()
    server.server_close()


def evaluated(tmp_path, server, out="run", task=None, **settings):
    measure = Accuracy(task or task_of(), **{"samples": 4, "max_new_tokens": 6} | settings)
    return trace(tmp_path / "model", measure, tmp_path / out, server=server)


def samples_of(run, variant):
    found = [sample for sample in run.samples(run.checkpoints()[0]) if sample["variant"] == variant]
    return [(sample["completion"].strip(), sample["finished"], sample["length"]) for sample in found]


def test_a_real_server_agrees_with_local_sampling_and_its_death_loses_no_sample(tmp_path, monkeypatch):
    # These would all but make it greedy, and are what a server uses unless told otherwise.
    saved(tmp_path / "model", do_sample=True, top_k=2, min_p=0.5, temperature=0.3, repetition_penalty=5.0)
    sizes = {"task": task_of(24), "samples": 16, "max_new_tokens": 4}
    ask, asked, answered = Server.complete, itertools.count(), []

    def counted(self, question):
        if next(asked) == 200:
            kill()
        return ask(self, question)

    monkeypatch.setattr(Server, "complete", counted)
    monkeypatch.setattr(Server, "_post", _recording(Server._post, answered))
    dying = pytest.raises(PhasetraceError, match="Finished samples are kept")
    with transformers_serve(tmp_path / "model", tmp_path / "log") as (url, kill), dying:
        evaluated(tmp_path, Server(url, concurrency=4), **sizes)
    before = len(answered)
    with transformers_serve(tmp_path / "model", tmp_path / "log") as (url, kill):
        served = evaluated(tmp_path, Server(url, concurrency=4), **sizes)
        stopped = evaluated(tmp_path, Server(url), "stopped", task_of(24, (" ",)), temperatures=[0])
    assert before > 180 and len(answered) == 24 * 17 + 24 and not list(served.path.glob("cache/samples/*"))
    local = evaluated(tmp_path, None, "local", **sizes)
    assert samples_of(served, "greedy") == samples_of(local, "greedy")
    stopped_here = evaluated(tmp_path, None, "stopped here", task_of(24, (" ",)), temperatures=[0])
    assert [sample[:2] for sample in samples_of(stopped, "greedy")] == [
        sample[:2] for sample in samples_of(stopped_here, "greedy")
    ]
    here, there = ({row["metric"]: row for row in run.rows() if row["variant"] == "sampled"} for run in (local, served))
    for metric in ("pass@1", "pass@2", "pass@4", "pass@8", "pass@16", "truncated", "length"):
        # Both sides are samples, and the server's are not the same from run to run, so both margins count.
        margin = math.hypot(*((side[metric]["high"] - side[metric]["low"]) / 2 for side in (here, there)))
        assert abs(here[metric]["value"] - there[metric]["value"]) <= margin, metric
    assert 0.05 < here["pass@1"]["value"] < 0.6
    kinds = [len({text for text, *_ in samples_of(run, "sampled")}) for run in (local, served)]
    assert kinds[1] > 0.85 * kinds[0]


def _recording(post, answered):
    def recorded(self, path, body, **how):
        reply = post(self, path, body, **how)
        if path == "completions":
            answered.append(body)
        return reply

    return recorded


@pytest.mark.parametrize("stop", [(), ("w4",), (" ",)])
def test_greedy_answers_lengths_and_endings_are_the_local_ones(tmp_path, stand_in, stop):
    runs = [
        evaluated(tmp_path, server, str(index), task_of(30, stop), temperatures=[0])
        for index, server in enumerate([Server(stand_in.url), None])
    ]
    served, local = (samples_of(run, "greedy") for run in runs)
    if stop == (" ",):
        # A local answer runs to the token that the space belongs to.
        served, local = ([sample[:2] for sample in found] for found in (served, local))
    assert served == local and (stop or len({finished for _, finished, _ in local}) == 2)


def test_every_setting_is_sent_and_each_draw_has_its_own_seed(tmp_path, stand_in):
    evaluated(tmp_path, Server(stand_in.url, concurrency=3), temperatures=[0.7], samples=6)
    sent = {"temperature": 0.7, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1, "repeat_penalty": 1}
    sent |= {"frequency_penalty": 0, "presence_penalty": 0, "max_tokens": 6, "stop_token_ids": [0], "n": 1}
    assert all(sent.items() <= body.items() and body["prompt"].count(1) == 1 for body in stand_in.bodies)
    assert len({body["seed"] for body in stand_in.bodies}) == 48 and 1 < stand_in.most_open <= 3


def test_passing_faults_are_retried_and_a_lasting_one_keeps_what_arrived(tmp_path, stand_in):
    whole = evaluated(tmp_path, Server(stand_in.url), "whole").rows()
    stand_in.bodies.clear()
    stand_in.interfere = lambda number: (503, {}) if number in (3, 9) or number > 25 else None
    with pytest.raises(PhasetraceError, match="does not answer"):
        evaluated(tmp_path, Server(stand_in.url, concurrency=4))
    assert Run.open(tmp_path / "run").status == "interrupted"
    stand_in.bodies, stand_in.interfere = [], lambda _: None
    assert evaluated(tmp_path, Server(stand_in.url)).rows() == whole and len(stand_in.bodies) == 40 - 23
    stand_in.bodies.clear()
    evaluated(tmp_path, Server(stand_in.url), samples=5)
    assert len(stand_in.bodies) == 8
    with pytest.warns(UserWarning, match=f"came from {stand_in.url} are kept"):
        evaluated(tmp_path, Server(stand_in.url + "/moved"), samples=5)


def test_the_key_is_sent_and_never_stored_or_shown(cli, tmp_path, stand_in, monkeypatch):
    monkeypatch.setenv("PHASETRACE_SERVER_KEY", "sk-private")
    (tmp_path / "qa.csv").write_text("question,answer\nw1,w2\nw3,w4\n")
    task = ["--task", "short-answer", "--data", tmp_path / "qa.csv", "--max-new-tokens", 3]
    outputs = []
    for command, outcome, status in (
        ("evaluate", None, 0),
        ("forecast", (400, {"error": {"message": "Bad header Bearer sk-private"}}), 1),
        ("forecast", (401, {"error": "Quota spent"}), 2),
        ("forecast", None, 0),
    ):
        stand_in.interfere = lambda _, outcome=outcome: outcome
        ended = cli(command, tmp_path / "model", *task, "--server", stand_in.url, "--out", tmp_path / "run")
        outputs += [
            ended.out,
            ended.err,
            *(path.read_text("latin-1") for path in (tmp_path / "run").rglob("*.*") if path.is_file()),
        ]
        assert ended.status == status, ended.err
    assert stand_in.keys == {"Bearer sk-private"} and "sk-private" not in "".join(outputs)
    assert any("Quota spent. Check PHASETRACE_SERVER_KEY" in text for text in outputs)


def test_a_series_is_asked_for_by_its_names_and_no_weights_are_fetched(tmp_path, stand_in, hub):
    for step in (1, 2):
        stand_in.models[f"lora-{step}"] = saved(tmp_path / f"step{step}", seed=step)
        hub.publish("lab/model", f"step{step}", tmp_path / f"step{step}")
    measure = Forecast(task_of(), samples=4, max_new_tokens=4)
    run = trace("lab/model@*", measure, tmp_path / "run", server=Server(stand_in.url, model="lora-{step}"))
    assert Counter(body["model"] for body in stand_in.bodies) == {"lora-1": 40, "lora-2": 40}
    assert not hub.weight_downloads() and not run.failures()
    both = trace("lab/model@*", Geometry(tiny.texts()), tmp_path / "run")
    assert {(row["step"], row["measure"]) for row in both.rows()} == set(
        itertools.product([1, 2], ["forecast", "geometry"])
    )
    with pytest.raises(PhasetraceError, match="its own name"):
        trace("lab/model@*", measure, tmp_path / "other", server=Server(stand_in.url, model="lora-1"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"prompt_tokens": 2}, "would answer another one"), ({"completion_tokens": 1}, "Give it a longer context")],
)
def test_a_server_that_cuts_a_prompt_or_an_answer_gives_no_rows(tmp_path, stand_in, change, cause):
    stand_in.bend = lambda reply: reply["usage"].update(change)
    run = evaluated(tmp_path, Server(stand_in.url))
    assert not run.rows() and cause in next(iter(run.failures().values()))


def test_a_wrong_call_is_refused_before_a_run_is_made(tmp_path, stand_in):
    for url, cause in (("http://me:secret@localhost/v1", "holds no key"), ("localhost:8000", "URL is like")):
        with pytest.raises(PhasetraceError, match=cause) as refused:
            Server(url)
        assert "secret" not in str(refused.value)
    with pytest.raises(PhasetraceError, match="has no model other; it has /"):
        evaluated(tmp_path, Server(stand_in.url, model="other"))
    with pytest.raises(PhasetraceError, match="only writes answers"):
        trace(tmp_path / "model", Geometry(tiny.texts()), tmp_path / "run", server=Server(stand_in.url))
    assert not (tmp_path / "run").exists()


NO_TEXT = {"choices": [{"text": None, "finish_reason": "stop"}], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}


@pytest.mark.parametrize(
    ("reply", "reason"),
    [({}, "an empty reply"), ({"error": "Busy now"}, "Busy now"), (NO_TEXT, "a reply with no text")],
)
def test_a_reply_with_no_answer_is_asked_for_again_and_never_graded(stand_in, tmp_path, reply, reason):
    def sampled(out):
        return trace(
            tmp_path / "model", Accuracy(task_of(), max_new_tokens=4), tmp_path / out, server=Server(stand_in.url)
        )

    clean, before = sampled("clean").rows(), len(stand_in.bodies)
    stand_in.interfere = lambda number: number - before in (1, 7) and (200, reply)
    assert sampled("bumpy").rows() == clean
    stand_in.interfere = lambda number: (200, reply)
    with pytest.raises(PhasetraceError, match=reason):
        sampled("down")
