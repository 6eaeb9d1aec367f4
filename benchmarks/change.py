"""`trace --against first` beside `trace` alone, in time and memory, on SmolLM2-135M and its Instruct model.

    python benchmarks/change.py C4 SCRATCH

Both runs stay in SCRATCH, and the second is the manual's worked example.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from huggingface_hub import snapshot_download

MODELS = {"base": "HuggingFaceTB/SmolLM2-135M", "instruct": "HuggingFaceTB/SmolLM2-135M-Instruct"}


def measured(*arguments):
    """Seconds from start to exit, and the peak memory in MB."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "phasetrace", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - started, usage.ru_maxrss / 1000


def main(texts, scratch):
    for name in MODELS.values():
        snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    command = ["trace", *map("=".join, MODELS.items()), "--texts", texts, "--limit", "1000", "--max-tokens", "128"]
    command += ["--layers", "all", "--device", "cpu"]
    folders = [Path(scratch) / name for name in ("alone", "against")]
    assert not any(map(Path.exists, folders)), "A run that is there already would not be measured again."
    alone = measured(*command, "--out", folders[0])
    against = measured(*command, "--against", "first", "--out", folders[1])
    for unit, first, second in zip(("s", "MB"), alone, against, strict=True):
        print(f"Alone: {first:,.0f} {unit}. With --against first: {second:,.0f} {unit}. Ratio: {second / first:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
