"""GRPO, SFT and DPO beside TRL's trainers: the same model, rows, samples and settings, on the CPU in float32.

Each side runs in a process of its own, in the order ours, TRL's, TRL's, ours. A step's time leaves out the first step
and all saving; peak memory is that of the whole process.
"""

import argparse
import json
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
import zlib
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import phasetrace

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import beside_trl

SMOL = "HuggingFaceTB/SmolLM2-135M"
STEPS = {"grpo-parity": 61, "grpo-gsm8k": 4, "sft": 5, "dpo": 4}
# Prompts a step, samples a prompt, and new tokens.
GROUPS = {"grpo-parity": (16, 4, 52), "grpo-gsm8k": (2, 8, 64)}
BATCH_SIZES = {"sft": 8, "dpo": 4}
MAX_TOKENS = 256
# So small that neither policy moves, and both sides go on drawing the same samples.
RATE = 1e-9
SAMPLED = []


def right_parity(completions, answer, **_):
    SAMPLED.extend(completions)
    return [float(text.split()[-1:] == [wanted]) for text, wanted in zip(completions, answer, strict=True)]


def always_varying(completions, **_):
    """Differs within every group, so that no row can be skipped."""
    SAMPLED.extend(completions)
    return [index + zlib.crc32(text.encode()) / 2**32 for index, text in enumerate(completions)]


def rows_of(case, arguments):
    if case == "grpo-parity":
        problems = phasetrace.Parity(50).training_problems(0, 16 * STEPS[case])
        return [{"prompt": problem.prompt, "answer": problem.answer} for problem in problems]
    if case == "grpo-gsm8k":
        lines = Path(arguments.gsm8k).read_text().splitlines()[:64]
        return [{"prompt": f"Question: {json.loads(line)['question']}\nAnswer:"} for line in lines]
    pairs = phasetrace.Examples(arguments.hh_rlhf, limit=200).rows
    # Short enough that neither side drops a row.
    pairs = [pair for pair in pairs if len(pair.prompt) < 700]
    if case == "sft":
        return [{"prompt": pair.prompt, "completion": pair.completion} for pair in pairs]
    return [{"prompt": pair.prompt, "chosen": pair.completion, "rejected": pair.rejected} for pair in pairs]


def ours(case, model, rows, out):
    from phasetrace.training.loop import Loop

    if case in GROUPS:
        prompts, size, limit = GROUPS[case]
        reward = right_parity if case == "grpo-parity" else always_varying
        task = phasetrace.Problems(rows, test_size=0)
        # Without a KL term, TRL does not measure the KL either.
        objective = phasetrace.GRPO(
            task, reward=reward, prompts=prompts, group_size=size, max_new_tokens=limit, track_kl=False
        )
    else:
        kind = phasetrace.SFT if case == "sft" else phasetrace.DPO
        objective = kind(rows, batch_size=BATCH_SIZES[case], max_tokens=MAX_TOKENS)
    seconds, step = [], Loop._step

    def timed(loop):
        start = time.perf_counter()
        step(loop)
        seconds.append(time.perf_counter() - start)

    Loop._step = timed
    settings = {"steps": STEPS[case], "learning_rate": RATE, "save_at": [], "measure_at": [], "device": "cpu"}
    steps = phasetrace.train(model, objective, out=out, **settings).steps()
    return seconds, [step["length"] for step in steps if "length" in step]


def trl_side(case, model, rows, out):
    import torch
    import transformers
    import trl

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())

    count = STEPS[case] * (GROUPS[case][0] if case in GROUPS else BATCH_SIZES[case])
    built = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    shared = {"output_dir": out, "max_steps": STEPS[case], "learning_rate": RATE, "save_strategy": "no"}
    shared |= beside_trl.PLAIN
    if case in GROUPS:
        prompts, size, limit = GROUPS[case]
        beside_trl.use_our_random_numbers(built, prompts, size)
        sampling = {"num_generations": size, "max_completion_length": limit, "shuffle_dataset": False}
        config = trl.GRPOConfig(per_device_train_batch_size=prompts * size, **sampling, **shared)
        kind, extra = trl.GRPOTrainer, {"reward_funcs": right_parity if case == "grpo-parity" else always_varying}
    else:
        kind, settings = (trl.SFTTrainer, trl.SFTConfig) if case == "sft" else (trl.DPOTrainer, trl.DPOConfig)
        shared |= {"max_length": MAX_TOKENS, "train_sampling_strategy": "sequential"}
        config, extra = settings(per_device_train_batch_size=BATCH_SIZES[case], **shared), {}
    trainer = kind(
        model=built,
        args=config,
        train_dataset=beside_trl.in_our_order(rows, count, sampled=case in GROUPS),
        callbacks=[Clock()],
        **extra,
    )
    ends = [time.perf_counter()]
    trainer.train()
    return [end - start for start, end in pairwise(ends)], []


def one_side(arguments):
    case, side = arguments.side
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as out:
        # Inside its run, the checkpoint would start a branch, which has other random numbers and its parent's measures.
        model = shutil.copytree(arguments.parity, f"{out}/start") if case == "grpo-parity" else SMOL
        run = ours if side == "ours" else trl_side
        seconds, lengths = run(case, model, rows_of(case, arguments), f"{out}/run")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(
        "\n"
        + json.dumps(
            {
                "seconds": fmean(seconds[1:]),
                "peak": peak,
                "texts": SAMPLED,
                "length": fmean(lengths) if lengths else None,
            }
        )
    )


def compare(case):
    found = {"ours": [], "TRL": []}
    for side in ("ours", "TRL", "TRL", "ours"):
        done = subprocess.run([sys.executable, *sys.argv, "--side", case, side], capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        found[side].append(json.loads(done.stdout.splitlines()[-1]))
    print(case)
    for side, runs in found.items():
        length = f", mean completion {runs[0]['length']:.1f} tokens" if runs[0]["length"] else ""
        times = " and ".join(f"{run['seconds']:.3f}" for run in runs)
        print(f"  {side}: {times} s a step, peak {max(run['peak'] for run in runs):,.0f} MiB{length}")
    if texts := found["ours"][0]["texts"]:
        same = fmean(text == other for text, other in zip(texts, found["TRL"][0]["texts"], strict=True))
        print(f"  {same:.1%} of the {len(texts):,} samples are the same on both sides")
    speed = fmean(run["seconds"] for run in found["TRL"]) / fmean(run["seconds"] for run in found["ours"])
    memory = max(run["peak"] for run in found["ours"]) / max(run["peak"] for run in found["TRL"])
    print(f"  phasetrace is {speed:.2f} times as fast, with {memory:.2f} times the memory", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parity", help="the last checkpoint that examples/parity-pretrain.toml saves")
    parser.add_argument("gsm8k", help="GSM8K's training problems, as JSON Lines")
    parser.add_argument("hh_rlhf", help="pairs from hh-rlhf")
    parser.add_argument("--cases", nargs="+", choices=list(STEPS), default=list(STEPS))
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        one_side(arguments)
    else:
        for case in arguments.cases:
            compare(case)
