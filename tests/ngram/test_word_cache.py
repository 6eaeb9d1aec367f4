"""Encoding word by word must give exactly the tokenizer's own tokens."""

import json
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers

from phasetrace.ngram import word_cache
from phasetrace.ngram.index_tokenizer import IndexTokenizer
from phasetrace.ngram.word_cache import SPLIT_PATTERNS, WordCache

PIECES = [
    *"aZsé1٣ \t\n\r'’.(_\x00\x1c\x85\xa0\u0301中😀",
    "'ll",
    "'T",
    "the",
    "    ",
    "<|endoftext|>",
    "1234",
    "x.y",
    "@@",
    "\U0010fffe",
]


@pytest.fixture(autouse=True)
def few_cores(monkeypatch):
    monkeypatch.setattr(word_cache, "cores", lambda: 2)


def ids_by(words, texts):
    return [np.frombuffer(ids, f"<u{words.width}").tolist() for ids in words(texts)]


def changed(pre_tokenizer=None, normalizer=None):
    backend = Tokenizer.from_str(encoder_named("EleutherAI/pythia-70m").pipeline())
    backend.pre_tokenizer, backend.normalizer = pre_tokenizer or backend.pre_tokenizer, normalizer
    backend.add_tokens([AddedToken("x.y"), AddedToken("@@", lstrip=True, single_word=True)])
    return IndexTokenizer("changed", backend)


@cache
def encoder_named(name):
    if name not in SPLIT_PATTERNS:
        return IndexTokenizer.load(name)
    steps = [pre_tokenizers.Split(Regex(name), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    return changed(pre_tokenizers.Sequence(steps), normalizers.NFC())


@pytest.mark.parametrize("name", ["gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M", *SPLIT_PATTERNS])
def test_any_text_gets_the_tokenizers_own_tokens(name):
    encoder = encoder_named(name)
    words = WordCache(encoder, 2)

    @settings(max_examples=300)
    @given(st.lists(st.lists(st.sampled_from(PIECES), min_size=1, max_size=30).map("".join), min_size=1, max_size=8))
    def check(texts):
        assert ids_by(words, texts) == encoder(texts)
        assert words.active

    check()


def test_web_text_gets_them_too_as_the_cache_fills_and_empties(public_data, monkeypatch):
    monkeypatch.setattr(word_cache, "_MAX_CACHED_WORDS", 5000)
    texts = [json.loads(line)["text"] for line in (public_data / "c4" / "c4_sample.jsonl").read_bytes().splitlines()]
    words = WordCache(encoder := encoder_named("gpt2"), 4)
    encoded = [ids for start in range(0, 1000, 50) for ids in ids_by(words, texts[start : start + 50])]
    assert words.active and encoded == encoder(texts)


@pytest.mark.parametrize(
    "parts",
    [
        {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
        {"pre_tokenizer": pre_tokenizers.ByteLevel(False, use_regex=False)},
        {"pre_tokenizer": pre_tokenizers.Metaspace()},
        {"normalizer": normalizers.Strip()},
    ],
)
def test_any_other_tokenizer_sees_whole_texts(parts):
    assert not WordCache(changed(**parts), 2).active
