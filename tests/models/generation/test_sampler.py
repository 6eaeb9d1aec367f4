"""The sampler and its decoders, against transformers' generate and the plain forward pass."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from phasetrace import LM, PhasetraceError
from phasetrace.data.seeded_random import uniforms
from phasetrace.models.generation import sampler
from phasetrace.models.generation.decoders import ModelCacheDecoder, NoCacheDecoder, PreallocatedDecoder
from phasetrace.models.tokenization.tokens import Tokens

from support import tiny
from support import training as small

PROMPTS = ["w1 w2", "w3 w4 w5 w6 w7 w8", "w9", "w1 w2"]


def plain_logprobs(lm, prompt, ids, temperature=1):
    start = lm.tokenizer(prompt)["input_ids"]
    with torch.no_grad():
        logits = lm.model(torch.tensor([start + ids]), use_cache=False).logits[0, len(start) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(ids)), ids].tolist()


def with_logits(values, **overrides):
    """A model whose logits are these, whatever it reads."""
    model = tiny.model("gpt2", vocab_size=len(values), tie_word_embeddings=False, **overrides)
    model.lm_head = torch.nn.Linear(32, len(values))
    model.lm_head.weight.data.zero_()
    model.lm_head.bias.data = torch.tensor(values, dtype=torch.float32)
    return LM(model, tiny.tokenizer())


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_greedy_output_is_generates_and_log_probabilities_are_the_trainers(architecture):
    lm = LM(tiny.model(architecture), tiny.tokenizer())
    for prompt, (found,) in zip(PROMPTS, lm.sample(PROMPTS, n=1, temperature=0, max_new_tokens=12), strict=True):
        ids = torch.tensor([lm.tokenizer(prompt)["input_ids"]])
        assert found.ids == lm.model.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :].tolist()
    groups = lm.sample(PROMPTS, n=4, temperature=0.7, max_new_tokens=12)
    drawn = [(prompt, text) for prompt, group in zip(PROMPTS, groups, strict=True) for text in group]
    starts = [lm.tokenizer(prompt)["input_ids"] for prompt, _ in drawn]
    wholes = [start + text.ids for start, (_, text) in zip(starts, drawn, strict=True)]
    sequences = [Tokens(ids, range(len(start), len(ids))) for start, ids in zip(starts, wholes, strict=True)]
    for (prompt, text), scored in zip(drawn, lm.score_tokens(sequences, 0.7), strict=True):
        assert text.logprobs == pytest.approx(scored.tolist(), abs=1e-4)
        assert text.logprobs == pytest.approx(plain_logprobs(lm, prompt, text.ids, 0.7), abs=1e-4)
    assert issubclass(lm.sampler.decoder, PreallocatedDecoder) == (architecture != "mamba")
    assert lm.has_separate_head
    assert (lm.self_checks.outcomes["shared prompts"] == "used") == (architecture not in ("bloom", "mamba"))


def test_large_layers_decode_as_the_plain_forward_pass_does():
    lm = LM(tiny.model("llama", intermediate_size=4000, mlp_bias=True, initializer_range=0.05), tiny.tokenizer())
    ((text,),) = lm.sample(["w1 w2"], n=1, max_new_tokens=20)
    assert text.logprobs == pytest.approx(plain_logprobs(lm, "w1 w2", text.ids), abs=1e-4)
    assert not any("forward" in vars(module) for module in lm.model.modules())


def test_samples_depend_on_the_seed_and_not_on_the_batch_or_the_cache():
    def ids(seed=0, n=5, budget=10_000, decoder=None):
        lm = small.lm()
        lm.sampler.cache_budget.max_tokens, lm.sampler.decoder = budget, decoder or lm.sampler.decoder
        return [[text.ids for text in group] for group in lm.sample(PROMPTS, n, max_new_tokens=10, seed=seed)]

    usual = ids()
    assert (
        usual
        == ids(budget=1)
        == ids(budget=50)
        == ids(decoder=ModelCacheDecoder)
        == ids(decoder=NoCacheDecoder)
        != ids(seed=1)
    )
    assert usual == [group[:5] for group in ids(n=7)] and usual[0] != usual[3]
    assert len({len(text) for group in usual for text in group}) > 3, "rows were dropped along the way"


def test_nothing_is_inherited_from_a_generation_config():
    lm = with_logits([0.0] * 200)
    lm.model.generation_config.update(do_sample=True, top_k=1, top_p=0.5, repetition_penalty=5.0)
    (group,) = lm.sample(["w1 w2"], n=2000, max_new_tokens=10)
    counts = Counter(token for text in group for token in text.ids)
    assert len(counts) == 200 and chisquare(list(counts.values())).pvalue > 0.01
    assert group[0].entropy == pytest.approx(len(group[0].ids) * math.log(200), rel=1e-5)


def test_temperature_scales_the_draws_and_the_log_probabilities():
    lm = with_logits([2.0, 0.0] + [-math.inf] * 8)
    (group,) = lm.sample(["w1"], n=20_000, temperature=0.5, max_new_tokens=1)
    assert {text.ids[0] for text in group} == {0, 1}
    assert np.mean([text.finished for text in group]) == pytest.approx(math.exp(-0.01815), abs=0.003)
    assert max(text.logprobs[0] for text in group) == pytest.approx(-0.01815, abs=1e-5)
    assert lm.logprobs(["w1"], [""], temperature=0.5)[0].tolist() == pytest.approx([-0.01815], abs=1e-5)


def test_the_stream_is_splitmix64():
    # Vigna's reference output for the seed 1234567.
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert [uniforms(np.array([1234567], np.uint64), step)[0] for step in range(3)] == [
        (x >> 11) / 2**53 for x in expected
    ]


def test_every_declared_eos_ends_a_completion_and_is_kept_once():
    lm = with_logits([0.0] * 10, eos_token_id=5)
    lm.model.generation_config.eos_token_id = [6, 7]
    (group,) = lm.sample(["w1"], n=300, max_new_tokens=3)
    assert {text.ids[-1] for text in group if text.finished} == {0, 5, 6, 7}
    assert not any(token in (0, 5, 6, 7) for text in group for token in text.ids[: text.length])
    assert {len(text.ids) for text in group if not text.finished} == {3}


def test_the_context_bounds_each_completion_and_a_longer_prompt_is_refused():
    lm = with_logits([-9.0, 0, 0, 9, 0], max_position_embeddings=8)
    assert [len(group[0].ids) for group in lm.sample(["w1", "w1 " * 6], n=1, temperature=0)] == [8, 3]
    with pytest.raises(PhasetraceError, match="9 tokens is longer than the model's context of 8"):
        lm.sample(["w1 " * 9])


def test_batches_are_halved_when_memory_runs_out(monkeypatch):
    lm, expected, decode = small.lm(), small.lm().sample(PROMPTS, 4), sampler._decode

    def tight(decoder, requests, *rest):
        if len(requests) > 3:
            raise torch.OutOfMemoryError
        return decode(decoder, requests, *rest)

    monkeypatch.setattr(sampler, "_decode", tight)
    assert lm.sample(PROMPTS, 4) == expected


def test_prompts_keep_their_order_and_their_own_edits():
    lm, prompts = small.lm(), [[4], [5, 6, 7], [8, 9]]

    def greedy(prompts, edits):
        return [[text.ids for text in group] for group in lm.sample_from_ids(prompts, 1, 0, 6, 0, edits=edits)]

    apart = [greedy([prompt], [None])[0] + greedy([prompt], [torch.neg])[0] for prompt in prompts]
    assert greedy(prompts, [None, torch.neg]) == apart
    assert all(plain != edited for plain, edited in apart)
