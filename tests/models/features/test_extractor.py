"""Features, against the hidden states of the plain forward pass."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from phasetrace import LM, PhasetraceError
from phasetrace.models.features.extractor import Shortcut, batches_by_length
from phasetrace.models.features.hidden_states import FeatureSpec

from support import tiny

TEXTS = tiny.texts(12)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=5e-5)


def plain(built, texts=TEXTS, layer=-1, max_tokens=512, prefix=()):
    encoded = tiny.tokenizer()(texts)["input_ids"]
    return [tiny.plain_states(built, [*prefix, *ids][:max_tokens])[layer] for ids in encoded]


def last(states):
    return [rows[-1] for rows in states]


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_features_equal_the_plain_forward_pass_on_the_fast_path(architecture):
    built = tiny.model(architecture)
    lm = LM(built, tiny.tokenizer())
    close(lm.features(TEXTS), last(plain(built)))
    # Mamba's own hidden_states leave out the embeddings, so they count from the first block's output.
    for layer in range(3) if architecture != "mamba" else ():
        close(lm.features(TEXTS, layer=layer), last(plain(built, layer=layer)))
    close(lm.features(TEXTS, pooling="mean"), [rows.mean(axis=0) for rows in plain(built)])
    close(lm.features(TEXTS, 7, pooling="tokens"), np.vstack(plain(built, max_tokens=7)))
    assert lm.extractor.shortcut == Shortcut.TRIMMED


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "llama", "mistral"])
def test_long_texts_two_batches_at_once_equal_the_plain_forward_pass(architecture, threads):
    threads(2)
    built, texts, seen = tiny.model(architecture, max_position_embeddings=300), tiny.texts(24, longest=300), set()
    expected = plain(built, texts)
    built.get_input_embeddings().register_forward_pre_hook(lambda *_: seen.add(torch.get_num_threads()))
    lm = LM(built, tiny.tokenizer())
    close(lm.features(texts), last(expected))
    close(lm.features(texts, pooling="tokens"), np.vstack(expected))
    assert (lm.extractor.shortcut, seen, torch.get_num_threads()) == (Shortcut.TRIMMED, {1}, 2)


@pytest.mark.parametrize("pooling", ["last", "tokens"])
def test_one_pass_reads_every_layer_and_cut_though_the_heads_input_is_narrower(pooling):
    built = tiny.model("opt")
    specs = [FeatureSpec(layer, cut) for layer in (0, 1, -1) for cut in (None, 3)]
    ids = tiny.tokenizer()(TEXTS)["input_ids"]
    found = dict(LM(built, tiny.tokenizer()).extract_features(ids, specs, pooling))
    assert len({rows.shape[-1] for rows in found[0].values()}) == 2
    for spec in specs:
        for index, states in enumerate(plain(built, layer=spec.layer, max_tokens=spec.cut)):
            close(found[index][spec], states[-1] if pooling == "last" else states)


def test_eager_attention_takes_the_fast_path_too():
    built = tiny.model("llama")
    built.set_attn_implementation("eager")
    lm = LM(built, tiny.tokenizer())
    close(lm.features(TEXTS), last(plain(built)))
    assert lm.extractor.shortcut == Shortcut.TRIMMED


@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), st.integers(1, 4000))
def test_any_batching_gives_the_one_at_a_time_features_for_learned_positions(lengths, budget):
    built, texts = (
        tiny.model("gpt2"),
        [" ".join(tiny.WORDS[start : start + size]) for start, size in enumerate(lengths)],
    )
    close(LM(built, tiny.tokenizer(), batch_tokens=budget).features(texts), last(plain(built, texts)))


@given(st.lists(st.integers(1, 600), min_size=1), st.integers(1, 5000))
def test_batches_hold_each_text_once_within_the_budget(lengths, budget):
    batches = batches_by_length(dict(enumerate(lengths)), budget)
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    assert all(len(batch) == 1 or len(batch) * max(lengths[index] for index in batch) <= budget for batch in batches)


@pytest.mark.parametrize("special", [{}, {"pad_token": "<eos>"}, {"pad_token": "w5", "padding_side": "left"}])
def test_padding_ids_and_an_eos_inside_the_text_change_nothing(special):
    built, texts = tiny.model("gpt2"), ["w1 <eos> w2 w5", "w3 <eos>", "w5"]
    close(LM(built, tiny.tokenizer(**special)).features(texts), last(plain(built, texts)))


def test_a_bos_is_kept_once_and_an_appended_eos_is_not():
    built = tiny.model()
    lm = LM(built, tiny.tokenizer("<bos> $A <eos>", truncation_side="left"))
    close(lm.features(TEXTS, 6), last(plain(built, max_tokens=6, prefix=[1])))
    close(lm.features(["<bos> w1 w2"]), lm.features(["w1 w2"]))


def test_the_last_layer_is_the_heads_input_however_hidden_states_are_tied(tmp_path):
    built = tiny.model("llama")
    expected = last(plain(built))
    built.config.tie_last_hidden_states = False
    close(LM.load(tiny.save(tmp_path, built=built)).features(TEXTS), expected)


def test_before_the_final_norm():
    built = tiny.model("llama")
    lm = LM(built, tiny.tokenizer())
    before = lm.features(TEXTS, final_norm=False)
    assert np.abs(before - lm.features(TEXTS)).max() > 1
    close(built.model.norm(torch.from_numpy(before)).detach(), lm.features(TEXTS, layer=3))
    close(lm.features(TEXTS, layer=-2), lm.features(TEXTS, layer=2))


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "llama"])
def test_the_head_deeper_layers_and_most_of_the_last_one_are_skipped(architecture, threads):
    threads(1)
    built, texts = tiny.model(architecture), [" ".join(tiny.WORDS[start : start + 40]) for start in range(50)]

    def flops(work):
        with FlopCounterMode(display=False) as counter:
            work()
        return counter.get_total_flops()

    a_block = flops(lambda: built.base_model(torch.tensor(tiny.tokenizer()(texts)["input_ids"]))) / 3
    lm = LM(built, tiny.tokenizer())
    # GPT-NeoX's fused query, key and value are 0.43 of a block, and the self-check adds two texts in fifty.
    assert flops(lambda: lm.features(texts)) < 2.6 * a_block
    assert flops(lambda: lm.features(texts, layer=2)) < 1.55 * a_block


def test_a_block_that_mixes_positions_after_attention_falls_back():
    built = tiny.model("llama")
    built.model.layers[-1].mlp.register_forward_hook(lambda _, __, output: output.cumsum(dim=1))
    lm = LM(built, tiny.tokenizer())
    close(lm.features(TEXTS), last(plain(built)))
    assert lm.extractor.shortcut == Shortcut.BATCHED


@pytest.mark.parametrize("count", [1, 2])
def test_a_model_that_sees_its_padding_falls_back_to_single_texts(threads, count):
    threads(count)
    built = tiny.model("llama")
    built.model.layers[0].register_forward_hook(lambda _, __, output: output + output.mean(dim=1, keepdim=True))
    lm = LM(built, tiny.tokenizer())
    close(lm.features(TEXTS), last(plain(built)))
    assert lm.extractor.shortcut == Shortcut.NONE


def limited_memory(built, most_tokens):
    def check(_, inputs):
        if inputs[0].numel() > most_tokens:
            raise torch.OutOfMemoryError("CUDA out of memory")

    built.get_input_embeddings().register_forward_pre_hook(check)
    return LM(built, tiny.tokenizer())


@pytest.mark.parametrize("count", [1, 2])
def test_a_batch_that_runs_out_of_memory_is_halved(threads, count):
    threads(count)
    lm = limited_memory(tiny.model(), 50)
    close(lm.features(TEXTS), last(plain(tiny.model())))
    assert lm.extractor.shortcut == Shortcut.TRIMMED
    with pytest.raises(PhasetraceError, match="Lower --max-tokens"):
        limited_memory(tiny.model(), 5).features(TEXTS)


def test_a_model_in_training_is_read_without_dropout_and_left_as_it_was():
    built = tiny.model("gpt2")
    expected, state = last(plain(tiny.model("gpt2"))), torch.get_rng_state()
    close(LM(built.train(), tiny.tokenizer()).features(TEXTS), expected)
    assert all(module.training and not module._forward_hooks for module in built.modules())
    assert torch.equal(state, torch.get_rng_state())


def test_texts_are_cut_at_the_context_length():
    built, text = tiny.model("gpt2"), [" ".join(tiny.WORDS)]
    close(LM(built, tiny.tokenizer()).features(text), last(plain(built, text, max_tokens=64)))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda lm: lm.features(["w1", ""]), "Text 2 has no tokens"),
        (lambda lm: lm.features("w1 w2"), "list of strings"),
        (lambda lm: lm.features(TEXTS, layer=4), r"layers 0 \(the embeddings\) to 3"),
        (lambda lm: lm.features(TEXTS, pooling="max"), "no pooling 'max'"),
        (lambda lm: LM(tiny.model(vocab_size=10), lm.tokenizer).features(TEXTS), "only 10 embeddings"),
    ],
)
def test_a_wrong_call_names_its_cause(call, cause):
    with pytest.raises(PhasetraceError, match=cause):
        call(LM(tiny.model(), tiny.tokenizer()))


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS; the tests in device/ are for CUDA")
def test_a_gpu_is_picked_and_agrees_with_the_cpu(tmp_path):
    lm = LM.load(tiny.save(tmp_path))
    assert lm.model.device.type != "cpu"
    np.testing.assert_allclose(lm.features(TEXTS), LM.load(tmp_path, device="cpu").features(TEXTS), atol=1e-3)
