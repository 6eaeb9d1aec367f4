"""Small language models written without transformers, in the ways that people write them."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.nn import functional

# The vocabulary is as large as the width, so that nothing tells the head by its shape.
SIZE, CONTEXT = 24, 12
IDS = np.random.default_rng(0).integers(0, SIZE, (60, 10))
STYLES = [
    "plain",
    "last only",
    "norm after indexing",
    "tied",
    "cast",
    "flat",
    "capped",
    "record",
    "value head",
    "einsum",
]


@dataclass
class Output:
    scores: torch.Tensor
    loss: None = None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(SIZE), nn.Linear(SIZE, 3 * SIZE)
        self.mlp = nn.Sequential(nn.Linear(SIZE, SIZE), nn.GELU(), nn.Dropout(0.1), nn.Linear(SIZE, SIZE))
        self.register_buffer("calls", torch.zeros(()))
        self.table, self.loads = None, []

    def forward(self, x):
        # As a mixture of experts counts its load, and a rotary table is kept from the first call on.
        self.calls += 1
        self.loads.append(len(x))
        if self.table is None:
            self.table = torch.ones(1, 1, SIZE, device=x.device, dtype=x.dtype) + (
                0.01 if torch.is_autocast_enabled("cpu") else 0
            )
        q, k, v = self.qkv(self.norm(x)).unsqueeze(1).chunk(3, -1)
        return self.mlp(x + functional.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0] * self.table) + x


class Model(nn.Module):
    def __init__(self, style="plain"):
        super().__init__()
        self.style, self.config = style, SimpleNamespace(block_size=CONTEXT)
        self.head, self.value = nn.Linear(SIZE, SIZE, bias=False), nn.Linear(SIZE, 1)
        self.embed, self.norm = nn.Embedding(SIZE, SIZE), nn.LayerNorm(SIZE)
        self.layers = nn.ModuleDict({str(index): Block() for index in range(2)})
        if style != "value head":
            del self.value

    def states(self, ids):
        states = [self.embed(ids)]
        for block in self.layers.values():
            states.append(block(states[-1]))
        return states

    def logits(self, x):
        logits = x @ self.embed.weight.T if self.style == "tied" else self.head(x)
        return 2 * torch.tanh(logits / 2) if self.style == "capped" else logits

    def forward(self, ids):
        assert ids.shape[1] <= CONTEXT
        x = self.states(ids)[-1]
        if self.style == "last only":
            return self.head(self.norm(x)[:, [-1], :]), None
        if self.style == "norm after indexing":
            return self.head(self.norm(x[:, -1]))
        x = self.norm(x)
        if self.style == "cast":
            return functional.linear(x, self.head.weight.clone().type_as(x))
        if self.style == "einsum":
            return torch.einsum("btw,vw->btv", x, self.head.weight)
        if self.style == "flat":
            return self.head(x.flatten(0, 1)).view(*ids.shape, -1)
        if self.style == "value head":
            return {"logits": self.head(x), "value": self.value(x)}
        return Output(self.logits(x)) if self.style == "record" else self.logits(x)


def model(style="plain", seed=0):
    torch.manual_seed(seed)
    return Model(style)


def load(path):
    loaded = Model()
    loaded.load_state_dict(torch.load(path))
    return loaded


@torch.no_grad()
def head_inputs(model, ids=IDS):
    return model.norm(model.eval().states(torch.as_tensor(ids))[-1])


def rankme(features):
    values = np.linalg.eigvalsh(np.cov(np.asarray(features, float).T)).clip(1e-300)
    shares = values / values.sum()
    return float(np.exp(-(shares * np.log(shares)).sum()))


def curve(run, metric="rankme", **options):
    return {row["step"]: row["value"] for row in run.rows(**options) if row["metric"] == metric and row["low"]}


def train(trained, steps, after=lambda step, loss: None, autocast=False, weights=None):
    """Takes plain SGD steps, with dropout and batches from the global generator."""
    optimizer = torch.optim.SGD(weights or trained.parameters(), lr=0.3)
    for step in steps:
        batch = torch.randint(SIZE // 2, (4, 9))
        with torch.autocast("cpu", enabled=autocast):
            loss = functional.cross_entropy(trained(batch[:, :-1]).flatten(0, 1), batch[:, :-1].flatten())
            loss.backward()
            optimizer.step()
            after(step, loss)
        optimizer.zero_grad()
