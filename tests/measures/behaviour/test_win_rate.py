"""Win rates, with each kind of judge."""

import base64
import itertools
import json
import re
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import transformers

from phasetrace import LM, Judge, Run, WinRate
from phasetrace.data import http
from phasetrace.models import judges
from phasetrace.models.remote.endpoint_judge import verdict_in

from support import letters, tiny


@pytest.fixture
def endpoint(monkeypatch):
    """On loopback. It prefers the longer answer, unless a test gives it another `reply`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.seen.append((self.path, self.headers["Authorization"], body))
            answers = re.search(
                r"Answer A:\n(.*)\n\nAnswer B:\n(.*)\n\nWhich", body["messages"][0]["content"], re.S
            ).groups()
            status, reply = server.interfere() or (
                server.faults.pop() if server.faults else 200,
                json.dumps({"choices": [{"message": {"content": server.reply(*answers)}}]}),
            )
            self.send_response(status)
            self.end_headers()
            self.wfile.write(reply.encode())

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.seen, server.faults, server.reply = [], [], lambda a, b: "A" if len(a) > len(b) else "**B**"
    server.interfere, server.host = lambda: None, f"127.0.0.1:{server.server_port}"
    server.flags = ["--judge", f"http://127.0.0.1:{server.server_port}/v1", "--judge-model", "referee"]
    monkeypatch.setattr(http, "RETRY_SECONDS", (0.01, 0.01))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def files(tmp_path):
    """Of ours, 12 answers are longer, 4 shorter and 4 the same. The baseline is in another order, with one more."""
    ours = [
        {
            "instruction": f"w{index}",
            "input": "",
            "output": "w1 w2 w3" if index < 12 else "w4" if index < 16 else "w5 w6",
        }
        for index in range(20)
    ]
    theirs = [{"instruction": f"w{index}", "input": "", "output": "w5 w6"} for index in reversed(range(21))]
    for name, rows in (("ours", ours), ("theirs", theirs)):
        (tmp_path / f"{name}.json").write_text(json.dumps(rows))
    return [tmp_path / "ours.json", "--against", tmp_path / "theirs.json"]


def values(done):
    assert done.status == 0, done.err
    return {row["metric"]: row["value"] for row in done.json()}


def test_an_endpoint_sees_both_orders_and_is_retried(cli, endpoint, files):
    endpoint.faults = [429, 503]
    done = cli("winrate", *files, *endpoint.flags, "--json")
    expected = {"win_rate": 14 / 20, "first_place_wins": 0.5, "orders_agree": 1, "longer_wins": 1, "unjudged": 0}
    assert values(done) == expected and "1 request left out" in done.err and len(endpoint.seen) == 2 * 16 + 2
    assert {(path, key, body["model"], body["temperature"]) for path, key, body in endpoint.seen} == {
        ("/v1/chat/completions", None, "referee", 0)
    }


def test_a_judge_that_always_says_a_gives_a_tie_and_a_warning(cli, endpoint, files):
    endpoint.reply = lambda *_: "Answer A is better."
    done = cli("winrate", *files, *endpoint.flags, "--json")
    assert [values(done)[name] for name in ("win_rate", "first_place_wins", "orders_agree")] == [0.5, 1, 0]
    assert "chooses the first place 100% of the time" in done.err


def test_replies_that_name_no_answer_are_counted_and_never_guessed(cli, endpoint, files):
    endpoint.reply = lambda a, b: "A good question!" if "w4" in (a, b) else "A" if len(a) > len(b) else "B"
    found = values(cli("winrate", *files, *endpoint.flags, "--json"))
    assert (found["win_rate"], found["unjudged"]) == (14 / 16, 4 / 20)
    endpoint.reply = lambda *_: "Both."
    assert "gave no verdict" in cli("winrate", *files, *endpoint.flags).err
    endpoint.faults = [401] * 40
    assert "Check PHASETRACE_JUDGE_KEY" in cli("winrate", *files, *endpoint.flags).err


def test_models_are_judged_into_a_run_that_holds_no_key(cli, endpoint, files, tmp_path, monkeypatch):
    monkeypatch.setenv("PHASETRACE_JUDGE_KEY", "made-up-key")
    first, _ = tiny.save_series(tmp_path / "sft", [0, 10])
    arguments = [
        "--against",
        first,
        "--data",
        files[0],
        "--max-new-tokens",
        4,
        "--out",
        tmp_path / "run",
        *endpoint.flags,
    ]
    assert cli("winrate", tmp_path / "sft", *arguments).status == 0
    run = Run.open(tmp_path / "run")
    rates = [row["value"] for row in run.rows() if row["metric"] == "win_rate"]
    samples = run.samples(run.checkpoints()[1], "win-rate")
    longer = [
        (len(sample["completion"]) > len(sample["answer"])) + (len(sample["completion"]) == len(sample["answer"])) / 2
        for sample in samples
    ]
    assert rates == [0.5, sum(longer) / 20] and endpoint.seen[0][1] == "Bearer made-up-key"
    assert not any(b"made-up-key" in file.read_bytes() for file in run.path.rglob("*") if file.is_file())


def test_a_reward_model_scores_each_answer_alone_at_its_eos(cli, files, tmp_path):
    config = tiny.model("llama").config
    config.num_labels, config.pad_token_id = 1, 2
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    folder = tiny.save(tmp_path / "reward", built=model)

    def reward(index, answer):
        return model(torch.tensor([tiny.tokenizer()(f"w{index} {answer} <eos>")["input_ids"]])).logits.item()

    wins = sum(reward(index, "w1 w2 w3" if index < 12 else "w4") > reward(index, "w5 w6") for index in range(16)) + 2
    found = values(cli("winrate", *files, "--judge", folder, "--json"))
    assert (found["win_rate"], found["first_place_wins"], found["orders_agree"]) == (wins / 20, 0.5, 1)


def test_a_language_model_judges_by_the_likelier_letter():
    judge, case = Judge("EleutherAI/pythia-70m"), ("Name a colour.", "Blue.", "Seven.")
    ids = judge._lm.tokenizer(
        judges._QUESTION.format(*case) + judges._ASK_FOR_LETTER + "\nBetter answer:", return_tensors="pt"
    )["input_ids"]
    a, b = judge._lm.model(ids).logits[0, -1, judge._lm.tokenizer(" A B")["input_ids"]]
    assert judge([case, ("Q", "word " * 3000, "B")]) == [float(a > b), None]


def test_the_files_of_alpaca_farm_pair_up(cli, endpoint, public_data):
    sft, rlhf = (public_data / "alpaca_farm" / f"outputs_{name}.json" for name in ("sft", "rlhf"))
    there, back = (
        cli("winrate", a, "--against", b, *endpoint.flags, "--json").json()[0] for a, b in ((sft, rlhf), (rlhf, sft))
    )
    assert there["n"] == 252 and there["value"] + back["value"] == pytest.approx(1) and there["value"] != 0.5


def test_after_an_outage_only_the_missing_verdicts_are_asked_for(cli, endpoint, files, tmp_path):
    (second := tmp_path / "second.json").write_text(files[0].read_text().replace("w1 w2 w3", "w7 w8 w9"))
    # The two files share 8 of their 32 questions.
    call, count = ["winrate", second, *files, *endpoint.flags, "--json"], itertools.count()
    endpoint.interfere = lambda: next(count) >= 50 and (503, '{"error": {"message": "Out of credit."}}')
    failed = cli(*call)
    assert failed.status == 1 and "status 503, Out of credit. 26 of 32 verdicts are kept" in failed.err
    endpoint.interfere, endpoint.seen = lambda: None, []
    assert values(cli(*call))["win_rate"] == 14 / 20 and len(endpoint.seen) == 6
    # Another model may answer under that name by now.
    assert values(cli(*call))["win_rate"] == 14 / 20 and len(endpoint.seen) == 6 + 56


def test_a_run_keeps_its_verdicts(cli, endpoint, files, tmp_path):
    call = ["winrate", tiny.save(tmp_path / "model"), *files[1:], "--max-new-tokens", 4, *endpoint.flags]
    count = itertools.count()
    endpoint.interfere = lambda: next(count) >= 30 and (500, "")
    assert cli(*call, "--limit", 20, "--out", tmp_path / "run").status == 1
    endpoint.interfere, endpoint.seen = lambda: None, []
    assert cli(*call, "--limit", 20, "--out", tmp_path / "run").status == 0 and len(endpoint.seen) == 10


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ("", "an empty reply"),
        ('{"choices": [{"mess', "cut short"),
        ('{"error": {"message": "The model is loading"}}', "The model is loading"),
        ('{"choices": []}', "no text"),
        ('{"choices": [{"message": {"content": null}, "finish_reason": "stop"}]}', "no text"),
    ],
)
def test_a_reply_with_no_verdict_in_it_is_asked_for_again(cli, endpoint, files, reply, reason):
    count = itertools.count()
    endpoint.interfere = lambda: next(count) in (0, 9) and (200, reply)
    found = values(cli("winrate", *files, *endpoint.flags, "--json"))
    assert (found["win_rate"], found["unjudged"], len(endpoint.seen)) == (14 / 20, 0, 34)
    endpoint.interfere = lambda: (200, reply)
    assert reason in cli("winrate", *files, *endpoint.flags).err


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_works_while_a_request_hangs(cli, endpoint, files):
    count, hanging, over = itertools.count(), threading.Event(), threading.Event()

    def hang():
        if (number := next(count)) == 13:
            hanging.set()
        return number >= 10 and over.wait(200) and (503, "")

    endpoint.interfere = hang
    process = subprocess.Popen([sys.executable, "-m", "phasetrace", "winrate", *map(str, files), *endpoint.flags])
    try:
        assert hanging.wait(120)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    finally:
        process.kill()
        over.set()
    endpoint.interfere = lambda: None
    assert "10 of 32 replies are kept" in cli("winrate", *files, *endpoint.flags).err


@pytest.mark.parametrize("url", ["http://me:SECRET1@{}/t/SECRET2/v1?key=SECRET3", "HTTP://SECRET1@{}/v1/"])
@pytest.mark.parametrize("status", [200, 400, 500])
def test_no_credential_is_stored_or_shown(cli, endpoint, files, tmp_path, url, status):
    model, judge = tiny.save(tmp_path / "model"), url.format(endpoint.host)
    endpoint.interfere = lambda: status > 200 and (status, json.dumps({"error": f"No use: {endpoint.seen[-1][:2]}"}))
    flags = ["--judge", judge, "--judge-model", "m", "--max-new-tokens", 2, "--limit", 3, "--out", tmp_path / "run"]
    done = cli("winrate", model, *files[1:], *flags)
    path, login, _ = endpoint.seen[0]
    assert path == ("/t/SECRET2/v1/chat/completions?key=SECRET3" if "?" in url else "/v1/chat/completions")
    assert b"SECRET1" in base64.b64decode(login.removeprefix("Basic "))
    stored = [file.read_text(errors="replace") for file in (tmp_path / "run").rglob("*") if file.is_file()]
    assert (done.status == 0) == (status == 200) and ("No use" in done.err) == (status > 200)
    for text in [done.out, done.err, repr(Judge(judge, model="m")), *stored]:
        assert not re.search(r"SECRET\d", text) and login[6:] not in text


@pytest.mark.parametrize(
    "url", ["me:SECRET@host/v1", "https://me:SEC/RET@host/v1", "htp://me:SECRET@host", "https://me:SECRET/v1"]
)
@pytest.mark.parametrize("named", [[], ["--judge-model", "m"]])
def test_a_mistyped_url_is_not_quoted(cli, files, url, named):
    done = cli("winrate", *files, "--judge", url, *named)
    assert done.status == 2 and "URL" in done.err and "SEC" not in done.err


def test_a_judges_folder_never_offers_to_run_its_code(cli, files, tmp_path, monkeypatch):
    folder, asked = tiny.save(tmp_path / "judge", built=tiny.model("bloom")), []
    config = json.loads((folder / "config.json").read_text())
    (folder / "own.py").write_text("raise SystemExit('ran')")
    monkeypatch.setattr("builtins.input", lambda question: asked.append(question) or "y")
    # transformers knows `mamba`, but has no classifier for it, which is when it would ask.
    for kind in ("mamba", "unheard-of"):
        custom_code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"}}
        custom_code |= {"model_type": kind, "architectures": ["OwnForSequenceClassification"]}
        (folder / "config.json").write_text(json.dumps(config | custom_code))
        done = cli("winrate", *files, "--judge", folder)
        assert done.status == 2 and "code of its own" in done.err and not asked


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ("Answer B is wrong. Answer A is better.", "A"),
        ("Answer A is vague.\nAnswer B is exact.\n\n**Verdict: B**", "B"),
        ("<think>Verdict: A</think>Verdict: tie", "tie"),
        ("B\n\nAnswer A is too long.", "B"),
        ("<think>Verdict: A", "none"),
        ("Answer A is wrong.", "none"),
        ("Answer A is not better.", "none"),
        ("The worse answer is:\nB", "none"),
        ("Both are brief. The better answer is:\n\n**Answer B**", "B"),
        ("A good question!", "none"),
        ("Verdict: A\nVerdict: B", "none"),
        ("Verdict: A or B", "none"),
    ],
)
def test_a_verdict_is_read_only_where_the_reply_gives_one(reply, verdict):
    assert verdict_in(reply) == verdict


def test_a_local_judges_liking_for_a_letter_cancels(cli, files, tmp_path, monkeypatch):
    def margins(self, cases):
        return [10.0 + len(first) - len(second) for _, first, second in cases]

    monkeypatch.setattr(Judge, "_margins", margins)
    found = values(cli("winrate", *files, "--judge", tiny.save(tmp_path / "judge"), "--json"))
    assert (found["win_rate"], found["first_place_wins"]) == (14 / 20, 1)


@pytest.mark.parametrize(
    ("script", "limit", "cut"),
    [(["<think>", "hm", "</think>", "It is", " blue."], None, None), (["It is", " blue."], 1, 1)],
)
def test_neither_reasoning_nor_our_limit_decides_a_pair(endpoint, script, limit, cut):
    words = letters.tokenizer(words=["<think>", "hm", "</think>", "It is", " blue."])
    judge = Judge(endpoint.flags[1], model="referee")
    measure = WinRate([{"prompt": "The sky?", "completion": "It is blue."}], judge, max_new_tokens=limit)
    found = {row["metric"]: row["value"] for row in measure(LM(letters.saying(words, script), words)).rows}
    assert (found["win_rate"], found.get("truncated")) == (0.5, cut)
