"""The model that loads is the one that was saved, or the checkpoint fails with the cause."""

import copy
import shutil
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from phasetrace import LM, Judge, PhasetraceError, PhasetraceWarning
from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.model_files import locate
from phasetrace.models.from_files import load_checkpoint
from phasetrace.models.loading.device_map import is_offloaded
from phasetrace.runs.records import Checkpoint, digest

from support import tiny
from support.adapters import edit_json, save_adapter
from support.weights import assert_loads_as, edit_tensors

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
WEIGHTS = "model.safetensors"
QUERY = "model.layers.0.self_attn.q_proj.weight"


def by_transformers(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def assert_fails(folder, cause, **options):
    with pytest.raises(PhasetraceError, match=f"{folder.name}: .*{cause}"):
        LM.load(folder, **options)


@pytest.mark.parametrize(
    ("architecture", "saved", "stale", "dropped"),
    [
        ("gpt_neox", {}, {"num_hidden_layers": 2}, r"gpt_neox\.layers\.2"),
        ("gpt2", {}, {"n_layer": 1}, r"transformer\.h\.1"),
        ("llama", {"attention_bias": True}, {"attention_bias": False}, r"k_proj\.bias"),
        ("qwen3", {}, {"model_type": "llama"}, "k_norm"),
    ],
)
def test_a_config_that_would_drop_saved_tensors_fails(tmp_path, architecture, saved, stale, dropped):
    edit_json(tiny.save(tmp_path, built=tiny.model(architecture, **saved)) / "config.json", **stale)
    assert_fails(tmp_path, f"no place for .*{dropped}")
    with pytest.raises(PhasetraceError, match="no place for"):
        load_checkpoint(tmp_path, LoadOptions(), to_train=True)


def test_a_saved_head_outlasts_a_config_that_calls_it_tied(tmp_path):
    built = tiny.model("llama", tie_word_embeddings=False)
    edit_json(tiny.save(tmp_path, built=built) / "config.json", tie_word_embeddings=True)
    model = assert_loads_as(built, tmp_path).model
    model.tie_weights()
    assert torch.equal(model.lm_head.weight, built.lm_head.weight)


def test_a_weight_that_its_class_excuses_must_still_be_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_keys_to_ignore_on_load_missing", ["lm_head.weight"])
    tied = tiny.model("llama", tie_word_embeddings=True)
    assert_loads_as(tied, tiny.save(tmp_path, built=tied))
    edit_json(tmp_path / "config.json", tie_word_embeddings=False)
    assert_fails(tmp_path, "lack lm_head.weight")


def test_old_buffers_and_a_value_head_change_nothing(tmp_path):
    buffers = {
        "gpt_neox.layers.0.attention.bias": torch.ones(1, 1, 8, 8, dtype=torch.uint8),
        "gpt_neox.layers.0.attention.rotary_emb.cos_cached": torch.ones(8),
    }
    edit_tensors(tiny.save(tmp_path) / WEIGHTS, lambda tensors: tensors.update(buffers))
    with warnings.catch_warnings():
        warnings.simplefilter("error", PhasetraceWarning)
        assert_loads_as(tiny.model(), tmp_path)
    head = {"v_head.summary.weight": torch.ones(1, 32)}
    merged = save_adapter(tmp_path / "ppo", tmp_path)
    edit_tensors(tmp_path / "ppo" / "adapter_model.safetensors", lambda tensors: tensors.update(head))
    with pytest.warns(PhasetraceWarning, match="without v_head"):
        assert_loads_as(merged, tmp_path / "ppo")
    edit_tensors(tmp_path / WEIGHTS, lambda tensors: tensors.update(head))
    with pytest.warns(PhasetraceWarning, match="without v_head"):
        assert_loads_as(tiny.model(), tmp_path)


def test_a_tensor_that_was_saved_twice_must_agree(tmp_path):
    edit_tensors(
        tiny.save(tmp_path / "named", built=tiny.model("llama")) / WEIGHTS,
        lambda tensors: tensors.update({QUERY.removeprefix("model."): tensors[QUERY] + 1}),
    )
    assert_fails(tmp_path / "named", "both layers.0.* different values")
    last = max(tiny.save(tmp_path / "shards", built=tiny.model("llama"), max_shard_size="40KB").glob("model-*"))
    edit_tensors(last, lambda tensors: tensors.update({QUERY: torch.ones(32, 32)}))
    assert_fails(tmp_path / "shards", "in both model-00001.* different values")


def beside_shards(folder, seed):
    tiny.save(folder, seed=1, max_shard_size="40KB")
    shutil.copy(tiny.save(folder.with_name(f"{folder.name}-single"), seed=seed) / WEIGHTS, folder)
    return folder


@pytest.mark.parametrize("indexed", [True, False])
def test_a_single_file_beside_different_shards_fails_until_the_user_chooses(tmp_path, indexed):
    folder = beside_shards(tmp_path / "model", seed=2)
    if not indexed:
        (folder / "model.safetensors.index.json").unlink()
    assert_fails(folder, "shards beside it are different models")
    assert_loads_as(by_transformers(folder), folder, weights="safetensors")
    assert_loads_as(tiny.model(seed=1), folder, weights="safetensors-sharded")


def test_one_changed_number_makes_a_single_file_differ_from_its_shards(tmp_path):
    folder = beside_shards(tmp_path / "model", seed=1)
    assert_loads_as(by_transformers(folder), folder)
    edit_tensors(folder / WEIGHTS, lambda tensors: tensors["gpt_neox.embed_in.weight"][50, 7].add_(1e-3))
    assert_fails(folder, "different models: see gpt_neox.embed_in.weight")


def test_of_two_formats_that_of_transformers_loads_and_keeps_its_fingerprint(tmp_path):
    torch.save(tiny.model(seed=2).state_dict(), tiny.save(tmp_path) / "pytorch_model.bin")
    assert_loads_as(by_transformers(tmp_path), tmp_path)
    files = locate(Checkpoint(str(tmp_path)), LoadOptions())
    assert {path for path in files.files if not path.endswith(".json")} == {f"model/{WEIGHTS}"}
    assert files.weights().fingerprint == digest({path: file.digest for path, file in files.files.items()})


def test_on_the_hub_only_a_known_family_takes_its_shards_unchecked(tmp_path, hub):
    folder = beside_shards(tmp_path / "model", seed=2)
    for repo in ("org/model", "EleutherAI/pythia-2.8b"):
        hub.publish(repo, "step8", folder)
    with pytest.warns(PhasetraceWarning, match=r"stale copies of model\.safetensors"):
        assert_loads_as(tiny.model(seed=1), "EleutherAI/pythia-2.8b@step8")
    assert ("step8", WEIGHTS) not in hub.weight_downloads()
    with pytest.raises(PhasetraceError, match=r"org/model@step8: .*different models"):
        LM.load("org/model@step8")


def save_both(folder, base, config, *, merge=True, inside="", stored=torch.float32):
    """Whole weights beside an adapter of `base`. Returns the adapted model."""
    torch.manual_seed(1)
    adapted = peft.get_peft_model(by_transformers(base), config)
    for weight in (tensor for tensor in adapted.parameters() if tensor.requires_grad):
        weight.data += 0.02 * torch.randn_like(weight)
    adapted.save_pretrained(folder / inside, save_embedding_layers=False)
    merged = adapted.merge_and_unload().eval()
    tiny.save(folder, built=copy.deepcopy(merged if merge else by_transformers(base)).to(stored))
    return merged.to(stored).float() if merge else merged


@pytest.mark.parametrize(
    ("architecture", "settings", "layout"),
    [
        ("llama", {}, {}),
        ("llama", {"use_dora": True}, {"inside": "lora_adapter"}),
        ("llama", {"use_rslora": True, "alpha_pattern": {"q_proj": 3}, "rank_pattern": {"v_proj": 2}}, {}),
        ("llama", {"target_modules": ["embed_tokens", "up_proj"], "modules_to_save": ["lm_head"]}, {}),
        ("gpt_neox", {"bias": "all"}, {"stored": torch.bfloat16}),
        ("gpt2", {"target_modules": "all-linear"}, {}),
    ],
)
def test_merged_weights_beside_their_adapter_get_it_once(tmp_path, architecture, settings, layout):
    base = tiny.save(tmp_path / "base", built=tiny.model(architecture).bfloat16())
    merged = save_both(tmp_path / "merged", base, peft.LoraConfig(**settings), **layout)
    with pytest.warns(PhasetraceWarning, match="not applied again"):
        assert_loads_as(merged, tmp_path / "merged")
    adapted = save_both(tmp_path / "apart", base, peft.LoraConfig(**settings), merge=False, **layout)
    assert_loads_as(adapted, tmp_path / "apart")


def test_a_training_from_merged_weights_goes_on_with_their_adapter(tmp_path):
    merged = save_both(tmp_path / "merged", tiny.save(tmp_path / "base"), peft.LoraConfig())
    model, ids = load_checkpoint(tmp_path / "merged", LoadOptions(), to_train=True).model, torch.arange(20)[None]
    assert model.peft_config["default"].base_model_name_or_path == str(tmp_path / "base")
    torch.testing.assert_close(model(ids).logits, merged(ids).logits, atol=1e-4, rtol=0)


def test_merged_weights_on_the_hub_get_their_adapter_once(tmp_path, hub):
    merged = save_both(tmp_path / "merged", tiny.save(tmp_path / "base"), peft.LoraConfig())
    edit_json(tmp_path / "merged" / "adapter_config.json", base_model_name_or_path="org/base")
    for name in ("base", "merged"):
        hub.publish(f"org/{name}", "main", tmp_path / name)
    with pytest.warns(PhasetraceWarning, match="not applied again"):
        assert_loads_as(merged, "org/merged")


def test_weights_that_cannot_be_placed_beside_an_adapter_fail_until_the_base_is_named(tmp_path):
    base, folder = tiny.save(tmp_path / "base"), tmp_path / "both"
    adapted = save_both(folder, base, peft.LoraConfig(), merge=False)
    tiny.save(base, seed=5)
    assert_fails(folder, "not the adapter's base")
    shutil.rmtree(base)
    assert_fails(folder, "Only the adapter's base can show")
    assert_loads_as(adapted, folder, base=str(folder))


def test_weights_merged_at_an_earlier_step_fail(tmp_path):
    save_both(tmp_path / "both", tiny.save(tmp_path / "base"), peft.LoraConfig())
    edit_tensors(
        tmp_path / "both" / "adapter_model.safetensors",
        lambda tensors: [tensor.mul_(1.05) for tensor in tensors.values()],
    )
    assert_fails(tmp_path / "both", "cannot be shown to be that base with the adapter merged in")


@pytest.mark.parametrize("inside", ["", "lora_adapter"])
def test_merged_weights_are_noticed_where_no_other_base_is_named(tmp_path, inside):
    merged = save_adapter(tmp_path / inside, "" if inside else tmp_path)
    with pytest.warns(PhasetraceWarning, match="applied on top"):
        assert_loads_as(merged, tiny.save(tmp_path))
    assert_fails(tiny.save(tmp_path, built=merged), "merged in already")


def test_an_adapter_with_no_alpha_never_measures_the_base(tmp_path):
    save_adapter(tmp_path / "adapter", tiny.save(tmp_path / "base"))
    edit_json(tmp_path / "adapter" / "adapter_config.json", lora_alpha=0)
    assert_fails(tmp_path / "adapter", "lora_alpha of 0")


def test_an_adapter_that_holds_enlarged_embeddings_twice(tmp_path):
    base, grown = tiny.save(tmp_path / "base", built=tiny.model("llama")), tiny.model("llama")
    grown.resize_token_embeddings(100, mean_resizing=False)
    config = peft.LoraConfig(init_lora_weights=False, modules_to_save=["embed_tokens", "lm_head"])
    (adapted := peft.get_peft_model(grown, config)).save_pretrained(tmp_path / "a", save_embedding_layers=True)
    assert_loads_as(adapted.eval(), tmp_path / "a", base=str(base))


def save_fp8(folder, block, suffix="_scale", built=None):
    """Each block of a linear weight is stretched to FP8's range. Returns the model that the files stand for."""
    built = built or tiny.model("llama")
    tiny.save(folder, built=built)

    def quantize(tensors):
        for name in [tensor for tensor in tensors if tensor.endswith("_proj.weight")]:
            weight = built.get_parameter(name).data
            blocks = [rows.split(block[1], dim=1) for rows in weight.split(block[0])]
            scales = torch.tensor([[tensor.abs().max() / 448 for tensor in row] for row in blocks])
            rounded = [
                [(tensor / scales[i, j]).to(torch.float8_e4m3fn) for j, tensor in enumerate(row)]
                for i, row in enumerate(blocks)
            ]
            for i, row in enumerate(blocks):
                for j, tensor in enumerate(row):
                    tensor.copy_(rounded[i][j].float() * scales[i, j])
            tensors[name] = torch.cat([torch.cat(row, dim=1) for row in rounded])
            tensors[name + suffix], tensors[name.replace("weight", "input_scale")] = scales, torch.ones(1)

    edit_tensors(folder / WEIGHTS, quantize)
    return built


@pytest.mark.parametrize(
    ("block", "suffix", "declared"),
    [
        ((99, 99), "_scale", None),
        ((1, 99), "_scale", None),
        ((8, 16), "_scale_inv", None),
        ((99, 99), "_scale", {"quant_method": "fp8"}),
        ((32, 32), "_scale_inv", {"quant_method": "fp8", "weight_block_size": [32, 32]}),
    ],
)
def test_fp8_weights_are_multiplied_by_their_scales(tmp_path, block, suffix, declared):
    built = save_fp8(tmp_path, block, suffix)
    if declared:
        edit_json(tmp_path / "config.json", quantization_config=declared)
    before = (tmp_path / WEIGHTS).read_bytes()
    with pytest.warns(PhasetraceWarning, match="quantised to FP8"):
        model = assert_loads_as(built, tmp_path).model
    assert "quantization_config" not in model.config.to_dict()
    assert (tmp_path / WEIGHTS).read_bytes() == before


def test_fp8_weights_can_be_offloaded(tmp_path, monkeypatch):
    built = save_fp8(tmp_path, (1, 99))
    monkeypatch.setattr("phasetrace.models.loading.device_map.spare_memory", lambda _: 0)
    with pytest.warns(PhasetraceWarning, match="quantised to FP8"):
        assert is_offloaded(assert_loads_as(built, tmp_path).model)


def test_fp8_weights_equal_those_that_transformers_dequantises(tmp_path):
    save_fp8(tmp_path, (16, 16), "_scale_inv")
    declared = {"quant_method": "fp8", "weight_block_size": [16, 16], "dequantize": True}
    edit_json(tmp_path / "config.json", quantization_config=declared)
    with pytest.warns(PhasetraceWarning, match="quantised to FP8"):
        assert_loads_as(by_transformers(tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda tensors: tensors.pop(f"{QUERY}_scale"), "its scale is missing"),
        (lambda tensors: [tensors.pop(name) for name in list(tensors) if "scale" in name], "its scale is missing"),
        (lambda tensors: tensors.update({f"{QUERY}_scale": torch.ones(3, 1)}), "not known how those apply"),
        (lambda tensors: tensors.update({f"{QUERY}_zero_point": torch.ones(1)}), "no place for .*zero_point"),
        (lambda tensors: tensors.update({QUERY: tensors[QUERY].float()}), "no place for .*weight_scale"),
        (lambda tensors: tensors.update({QUERY: torch.ones(32, 32, dtype=torch.int8)}), "quantised to integers"),
    ],
)
def test_quantised_weights_that_cannot_be_restored_fail(tmp_path, damage, cause):
    save_fp8(tmp_path, (1, 99))
    edit_tensors(tmp_path / WEIGHTS, damage)
    assert_fails(tmp_path, cause)


def reward_model(**overrides):
    config = tiny.model("llama", **{"num_labels": 1, "pad_token_id": 0} | overrides).config
    return transformers.AutoModelForSequenceClassification.from_config(config).eval()


def assert_judges_as(built, folder):
    request, *answers = tiny.texts(3)
    with torch.no_grad():
        inputs = [tiny.tokenizer()([request], [answer], return_tensors="pt") for answer in answers]
        expected = [float(built(**tensor).logits) for tensor in inputs]
    assert Judge(folder)._rewards([(request, *answers)])[0] == pytest.approx(expected, abs=1e-4)


def test_a_reward_model_is_loaded_as_strictly(tmp_path):
    built = save_fp8(tmp_path, (1, 99), built=reward_model())
    edit_tensors(tmp_path / WEIGHTS, lambda tensors: tensors.update({"lm_head.weight": torch.ones(96, 32)}))
    assert_judges_as(built, tmp_path)
    edit_json(tmp_path / "config.json", num_hidden_layers=2)
    with pytest.raises(PhasetraceError, match=r"The judge .* no place for model\.layers\.2"):
        Judge(tmp_path)([("w1", "w2", "w3")])
    with pytest.raises(PhasetraceError, match="no trained head"):
        Judge(tiny.save(tmp_path / "lm"), kind="reward")([("w1", "w2", "w3")])


def test_a_reward_model_may_be_an_adapter_of_a_language_model(tmp_path):
    base = tiny.save(tmp_path / "base", built=tiny.model("llama", pad_token_id=0))
    built = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    adapted = peft.get_peft_model(built, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path / "reward")
    assert "base_model.model.score.weight" in load_file(tmp_path / "reward" / "adapter_model.safetensors")
    assert_judges_as(adapted, tmp_path / "reward")
