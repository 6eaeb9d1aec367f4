"""How long each stated limit takes to refuse, under a cap of 2 GB, beside the time to decompress a gigabyte."""

import gzip
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.oversized import CASES, refusal

if __name__ == "__main__":
    member, started = gzip.compress(b"{}," * (10**7 // 3)), time.perf_counter()
    for _ in range(100):
        gzip.decompress(member)
    gigabyte = time.perf_counter() - started
    print(f"Decompressing a gigabyte takes {gigabyte:.1f} s.")
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            done, seconds = refusal(name, Path(folder))
            message = done.stderr.strip().splitlines()[-1].replace(f"{folder}/", "")
        print(f"{name}: {seconds:.1f} s, {seconds / gigabyte:.1f} times that. {message[:110]}", flush=True)
