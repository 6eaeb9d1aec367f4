"""How far TF32 and half precision move RankMe and alpha, beside their intervals.

Without a GPU, the tests' simulated device rounds the factors of every product to TF32, those of attention too.
"""

import argparse
import sys
from pathlib import Path

import torch

from phasetrace import LM, PhasetraceError, spectrum_rows
from phasetrace.data.probes.probe_texts import read_probe

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", help="web text, such as the first 1,000 documents of C4")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--limit", type=int, default=1000)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--dtypes", default="float32,tf32,bfloat16,float16")
    arguments = parser.parse_args()
    is_simulated = not torch.cuda.is_available()
    if is_simulated:
        sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
        from support import simulated_cuda

        simulated_cuda.install()
    texts = read_probe(arguments.texts, limit=arguments.limit).texts
    for model in arguments.models:
        for dtype in arguments.dtypes.split(","):
            where = {"device": "cuda" if dtype == "tf32" else "cpu", "batch_tokens": 2048} if is_simulated else {}
            try:
                rows = spectrum_rows(LM.load(model, dtype=dtype, **where).features(texts, arguments.max_tokens))
                found = [
                    f"{row['metric']} {row['value']:.5g} ({row['low']:.4g} to {row['high']:.4g})" for row in rows[:2]
                ]
                print(f"{model} {dtype}: {', '.join(found)}", flush=True)
            except PhasetraceError as error:
                print(f"{model} {dtype}: {error}", flush=True)
