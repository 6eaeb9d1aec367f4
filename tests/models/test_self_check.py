"""No shortcut changes a row's result: not in half precision, and not beside a long row."""

import numpy as np
import pytest
import torch
import transformers

from phasetrace import LM, Geometry
from phasetrace.models.features.hidden_states import find_blocks
from phasetrace.models.tokenization.tokens import Tokens

from support import tiny

SHAPE = {"vocab_size": 96, "eos_token_id": 0, "bos_token_id": 1, "pad_token_id": None, "initializer_range": 0.2}
FACTORS = {"short_factor": [1.0] * 4, "long_factor": [1.0, 3.0, 6.0, 9.0], "original_max_position_embeddings": 16}


def built(architecture, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **SHAPE | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


# Each changes beyond 16 tokens.
CHANGING = {
    "dynamic": lambda: tiny.model(
        "llama", max_position_embeddings=16, rope_scaling={"rope_type": "dynamic", "factor": 8.0}
    ),
    "longrope": lambda: tiny.model("llama", rope_scaling={"rope_type": "longrope", "factor": 4.0, **FACTORS}),
    "chunks": lambda: built(
        "llama4_text",
        **tiny.ARCHITECTURES["gemma"] | {"num_hidden_layers": 4, "intermediate_size_mlp": 48, "num_local_experts": 2},
        attention_chunk_size=16,
        floor_scale=16,
    ),
}


def text(length, seed=0):
    return " ".join(np.random.default_rng([length, seed]).choice(tiny.WORDS, length))


def plain_logprobs(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids[:-1]])).logits[0].float().log_softmax(-1)[range(len(ids) - 1), ids[1:]].numpy()


@pytest.mark.parametrize("kind", CHANGING)
def test_a_rows_result_does_not_depend_on_a_long_neighbour(kind):
    def fresh():
        return LM(CHANGING[kind](), tiny.tokenizer())

    texts, lm = [text(45), text(30), text(15), text(14), text(5)], fresh()
    np.testing.assert_allclose(lm.features(texts), [fresh().features([prompt])[0] for prompt in texts], atol=1e-4)
    for ours, prompt in zip(lm.logprobs(texts, [" w1"] * 5), texts, strict=True):
        np.testing.assert_allclose(ours, fresh().logprobs([prompt], [" w1"])[0], atol=1e-4)
    for (ours,), prompt in zip(lm.sample(texts, 1, 0, 8), texts, strict=True):
        np.testing.assert_allclose(ours.logprobs, fresh().sample([prompt], 1, 0, 8)[0][0].logprobs, atol=1e-4)


@pytest.mark.parametrize("kind", CHANGING)
@pytest.mark.parametrize("together", [1, 2])
def test_a_beginning_is_not_read_as_part_of_its_long_continuation(kind, together):
    ids = list(range(3, 43))
    found = LM(CHANGING[kind](), tiny.tokenizer()).score_tokens(
        [Tokens(ids[:n], range(1, n)) for n in (10, 40)], 1, together
    )
    for ours, length in zip(found, (10, 40), strict=True):
        np.testing.assert_allclose(ours, plain_logprobs(CHANGING[kind](), ids[:length]), atol=1e-4)


def test_a_shorter_cut_of_a_long_text_is_that_beginning_alone():
    lm, texts = LM(CHANGING["longrope"](), tiny.tokenizer()), [text(32, seed) for seed in range(20)]
    rows = Geometry(texts, max_tokens=32, robustness=True, other_texts=[texts[::-1]])(lm).rows
    cut = next(row["value"] for row in rows if row["variant"] == "last:8-tokens")
    assert cut == pytest.approx(Geometry(texts, max_tokens=8)(lm).rows[0]["value"], rel=1e-4)


def test_sampling_past_a_change_of_rotary_table_follows_the_plain_forward_pass():
    lm = LM(CHANGING["longrope"](), tiny.tokenizer())
    prompt = lm.tokenizer(text(12))["input_ids"]
    for sample in lm.sample([text(12)], 3, max_new_tokens=10)[0]:
        steps = [plain_logprobs(lm.model, prompt + sample.ids[: step + 1])[-1] for step in range(len(sample.ids))]
        np.testing.assert_allclose(sample.logprobs, steps, atol=1e-4)


def test_padding_is_checked_on_the_real_prompts_of_a_model_whose_config_says_nothing():
    model = tiny.model("llama")
    model.model.norm.register_forward_hook(lambda _, __, states: states * (1 + (states.shape[1] > 20)))
    lm = LM(model, tiny.tokenizer())
    _, (short,) = lm.sample([text(30), text(4)], 1, 0, 3)
    np.testing.assert_allclose(short.logprobs, lm.sample([text(4)], 1, 0, 3)[0][0].logprobs, atol=1e-5)
    assert "differs" in lm.self_checks.outcomes["padded prompts"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_hides_no_wrong_layout(dtype):
    lm = LM(built("mpt", d_model=32, n_heads=4, n_layers=2).to(dtype), tiny.tokenizer())
    answers = [f" {text(12, seed)}" for seed in range(4)]
    for ours, answer in zip(lm.logprobs([text(20)] * 4, answers), answers, strict=True):
        ids = [*lm.tokenizer(text(20) + answer)["input_ids"], 0]
        np.testing.assert_allclose(ours, plain_logprobs(lm.model, ids)[-13:], atol=0.1)
    assert "differs" in lm.self_checks.outcomes["shared prompts"]


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_half_precision_keeps_the_shortcuts_of_float32_and_its_own_weights(architecture):
    def shortcuts(dtype):
        lm, texts = LM(tiny.model(architecture).to(dtype), tiny.tokenizer()), [text(20), text(3), text(9)]
        lm.features(texts), lm.logprobs(texts, texts), lm.sample(texts, 2, max_new_tokens=2)
        assert lm.self_checks._can_upcast == (dtype == torch.bfloat16)
        assert {weight.dtype for weight in lm.model.parameters()} == {dtype}
        return {name for name, outcome in lm.self_checks.outcomes.items() if outcome == "used"}

    assert shortcuts(torch.bfloat16) == shortcuts(torch.float32)


def test_the_text_models_blocks_are_found_beside_a_larger_vision_tower_of_the_same_depth():
    vision = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4}
    config = transformers.Gemma3Config(
        text_config=tiny.ARCHITECTURES["gemma3_text"] | SHAPE,
        vision_config=vision | {"image_size": 16, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    assert find_blocks(model) is model.model.language_model.layers
    lm = LM(model, tiny.tokenizer())
    expected = tiny.plain_states(model, lm.tokenizer(text(7))["input_ids"])[1][-1]
    np.testing.assert_allclose(lm.features([text(7)], layer=1)[0], expected, atol=1e-5)
