"""What the manual's examples take a reader to have, and small stand-ins for the models and data that they name."""

import csv
import json
import shlex
import shutil
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import transformers

import phasetrace

from support import plain, tiny
from support.runs import features, pretraining, simulated_run
from support.servers import ANSWERS_W7

ROOT = Path(__file__).parents[2]
MODEL = "out/my-training/checkpoint-{}"
# Each text on the left is replaced by the one on the right.
STAND_INS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": MODEL.format(500),
    "HuggingFaceTB/SmolLM2-135M": MODEL.format(50),
    "org/base": MODEL.format(0),
    "org/sft": MODEL.format(50),
    "org/judge": "judge",
    "org/chat": MODEL.format(0),
    "pythia-1b": "out/my-training",
    "pythia-12b --checkpoints 40": "out/my-training --checkpoints 40 --texts held-out.jsonl",
    "pythia-12b": "out/my-training",
    "--task gsm8k": "--task gsm8k --data sums.jsonl --max-new-tokens 3",
    "--task sciq": "--task sciq --data sciq.jsonl",
    "--task short-answer": "--task short-answer --limit 4",
    "--texts builtin": "--texts held-out.jsonl",
    "--samples 64": "--samples 2",
    "'vllm serve {model} --port {port}'": shlex.quote(
        f"{shlex.quote(sys.executable)} server.py notes {{model}} {{port}}"
    ),
    "--follow": "--follow --stop-after 4",
    "reproduce linear-parity": "reproduce post-training",
    "Who wrote Emma?": "w1 w2",
    "examples/own_loop.py": "examples/own_loop.py --steps 4 --every 2",
    'load_task("sciq"': 'load_task("sciq", "sciq.jsonl"',
}


def with_stand_ins(example):
    for named, small in STAND_INS.items():
        example = example.replace(named, small)
    return example


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_readers_files(folder):
    shutil.copytree(ROOT / "examples", folder / "examples")
    _write_data(folder)
    tiny.save_series(folder / "out" / "my-training", [0, 50, 500])
    save_judge(folder / "judge")
    (folder / "server.py").write_text(ANSWERS_W7)
    (folder / "model.py").write_text("from support.plain import load\n")
    (folder / "features").mkdir()
    for step in (0, 50):
        np.save(folder / "features" / f"step_{step}.npy", features(1 + step / 100))
        torch.save(plain.model(seed=step).state_dict(), folder / "out" / f"ckpt_{step}.pt")
    np.random.default_rng(0).integers(0, int(plain.IDS.max()), 20_000).astype(np.uint16).tofile(folder / "val.bin")
    for index, name in enumerate(["wide-seed0", "wide-seed1", "deep-seed0", "deep-seed1"]):
        simulated_run(folder / "runs" / name, pretraining([1 + index / 9, 2 + index / 9], repo=f"lab/{name}"))
    task = phasetrace.Parity(test_size=16)
    measures = [phasetrace.Geometry(task.probe()), phasetrace.Loss(task.demonstrations(0.25))]
    objective, scratch = phasetrace.NTP(task.demonstrations(0.25), batch_size=2), phasetrace.Scratch(width=16, layers=1)
    phasetrace.train(scratch, objective, measures=measures, steps=1, out=folder / "runs" / "other")
    shutil.copytree(folder / "runs/other/checkpoints/step-1", folder / "saved/checkpoints/step-900")
    phasetrace.build_index(folder / "corpus", folder / MODEL.format(500), folder / "indexes" / "mine")


def save_judge(folder):
    """A reward model, which needs no words for its verdict."""
    config = tiny.model().config
    config.num_labels, config.pad_token_id = 1, 0
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)


def _write_data(folder):
    # Reciting takes texts of 64 tokens, and held-out ones that the corpus lacks.
    for seed, name in enumerate(("held-out.jsonl", "corpus/texts.jsonl")):
        write_rows(folder / name, [{"text": text} for text in tiny.texts(40, seed + 3, longest=120)])
    pairs = list(zip(tiny.texts(seed=2), tiny.texts(seed=1), strict=True))
    write_rows(folder / "qa.jsonl", [{"question": text, "answer": other[:7]} for text, other in pairs])
    write_rows(folder / "sums.jsonl", [{"question": text, "answer": "w1 #### 4"} for text, _ in pairs[:4]])
    wrong = {f"distractor{number}": f"w{number}" for number in (1, 2, 3)}
    write_rows(
        folder / "sciq.jsonl",
        [{"question": text, "correct_answer": "w9", "support": "", **wrong} for text, _ in pairs[:4]],
    )
    write_rows(
        folder / "rows.jsonl",
        [{"prompt": text, "completion": f" {other}"} for text, other in pairwise(tiny.texts(300))],
    )
    write_rows(folder / "completions.jsonl", [{"completion": "So 4.", "answer": "4"}])
    for name, answer in (("ours", "w1"), ("theirs", "w2")):
        (folder / f"{name}.json").write_text(json.dumps([{"instruction": "w5 w6", "output": answer}]))
    for step in (0, 50):
        rows = [{"input": str(n // 4), "output": "4", "gts": "4", "score": n % 2, "step": step} for n in range(8)]
        write_rows(folder / "rollouts" / f"{step}.jsonl", rows)
    for name, rows in {
        "grpo.csv": [["step", "reward", "entropy"], *([step, step / 9, 1] for step in range(9))],
        "evals.csv": [["step", "sciq"], [0, 0.2], [2, 0.3], [4, 0.2], [6, 0.4], [50, 0.3], [500, 0.5]],
        "curve.csv": [["step", "rankme"], *enumerate([30, 12, 5, 14, 40, 60, 45, 30])],
    }.items():
        with (folder / name).open("w", newline="") as stream:
            csv.writer(stream).writerows(rows)
