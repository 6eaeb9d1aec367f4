"""The share of a loop's time that a Monitor with no `every` takes, by the loop's own clock and by the monitor's.

python benchmarks/monitor.py [--steps 6000]
"""

import argparse
import runpy
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.nn import functional

from phasetrace import Geometry, Monitor

example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "own_loop.py"))


def main(steps, is_length_given):
    context, model, training = example["CONTEXT"], example["GPT"](), 0.0
    data = torch.tensor(list("\n".join(topics.values()).encode()))
    probe, optimizer = (
        Geometry(data[-256 * context :].view(-1, context)),
        torch.optim.AdamW(model.parameters(), lr=3e-3),
    )
    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        with Monitor(model, probe, out=out, steps=steps if is_length_given else None) as monitor:
            for step in range(1, steps + 1):
                began = time.perf_counter()
                batch = data[torch.randint(len(data) - 300 * context, (32, 1)) + torch.arange(context + 1)]
                loss = functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                training += time.perf_counter() - began
                monitor.step(step, loss=loss)
        whole = time.perf_counter() - started
        measured = sorted({row["step"] for row in monitor.run.rows()})
    print(f"| {is_length_given} | {whole:.0f} s | {1 - training / whole:.2%} | {monitor.share:.2%} | {measured} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6000)
    print("| With steps= | Time | Share | Share by the monitor | Steps measured |")
    for is_given in (False, True):
        main(parser.parse_args().steps, is_given)
