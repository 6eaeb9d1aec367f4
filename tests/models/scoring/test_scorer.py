"""The scorer and the separate output head, against the plain forward pass."""

import numpy as np
import pytest
import torch

from phasetrace import LM, PhasetraceError

from support import tiny
from support import training as small


def plain_logprobs(lm, prompt, ids):
    start = lm.tokenizer(prompt)["input_ids"]
    with torch.no_grad():
        logits = lm.model(torch.tensor([start + ids]), use_cache=False).logits[0, len(start) - 1 : -1]
    return logits.log_softmax(-1)[range(len(ids)), ids].tolist()


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("gemma2", {"final_logit_softcapping": 1.5}),
        ("granite", {"logits_scaling": 4.0}),
        ("cohere", {"logit_scale": 0.3}),
    ],
)
def test_what_a_model_does_to_its_logits_is_kept(architecture, settings, monkeypatch):
    monkeypatch.setitem(
        tiny.ARCHITECTURES, architecture, tiny.ARCHITECTURES.get(architecture, tiny.ARCHITECTURES["llama"])
    )
    lm = LM(tiny.model(architecture, **settings), tiny.tokenizer())
    assert lm.logprobs(["w1 w2"], [" w3"])[0].tolist() == pytest.approx(plain_logprobs(lm, "w1 w2", [6, 0]), abs=1e-5)
    assert lm.has_separate_head


def test_a_head_that_cannot_run_by_itself_falls_back():
    lm = small.lm()
    lm.model.register_forward_hook(lambda _, __, output: setattr(output, "logits", output.logits.sin()))
    assert lm.logprobs(["w1 w2"], [" w3"])[0].tolist() == pytest.approx(plain_logprobs(lm, "w1 w2", [6, 0]), abs=1e-5)
    assert not lm.has_separate_head


def test_passes_are_halved_when_memory_runs_out():
    def tight_pass(_, inputs):
        if inputs[0].numel() > 20:
            raise torch.OutOfMemoryError

    lm = small.lm()
    texts = tiny.texts(8, longest=8)
    roomy = np.concatenate(lm.logprobs(texts, [" w1"] * 8))
    lm.model.transformer.wte.register_forward_pre_hook(tight_pass)
    assert np.concatenate(lm.logprobs(texts, [" w1"] * 8)) == pytest.approx(roomy, abs=1e-5)
    with pytest.raises(PhasetraceError, match="Even one sequence"):
        lm.logprobs(["w1 " * 30], [" w1"])
