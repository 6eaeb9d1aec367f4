"""What a training starts from, and what it saves."""

import json

import peft
import pytest
import torch
import transformers

from phasetrace import LM, NTP, SFT, LoRA, Loss, Multiplication, Parity, PhasetraceError, Scratch, checkpoints, train
from phasetrace.sweep.step_schedule import scheduled_steps
from phasetrace.training.lr_schedules import learning_rate_at

from support import tiny
from support import training as small

IDS = torch.tensor([[3, 2, 1, 2]])


def plain(checkpoint):
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint.source).eval()


@pytest.mark.parametrize("architecture", ["gpt2", "mistral", "gpt_neox"])
def test_a_model_from_scratch_learns_and_loads_with_plain_transformers(tmp_path, architecture):
    task = Multiplication(1, test_size=0)
    objective = NTP(task.demonstrations(p_long=0))
    run = train(Scratch(architecture, width=32), objective, out=tmp_path, steps=150, learning_rate=1e-2, save_at=[])
    last = run.checkpoints()[-1]
    tokenizer = transformers.AutoTokenizer.from_pretrained(last.source)
    answer = plain(last).generate(**tokenizer("7 * 8||", return_tensors="pt"), max_new_tokens=8)
    assert tokenizer.decode(answer[0]) == "7 * 8 || #### 6 5 <eos>"
    assert plain(last).config.model_type == architecture


def test_a_tokenizer_trained_on_the_text_is_saved_and_the_same_each_time(tmp_path):
    texts = [f"{text} naïve 日本" for text in tiny.texts(200)]
    run = train(Scratch(vocabulary=300), NTP(texts, block_tokens=16), out=tmp_path, steps=1, schedule="constant")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.checkpoints()[-1].source)
    assert len(tokenizer) == 300 and tokenizer.decode(tokenizer("Unseen: ж\n")["input_ids"]) == "Unseen: ж\n"
    again = train(Scratch(vocabulary=300), NTP(texts, block_tokens=16), out=tmp_path, steps=2, schedule="constant")
    assert [step["tokens"] for step in again.steps()] == [64 * 16, 2 * 64 * 16]


def test_packing_predicts_every_token_once_an_epoch(tmp_path):
    lm, texts, seen = small.lm(), tiny.texts(9), []
    lm.model.transformer.wte.register_forward_hook(
        lambda _, ids, __: (torch.is_grad_enabled() and seen.extend(ids[0].tolist())) or None
    )
    train(lm, NTP(texts, block_tokens=7, batch_size=1), out=tmp_path, epochs=1)
    stream = [token for text in texts for token in [*lm.tokenizer(text)["input_ids"], 0]]
    assert sorted(seen) == sorted(stream[index : index + 7] for index in range(0, len(stream) - 7, 7))


@pytest.mark.parametrize("start", ["folder", "memory"])
def test_lora_trains_only_its_adapter_which_loads_with_plain_transformers(tmp_path, start):
    lm = small.lm("llama")
    source = tiny.save(tmp_path / "model", built=lm.model) if start == "folder" else lm
    run = train(source, small.objective("sft"), out=tmp_path / "run", steps=3, learning_rate=1e-2, lora=LoRA(rank=2))
    first, *_, last = run.checkpoints()
    assert all("lora_" in name for name in small.saved_weights(last))
    base = small.lm("llama").model(IDS).logits
    assert torch.equal(plain(first)(IDS).logits, base) and not torch.allclose(plain(last)(IDS).logits, base, atol=0.01)
    assert torch.allclose(LM.load(last).model(IDS).logits, plain(last)(IDS).logits, atol=1e-4)


@pytest.mark.parametrize("lora", [None, False])
def test_dpo_from_an_sft_adapter_takes_that_adapter_as_its_reference(tmp_path, lora):
    base, settings = tiny.save(tmp_path / "model"), {"steps": 2, "learning_rate": 1e-2, "measures": Loss(small.pairs())}
    sft = train(base, small.objective("sft"), out=tmp_path / "sft", lora=LoRA(rank=2), **settings)
    dpo = train(sft, small.objective("dpo"), out=tmp_path / "dpo", lora=lora, **settings)
    assert dpo.steps()[0]["reward_margin"] == 0 != dpo.steps()[1]["reward_margin"]
    assert torch.allclose(plain(dpo.checkpoints()[0])(IDS).logits, plain(sft.checkpoints()[-1])(IDS).logits, atol=1e-4)
    assert any("lora_" in name for name in small.saved_weights(dpo.checkpoints()[-1])) == (lora is None)
    with pytest.raises(PhasetraceError, match="adapter of rank 2"):
        train(sft, small.objective("dpo"), out=tmp_path / "other", lora=LoRA(rank=4), steps=1)


def test_a_frozen_adapter_is_an_error_and_leaves_no_run(tmp_path):
    lm = small.lm("llama")
    frozen = peft.get_peft_model(lm.model, peft.LoraConfig(target_modules=["q_proj"], inference_mode=True))
    with pytest.raises(PhasetraceError, match="Nothing can train"):
        train(LM(frozen, lm.tokenizer), small.objective("sft"), out=tmp_path / "run", steps=1)
    assert not (tmp_path / "run").exists()


def test_a_base_in_bfloat16_keeps_a_float32_adapter(tmp_path):
    base = tiny.save(tmp_path / "model")
    run = train(base, small.objective("grpo"), out=tmp_path / "run", steps=2, lora=True, dtype="bfloat16")
    assert {weight.dtype for weight in small.saved_weights(run.checkpoints()[-1]).values()} == {torch.float32}


def test_messages_need_a_template_which_is_then_saved(tmp_path):
    rows = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}]
    with pytest.raises(PhasetraceError, match="no chat template"):
        train(Scratch(), SFT(rows), out=tmp_path, steps=1)
    run = train(Scratch(), SFT(rows, batch_size=1), out=tmp_path, steps=40, chat_template="plain", learning_rate=1e-2)
    assert LM.load(run.checkpoints()[-1]).sample([rows[0]["messages"][:1]], n=1, temperature=0) == [["Hello"]]


def test_a_branch_records_its_parent_and_all_that_came_before(tmp_path):
    objective = NTP(Parity(6).demonstrations(p_long=1), batch_size=4)
    first = train(Scratch(width=16), objective, out=tmp_path / "a", steps=4, save_at=[2], measure_at=1)
    assert [(checkpoint.step, checkpoint.tokens) for checkpoint in first.checkpoints()] == [(0, 0), (2, 112), (4, 224)]
    assert checkpoints(first) == first.checkpoints()
    lm = LM.load(train(first.checkpoints()[1], objective, out=tmp_path / "b", steps=3).checkpoints()[0])
    train(lm, objective, out=tmp_path / "c", steps=1)
    train(lm, objective, out=tmp_path / "d", steps=1)
    train(tmp_path / "b", objective, out=tmp_path / "e", steps=1)
    parents = {name: json.loads((tmp_path / name / "run.json").read_text())["parent"] for name in "abde"}
    assert parents["a"] is None and parents["d"]["run"] == str(tmp_path / "c")
    assert (parents["b"]["run"], parents["b"]["step"]) == (str(tmp_path / "a"), 2)
    assert parents["e"]["before"] == {"step": 5, "sequences": 20, "tokens": 280}


def test_a_branch_with_its_parents_seed_does_not_see_its_parents_examples_again(tmp_path):
    objective, still = NTP(Parity(30).demonstrations(p_long=0.5), batch_size=4), {"steps": 2, "learning_rate": 1e-30}
    parent = train(Scratch(width=16), objective, out=tmp_path / "a", **still)
    branch = train(parent, objective, out=tmp_path / "b", **still)
    assert branch.steps()[0]["loss"] != pytest.approx(parent.steps()[0]["loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("spacing", "expected"),
    [(40, [0, 40, 80, 100]), ("linear:4", [0, 25, 50, 75, 100]), ("log:3", [0, 1, 10, 100]), ([7, 500], [0, 7, 100])],
)
def test_milestones(spacing, expected):
    assert sorted(scheduled_steps(spacing, 100, "save_at")) == expected


@pytest.mark.parametrize("steps", [1, 7, 20, 21, 5000])
def test_log_spacing_gives_as_many_steps_as_asked_for(steps):
    assert len(scheduled_steps("log:20", steps, "measure_at")) == min(20, steps) + 1


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_after_warm_up_the_schedules_are_those_of_transformers(schedule):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    theirs = transformers.get_scheduler({"constant": "constant_with_warmup"}.get(schedule, schedule), optimizer, 4, 20)
    settings = {"learning_rate": 2.0, "schedule": schedule, "warmup_steps": 4, "final_rate_share": 0, "steps": 20}
    expected = [0.5, 1, 1.5, 2, *(2 * theirs.lr_lambdas[0](done) for done in range(4, 20))]
    assert [learning_rate_at(done, settings) for done in range(20)] == pytest.approx(expected)


def test_wsd_holds_the_rate_and_then_lowers_it_to_its_floor():
    settings = {"learning_rate": 1.0, "schedule": "wsd", "warmup_steps": 0, "final_rate_share": 0.1, "steps": 100}
    assert [learning_rate_at(done, settings) for done in (0, 70, 85, 100)] == pytest.approx([1, 1, 0.55, 0.1])
