"""Indexes of given ids, counting by brute force, and infini-gram's own indexer and engine."""

import json
import resource
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from phasetrace import NgramIndex

GPT2_EOS = 50256


def number_tokenizer(path, size):
    """The word `7` is the id 7."""
    backend = Tokenizer(models.WordLevel({str(token): token for token in range(size)}))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.save(str(path))
    return path


def as_texts(documents):
    return [" ".join(map(str, ids)) for ids in documents]


def write_by_hand(folder, shards, width=2):
    """The format from its description alone, with Python's own sort and no manifest."""
    folder.mkdir(parents=True)
    for number, documents in enumerate(shards):
        parts = [b"\xff" * width + b"".join(int(token).to_bytes(width, "little") for token in ids) for ids in documents]
        text = b"".join(parts)
        size = max(1, int(np.ceil(np.log2(len(text)) / 8)))
        order = sorted(range(0, len(text), width), key=lambda offset: text[offset:])
        starts = np.cumsum([0, *map(len, parts[:-1])])
        (folder / f"tokenized.{number}").write_bytes(text)
        (folder / f"table.{number}").write_bytes(b"".join(offset.to_bytes(size, "little") for offset in order))
        (folder / f"offset.{number}").write_bytes(starts.astype("<u8").tobytes())
    return folder


def count(documents, ngram):
    if not ngram:
        return sum(len(ids) + 1 for ids in documents)
    return sum(ids[start : start + len(ngram)] == ngram for ids in documents for start in range(len(ids)))


def suffix_used(documents, context, n=None):
    if n is not None:
        return context[max(0, len(context) - n + 1) :]
    return next(context[start:] for start in range(len(context) + 1) if count(documents, context[start:]))


def indexer_command(corpus_folder, out, *, shards=1, cpus=2):
    """With GPT-2's tokenizer."""
    places = ["--data_dir", corpus_folder, "--save_dir", out, "--tokenizer", "gpt2", "--shards", shards]
    limits = ["--cpus", cpus, "--mem", 4, "--ulimit", min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 4096)]
    return [sys.executable, "-m", "infini_gram.indexing", *map(str, places + limits)]


def run_their_indexer(corpus_folder, out, shards):
    subprocess.run(indexer_command(corpus_folder, out, shards=shards), check=True, capture_output=True)
    return out


def their_engine(*folders, prefetch=False, **settings):
    from infini_gram.engine import InfiniGramEngine

    depths = {} if prefetch else dict.fromkeys(("ds_prefetch_depth", "sa_prefetch_depth", "od_prefetch_depth"), 0)
    return InfiniGramEngine([str(folder) for folder in folders], eos_token_id=GPT2_EOS, **depths, **settings)


def mixed_queries(inside, outside, count, seed=0):
    """Stretches of documents in the corpus and out of it, some with one token changed, as contexts of 0 to 200."""
    generator, queries = np.random.default_rng(seed), []
    pools = [[ids for ids in pool if len(ids) > 1] for pool in (inside, outside)]
    for number in range(count):
        ids = pools[number % 2][generator.integers(len(pools[number % 2]))]
        end = int(generator.integers(1, len(ids) + 1))
        query = ids[max(0, end - int(201 ** generator.random() + 0.5)) : end]
        if number % 3 == 0:
            query[generator.integers(len(query))] = int(generator.integers(50_000))
        queries.append(query)
    return queries


def disagreements(index, engine, queries):
    """How many queries differ in any count, probability or suffix length, for the ∞-gram and for the whole context."""
    contexts, lasts = [query[:-1] for query in queries], [query[-1:] for query in queries]
    ours = zip(
        index.counts(queries), index.matches(contexts, lasts), index.matches(contexts, lasts, n=999), strict=True
    )
    differing = 0
    for query, (total, longest, whole) in zip(queries, ours, strict=True):
        found = [
            {
                "prompt_cnt": match.suffix_counts[0],
                "cont_cnt": match.counts[0],
                "prob": np.nan_to_num(match.probabilities[0], nan=-1),
            }
            for match in (longest, whole)
        ]
        found[0]["suffix_len"] = longest.suffix_lengths[0]
        theirs = [engine.infgram_prob(query[:-1], query[-1]), engine.prob(query[:-1], query[-1])]
        differing += found != theirs or total != engine.count(query)["count"]
    return differing


class StandInAPI(ThreadingHTTPServer):
    """infini-gram's web API on loopback, as its documentation has it. `faults` are statuses to answer with first."""

    NAME = "v4_tiny_words"

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.index, self.url = NgramIndex.open(folder), f"http://127.0.0.1:{self.server_port}/"
        self.requests, self.times, self.faults, self.dies_after = [], [], [], None
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def answer(self, body):
        self.times.append(time.monotonic())
        if self.faults:
            return self.faults.pop(0), {"message": "Busy"}
        if self.dies_after is not None and len(self.requests) >= self.dies_after:
            return 500, {"error": "Internal server error"}
        self.requests.append(body)
        ids = body["query_ids"]
        if body["index"] != self.NAME or body["query_type"] != "infgram_prob":
            return 400, {"error": f"Invalid index: {body['index']}"}
        if len(ids) > 500:
            return 200, {"error": "At most 500 tokens."}
        (found,) = self.index.matches([ids[:-1]], [ids[-1:]])
        parts = {"prompt_cnt": found.suffix_counts, "cont_cnt": found.counts, "suffix_len": found.suffix_lengths}
        return 200, {"token_ids": ids, "prob": found.probabilities[0]} | {
            name: int(values[0]) for name, values in parts.items()
        }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        status, reply = self.server.answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        content = json.dumps(reply).encode()
        self.send_response(status or 200)
        # A status of 0 stands for a connection that breaks halfway.
        self.send_header("Content-Length", str(len(content) + 9 * (not status)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


def trained_tokenizer(path, kind, texts, size=400):
    """A small BPE: `byte-level` as GPT-2's, or `sentencepiece` as Llama 2's, whose tokens may span several words."""
    backend = Tokenizer(models.BPE(byte_fallback=kind == "sentencepiece"))
    if kind == "byte-level":
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        backend.decoder = decoders.Sequence(steps)
        options = {"special_tokens": [f"<0x{byte:02X}>" for byte in range(256)]}
        texts = [text.encode("ascii", "ignore").decode() for text in texts]
    backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=size, show_progress=False, **options))
    backend.save(str(path))
    return path
