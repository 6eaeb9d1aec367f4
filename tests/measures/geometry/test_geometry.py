import itertools

import numpy as np
import pytest
import torch

from phasetrace import LM, Geometry, PhasetraceError, Spectrum
from phasetrace.data.probes.probe_texts import probe_of

from support import tiny

TEXTS = tiny.texts(80)


@pytest.fixture
def lm():
    return LM(tiny.model(), tiny.tokenizer())


def rankmes(measurement):
    return {row["variant"]: row["value"] for row in measurement.rows if row["metric"] == "rankme"}


def rankme(features):
    return pytest.approx(Spectrum.from_features(features).rankme(), rel=1e-5)


@pytest.mark.parametrize("pooling", ["last", "mean", "tokens"])
def test_every_layer_has_the_spectrum_of_its_features(lm, pooling):
    names = {"layer-0": 0, "layer-1": 1, "layer-2": 2, "last": -1}
    expected = {name: rankme(lm.features(TEXTS, layer=layer, pooling=pooling)) for name, layer in names.items()}
    expected["last-prenorm"] = rankme(lm.features(TEXTS, final_norm=False, pooling=pooling))
    assert rankmes(Geometry(TEXTS, layers="all", pooling=pooling)(lm)) == expected


def test_before_the_final_norm_is_a_variant_of_its_own(lm):
    assert rankmes(Geometry(TEXTS, final_norm=False)(lm)) == {
        "last-prenorm": rankme(lm.features(TEXTS, final_norm=False))
    }


def test_robustness_shares_one_forward_pass_a_probe(lm):
    other, seen = tiny.texts(90, seed=1), []
    expected = {
        "last": rankme(lm.features(TEXTS, 16)),
        **{f"layer-{layer}": rankme(lm.features(TEXTS, 16, layer=layer)) for layer in (1, 2)},
        **{f"last:{cut}-tokens": rankme(lm.features(TEXTS, cut)) for cut in (2, 4, 8)},
        "last:probe-2": rankme(lm.features(probe_of(other, limit=80).texts, 16)),
    }
    lm.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    assert rankmes(Geometry(TEXTS, max_tokens=16, robustness=True, other_texts=[other])(lm)) == expected
    # Two texts check each pass, and two are searched for massive activations. Five short rows check the head.
    assert sum(seen) <= 2 * (80 + 2) + 2 + 5


@pytest.mark.parametrize(("pooling", "passes"), [("last", 1), ("tokens", 5)])
def test_little_memory_means_disk_or_more_passes_and_the_same_rows(lm, monkeypatch, pooling, passes):
    expected, seen = rankmes(Geometry(TEXTS, layers="all", pooling=pooling)(lm)), []
    monkeypatch.setattr(LM, "free_host_memory", lambda _: 1)
    lm.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    assert rankmes(Geometry(TEXTS, layers="all", pooling=pooling)(lm)) == pytest.approx(expected, rel=1e-5)
    assert sum(seen) // len(TEXTS) == passes


def test_a_series_is_tokenised_once_for_each_tokenizer(monkeypatch):
    calls, encode = [], LM.encode_texts
    monkeypatch.setattr(LM, "encode_texts", lambda *given, **named: calls.append(1) or encode(*given, **named))
    measure = Geometry(TEXTS)
    for template in (None, None, "<bos> $A"):
        measure(LM(tiny.model(), tiny.tokenizer(template)))
    assert len(calls) == 2


@pytest.mark.parametrize("pooling", ["last", "tokens"])
def test_a_dominant_text_is_named_by_its_place(lm, pooling):
    texts = [text.replace("w77", "w1") for text in TEXTS]
    with torch.no_grad():
        lm.model.get_input_embeddings().weight[tiny.tokenizer().vocab["w77"]] *= 40
    result = Geometry(["", *texts[:9], "w77", *texts[9:]], layers=0, pooling=pooling)(lm)
    assert [(row["place"], row["text"]) for row in result.details["variants"]["layer-0"]["dominant"]] == [
        ("text 11", "w77")
    ]
    without = next(row["value"] for row in result.rows if row["metric"] == "rankme_without_dominant")
    assert without == rankme(lm.features(texts, layer=0, pooling=pooling))
    assert result.notes == ["1 empty text in the given texts left out of the probe."]


def test_a_constant_layer_is_left_out_and_a_constant_headline_fails(lm):
    texts = [f"{text} w1" for text in TEXTS]
    result = Geometry(texts, layers="0,last")(lm)
    assert list(rankmes(result)) == ["last"]
    assert "layer-0 is left out" in result.notes[-1]
    with pytest.raises(PhasetraceError, match="same for every sample"):
        Geometry(texts, layers=0)(lm)


def test_few_texts_warn_that_the_sample_limits_the_rank(lm):
    result = Geometry(TEXTS[:10])(lm)
    assert "sample limits the rank" in result.notes[0]
    assert np.count_nonzero(result.arrays["last/eigenvalues"] > 1e-9) == 9


def test_texts_that_are_equal_up_to_the_cut_are_noticed(lm):
    prefixed = [f"w1 w2 w3 w4 {text}" for text in TEXTS]
    assert "of the texts repeat others" in Geometry(prefixed + TEXTS, max_tokens=4)(lm).notes[0]
    with pytest.raises(PhasetraceError, match="Every text has the same tokens"):
        Geometry(prefixed, max_tokens=4)(lm)


def test_an_endless_stream_is_read_only_to_the_limit(lm):
    streamed = Geometry(itertools.cycle(TEXTS), limit=np.int64(80))
    assert rankmes(streamed(lm)) == pytest.approx(rankmes(Geometry(TEXTS)(lm)))
