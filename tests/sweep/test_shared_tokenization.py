"""Checkpoints are compared on the same token ids, or else by the byte, and probes at the same number of texts."""

import json
import math
import re
import shutil

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from phasetrace import LM, Checkpoint, Geometry, Loss, compare_checkpoints, compare_stages, trace, write_report
from phasetrace.models.tokenization.truncation import encode_truncated

from support import tiny

TEXTS = tiny.texts(60)


def byte_tokenizer():
    alphabet = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({sign: index for index, sign in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")


BYTES = byte_tokenizer()


def value(source, metric, **labels):
    rows = source.rows() if callable(source.rows) else source.rows
    (found,) = (row["value"] for row in rows if row["metric"] == metric and labels.items() <= row.items())
    return found


@given(st.text("aé中😀 \ufffd", min_size=1, max_size=12), st.integers(4, 20))
def test_a_text_is_cut_at_its_last_whole_character(text, limit):
    (ids,) = encode_truncated(BYTES, [text], limit)
    assert BYTES.decode(ids, clean_up_tokenization_spaces=False) == text.encode()[:limit].decode(errors="ignore")


def test_only_the_authors_convention_keeps_the_raw_cut():
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list("的一是不了人我在有他这中大来上"), 6)) for _ in range(50)]
    lm = LM(tiny.model(vocab_size=257), BYTES)
    assert Geometry(texts, max_tokens=11)(lm).details["probe_tokens"] == 9 * 50
    assert value(Geometry(texts, max_tokens=11)(lm), "rankme") == value(Geometry(texts, max_tokens=9)(lm), "rankme")
    assert Geometry(texts, max_tokens=11, convention="authors")(lm).details["probe_tokens"] == 11 * 50


@pytest.fixture
def stages(tmp_path):
    """The same weights, of which only the second has a tokenizer that adds a BOS."""
    plain = tiny.save(tmp_path / "base")
    tiny.tokenizer("<bos> $A").save_pretrained(marked := shutil.copytree(plain, tmp_path / "sft"))
    return [Checkpoint(folder, stage=folder.name) for folder in (plain, marked)]


@pytest.mark.parametrize("calls", [[(0, 1)], [(1, 0)], [(0,), (1,)]])
def test_a_bos_in_one_stage_makes_no_change(stages, tmp_path, calls):
    for places in calls:
        run = trace([stages[index] for index in places], [Geometry(TEXTS), Loss(TEXTS)], tmp_path / "run")
    for metric in ("rankme", "loss"):
        assert value(run, metric, stage="sft") == value(run, metric, stage="base")
    assert [shift.significant for shift in compare_stages(run)] == [False, False]


def test_other_vocabularies_get_no_paired_verdict_and_losses_by_the_byte(tmp_path):
    tiny.model(vocab_size=257, max_position_embeddings=128).save_pretrained(tmp_path / "bytes")
    BYTES.save_pretrained(tmp_path / "bytes")
    both = [Checkpoint(tiny.save(tmp_path / "words"), stage="words"), Checkpoint(tmp_path / "bytes", stage="bytes")]
    run = trace(
        both, [Geometry(TEXTS), Loss([{"prompt": "w1", "completion": f" {text}"} for text in TEXTS])], tmp_path / "run"
    )
    assert {(shift.significant, shift.low, "different ids" in shift.reason) for shift in compare_stages(run)} == {
        (None, None, True)
    }
    (change,) = compare_checkpoints(run)
    nats = -run.arrays(both[1], "loss")["held-out/logprobs"].sum()
    assert change.metric == "bits_per_byte"
    assert change.after == pytest.approx(nats / math.log(2) / sum(len(text) + 1 for text in TEXTS))
    assert change.low < change.after - change.before < change.high


def test_probes_of_different_sizes_are_overlaid_at_a_count_that_they_share(tmp_path):
    series, texts = tiny.save_series(tmp_path / "model", [1, 2]), tiny.texts(300, longest=4)
    runs = [trace(series, Geometry(texts, limit=size), tmp_path / str(size)) for size in (170, 300)]
    page = write_report(runs, tmp_path / "both.html").read_text()
    count = int(re.search(r"drawn at their first (\d+) texts", page)[1])
    expected = value(trace(series[0], Geometry(texts, limit=count), tmp_path / "shared"), "rankme")
    drawn = [json.loads(found) for found in re.findall(r'"value": ([\d.]+)', page)]
    assert sum(math.isclose(value, expected, rel_tol=1e-5) for value in drawn) >= 2
