"""The dry run's estimates of memory and disk, beside what real runs take.

    python benchmarks/memory.py SCRATCH

SCRATCH needs 26 GB, for a model of Pythia-12B's shape with random weights. Linux only. Memory is the process's own,
without the pages of files.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

PYTHIA = "EleutherAI/pythia-70m"
WORDS = ["the", "of", "and", "to", "in", "is", "was", "for", "on", "that", "with", "as", "by", "at", "from", "it"]


def write_wide_model(folder, layers):
    """Every block has the same random weights, in a file of its own, so that writing takes little memory."""
    import torch
    import transformers
    from safetensors.torch import save_file

    shape = {"hidden_size": 5120, "intermediate_size": 20480, "num_attention_heads": 40, "vocab_size": 50688}
    config = transformers.AutoConfig.from_pretrained(PYTHIA, **shape, num_hidden_layers=1)
    with torch.device("meta"):
        shapes = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    noise = (0.01 * torch.randn(2**22 + 1, generator=torch.Generator().manual_seed(0))).bfloat16()
    weights = {
        name: noise.repeat(shape.numel() // len(noise) + 1)[: shape.numel()].view(shape.shape) + ("norm.weight" in name)
        for name, shape in shapes.items()
    }
    block = {name: weights.pop(name) for name in list(weights) if ".layers.0." in name}
    config.num_hidden_layers = layers
    config.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(PYTHIA).save_pretrained(folder)
    for layer in range(layers + 1):
        shard = (
            {name.replace(".0.", f".{layer}."): tensor for name, tensor in block.items()} if layer < layers else weights
        )
        save_file(shard, folder / f"model-{layer + 1:05}-of-{layers + 1:05}.safetensors", {"format": "pt"})


def write_probe(path, count, words):
    rng = random.Random(0)
    texts = set()
    while len(texts) < count:
        texts.add(" ".join([*rng.choices(WORDS, k=words - 1), str(rng.randrange(300))]))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in sorted(texts)))
    return path


def on_disk(process, home):
    """Downloads, and the nameless files that features wait in."""
    named = [path for path in home.glob("phasetrace/phasetrace-download-*/**/*") if not path.is_symlink()]
    held = [
        descriptor
        for descriptor in Path(f"/proc/{process.pid}/fd").iterdir()
        if str(descriptor.readlink()).startswith(f"{home}/phasetrace/#")
    ]
    # By inode, since NumPy reads a file through a second descriptor.
    return sum({(found := path.stat()).st_ino: found.st_size for path in [*named, *held] if path.is_file()}.values())


def compare(name, scratch, *arguments):
    with tempfile.TemporaryDirectory(dir=scratch) as temporary:
        home = Path(temporary) / "home"
        command = [sys.executable, "-m", "phasetrace", "trace", *map(str, arguments), "--out", f"{temporary}/run"]
        how = {"env": os.environ | {"HF_HOME": str(home)}}
        (plan,) = json.loads(subprocess.check_output([*command, "--dry-run", "--json"], **how))
        started, process = time.monotonic(), psutil.Popen(command, stdout=subprocess.DEVNULL, **how)
        memory = disk = 0
        while process.poll() is None:
            with suppress(psutil.Error, OSError):
                memory = max(memory, (held := process.memory_info()).rss - held.shared)
                disk = max(disk, on_disk(process, home))
            time.sleep(0.02)
        assert process.returncode == 0, (process.returncode, command)
    sizes = (plan["memory_bytes"], memory, plan["download_bytes"] + plan["scratch_bytes"], disk)
    cells = [name, *(f"{size / 1e6:,.0f} MB" for size in sizes), f"{time.monotonic() - started:.0f} s"]
    print("|", " | ".join(cells), "|", flush=True)


def main(scratch):
    (scratch := Path(scratch).resolve()).mkdir(parents=True, exist_ok=True)
    for layers in (1, 36):
        if not (scratch / f"wide-{layers}").exists():
            write_wide_model(scratch / f"wide-{layers}", layers)
    many, long, few = (
        ["--texts", write_probe(scratch / f"probe-{count}.jsonl", count, words)]
        for count, words in ((15_000, 4), (40, 512), (128, 8))
    )
    print("| Run | Memory: estimate | real | Disk: estimate | real | Time |")
    compare("pythia-70m, 40 texts of 512 tokens", scratch, PYTHIA, *long)
    compare("pythia-70m, 15,000 short texts, all layers", scratch, PYTHIA, *many, "--layers", "all")
    compare("The same in 1 GB", scratch, PYTHIA, *many, "--layers", "all", "--memory", "1GB")
    compare("One block of width 5,120, 15,000 texts, layer 0", scratch, scratch / "wide-1", *many, "--layers", "0")
    compare(
        "12B, 128 short texts, all layers, in 8 GB",
        scratch,
        scratch / "wide-36",
        *few,
        "--layers",
        "all",
        "--memory",
        "8GB",
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
