"""Mistakes that would otherwise give a wrong number in silence, or lose work."""

import json
import shutil
import signal
from functools import partial

import peft
import pytest
import transformers

from phasetrace import (
    GRPO,
    LM,
    NTP,
    SFT,
    Accuracy,
    Examples,
    Loss,
    Parity,
    PhasetraceError,
    PhasetraceWarning,
    Problem,
    Problems,
    Run,
    Scratch,
    Task,
    train,
    write_report,
)
from phasetrace.models.tokenization.tokens import stop_ids
from phasetrace.sweep.step_schedule import scheduled_steps
from phasetrace.training.loop import Loop
from phasetrace.user_code.fingerprint import code_fingerprint

from support import tiny
from support import training as small


def losses(run):
    return [row["value"] for row in run.rows() if (row["measure"], row["metric"]) == ("loss", "loss")]


def stops_of(source):
    lm = LM.load(source)
    return stop_ids(lm.model, lm.tokenizer)


@pytest.mark.parametrize("lora", [False, True])
def test_an_eos_that_only_the_generation_config_declares_is_loaded_and_saved(tmp_path, lora):
    folder = tiny.save(tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 5], "temperature": 0.6}))
    run = train(folder, small.objective("sft"), out=tmp_path / "run", steps=1, lora=lora)
    assert stops_of(folder) == stops_of(run.checkpoints()[-1]) == [0, 5]


@pytest.mark.parametrize("lora", [False, True])
def test_the_token_that_ends_a_templates_turn_becomes_an_eos(tmp_path, lora):
    (template := tmp_path / "chat.jinja").write_text(small.CHAT.replace("<eos>", "<bos>"))
    rows = [{"messages": [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w7"}]}]
    settings = {"steps": 40, "learning_rate": 2e-2, "chat_template": str(template), "lora": lora}
    run = train(tiny.save(tmp_path / "model"), SFT(rows, batch_size=1), out=tmp_path / "run", **settings)
    ((reply,),) = LM.load(run.checkpoints()[-1]).sample([rows[0]["messages"][:1]], n=1, temperature=0)
    assert (reply, reply.finished, reply.ids[-1]) == ("w7", True, 1)


class Sums(Task):
    vocabulary = tuple("0123456789+=")

    def draw(self, rng):
        first, second = rng.randrange(10, 99), rng.randrange(10, 99)
        return Problem(f"{first}+{second}=", first + second, short=first + second)


def test_a_vocabulary_that_cannot_spell_the_answers_is_refused(tmp_path):
    for objective in (NTP(Sums().demonstrations(0)), GRPO(Sums())):
        with pytest.raises(PhasetraceError, match=r"can only be written as '\d \d"):
            train(Scratch(width=16), objective, out=tmp_path, steps=1)


@pytest.mark.parametrize(
    ("method", "code", "words"),
    [
        ("grade", lambda *_: True, "must return a Grade"),
        ("final_answer", lambda _, text: text.split()[-1], "IndexError.*empty one"),
    ],
)
def test_a_fault_in_a_users_task_is_named(method, code, words):
    with pytest.raises(PhasetraceError, match=words):
        Accuracy(type("Mine", (Sums,), {method: code})())


def test_a_second_try_with_an_adapter_in_memory_keeps_its_base(tmp_path):
    lm = small.lm("llama")
    with pytest.raises(PhasetraceError, match="ZeroDivisionError"):
        train(lm, small.objective("grpo", reward=lambda **_: 1 / 0), out=tmp_path, steps=1, lora=True)
    run = train(lm, small.objective("grpo"), out=tmp_path, steps=1, lora=True, measures=(loss := Loss(small.answers())))
    assert loss(LM.load(run.checkpoints()[-1])).rows[0]["value"] == pytest.approx(losses(run)[-1], abs=1e-5)


def test_after_a_hard_stop_a_model_in_memory_starts_anew_from_its_first_weights(tmp_path, monkeypatch):
    lm, step = small.lm(), Loop._step
    settings = {"out": tmp_path, "steps": 9, "save_at": [], "measure_at": [], "measures": Loss(small.answers())}

    def failing(loop):
        if loop.position.step == 5:
            raise KeyboardInterrupt
        step(loop)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Loop, "_step", failing)
        train(lm, small.objective("sft"), learning_rate=1e-2, **settings)
    first = losses(Run.open(tmp_path))
    assert losses(train(lm, small.objective("sft"), learning_rate=1e-3, **settings))[:1] == first


def test_ctrl_c_in_the_last_step_finishes_the_run_and_still_stops_the_script(tmp_path):
    def reward(completion_ids, **_):
        signal.raise_signal(signal.SIGINT)
        return small.low_words(completion_ids)

    with pytest.raises(KeyboardInterrupt):
        train(small.lm(), small.objective("reinforce", reward=reward), out=tmp_path, steps=1)
    assert Run.open(tmp_path).status == "finished"


def test_the_values_that_a_reward_holds_are_part_of_it():
    def made(limit):
        return lambda completions, **_: [len(text) < limit for text in completions]

    class Held:
        def __init__(self, limit):
            self.limit, self.judge = limit, object()

        def __call__(self, **_):
            return self.limit

    for make in (made, Held, lambda limit: Held(limit).__call__, lambda limit: partial(made, limit, judge=object())):
        assert code_fingerprint(make(3)) == code_fingerprint(make(3)) != code_fingerprint(make(4))


def test_runs_with_one_seed_are_never_drawn_as_several(tmp_path):
    runs = [train(small.lm(), small.objective("sft"), out=tmp_path / name, steps=1) for name in "ab"]
    assert "seeds)" not in write_report(runs, tmp_path / "r.html").read_text()


def test_weights_that_an_adapter_would_not_save_may_not_train(tmp_path):
    def adapted(**settings):
        lm = small.lm("llama")
        return LM(peft.get_peft_model(lm.model, peft.LoraConfig(target_modules=["q_proj"], **settings)), lm.tokenizer)

    (lm := adapted()).model.base_model.model.lm_head.requires_grad_(True)
    with pytest.raises(PhasetraceError, match=r"lm_head.weight would train.*modules_to_save"):
        train(lm, small.objective("sft"), out=tmp_path, steps=1)
    settings = {"steps": 2, "learning_rate": 1e-2, "measures": (loss := Loss(small.answers()))}
    run = train(adapted(modules_to_save=["lm_head"]), small.objective("sft"), out=tmp_path, **settings)
    assert loss(LM.load(run.checkpoints()[-1])).rows[0]["value"] == pytest.approx(losses(run)[-1], abs=1e-5)


def test_an_overlong_prompt_gives_way_and_is_counted(tmp_path):
    task = Problems([*small.prompts(3), {"prompt": "w1 " * 70}], test_size=0)
    with pytest.warns(PhasetraceWarning, match="longer than the model's context are left out"):
        run = train(small.lm(), GRPO(task, reward=small.low_words, prompts=4, max_new_tokens=4), out=tmp_path, steps=2)
    assert [(step["prompts_too_long"], step["sequences"]) for step in run.steps()] == [(0.25, 16), (0.25, 32)]


def test_lists_of_files_named_columns_and_held_out_files(tmp_path, cli):
    for name, rows in (("a", small.answers()[:6]), ("b", small.answers()[4:])):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert len(Examples([str(tmp_path / "a.jsonl"), str(tmp_path / "b.jsonl")])) == 14
    data = '[data]\nsource = ["a.jsonl", "b.jsonl"]\nheld_out = "a.jsonl"'
    (tmp_path / "c.toml").write_text(f'steps = 1\n{data}\n[objective]\nname = "sft"')
    arguments = ["train", tmp_path / "c.toml", "--from", tiny.save(tmp_path / "model"), "--out", tmp_path / "run"]
    assert "There is no file or folder c.jsonl" in cli(*arguments, '--set=data.source=["c.jsonl"]').err
    assert "8 rows of " in cli(*arguments).err
    row = {"prompt": "Q", "gold": "G", "chosen": "C", "rejected": "R"}
    assert Examples([row], columns={"completion": "gold"}).texts() == ["QG"]
    with pytest.raises(PhasetraceError, match="Did you mean completion"):
        Examples([row], columns={"completions": "gold"})


def test_gpt2s_own_names_override_its_shape(tmp_path):
    run = train(Scratch(config={"n_layer": 1, "n_embd": 8}), NTP(Parity(4).demonstrations()), out=tmp_path, steps=1)
    config = transformers.AutoConfig.from_pretrained(run.checkpoints()[0].source)
    assert (config.n_layer, config.n_embd) == (1, 8)


def test_a_parent_that_was_trained_anew_is_not_taken_for_the_old_one(tmp_path):
    parent = partial(train, Scratch(width=16), NTP(Parity(6).demonstrations()), out=tmp_path / "parent")
    branch = train(parent(steps=8), NTP(Parity(6).demonstrations()), out=tmp_path / "branch", steps=1)
    shutil.rmtree(tmp_path / "parent")
    parent(steps=3)
    assert "is gone or replaced" in write_report(branch).read_text()


def test_a_run_whose_weights_were_deleted_is_still_guarded(tmp_path):
    steps = train(small.lm(), small.objective("sft"), out=tmp_path, steps=2).steps()
    for folder in ("resume", "checkpoints"):
        shutil.rmtree(tmp_path / folder)
    with pytest.raises(PhasetraceError, match="other settings"):
        train(small.lm(), small.objective("dpo"), out=tmp_path, steps=2)
    assert train(small.lm(), small.objective("sft"), out=tmp_path, steps=2).steps() == steps


def test_a_training_keeps_its_precision_on_another_device(tmp_path, monkeypatch):
    go = partial(train, objective=small.objective("sft"), out=tmp_path, schedule="constant")
    with monkeypatch.context() as patched:
        patched.setattr("phasetrace.training.train.default_precision", lambda _: "bfloat16")
        go(small.lm(), steps=1)
    go(small.lm(), steps=2)
    assert json.loads((tmp_path / "run.json").read_text())["training"]["settings"]["precision"] == "bfloat16"


def test_loading_options_apply_or_are_refused(tmp_path):
    base, go = (
        tiny.save(tmp_path / "model"),
        partial(train, objective=small.objective("sft"), steps=1, dtype="bfloat16"),
    )
    for model, words in ((base, "set precision"), (Scratch(), "from scratch"), (small.lm(), "already loaded")):
        with pytest.raises(PhasetraceError, match=words):
            go(model, out=tmp_path / "refused")
    go(go(base, out=tmp_path / "a", lora=True), out=tmp_path / "b", measures=Loss(small.answers()))
    assert json.loads((tmp_path / "b" / "run.json").read_text())["series"][0]["settings"]["dtype"] == "bfloat16"


@pytest.mark.parametrize("spacing", [0.1, 0, [-1], None])
def test_steps_to_measure_at_are_whole_numbers(spacing):
    with pytest.raises(PhasetraceError, match="is a number of steps"):
        scheduled_steps(spacing, 10, "every")
