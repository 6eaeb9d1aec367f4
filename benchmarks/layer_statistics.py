"""The statistics of one layer, 7,500 × 2,048 features, beside those of release 41b8624: seconds, and the same rows.

Each side runs in processes of its own, in turn. It needs the repository's history.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RELEASE, ROUNDS, ROOT = "41b8624", 3, Path(__file__).parents[1]


def timed(source, alpha):
    sys.path.insert(0, source)
    import numpy as np

    from phasetrace import spectrum_rows

    rows = np.random.default_rng(0).standard_normal((7500, 2048)) * np.arange(1, 2049) ** (-alpha / 2)
    spectrum_rows(rows[:600, :300])
    features, started = rows.astype(np.float32), time.perf_counter()
    found = spectrum_rows(features)
    print(json.dumps({"seconds": time.perf_counter() - started, "rows": found}))


def run(source, alpha):
    command = [sys.executable, __file__, str(source), str(alpha)]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        sys.exit(timed(sys.argv[1], float(sys.argv[2])))
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        for alpha in (1.5, 1.0, 0.6, 0.0):
            rounds = [[run(Path(source) / "src", alpha) for source in (old, ROOT)] for _ in range(ROUNDS)]
            before, now = (min(result["seconds"] for result in side) for side in zip(*rounds, strict=True))
            pairs = list(zip(*(side["rows"] for side in rounds[0]), strict=True))
            values = max(abs(ours["value"] / theirs["value"] - 1) for theirs, ours in pairs)
            widths = [(b["high"] - b["low"]) / (a["high"] - a["low"]) for a, b in pairs if a["low"] is not None]
            print(
                f"alpha {alpha}: {before:.2f} s, now {now:.2f} s, {before / now:.2f} times as fast. Values differ by "
                f"{values:.0e}; intervals of RankMe and alpha are {widths[0]:.4f} and {widths[1]:.4f} times as wide."
            )
