import json
import math
import re

import numpy as np
import pytest
import torch
from scipy import stats

from phasetrace import (
    LM,
    Alignment,
    InfiniGramAPI,
    NgramIndex,
    PhasetraceError,
    PhasetraceWarning,
    Run,
    build_index,
    compare_checkpoints,
    trace,
    write_report,
)
from phasetrace.console import number
from phasetrace.data import http
from phasetrace.measures.corpus import alignment
from phasetrace.report.formatting import with_interval
from phasetrace.tasks.continuations import Continuation, encode_continuations, read_continuations

from support import tiny
from support.ngrams import StandInAPI, count, suffix_used

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")


def words(generator, low, high):
    return " ".join(f"w{word % 12}" for word in generator.zipf(1.4, generator.integers(low, high)))


@pytest.fixture
def setting(tmp_path):
    generator = np.random.default_rng(0)
    corpus = [words(generator, 20, 60) for _ in range(60)]
    rows = [
        {"question": f"w{20 + index} {words(generator, 2, 6)}", "answer": words(generator, 1, 5)} for index in range(40)
    ]
    tiny.tokenizer().save_pretrained(tmp_path / "words")
    build_index(corpus, tmp_path / "words", tmp_path / "index", shard_tokens=1000)
    (tmp_path / "qa.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return corpus, rows


@pytest.fixture
def api(tmp_path, setting, monkeypatch):
    monkeypatch.setattr(http, "RETRY_SECONDS", (0.01,) * 4)
    server = StandInAPI(tmp_path / "index")
    server.options = ["--api", server.NAME, "--api-url", server.url, "--api-rate", 5000]
    server.options += ["--index-tokenizer", tmp_path / "words"]
    server.client = lambda **more: InfiniGramAPI(server.NAME, tokenizer=tmp_path / "words", url=server.url, **more)
    yield server
    server.shutdown()
    server.server_close()


def value(result, variant, metric="mem"):
    return next(row["value"] for row in result.rows if (row["variant"], row["metric"]) == (variant, metric))


@pytest.mark.parametrize("same_tokenizer", [True, False])
def test_mem_is_the_papers_rule_worked_out_plainly(tmp_path, setting, same_tokenizer):
    import transformers

    (corpus, rows), model, tokenizer = setting, tiny.model("gpt2"), tiny.tokenizer("<bos> $A")
    if not same_tokenizer:
        transformers.ByT5Tokenizer().save_pretrained(tmp_path / "bytes")
        build_index(corpus, tmp_path / "bytes", tmp_path / "index-of-bytes")
    split = str.split if same_tokenizer else list
    documents, ngram, neural, zeros, lengths = [split(text) for text in corpus], [], [], [], []
    smoothed = []
    for row in rows:
        context, answer = split(row["question"]), split(" " + row["answer"])
        used = [suffix_used(documents, context + answer[:index]) for index in range(len(answer))]
        shares = [count(documents, [*s, w]) / count(documents, s) for s, w in zip(used, answer, strict=True)]
        ngram.append(round(sum(math.log(share) for share in shares if share), 10))
        smoothed.append(round(sum(math.log(share or 1e-300) for share in shares), 8))
        zeros, lengths = zeros + [share == 0 for share in shares], lengths + list(map(len, used))
        ids = torch.tensor(tokenizer(f"{row['question']} {row['answer']}")["input_ids"])
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        neural.append(logprobs[-len(row["answer"].split()) :].sum().item())
    index = tmp_path / ("index" if same_tokenizer else "index-of-bytes")
    result = Alignment(index, rows, prompt="{question}")(LM(model, tokenizer))
    assert value(result, "paper") == pytest.approx(stats.spearmanr(neural, ngram).statistic)
    sizes = [[len(row["answer"].split()), len(split(" " + row["answer"]))] for row in rows]
    held = np.c_[np.ones(len(rows)), stats.rankdata(sizes, axis=0)]
    for variant, side in (("length-controlled", ngram), ("zeros-last", smoothed)):
        ranks = stats.rankdata(np.c_[neural, side], axis=0)
        left = ranks - held @ np.linalg.lstsq(held, ranks)[0]
        assert value(result, variant) == pytest.approx(np.corrcoef(left.T)[0, 1])
    by_length = stats.spearmanr([-size for size, _ in sizes], ngram).statistic
    assert value(result, "length-only", "baseline") == pytest.approx(by_length)
    assert 0 < value(result, "ngram", "zero_share") == pytest.approx(np.mean(zeros))
    assert value(result, "suffix:3", "share") == pytest.approx(np.mean(np.array(lengths) == 3))
    assert value(result, "ngram", "short_suffix_share") == pytest.approx(np.mean(np.array(lengths) <= 5))
    assert sum(row["value"] for row in result.rows if row["metric"] == "share") == pytest.approx(1)


def read(rows, **settings):
    usual = {"columns": None, "prompt": None, "context_words": 3, "continuation_words": 2}
    return [
        (continuation.context, continuation.text)
        for continuation in read_continuations(rows, 100, **usual | settings)[0]
    ]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"question": "Who?", "answer": {"value": "Twain", "aliases": ["Clemens"]}},
            ("Question: Who? Answer:", " Twain"),
        ),
        ({"Question": "How many", "Answer": 0}, ("Question: How many? Answer:", " 0")),
        ({"question": "Gas?", "correct_answer": "neon", "distractor1": "x"}, ("Question: Gas? Answer:", " neon")),
        ({"question": "Gas?", "choices": ["iron", "neon"], "answer": "B"}, ("Question: Gas? Answer:", " neon")),
        ({"prompt": "Answer: ", "completion": "Paris"}, ("Answer:", " Paris")),
        ({"text": " one two  three\nfour five six"}, ("one two  three", "\nfour five")),
        ("one two three", ("one", " two three")),
        ("春眠不觉晓处处", ("春眠不", "觉晓")),
    ],
)
def test_each_shape_of_row(row, expected):
    assert read([row]) == [expected]


def test_a_first_row_without_its_question_does_not_turn_answers_into_texts():
    with pytest.raises(PhasetraceError, match="question"):
        read([{"answer": "a long answer of many words"}, {"question": "Who?", "answer": "Twain"}])


def test_short_and_repeated_rows_are_left_out_and_counted():
    with pytest.warns(PhasetraceWarning) as caught:
        assert len(read(["a b", "a b c d e f", "a b c d e g", ""])) == 1
    assert ["2 texts" in str(caught[0].message), "1 repeated row" in str(caught[1].message)] == [True, True]
    assert read([{"q": "Who?", "a": "I"}], columns={"question": "q", "answer": "a"})[0][1] == " I"
    with pytest.raises(PhasetraceError, match="--column question=query"):
        read([{"q": "Who?", "a": "I"}])


def test_both_sides_are_cut_from_the_tokens_of_the_whole_text(tmp_path):
    index = build_index(["Q: one?\n\nYes it is", "The Answer", "A blank line\n\n"], "gpt2", tmp_path / "index")
    pairs = [Continuation("Q: one?\n\n", "Yes it"), Continuation("The Ans", "wer"), Continuation("Q:", " one")]
    contexts, continuations = encode_continuations(index.encode, pairs)
    assert continuations == index.encode(["Yes it", " Answer", " one"])
    assert all((probabilities == 1).all() for probabilities in index.probabilities(contexts, continuations))


def test_a_long_context_loses_its_start_and_says_so(tmp_path, setting):
    rows = [{"prompt": "w1 " * 90 + row["question"], "completion": " " + row["answer"]} for row in setting[1]]
    result = Alignment(tmp_path / "index", rows)(LM(tiny.model("gpt2"), tiny.tokenizer()))
    assert "40 contexts cut at the start to fit the model." in result.notes


def test_an_untrained_model_leads_with_about_zero(tmp_path, setting, cli):
    generator, vocabulary = np.random.default_rng(1), [f"w{index}" for index in range(50)]
    corpus = [" ".join(generator.choice(vocabulary[:30], 100)) for _ in range(20)]
    build_index(corpus, tmp_path / "words", tmp_path / "even")
    rows = [
        {"question": " ".join(generator.choice(vocabulary[30:], 4)), "answer": " ".join(answer)}
        for answer in (generator.choice(vocabulary[:30], generator.integers(1, 9)) for _ in range(600))
    ]
    untrained = tiny.save(tmp_path / "m", built=tiny.model(initializer_range=0.02))
    run = trace(untrained, Alignment(tmp_path / "even", rows), tmp_path / "run")
    lead, _, paper, length = run.rows()[:4]
    assert lead["low"] < 0 < lead["high"] and paper["value"] > 0.4
    assert paper["value"] == pytest.approx(length["value"], abs=0.03)
    page = write_report(run).read_text()
    assert f"has Mem∞ {with_interval(lead)}" in page and f"length alone gives {number(length['value'])}" in page


def test_texts_that_the_corpus_holds_are_left_out(tmp_path, setting):
    corpus, lm = setting[0], LM(tiny.model(), tiny.tokenizer())
    with pytest.raises(PhasetraceError, match="60 of the 60 from the given rows are in the corpus"):
        Alignment(tmp_path / "index", corpus)(lm)
    fresh = [" ".join(text.split()[::-1]) for text in corpus]
    mixed = Alignment(tmp_path / "index", corpus + fresh)(lm)
    assert mixed.rows == Alignment(tmp_path / "index", fresh)(lm).rows and len(mixed.details["in_corpus"]) == 60


@pytest.mark.parametrize("through_api", [False, True])
def test_questions_that_the_corpus_holds_in_any_form_are_left_out_and_named(tmp_path, through_api):
    things = ["ants", "bees", "cats", "dogs", "eels", "foxes", "geese", "hens", "ibises", "jays", "kiwis", "larks"]
    fresh = [
        {
            "question": f"Mostly, what do young {thing} like to eat?",
            "answer": " ".join(things[index : index + 1 + index % 3]),
        }
        for index, thing in enumerate(things)
    ]
    held = {
        "Who wrote Hamlet?": "Quiz. Question: Who wrote Hamlet? Answer: hens",
        "2+2?": "Question: 2+2? Answer: another answer",
        "Mississippi is a river of which country?": "1.\nMississippi is a river of which country?\nhens",
        "Mostly, what do old hens like to eat?": "She asked: Mostly, what do old hens like to eat? Nobody knew.",
        "Name the largest bird in the world": "Name the largest bird in the world.",
        "Which bird lays the largest eggs of all?": '"Which bird lays the largest eggs of all?" he asked.',
        "Where do the swifts go in the winter?": "Quiz (Where do the swifts go in the winter?)",
        "How far can a young kiwi walk?": "1.How far can a young kiwi walk?\tfar",
    }
    near_misses = [
        "Usually, what do young ants like to eat? Answer: bees",
        "Rarely, what do young ants like to eat? Answer: cats",
        "Mostly, what do young bees like to do?",
    ]
    index = build_index([*held.values(), *near_misses, " ".join(things * 2)], "gpt2", tmp_path / "index")
    rows = [{"question": question, "answer": "hens"} for question in held] + fresh
    (tmp_path / "qa.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    lm, server = LM(tiny.model(), tiny.tokenizer()), StandInAPI(tmp_path / "index")
    try:
        client = InfiniGramAPI(server.NAME, tokenizer="gpt2", url=server.url, requests_per_second=5000)
        found = Alignment(client if through_api else index, tmp_path / "qa.jsonl")(lm)
    finally:
        server.shutdown()
        server.server_close()
    left_out = found.details["in_corpus"]
    assert [(row["place"], row["text"]) for row in left_out] == [(f"line {n}", text) for n, text in enumerate(held, 1)]
    assert through_api or [row["documents"][0]["document"] for row in left_out] == list(range(8))
    assert any("8 rows" in note and "line 7 and line 8" in note and "Hamlet" in note for note in found.notes)
    assert found.rows == Alignment(index, fresh)(lm).rows


def test_rows_beyond_the_limit_are_sampled_from_every_file(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(
            "".join(f"{name} {index} one two three four five\n" for index in range(100))
        )
    pairs, _ = read_continuations(tmp_path, 40, columns=None, prompt=None, context_words=32, continuation_words=4)
    assert len(pairs) == 40 and 12 <= sum(pair.context.startswith("b") for pair in pairs) <= 28


def test_rows_of_the_earlier_method_stay_apart_and_are_not_called_mem(tmp_path, setting, monkeypatch):
    series, measure = tiny.save_series(tmp_path / "series", [1, 2]), Alignment(tmp_path / "index", setting[1])
    with monkeypatch.context() as earlier:
        earlier.setattr(alignment, "METHOD", {})
        run = trace(series, measure, tmp_path / "run")
    page, count = write_report(run).read_text(), len(run.rows())
    assert "With zeros last (earlier method)" in page and "Mem∞" not in page
    run = trace(series, measure, tmp_path / "run")
    assert len(run.rows(all_series=True)) == 2 * count
    assert re.search("Mem∞ (rises|falls|shows no clear change) from", write_report(run).read_text())


def test_a_series_asks_the_index_once_and_a_changed_corpus_is_measured_again(tmp_path, setting, cli, monkeypatch):
    calls, matches = [], NgramIndex.matches
    monkeypatch.setattr(NgramIndex, "matches", lambda *given: calls.append(1) or matches(*given))
    tiny.save_series(tmp_path / "series", [1, 2, 3])
    common = ["align", tmp_path / "series", "--data", tmp_path / "qa.jsonl", "--out", tmp_path / "run"]
    done = cli(*common, "--index", tmp_path / "index")
    assert (done.status, len(calls)) == (0, 1)
    assert all(text in done.out for text in ("Mem∞ (95%)", "Suffix length", "not copying"))
    moved = (tmp_path / "index").rename(tmp_path / "moved")
    again = cli(*common, "--index", moved, "--json")
    assert "[1/" not in again.err
    rows = [row for row in again.json() if row["metric"] == "mem"]
    assert len(rows) == 9 and all(row["low"] < row["value"] < row["high"] and row["n"] == 40 for row in rows)
    change = compare_checkpoints(tmp_path / "run")[0]
    assert change.low < change.after - change.before < change.high
    build_index([*setting[0], "w1 w1 w2"], tmp_path / "words", moved)
    assert "[3/3]" in cli(*common, "--index", moved).err


def test_a_training_measures_it_as_a_sweep_does(tmp_path, setting, cli):
    (tmp_path / "corpus.txt").write_text("\n".join(setting[0]))
    (tmp_path / "train.toml").write_text(
        'steps = 2\n[data]\nsource = "corpus.txt"\nheld_out = 0\n[objective]\nname = "ntp"\nblock_tokens = 16\n'
        '[measures.alignment]\nindex = "index"\ndata = "qa.jsonl"\n'
    )
    assert (
        cli("train", tmp_path / "train.toml", "--from", tiny.save(tmp_path / "m"), "--out", tmp_path / "a").status == 0
    )
    swept = trace(tmp_path / "a", Alignment(tmp_path / "index", tmp_path / "qa.jsonl"), tmp_path / "b")
    inside, outside = (
        [row["value"] for row in run.rows() if row["metric"] == "mem"] for run in (Run.open(tmp_path / "a"), swept)
    )
    assert len(inside) == 9 and inside == pytest.approx(outside)


def test_the_api_gives_the_local_numbers_and_is_asked_once(tmp_path, api, cli):
    first, second = tiny.save_series(tmp_path / "series", [1, 2])
    common = ["--data", tmp_path / "qa.jsonl", "--json", "--out"]
    assert cli("align", first, *api.options, *common, tmp_path / "web", "--dry-run").status == 0
    local = cli("align", first, "--index", tmp_path / "index", *common, tmp_path / "local")
    assert not api.times
    assert cli("align", first, *api.options, *common, tmp_path / "web").json() == local.json()
    scored = next(row["n"] for row in local.json() if row["metric"] == "zero_share")
    assert scored < len(api.requests) <= scored + 40
    api.dies_after = 0
    assert cli("align", second, *api.options, *common, tmp_path / "web").status == 0


def test_an_api_that_dies_halfway_loses_no_answer(tmp_path, api, cli):
    command = [
        "align",
        tiny.save(tmp_path / "m"),
        *api.options,
        "--data",
        tmp_path / "qa.jsonl",
        "--out",
        tmp_path / "r",
    ]
    api.dies_after = 30
    failed = cli(*command)
    assert failed.status == 1 and "does not answer" in failed.err and "are kept" in failed.err
    api.dies_after = None
    assert cli(*command).status == 0
    asked = [tuple(body["query_ids"]) for body in api.requests]
    assert len(asked) == len(set(asked)) > 60


def test_passing_faults_are_retried_and_a_refusal_is_not(api):
    api.faults = [429, 403, 0, 503]
    assert (
        api.client(requests_per_second=1000).probabilities([[4]], [[4]])[0] == api.index.probabilities([[4]], [[4]])[0]
    )
    wrong = InfiniGramAPI("v4_absent_gpt2", url=api.url)
    with pytest.raises(PhasetraceError, match="Invalid index: v4_absent_gpt2"):
        wrong.probabilities([[4]], [[4, 5, 6, 7]])
    assert len(api.times) == 6


def test_requests_wait_their_turn_and_fit_the_servers_limit(api):
    api.client(requests_per_second=20).probabilities([[4] * 700], [[5, 6, 7, 8, 9, 10, 11, 12, 13]])
    assert {len(body["query_ids"]) for body in api.requests} == {500}
    assert api.times[-1] - api.times[0] > 6 / 20


def test_the_web_is_used_only_when_asked_for(tmp_path, cli):
    for options, message in [([], "either an --index"), (["--index", tmp_path, "--api-rate", 2], "go with --api")]:
        done = cli("align", tmp_path, "--out", tmp_path / "run", *options)
        assert done.status == 2 and message in done.err
    assert (
        "There is no index"
        in cli("align", tiny.save(tmp_path / "m"), "--index", "v4_piletrain_llama", "--out", tmp_path / "r").err
    )
