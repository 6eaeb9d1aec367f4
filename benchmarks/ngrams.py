"""Indexing and ∞-gram queries beside the infini-gram package, on the installed packages' source in GPT-2's tokens."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from source_corpus import write_corpus

from phasetrace import NgramIndex

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.ngrams import disagreements, indexer_command, mixed_queries, their_engine

SHARDS = 4
CORES = len(psutil.Process().cpu_affinity())


def timed(command):
    """Seconds from start to exit, and the largest process's peak memory in MB."""
    # Through a small parent, since a child's peak starts from the size of the process that forked it.
    launcher = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=2); "
    launcher += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    start = time.perf_counter()
    peak = subprocess.check_output([sys.executable, "-c", launcher, *map(str, command)], stderr=subprocess.DEVNULL)
    return time.perf_counter() - start, int(peak) * 1024 / 1e6


def our_command(corpus, out, *options):
    return [sys.executable, "-m", "phasetrace", "index", corpus, "--tokenizer", "gpt2", "--out", out, *options]


def building(folder):
    """Each side twice, in turn, with as many shards. The faster of its runs counts."""
    times = {"theirs": [], "ours": []}
    for _ in range(2):
        for name in times:
            shutil.rmtree(folder / name, ignore_errors=True)
        times["theirs"].append(
            timed(indexer_command(folder / "corpus", folder / "theirs", shards=SHARDS, cpus=CORES))[0]
        )
        tokens = NgramIndex.open(folder / "theirs").tokens
        size = int(1.02 * tokens / SHARDS)
        times["ours"].append(timed(our_command(folder / "corpus", folder / "ours", "--shard-tokens", size))[0])
    theirs, ours = (" and ".join(f"{duration:.1f}" for duration in times[name]) for name in times)
    ratio = min(times["theirs"]) / min(times["ours"])
    print(f"Building {tokens:,} tokens: infini-gram {theirs} s; phasetrace {ours} s; ratio {ratio:.2f}", flush=True)


def agreement(folder, inside, outside):
    queries = mixed_queries(inside, outside, 10_000)
    for name in ("theirs", "ours"):
        differing = disagreements(NgramIndex.open(folder / name), their_engine(folder / name), queries)
        shards = len(list((folder / name).glob("table.*")))
        print(f"On the index that is {name}, in {shards} shards: {differing} of 10,000 queries differ", flush=True)


def querying(folder, documents, label, length):
    """Continuations of `length` tokens after contexts of 64. Their engine answers only the first 2,000 tokens."""
    pairs = [ids[start : start + 64 + length] for ids in documents for start in range(0, len(ids) - 64 - length, 997)]
    pairs = pairs[: 100_000 // length]
    contexts, continuations, ours = [pair[:64] for pair in pairs], [pair[64:] for pair in pairs], {}
    for threads in (1, CORES):
        index = NgramIndex.open(folder / "ours", threads=threads)
        index.probabilities(contexts[-9:], continuations[-9:])
        start = time.perf_counter()
        index.probabilities(contexts, continuations)
        ours[threads] = (time.perf_counter() - start) / (len(pairs) * length) * 1e6
    line = f"{label}, {length} a query: phasetrace {ours[CORES]:.2f} µs a token ({ours[1]:.2f} on one thread)"
    asked = [(pair[:end], pair[end]) for pair in pairs[: 2000 // length] for end in range(64, len(pair))]
    for prefetch in (True, False):
        engine, start = their_engine(folder / "ours", prefetch=prefetch), time.perf_counter()
        for query in asked:
            engine.infgram_prob(*query)
        theirs = (time.perf_counter() - start) / len(asked) * 1e6
        line += f"; infini-gram {'as it comes' if prefetch else 'without prefetching'} {theirs:,.0f} µs"
        line += f", ratio {theirs / ours[CORES]:,.0f}"
    print(line, flush=True)


def beside_infini_gram(folder):
    unseen = write_corpus(folder / "corpus" / "source.jsonl", 52_000_000)
    building(folder)
    index, lines = NgramIndex.open(folder / "ours"), (folder / "corpus" / "source.jsonl").read_text().splitlines()
    inside, outside = index.encode([json.loads(line)["text"] for line in lines]), index.encode(unseen[:3000])
    agreement(folder, inside, outside)
    for documents, label, length in [(outside, "New text", 16), (inside, "Indexed text", 16), (outside, "New text", 1)]:
        querying(folder, documents, label, length)


def scaling(folder):
    seconds = []
    for name, characters in (("small", 20_000_000), ("large", 200_000_000)):
        write_corpus(folder / f"{name}.jsonl", characters)
        took, peak = timed(our_command(folder / f"{name}.jsonl", folder / name, "--memory", "1GB"))
        tokens, shards = NgramIndex.open(folder / name).tokens, len(list((folder / name).glob("table.*")))
        print(
            f"{tokens:,} tokens in {shards} shards: {took:.1f} s, at most {peak:.0f} MB of the 1,000 allowed",
            flush=True,
        )
        seconds.append(took)
    print(f"Ten times the text: {seconds[1] / seconds[0]:.1f} times as long")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["beside", "scaling"])
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory(prefix="ngrams-") as scratch:
        if only != "scaling":
            beside_infini_gram(Path(scratch))
        if only != "beside":
            scaling(Path(scratch))
