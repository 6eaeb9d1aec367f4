"""What each CPU-only shortcut gains: the same work with it and without it, in the order with, without, without, with.

python benchmarks/cpu_shortcuts.py C4 [--parts features sampling index]
"""

import argparse
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

from source_corpus import write_corpus

from phasetrace import LM, build_index
from phasetrace.data.probes.probe_texts import read_probe

TEXTS = {"EleutherAI/pythia-70m": 64, "HuggingFaceTB/SmolLM2-135M": 16}
# What to replace, and with what, to turn each shortcut off.
SWITCHES = {
    "two batches at once": ("phasetrace.models.features.extractor.batches_at_once", lambda model: 1),
    "oneDNN": ("phasetrace.models.generation.cpu_decoding._has_onednn", lambda: False),
    "the word cache": ("phasetrace.ngram.word_cache._splits_at_words", lambda pipeline: False),
}


def compare(shortcut, title, work):
    seconds = {True: 0.0, False: 0.0}
    for is_on in (True, False, False, True):
        with nullcontext() if is_on else patch(*SWITCHES[shortcut]):
            started = time.perf_counter()
            work()
            seconds[is_on] += (time.perf_counter() - started) / 2
    show(shortcut, title, seconds[True], seconds[False])


def show(shortcut, title, with_it, without):
    print(f"| {shortcut} | {title} | {with_it:.1f} s | {without:.1f} s | {without / with_it:.2f} |", flush=True)


def features(source):
    for name, count in TEXTS.items():
        lm, texts = LM.load(name), read_probe(source, limit=count).texts
        lm.features(texts[:4])
        compare("two batches at once", f"features of {count} texts, {name}", partial(lm.features, texts))


def sampling(source):
    lm, prompts = LM.load("HuggingFaceTB/SmolLM2-135M"), [text[:100] for text in read_probe(source, limit=2).texts]
    lm.sample(prompts, 2, max_new_tokens=2)
    for n in (4, 16):
        compare("oneDNN", f"{2 * n} samples of 32 tokens, SmolLM2-135M", partial(lm.sample, prompts, n, 1.0, 32))


def index(source):
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(corpus := Path(folder) / "corpus.jsonl", 30_000_000)

        def build():
            build_index(corpus, "openai-community/gpt2", Path(tempfile.mkdtemp(dir=folder)) / "index")

        build()
        compare("the word cache", "an index of 30M characters, GPT-2's tokens", build)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (features, sampling, index)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", help="web text, such as the first 1,000 documents of C4")
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    arguments = parser.parse_args()
    print("| Shortcut | Work | With it | Without | Times as fast |")
    for name in arguments.parts:
        parts[name](arguments.texts)
