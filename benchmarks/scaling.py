"""Time as the texts grow tenfold, and peak memory as the checkpoints do, for pythia-70m on the CPU."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from phasetrace import LM, Geometry
from phasetrace.data.probes.probe_texts import read_probe

MODEL = "EleutherAI/pythia-70m"


def time_by_texts(lm, texts):
    """The measure alone: start-up and loading, which do not grow, would flatter the ratio."""

    def seconds(chosen):
        start = time.perf_counter()
        Geometry(chosen, max_tokens=64)(lm)
        return time.perf_counter() - start

    tenth = len(texts) // 10
    tenths = [seconds(texts[part * tenth : (part + 1) * tenth]) for part in range(5)]
    whole = seconds(texts)
    tenths += [seconds(texts[part * tenth : (part + 1) * tenth]) for part in range(5, 10)]
    mean = sum(tenths) / 10
    print(f"{tenth} texts: {mean:.1f} s; {len(texts):,} texts: {whole:.1f} s; ratio {whole / mean:.2f}", flush=True)


def memory_by_checkpoints(lm, source, folder):
    lm.tokenizer.save_pretrained(folder)
    lm.model.half()
    for step in range(30):
        with torch.no_grad():
            lm.model.gpt_neox.final_layer_norm.weight[step] *= 2
        lm.model.save_pretrained(folder / f"step{step}")
    peaks = []
    for count in (3, 30):
        options = ["--texts", source, "--limit", "100", "--max-tokens", "64", "--device", "cpu"]
        command = ["trace", folder, "--checkpoints", str(count), *options, "--out", folder / f"run-{count}"]
        # Through a small parent, since a child's peak starts from the size of the process that forked it.
        launcher = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=2); "
        launcher += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
        arguments = [sys.executable, "-c", launcher, sys.executable, "-m", "phasetrace", *command]
        peaks.append(int(subprocess.check_output(arguments, stderr=subprocess.DEVNULL)) / 1024)
    print(f"3 checkpoints: {peaks[0]:,.0f} MiB; 30 checkpoints: {peaks[1]:,.0f} MiB; ratio {peaks[1] / peaks[0]:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", help="web text, such as the first 1,000 documents of C4")
    source = parser.parse_args().texts
    lm = LM.load(MODEL, device="cpu")
    time_by_texts(lm, read_probe(source, limit=1000).texts)
    with tempfile.TemporaryDirectory() as scratch:
        memory_by_checkpoints(lm, source, Path(scratch))
