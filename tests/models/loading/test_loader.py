import copy
from fractions import Fraction

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from phasetrace import LM, PhasetraceError, PhasetraceWarning
from phasetrace.models.loading.device_map import choose_device

from support import tiny
from support.adapters import edit_json, save_adapter
from support.weights import TEXTS, assert_loads_as, edit_tensors

NORM = "gpt_neox.final_layer_norm.weight"


def test_weights_stored_in_float16_load_as_float32(tmp_path):
    assert LM.load(tiny.save(tmp_path, built=tiny.model().half())).model.dtype == torch.float32
    assert LM.load(tmp_path, dtype="bfloat16").features(TEXTS).dtype == np.float32


@pytest.mark.parametrize(("cuda", "mps", "kind"), [(True, True, "cuda:1"), (False, True, "mps"), (False, False, "cpu")])
def test_the_best_device_is_picked(monkeypatch, cuda, mps, kind):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2 * cuda)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert str(choose_device("auto")) == kind


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: (path / "model.safetensors").unlink(), "a config but no weights"),
        (lambda path: edit_tensors(path / "model.safetensors", lambda t: t.pop(NORM)), f"lack {NORM}"),
        (lambda path: edit_tensors(path / "model.safetensors", lambda t: t.update(odd=t.pop(NORM))), "instead: odd"),
        (lambda path: edit_json(path / "config.json", intermediate_size=64), "do not match its config"),
        (lambda path: (path / "model.safetensors").write_bytes(b"cut short"), "cannot be loaded"),
        (lambda path: (path / "tokenizer.json").unlink(), "no tokenizer files"),
    ],
)
def test_a_damaged_checkpoint_fails_by_name(tmp_path, damage, cause):
    damage(tiny.save(tmp_path / "broken"))
    with pytest.raises(PhasetraceError, match=f"broken: .*{cause}"):
        LM.load(tmp_path / "broken")


def test_a_missing_shard_is_named(tmp_path):
    next(tiny.save(tmp_path, max_shard_size="40KB").glob("model-00002-*")).unlink()
    with pytest.raises(PhasetraceError, match="index names model-00002"):
        LM.load(tmp_path)


def test_a_pickle_with_more_than_tensors_needs_an_opt_in(tmp_path):
    tensors = {name: tensor.clone() for name, tensor in load_file(tiny.save(tmp_path) / "model.safetensors").items()}
    (tmp_path / "model.safetensors").unlink()
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    assert_loads_as(tiny.model(), tmp_path)
    torch.save({**tensors, "extra": Fraction(1, 2)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(PhasetraceError, match="--allow-pickle"):
        LM.load(tmp_path)
    original = (tmp_path / "pytorch_model.bin").read_bytes()
    assert_loads_as(tiny.model(), tmp_path, allow_pickle=True)
    assert (tmp_path / "pytorch_model.bin").read_bytes() == original


def test_remote_code_needs_an_opt_in(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, ran = tiny.save(tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"from transformers import GPTNeoXConfig, GPTNeoXForCausalLM\nopen({str(ran)!r}, 'w').close()\n"
        "class Config(GPTNeoXConfig):\n    model_type = 'own'\n"
        "class Model(GPTNeoXForCausalLM):\n    config_class = Config\n"
    )
    save_file(tiny.model().state_dict(), folder / "model.safetensors")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(folder / "config.json", model_type="own", auto_map=auto_map)
    with pytest.raises(PhasetraceError, match="--trust-remote-code"):
        LM.load(folder)
    assert not ran.exists()
    assert_loads_as(tiny.model(), folder, trust_remote_code=True)
    assert ran.exists()


def test_a_tokenizer_is_found_beside_the_checkpoints_or_where_named(tmp_path):
    tiny.model().save_pretrained(tmp_path / "out" / "checkpoint-5")
    tiny.tokenizer().save_pretrained(tmp_path / "words")
    assert_loads_as(tiny.model(), tmp_path / "out" / "checkpoint-5", tokenizer=str(tmp_path / "words"))
    tiny.tokenizer().save_pretrained(tmp_path / "out")
    assert_loads_as(tiny.model(), tmp_path / "out" / "checkpoint-5")


def test_adapters_equal_their_merged_models_each_from_a_clean_base(tmp_path):
    base = tiny.save(tmp_path / "base")
    for seed in (1, 2):
        merged = save_adapter(tmp_path / f"adapter{seed}", base, seed)
        assert_loads_as(merged, tmp_path / f"adapter{seed}")
    assert np.abs(LM.load(base).features(TEXTS) - LM(merged, tiny.tokenizer()).features(TEXTS)).max() > 0.1
    halved = LM.load(tmp_path / "adapter2", dtype="float16").features(TEXTS)
    np.testing.assert_allclose(halved, LM(merged, tiny.tokenizer()).features(TEXTS), atol=0.05)


def test_an_adapter_in_a_subfolder_is_applied(tmp_path):
    merged = save_adapter(tiny.save(tmp_path / "actor") / "lora_adapter", "")
    with pytest.warns(PhasetraceWarning, match="adapter, which is applied on top"):
        assert_loads_as(merged, tmp_path / "actor")


def test_an_adapter_that_brings_added_tokens(tmp_path):
    grown = tiny.model()
    grown.resize_token_embeddings(100, mean_resizing=False)
    base, ends = tiny.save(tmp_path / "base"), ["embed_in", "lm_head" if hasattr(grown, "lm_head") else "embed_out"]
    save_adapter(tmp_path / "headless", base, built=copy.deepcopy(grown), modules_to_save=ends[:1])
    with pytest.raises(PhasetraceError, match=f"holds no row of {ends[1]}"):
        LM.load(tmp_path / "headless")
    assert_loads_as(save_adapter(tmp_path / "a", base, built=grown, modules_to_save=ends), tmp_path / "a")


def test_an_adapters_base_can_be_named(tmp_path):
    merged = save_adapter(tmp_path / "adapter", tmp_path / "moved")
    with pytest.raises(PhasetraceError, match="Name it with --base"):
        LM.load(tmp_path / "adapter")
    assert_loads_as(merged, tmp_path / "adapter", base=str(tiny.save(tmp_path / "base")))


def test_an_adapter_whose_tensors_do_not_fit_never_measures_the_base(tmp_path):
    save_adapter(tmp_path / "adapter", tiny.save(tmp_path / "base"))
    edit_tensors(
        tmp_path / "adapter" / "adapter_model.safetensors", lambda t: t.update({f"x.{k}": t.pop(k) for k in list(t)})
    )
    with pytest.raises(PhasetraceError, match="The adapter lacks"):
        LM.load(tmp_path / "adapter")


@pytest.mark.filterwarnings("ignore:::peft")
def test_an_adapter_on_a_tied_head_leaves_the_embeddings_alone(tmp_path):
    built = tiny.model("llama", tie_word_embeddings=True)
    base = tiny.save(tmp_path / "base", built=built)
    live = peft.get_peft_model(built, peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False))
    live.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    assert_loads_as(live, tmp_path / "adapter", base=str(base))
