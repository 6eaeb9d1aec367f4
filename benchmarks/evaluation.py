"""Multiple choice beside lm-eval, many samples beside `generate`, and the grader's slowest answers. CPU, float32."""

import argparse
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch

from phasetrace import LM, Accuracy, answers_match, load_task
from phasetrace.data.records import files_of, records_in

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

QUESTIONS, PROMPTS, SAMPLES, NEW_TOKENS = 150, 2, 64, 128
COSTLY = ["5^{5^{5^{5^5}}}", "(10^9)!", "1e999999999", "7" * 5000, "{" * 10_000, "9^{9^9}", "9999!!", "(x+y+1)^{9999}"]
COSTLY += [
    r"\binom{999999999}{99999999}",
    r"\sum_{k=1}^{999999999}k^k",
    "(" * 19 + "x" + "+1)^9" * 19,
    "1+" * 490 + "x",
]


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def choices(data):
    from support.lm_eval_reference import sciq_logprobs

    lm = LM.load("EleutherAI/pythia-70m", device="cpu")
    rows = [record.value for record in records_in(files_of(str(data / "sciq"), "testing"), [])][:QUESTIONS]
    sciq_logprobs(lm, rows[:2], 1)
    result, seconds = timed(lambda: Accuracy(load_task("sciq", rows))(lm))
    ours = np.array([sample["logprobs"] for sample in result.samples])
    print(f"SciQ, {QUESTIONS} questions, pythia-70m: {seconds:.1f} s")
    for size in (1, 8):
        theirs, taken = timed(lambda size=size: sciq_logprobs(lm, rows, size))
        agree = (ours.argmax(axis=1) == theirs.argmax(axis=1)).mean()
        print(f"  lm-eval in batches of {size}: {taken:.1f} s; phasetrace is {taken / seconds:.2f} times as fast")
        print(f"    largest difference {abs(ours - theirs).max():.1e}; the same choice in {agree:.1%}", flush=True)


def samples(data):
    lm = LM.load("HuggingFaceTB/SmolLM2-135M", device="cpu")
    prompts = [
        problem.prompt for problem in load_task("gsm8k", data / "gsm8k" / "test.jsonl", limit=PROMPTS).test_problems
    ]
    settings = {
        "do_sample": True,
        "top_k": 0,
        "num_return_sequences": SAMPLES,
        "pad_token_id": lm.tokenizer.eos_token_id,
    }

    def generate(prompt, limit=NEW_TOKENS):
        inputs = lm.tokenizer(prompt, return_tensors="pt")
        new = lm.model.generate(**inputs, max_new_tokens=limit, **settings)[:, inputs["input_ids"].shape[1] :]
        return int((new != lm.tokenizer.eos_token_id).sum())

    torch.manual_seed(0)
    generate("Warm up", 2)
    groups, ours = timed(lambda: lm.sample(prompts, SAMPLES, max_new_tokens=NEW_TOKENS))
    their_tokens, theirs = timed(lambda: sum(map(generate, prompts)))
    our_tokens = sum(text.length for group in groups for text in group)
    print(f"{SAMPLES} samples of up to {NEW_TOKENS} tokens for each of {PROMPTS} GSM8K prompts, SmolLM2-135M")
    print(f"  phasetrace: {ours:.1f} s for {our_tokens:,} tokens; generate: {theirs:.1f} s for {their_tokens:,}")
    print(
        f"  phasetrace is {theirs / ours:.2f} times as fast, "
        f"and {theirs / their_tokens * our_tokens / ours:.2f} a token",
        flush=True,
    )


def grader(data):
    print(f"Starting the grader's process: {timed(lambda: answers_match('2^3', 8))[1]:.2f} s")
    slowest = max(
        (timed(lambda text=text: answers_match(f"\\boxed{{{text}}}", "x+2"))[1], text[:30]) for text in COSTLY
    )
    print("The slowest of {} costly answers: {:.2f} s, for {}".format(len(COSTLY), *slowest))
    for name in ("gsm8k/test.jsonl", "amc23", "math500", "math"):
        problems = load_task("math-answer", data / name).test_problems
        self_matches = [
            timed(lambda problem=problem: answers_match(problem.long or problem.short, problem.answer))
            for problem in problems
        ]
        pairs = list(zip(problems, random.Random(0).sample(problems, len(problems)), strict=True))
        mixed = [timed(lambda a=a, b=b: answers_match(a.long or a.short, b.answer)) for a, b in pairs]
        matched = [(a.answer, b.answer) for (a, b), (same, _) in zip(pairs, mixed, strict=True) if same]
        print(
            f"{name}: {sum(same for same, _ in self_matches):,} of {len(self_matches):,} solutions match; "
            f"slowest {max(t for _, t in self_matches + mixed):.2f} s"
        )
        print(
            f"  shuffled, {len(matched)} match; spelled differently: {[pair for pair in matched if pair[0] != pair[1]]}"
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (choices, samples, grader)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data sets")
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments.data)
