"""Figures that an independent script measured on real models and real text."""

import pytest

from phasetrace import LM
from phasetrace.data.probes.probe_texts import read_probe
from phasetrace.models.features.extractor import Shortcut

from support import tiny


def test_pythia_70m_on_c4(cli, public_data, tmp_path):
    probe = public_data / "c4" / "c4_sample.jsonl"
    result = cli(
        "trace", "EleutherAI/pythia-70m", "--texts", probe, "--max-tokens", 64, "--out", tmp_path / "run", "--json"
    )
    values = {row["metric"]: row["value"] for row in result.json()}
    assert values["rankme"] == pytest.approx(243.7, abs=0.06) and values["alpha"] == pytest.approx(0.583, abs=6e-4)
    assert "of the variance" not in result.err and "is not used" not in result.err


@pytest.mark.slow
def test_the_authors_convention_keeps_the_raw_cut(cli, public_data, tmp_path):
    options = ["--max-tokens", 64, "--convention", "authors", "--out", tmp_path / "run", "--json"]
    result = cli("trace", "EleutherAI/pythia-70m", "--texts", public_data / "c4", *options)
    assert {row["metric"]: row["value"] for row in result.json()}["rankme"] == pytest.approx(192.8, abs=0.3)
    assert "line 651 holds 9.9% of the variance" in result.err


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["EleutherAI/pythia-70m", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_real_features_equal_the_plain_forward_pass(name):
    lm, texts = LM.load(name, device="cpu"), read_probe("builtin", limit=24).texts
    for text, features in zip(texts, lm.features(texts), strict=True):
        expected = tiny.plain_states(lm.model, lm.tokenizer(text)["input_ids"][:512])[-1][-1]
        assert ((features - expected) ** 2).sum() < 1e-6 * (expected**2).sum()
    assert lm.extractor.shortcut == Shortcut.TRIMMED
