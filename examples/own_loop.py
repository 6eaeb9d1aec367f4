"""A plain GPT with a training loop of its own. The three lines marked `phasetrace` give it a live report.

    python examples/own_loop.py                               # then open runs/own-loop/report.html
    torchrun --nproc-per-node 2 examples/own_loop.py          # the same under DDP
    phasetrace trace out/own-loop/ckpt_*.pt --loader examples/own_loop.py:load \\
        --texts out/own-loop/val.bin --max-tokens 32 --out runs/own-loop-saved

It learns the bytes of Python's own documentation, and resumes from its last checkpoint if it is stopped.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import distributed, nn
from torch.nn import functional

from phasetrace import Geometry, Monitor  # phasetrace

CONTEXT, WIDTH, HEADS, DEPTH = 32, 64, 4, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2, self.dropout = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), nn.Dropout(0.05)
        self.qkv, self.project = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.dropout(self.mlp(self.norm2(x)))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def load(path):
    """What `--loader` calls for each saved file."""
    model = GPT()
    model.load_state_dict(torch.load(path)["model"])
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--every", type=int, default=20, help="steps between checkpoints, and between measurements")
    parser.add_argument("--save", type=Path, default=Path("out/own-loop"), help="the folder for checkpoints")
    parser.add_argument("--out", default="runs/own-loop", help="the folder for the run")
    args, rank = parser.parse_args(), int(os.environ.get("RANK", 0))

    data = torch.tensor(list("\n".join(topics.values()).encode()))
    # The last 1,000 windows are held out, and each different one is measured.
    data, ids = data[: -1000 * CONTEXT], data[-1000 * CONTEXT :].view(-1, CONTEXT).unique(dim=0)
    args.save.mkdir(parents=True, exist_ok=True)
    if rank == 0:
        ids.numpy().astype(np.uint16).tofile(args.save / "val.bin")

    torch.manual_seed(0)
    model, done = GPT(), 0
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    if saved := sorted(args.save.glob("ckpt_*.pt")):
        state = torch.load(saved[-1])
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
    trained = model
    if "RANK" in os.environ:
        distributed.init_process_group("gloo")
        trained = nn.parallel.DistributedDataParallel(model)

    def save(step):
        if rank == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, args.save / "saving.tmp")
            (args.save / "saving.tmp").replace(args.save / f"ckpt_{step:06}.pt")

    if not done:
        save(0)
    with Monitor(trained, Geometry(ids, max_tokens=CONTEXT), every=args.every, out=args.out) as monitor:  # phasetrace
        for step in range(done + 1, args.steps + 1):
            # Seeded by the step, so that a resumed training takes the same batches.
            torch.manual_seed(1000 * step + rank)
            batch = data[torch.randint(len(data) - CONTEXT, (32, 1)) + torch.arange(CONTEXT + 1)]
            loss = functional.cross_entropy(trained(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            monitor.step(step, loss=loss)  # phasetrace
            if step % args.every == 0:
                save(step)
    if distributed.is_initialized():
        distributed.barrier()
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
