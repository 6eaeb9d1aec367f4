"""`Copying`, and problems that a corpus holds, from a training to its report."""

import json
import random

import pytest

from phasetrace import NTP, Copying, Examples, Geometry, PhasetraceError, Run, Scratch, build_index, train, write_report

from support.ngrams import trained_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")

WORDS = [first + second for first in "bdfgklmnprst" for second in "aeiouvwxyz"]
SIZES = {"prefix_tokens": 6, "continuation_tokens": 12, "generation_tokens": 12, "span_tokens": 10}


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row if isinstance(row, dict) else {"text": row}) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """One text stands 50 times among 350 others, and the model sees the corpus once."""
    folder, rng = tmp_path_factory.mktemp("copying"), random.Random(0)
    repeated, *others = (" ".join(rng.sample(WORDS, 22)) for _ in range(381))
    texts, held_out = rng.sample([repeated] * 50 + others[30:], 400), others[:30]
    tokenizer = trained_tokenizer(folder / "tokenizer.json", "byte-level", texts, 400)
    index = build_index(jsonl(folder / "corpus.jsonl", texts), tokenizer, folder / "index")
    measures = [
        Copying(index, [*held_out, others[-1]], training=[repeated], **SIZES),
        Copying(index, [repeated[:-20] + " zz" * 8, *held_out], limit=400, name="sampled", **SIZES),
        Geometry(held_out),
    ]
    model = Scratch("gpt2", layers=1, width=64, vocabulary=400, context=96)
    objective = NTP(Examples(texts), batch_size=1, block_tokens=46)
    run = train(
        model, objective, measures=measures, epochs=1, learning_rate=3e-3, measure_at="linear:5", out=folder / "run"
    )
    return folder, run, repeated, texts


def curve(run, variant, metric, measure="copying"):
    return [
        row["value"]
        for row in run.rows()
        if (row["measure"], row["variant"], row["metric"]) == (measure, variant, metric)
    ]


def test_a_text_that_was_seen_50_times_is_recited_and_the_curve_shows_since_when(trained):
    folder, run, *_ = trained
    recited = curve(run, "training", "recited")
    assert recited[0] == 0 and recited[-1] == 1 and set(curve(run, "held-out", "recited")) == {0}
    assert curve(run, "training", "recited", "sampled")[-1] == 50 / 400 and set(curve(run, "held-out", "copied")) == {0}
    page = (folder / "run" / "report.html").read_text()
    assert "The first checkpoint to recite a training text is" in page and "share recited" in page
    assert "1 held-out text left out, which the corpus holds" in page


def test_the_longest_spans_are_shown_with_their_sources_but_not_on_a_shared_page(trained, tmp_path):
    from phasetrace import trace

    folder, run, repeated, _ = trained
    # After the repeated text's first words, the model goes on with it, and this held-out text does not.
    held_out = [" ".join([*repeated.split()[:6], *reversed(repeated.split()[6:])])]
    measure = Copying(folder / "index", held_out, temperature=0.01, **SIZES)
    traced = trace(run.checkpoints()[-1], measure, out=tmp_path / "run")
    assert (curve(traced, "generated", "copied"), curve(traced, "held-out", "copied")) == ([1], [0])
    span = " ".join(repeated.split()[8:14])
    write_report(traced, out=tmp_path / "shared.html")
    own, shared = write_report(traced).read_text(), (tmp_path / "shared.html").read_text()
    assert span in own and ">50<" in own and "corpus.jsonl, line" in own
    assert span not in shared and "corpus.jsonl, line" in shared and str(folder) not in shared


def test_a_held_out_text_is_left_out_if_only_its_header_is_new(trained):
    folder, _, _, texts = trained
    with pytest.raises(PhasetraceError, match="holds all 1 of"):
        Copying(folder / "index", [" ".join(WORDS[:6]) + " " + texts[0]], **SIZES | {"generation_tokens": 16})


def test_texts_that_cannot_serve_are_refused(trained):
    folder, _, _, texts = trained
    with pytest.raises(PhasetraceError, match="holds all 3 of the held-out texts"):
        Copying(folder / "index", list(dict.fromkeys(texts))[:3], **SIZES)
    with pytest.raises(PhasetraceError, match="has 64 tokens"):
        Copying(folder / "index", ["ba be"])


def test_evaluate_marks_what_the_corpus_holds_and_scores_it_apart(trained, tmp_path, cli):
    folder, run, repeated, texts = trained
    words, rng = repeated.split(), random.Random(1)
    rows = [{"question": " ".join(words[:end]), "answer": words[end]} for end in (8, 10)]
    rows += [{"question": " ".join(rng.choices(WORDS, k=8)), "answer": "zz"} for _ in range(6)]
    command = ["evaluate", run.checkpoints()[-1].source, "--task", "short-answer", "--out", tmp_path / "run"]
    command += ["--data", jsonl(tmp_path / "test.jsonl", rows), "--prompt", "{question}", "--max-new-tokens", "1"]
    result = cli(*command, "--index", folder / "index")
    assert "holds 2 of the 8 problems" in result.out and f"corpus.jsonl, line {texts.index(repeated) + 1}" in result.out
    evaluated = Run.open(tmp_path / "run")
    scores = {row["metric"]: (row["value"], row["n"]) for row in evaluated.rows()}
    samples = evaluated.samples(evaluated.checkpoints()[0], evaluated.rows()[0]["measure"])
    assert [sample["in_corpus"] for sample in samples] == [True] * 2 + [False] * 6
    right = sum(sample["correct"] for sample in samples[:2]) / 2
    assert (scores["accuracy_in_corpus"], scores["accuracy_clean"]) == ((right, 2), (0, 6))
    write_report(evaluated, out=tmp_path / "shared.html")
    assert rows[0]["question"] not in (tmp_path / "shared.html").read_text()
    assert "The corpus" not in cli(*command).out
    assert all(
        "in_corpus" not in sample
        for sample in evaluated.samples(evaluated.checkpoints()[0], evaluated.rows()[0]["measure"])
    )


@pytest.mark.parametrize(
    "flags",
    [["--copying", "builtin"], ["--loss", "a=builtin", "--index", "."], ["--task", "parity", "--recite", "builtin"]],
)
def test_flags_that_lack_their_partner_are_refused(tmp_path, cli, flags):
    result = cli("evaluate", "gpt2", "--out", tmp_path / "run", *flags)
    assert result.status == 2 and "need" in result.err
