"""Our tasks in TRL and verl, and their checkpoints in our sweeps."""

import pickle

import datasets
import pytest
import transformers
import trl

from phasetrace import (
    LM,
    NTP,
    Accuracy,
    ForTRL,
    ForVerl,
    Geometry,
    MeasureCallback,
    Parity,
    PhasetraceError,
    Problems,
    Scratch,
    load_task,
    trace,
    train,
)

from support import beside_trl, tiny

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")

QUESTIONS = [{"question": f"What is {index} + {index}?", "answer": f"Add.\n#### {2 * index}"} for index in range(1, 12)]


def accuracies(run, variant="sampled"):
    found = [row for row in run.rows() if (row["measure"], row["variant"]) == ("accuracy", variant)]
    return {row["step"]: row["value"] for row in found if row["metric"] == "accuracy"}


@pytest.mark.slow
def test_trls_grpo_solves_parity_with_the_callback_and_its_checkpoints_are_a_series(cli, tmp_path):
    task = Parity(8, test_size=64)
    pretraining = NTP(task.demonstrations(p_long=0.25))
    parent = train(Scratch("gpt2", init_std=0.1), pretraining, steps=400, warmup_steps=50, out=tmp_path / "pretrain")
    start = parent.checkpoints()[-1].source
    given, measures = ForTRL(task, transformers.AutoTokenizer.from_pretrained(start)), [Accuracy(task, samples=4)]
    settings = {"max_steps": 50, "save_steps": 25, "learning_rate": 3e-4, "per_device_train_batch_size": 64}
    config = trl.GRPOConfig(
        tmp_path / "out", num_generations=8, max_completion_length=10, **settings, **beside_trl.PLAIN
    )
    callback = MeasureCallback([*measures, Geometry(task.probe())], every=25, out=tmp_path / "run", stage="grpo")
    parts = {"train_dataset": given.train, "reward_funcs": given.reward_function, "processing_class": given.tokenizer}
    trl.GRPOTrainer(start, args=config, callbacks=[callback], **parts).train()
    greedy = accuracies(callback.run, "greedy")
    assert greedy[0] < 0.7 and greedy[50] > 0.9
    swept = accuracies(trace(tmp_path / "out", measures, tmp_path / "sweep"))
    assert swept == {step: accuracies(callback.run)[step] for step in (25, 50)}
    assert cli("report", tmp_path / "run", "--charts", tmp_path / "charts").status == 0
    assert {"training", "formats", "trajectory"} <= {chart.stem for chart in (tmp_path / "charts").iterdir()}


def test_trls_reward_is_our_loops_also_for_answers_that_are_cut_or_run_on():
    task = load_task(
        "short-answer", [{"question": "w0", "answer": "w0"}], train=[{"question": "w1", "answer": "w2"}], stop=["w9"]
    )
    given = ForTRL(task, tokenizer := tiny.tokenizer())
    texts = {"w2 <eos>": 1, "w3 <eos>": 0, "w2 w9 w3 w3": 1, "<eos>": 0, "": 0}
    rewards = given.reward_function([tokenizer(text)["input_ids"] for text in texts], [given.train[0]["problem"]] * 5)
    assert rewards == list(texts.values()) and (len(given.train), len(given.test)) == (1, 1)
    assert pickle.loads(pickle.dumps(given.reward_function))([[5, 0]], [given.test[0]["problem"]]) == [0]


def test_trl_is_given_prompts_that_it_reads_as_we_do():
    task = Problems([{"prompt": f"<bos> w{index} ", "answer": "w1"} for index in range(3)], test_size=1)
    marking = tiny.tokenizer("<bos> $A")
    assert [marking(prompt)["input_ids"].count(1) for prompt in ForTRL(task, marking).train["prompt"]] == [1, 1]
    with pytest.raises(PhasetraceError, match="would end each prompt"):
        len(ForTRL(task, tiny.tokenizer("$A <eos>")).train)


def test_a_parity_answer_that_was_cut_earns_nothing_and_no_test_problem_is_trained_on(tmp_path):
    task = Parity(6, test_size=16)
    lm = LM.load(train(Scratch(), NTP(task.demonstrations()), steps=1, out=tmp_path).checkpoints()[-1])
    given = ForTRL(task, lm.tokenizer, size=300)
    row, eos = given.train[0], [lm.tokenizer.eos_token_id]
    answer = lm.tokenizer(row["answer"], add_special_tokens=False)["input_ids"]
    assert given.reward_function([answer + eos, answer], [row["problem"]] * 2) == [1, 0]
    assert len(given.train) == 300 and not set(given.train["prompt"]) & set(given.test["prompt"])


@pytest.mark.parametrize("chat", [False, True])
def test_verls_rows_are_graded_by_a_task_made_anew_as_in_its_workers(tmp_path, chat):
    def made(**settings):
        return ForVerl(load_task("gsm8k", QUESTIONS[:3], train=QUESTIONS[3:], chat=chat), **settings)

    files = made().write(tmp_path)
    for file, count in zip(files, (8, 3), strict=True):
        rows = datasets.Dataset.from_parquet(str(file), cache_dir=str(tmp_path / "cache"))
        assert len(rows) == count and all(row["prompt"][-1]["role"] == "user" for row in rows)
        for row in rows:
            truth = row["reward_model"]["ground_truth"]
            held = {
                "data_source": row["data_source"],
                "ground_truth": truth,
                "extra_info": row["extra_info"] | {"num_turns": 2},
            }
            assert [made().compute_score(solution_str=f"So \\boxed{{{answer}}}", **held) for answer in (truth, 1)] == [
                1,
                0,
            ]
    row = datasets.Dataset.from_parquet(str(files[0]), cache_dir=str(tmp_path / "cache"))[0]
    with pytest.raises(PhasetraceError, match="same task, size and seed"):
        made(seed=1).compute_score("gsm8k", "2", "2", row["extra_info"])


@pytest.mark.parametrize(
    ("step", "config", "piece", "command"),
    [
        (
            "global_step_5",
            "actor/huggingface",
            "actor/model_world_size_8_rank_0.pt",
            "merge --backend fsdp --local_dir {}/actor --target_dir {}/actor/huggingface`",
        ),
        (
            "global_step_5",
            "actor/huggingface",
            "actor/dist_ckpt/metadata.json",
            "--backend megatron --local_dir {}/actor ",
        ),
        (
            "global_step_5",
            "actor/model/huggingface",
            "actor/model/dist_ckpt/x",
            "--local_dir {}/actor --target_dir {}/actor/model/huggingface`",
        ),
        ("checkpoint-5", None, "pytorch_model_fsdp_0/__0_0.distcp", "merge-weights {}/pytorch_model_fsdp_0 {}`"),
        ("checkpoint-5", "", "zero_to_fp32.py", "python {}/zero_to_fp32.py {} {}`"),
    ],
)
def test_a_checkpoint_in_pieces_says_how_to_merge_it_and_is_measured_once_merged(
    tmp_path, step, config, piece, command
):
    folder = tmp_path / "out" / step
    (folder / piece).parent.mkdir(parents=True)
    (folder / piece).touch()
    if config is not None:
        tiny.model().config.save_pretrained(folder / config)
    (reason,) = trace(tmp_path / "out", Geometry(tiny.texts()), tmp_path / "run").failures().values()
    assert command.replace("{}", str(folder)) in reason
    tiny.save(folder / (config or ""))
    run = trace(tmp_path / "out", Geometry(tiny.texts()), tmp_path / "run")
    assert not run.failures() and {row["step"] for row in run.rows()} == {5}
