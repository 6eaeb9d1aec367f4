"""Each private name of another library that phasetrace uses still does what phasetrace needs."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from transformers import masking_utils
from transformers.integrations import hub_kernels

from phasetrace.models import private_apis

from support import tiny

IDS = torch.tensor([[3, 4, 5, 6]])


@pytest.mark.parametrize("name", ["eager", "sdpa"])
def test_the_attention_implementation_is_the_one_that_was_set(name):
    model = tiny.model("llama")
    model.set_attn_implementation(name)
    assert private_apis.attention_implementation(model.config) == name


def test_a_model_is_built_of_the_given_class_in_its_configs_dtype():
    class Custom(transformers.LlamaForCausalLM):
        pass

    config = copy.deepcopy(tiny.model("llama").config)
    config.dtype = torch.bfloat16
    model = private_apis.model_from_config(Custom, config)
    assert type(model) is Custom and model.dtype == torch.bfloat16


def test_the_optional_weights_are_those_that_transformers_does_not_report(tmp_path):
    class Lenient(transformers.LlamaForCausalLM):
        _keys_to_ignore_on_load_missing = ["lm_head"]  # noqa: RUF012

    model = tiny.model("llama")
    model.save_pretrained(tmp_path, state_dict={f"model.{name}": w for name, w in model.model.state_dict().items()})
    for model_class, patterns, missing in [(Lenient, ["lm_head"], []), (type(model), [], ["lm_head.weight"])]:
        loaded, report = model_class.from_pretrained(tmp_path, output_loading_info=True)
        assert private_apis.optional_weight_patterns(loaded) == patterns
        assert list(report["missing_keys"]) == missing


def test_the_forward_from_before_accelerates_autocast_is_found():
    layer, inputs = torch.nn.Linear(64, 8), torch.randn(2, 64)
    exact = layer(inputs)
    assert private_apis.forwards_without_autocast(layer) == {}
    AcceleratorState._reset_state(True)
    try:
        Accelerator(mixed_precision="bf16", cpu=True).prepare(layer)
    finally:
        AcceleratorState._reset_state(True)
    assert not torch.equal(layer(inputs), exact)
    assert torch.equal(private_apis.forwards_without_autocast(layer)[layer](inputs), exact)


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="oneDNN only stands in for MKL")
@pytest.mark.parametrize("bias", [True, False])
def test_onednn_gives_the_linear_layers_result(bias):
    layer, inputs = torch.nn.Linear(16, 8, bias=bias), torch.randn(3, 1, 16)
    with torch.no_grad():
        torch.testing.assert_close(private_apis.onednn_linear(layer, inputs), layer(inputs))


def test_a_model_is_saved_on_a_rank_other_than_zero(tmp_path):
    model = tiny.model()
    second_rank = {"is_initialized": lambda: True, "get_rank": lambda *_: 1, "barrier": lambda *_, **__: None}
    with mock.patch.multiple(torch.distributed, **second_rank), private_apis.saving_on_any_rank(model):
        model.save_pretrained(tmp_path)
    assert {"config.json", "model.safetensors"} <= {path.name for path in tmp_path.iterdir()}
    assert "should_save_on_this_rank" not in vars(model)


def test_hub_kernels_are_off_inside_and_on_again_afterwards(monkeypatch):
    def are_enabled():
        switch = hub_kernels._kernels_enabled
        return switch() if callable(switch) else switch and hub_kernels._kernels_available

    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    if not callable(hub_kernels._kernels_enabled):
        monkeypatch.setattr(hub_kernels, "_kernels_enabled", True)
        monkeypatch.setattr(hub_kernels, "_kernels_available", True)
    with private_apis.without_hub_kernels():
        assert not are_enabled()
    assert are_enabled()


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("find_packed_sequence_indices", {}),
        ("_ignore_causal_mask_sdpa", {"attention_mask": torch.tensor([[0, 1, 1, 1]])}),
    ],
)
def test_transformers_reads_no_input_to_choose_a_mask_but_in_other_threads(name, inputs):
    model = tiny.model("llama")

    def logits():
        return model(IDS, use_cache=False, **inputs).logits

    expected = logits()
    with (
        mock.patch.object(masking_utils, name, wraps=getattr(masking_utils, name)) as reads_input,
        private_apis.without_mask_syncs(torch.device("cuda")),
        ThreadPoolExecutor(1) as pool,
    ):
        assert torch.equal(logits(), expected) and not reads_input.called
        assert torch.equal(pool.submit(logits).result(), expected) and reads_input.called


def test_only_the_hooks_of_torchs_distributed_package_are_removed():
    def sharding(*_):
        raise AssertionError

    layer, calls = torch.nn.Linear(2, 2), []
    sharding.__module__ = "torch.distributed.fsdp"
    layer.register_forward_pre_hook(sharding)
    layer.register_forward_hook(sharding)
    layer.register_forward_hook(lambda *_: calls.append(1))
    private_apis.remove_distributed_hooks(layer)
    layer(torch.ones(2))
    assert calls == [1]
