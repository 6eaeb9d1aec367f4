"""`phasetrace forecast` on a million of verl's rollouts with stored rewards, beside parsing their JSON.

python benchmarks/rollouts.py SCRATCH
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

PARSE = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"


def write(path, rollouts, problems, characters, steps):
    rng, group = np.random.default_rng(0), rollouts // problems
    sentence = "So we \\(x^2\\) carry the one,\nand go on. "
    with path.open("w") as stream:
        for problem, chance in enumerate(rng.beta(0.5, 1, problems)):
            question, step = f"What is {problem} + 1? " + sentence * 5, 1 + problem * steps // problems
            for right, size in zip(rng.random(group) < chance, rng.lognormal(0, 0.3, group), strict=True):
                output = sentence * int(size * characters / len(sentence)) + f"\\boxed{{{problem + int(right)}}}"
                row = {
                    "input": question,
                    "output": output,
                    "gts": str(problem + 1),
                    "score": float(right),
                    "step": step,
                }
                stream.write(json.dumps(row) + "\n")


def measured(*arguments):
    """Seconds from start to exit, and the peak memory in MB."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - started, usage.ru_maxrss / 1000


def main(scratch):
    Path(scratch).mkdir(parents=True, exist_ok=True)
    path = Path(scratch) / "rollouts.jsonl"
    print("| Rollouts | Problems | Characters | Steps | Parsing | Forecast | Times as long | Peak memory |")
    for case in (
        (1_000_000, 62_500, 1000, 1),
        (1_000_000, 62_500, 4000, 1),
        (1_000_000, 62_500, 200, 1),
        (1_000_000, 125_000, 1000, 500),
        (250_000, 62_500, 1000, 1),
    ):
        write(path, *case)
        parsing, (seconds, peak) = measured("-c", PARSE, path)[0], measured("-m", "phasetrace", "forecast", path)
        cells = [*(f"{count:,}" for count in case), f"{parsing:.1f} s", f"{seconds:.1f} s", f"{seconds / parsing:.2f}"]
        print("|", " | ".join(cells), f"| {peak:.0f} MB |", flush=True)
        path.unlink()


if __name__ == "__main__":
    main(sys.argv[1])
