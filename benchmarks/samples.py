"""The memory that `evaluate`, `report` and `grade` take for 50,000 samples and for ten times as many.

The model is tiny, so that it hides nothing. Memory is each command's largest resident size. Linux only.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from phasetrace.console import byte_size

PROBLEMS, TESTS = 500, Path(__file__).parents[1] / "tests"
_WRITING = "import sys; from pathlib import Path; from support import tiny; tiny.save(Path(sys.argv[1]))"


def peak(folder, *arguments):
    """In bytes, and the seconds taken."""
    started, command = time.perf_counter(), [sys.executable, "-m", "phasetrace", *map(str, arguments)]
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return usage.ru_maxrss * 1024, time.perf_counter() - started


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder, found = Path(scratch), {}
        # In a process of its own, since a child's size starts from its parent's.
        subprocess.run([sys.executable, "-c", _WRITING, folder / "model"], cwd=TESTS, check=True, capture_output=True)
        questions = (
            " ".join(f"w{(number * place + number // 90) % 90}" for place in range(40)) for number in range(PROBLEMS)
        )
        (folder / "q.jsonl").write_text(
            "\n".join(json.dumps({"question": question, "answer": "w1"}) for question in questions)
        )
        for count in (50_000, 500_000):
            run, task = f"run-{count}", ["--task", "short-answer"]
            sampling = ["--data", "q.jsonl", "--samples", count // PROBLEMS, "--max-new-tokens", 8]
            found["evaluate", count] = peak(folder, "evaluate", "model", *task, *sampling, "--out", run)
            found["report", count] = peak(folder, "report", run)
            found["grade", count] = peak(folder, "grade", f"{run}/samples", *task, "--out", "verdicts.csv")
    for name in ("evaluate", "report", "grade"):
        (few, _), (many, seconds) = found[name, 50_000], found[name, 500_000]
        print(f"{name}: {byte_size(few)}, then {byte_size(many)} in {seconds:.0f} s: {many / few:.2f} times as much")
