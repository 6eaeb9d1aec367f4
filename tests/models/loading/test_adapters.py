"""Whatever peft saves gives peft's result: measured, merged, and trained further."""

import peft
import pytest
import torch

from phasetrace import LM, SFT, PhasetraceError, checkpoints, train

from support import tiny, training

LORA = {"r": 2, "init_lora_weights": False, "target_modules": ["q_proj", "down_proj"]}
ENDS = ["embed_tokens", "lm_head"]
# Each with the number of tokens that were added to the base before it was adapted.
CONFIGS = {
    "lora": (lambda: peft.LoraConfig(**LORA), 0),
    "dora": (lambda: peft.LoraConfig(**LORA, use_dora=True), 0),
    "rslora, by pattern": (lambda: peft.LoraConfig(**LORA, use_rslora=True, rank_pattern={"q_proj": 4}), 0),
    "on the head": (lambda: peft.LoraConfig(**LORA | {"target_modules": ["lm_head"]}), 0),
    "on both ends": (lambda: peft.LoraConfig(**LORA | {"target_modules": ENDS}), 2),
    "enlarged": (lambda: peft.LoraConfig(**LORA), 2),
    "whole ends": (lambda: peft.LoraConfig(**LORA, modules_to_save=ENDS), 2),
    "whole norm": (lambda: peft.LoraConfig(**LORA, modules_to_save=["norm"]), 0),
    "some tokens": (lambda: peft.LoraConfig(**LORA, trainable_token_indices=[5, 90]), 0),
    "added tokens": (lambda: peft.LoraConfig(**LORA, trainable_token_indices=[96, 97]), 2),
    "added tokens alone": (lambda: peft.LoraConfig(**LORA, trainable_token_indices=[96, 97]), 2),
    "pissa": (lambda: peft.LoraConfig(**LORA | {"init_lora_weights": "pissa"}), 0),
    "ia3": (lambda: peft.IA3Config(), 0),
    "loha": (lambda: peft.LoHaConfig(r=2, target_modules=["q_proj"]), 0),
    "vera": (lambda: peft.VeraConfig(r=4, target_modules=["q_proj"]), 0),
}


def logprobs(model, size):
    with torch.no_grad():
        return model.eval()(input_ids=torch.arange(size - 20, size)[None]).logits.log_softmax(-1)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", CONFIGS)
def test_an_adapter_gives_what_peft_gives(tmp_path, name, tied):
    config, added = CONFIGS[name]
    base = tiny.save(tmp_path / "base", built=tiny.model("llama", tie_word_embeddings=tied))
    words, model = tiny.tokenizer(), LM.load(base).model
    words.add_tokens([f"new{index}" for index in range(added)])
    model.resize_token_embeddings(len(words))
    adapted = peft.get_peft_model(model, config())
    with torch.no_grad():
        for weight in (parameter for parameter in adapted.parameters() if parameter.requires_grad):
            weight.add_(torch.randn_like(weight) * 0.1)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False if "alone" in name else "auto")
    words.save_pretrained(tmp_path / "adapter")
    expected = logprobs(adapted, len(words))

    if name == "added tokens alone" and not tied:
        # The head's new rows were drawn at random, and peft has not saved them.
        with pytest.raises(PhasetraceError, match="holds no row of lm_head"):
            LM.load(tmp_path / "adapter")
        return
    models = {"measured": tmp_path / "adapter"}
    for how, lora in (("further", None), ("merged", False)):
        objective = SFT(training.answers(), batch_size=2)
        train(tmp_path / "adapter", objective, steps=1, learning_rate=1e-12, lora=lora, out=tmp_path / how)
        models[how] = tmp_path / how / "checkpoints" / "step-1"
    assert (models["further"] / "adapter_config.json").exists() and (models["merged"] / "config.json").exists()
    for how, folder in models.items():
        torch.testing.assert_close(logprobs(LM.load(folder).model, len(words)), expected, atol=1e-4, rtol=0, msg=how)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("settings", ["lora_train_meta.json", "lora_adapter", None])
def test_verls_hf_model_of_a_lora_training(tmp_path, settings):
    actor = tmp_path / "verl" / "global_step_5" / "actor"
    adapted = peft.get_peft_model(
        tiny.model("llama"), peft.LoraConfig(**LORA, lora_alpha=7, modules_to_save=["lm_head"])
    )
    adapted.get_base_model().lm_head.modules_to_save.default.weight.data += 0.01 * torch.randn(96, 32)
    # As verl does: the wrapped model's tensors, under a plain model's config.
    tiny.save(actor / "huggingface", built=tiny.model("llama"), state_dict=adapted.state_dict())
    if settings == "lora_adapter":
        adapted.peft_config["default"].base_model_name_or_path = str(tmp_path / "gone")
        adapted.save_pretrained(actor / settings, save_embedding_layers=False)
    elif settings:
        (actor / settings).write_text('{"r": 2, "lora_alpha": 7, "task_type": "CAUSAL_LM"}')
    (checkpoint,) = checkpoints(tmp_path / "verl")
    if not settings:
        with pytest.raises(PhasetraceError, match="nothing gives their lora_alpha"):
            LM.load(checkpoint)
        return
    run = train(checkpoint, SFT(training.answers(), batch_size=2), steps=1, learning_rate=1e-12, out=tmp_path / "run")
    for source in (checkpoint, run.checkpoints()[-1]):
        torch.testing.assert_close(logprobs(LM.load(source).model, 96), logprobs(adapted, 96), atol=1e-4, rtol=0)
