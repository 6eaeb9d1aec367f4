"""10,000 questions checked against 20 million tokens, beside the same check through infini-gram's engine.

    python benchmarks/contamination.py DATA

The corpus is the public English text and, to fill it up, the installed packages' source. The questions are those of
TriviaQA, SciQ and GSM8K, and every hundredth is planted.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from source_corpus import write_corpus

from phasetrace import NgramIndex, build_index, load_task
from phasetrace.ngram.text.contamination import find_overlaps
from phasetrace.ngram.text.overlap import Question

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.ngrams import their_engine

COUNT = 10_000
# Their engine is timed on this many of the check's searches, since all of them would take many minutes.
SAMPLED = 20_000


def questions_of(data):
    problems = load_task("triviaqa", data / "triviaqa").test_problems + load_task("sciq", data / "sciq").test_problems
    problems += load_task("gsm8k", data / "gsm8k" / "train.jsonl").test_problems
    chosen = [problems[number] for number in np.random.default_rng(0).permutation(len(problems))[:COUNT]]
    return [Question(item.question, item.answer if isinstance(item.answer, list) else [item.answer]) for item in chosen]


def searches_of(folder, questions):
    """The distinct n-grams that the check looks up in the suffix array, each with the count that our search gives."""
    index, searches = NgramIndex.open(folder), {}
    search = index.spans_within

    def spans_within(ids, bounds):
        spans = search(ids, bounds)
        tokens, counts = ids.tolist(), np.diff(spans).sum(axis=(1, 2)).tolist()
        searches.update(zip((tuple(tokens[start:end]) for start, end in bounds.tolist()), counts, strict=True))
        return spans

    index.spans_within = spans_within
    find_overlaps(index, questions)
    return list(searches.items())


def timed(index, questions, rounds):
    find_overlaps(index, questions[:20])
    seconds = []
    for _ in range(rounds):
        started = time.perf_counter()
        marked = [overlap is not None for overlap in find_overlaps(index, questions)]
        seconds.append(time.perf_counter() - started)
    return min(seconds), marked


def main(data, folder):
    questions = questions_of(data)
    write_corpus(folder / "source.jsonl", 40_000_000)
    planted = "".join(json.dumps({"text": f"Here is one: {item.text} Try it."}) + "\n" for item in questions[::100])
    (folder / "planted.jsonl").write_text(planted)
    english = [data / "c4", data / "wikipedia", *(data / "wikitext2").glob("*t.txt"), data / "wikitext2" / "valid.txt"]
    index = build_index([*english, folder / "planted.jsonl", folder / "source.jsonl"], "gpt2", folder / "index")
    (few, _), (ours, marked) = timed(index, questions[: COUNT // 10], 3), timed(index, questions, 3)
    print(
        f"{len(questions):,} questions in {index.tokens:,} tokens: {ours:.2f} s, {ours / few:.1f} times a tenth's time."
    )
    print(
        f"Marked: {sum(marked[::100])} of {len(marked[::100])} planted, and {sum(marked) - sum(marked[::100])} others."
    )
    searches = searches_of(folder / "index", questions)
    sample = [searches[number] for number in np.random.default_rng(0).permutation(len(searches))[:SAMPLED]]
    ngrams = [list(ids) for ids, _ in sample]
    print(f"The check makes {len(searches):,} distinct searches. Their engine is timed on those alone.")
    for prefetch in (True, False):
        engine, name = (
            their_engine(folder / "index", prefetch=prefetch),
            "as it comes" if prefetch else "no prefetching",
        )
        started = time.perf_counter()
        counts = [engine.find(ids)["cnt"] for ids in ngrams]
        seconds = (time.perf_counter() - started) * len(searches) / len(sample)
        assert counts == [count for _, count in sample]
        started = time.perf_counter()
        for ids in index.encode([space + item.text for item in questions for space in ("", " ")]):
            engine.count(ids)
        plain = time.perf_counter() - started
        print(
            f"infini-gram, {name}: {seconds:.1f} s, ratio {seconds / ours:.1f}. Whole questions alone: {plain:.1f} s."
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="ngrams-") as scratch:
        main(Path(sys.argv[1]), Path(scratch))
