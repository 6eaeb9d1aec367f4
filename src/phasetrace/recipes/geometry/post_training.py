"""SFT and DPO expand the representations and RL compresses them, while RL gains at small k and loses at large k."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import log_softmax

from phasetrace.recipes.framework.claim_rules import most, within
from phasetrace.recipes.framework.curves import Results, each_of, line
from phasetrace.recipes.framework.recipe import Evidence, Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.geometry.post_training_runs import Settings, Stages, own_chain, published_chain, shifted_sft
from phasetrace.runs.claims import Figure, Panel
from phasetrace.training.objectives.dpo import pair_losses

_STAGES = ("SFT", "DPO", "RL")
_LEAST_MOVE = 0.01


@dataclass(frozen=True)
class Outcome:
    chains: list[Stages]
    sft: list[Results]
    wins: list[Results]


def describe(s: Settings) -> list[str]:
    length = f"{s.sft_steps:,} steps" if s.sft_steps else "2 epochs"
    chain = (
        f"The chain is {s.published}, and pass@k is on AMC-23."
        if s.published
        else f"The chain goes on with {s.dpo_steps} steps of DPO, and {s.rl_steps} of GRPO on easy word problems."
    )
    return [
        f"{s.model} is fine-tuned{' with LoRA' * s.lora} for {length} in batches of {s.batch_size}, on Anthropic-HH "
        "and on Alpaca's instructions.",
        f"{s.judge}, which is not the paper's judge, compares their answers to {s.judged:,} of those.",
        f"{chain} It is probed with {s.probe_texts:,} texts, and sampled {s.samples} times on {s.problems} problems.",
    ]


def run(lab: Workspace, s: Settings) -> Outcome:
    tuned = {seed: shifted_sft(lab, s, seed) for seed in lab.seeds}
    chains = (
        [published_chain(lab, s)] if s.published else [own_chain(lab, s, sft, seed) for seed, (sft, _) in tuned.items()]
    )
    return Outcome(chains, [Results.of(sft) for sft, _ in tuned.values()], [wins for _, wins in tuned.values()])


def stage_ends(chain: Stages, metric: str) -> list[float]:
    """Of the base model, SFT, DPO and RL."""
    return list(dict(zip(chain.stage_names, chain.geometry.curve("last", metric, "geometry"), strict=True)).values())


def judge(found: Outcome, s: Settings) -> list[Evidence]:
    def moves(stage: str, metric: str, sign: int, paper: str) -> Evidence:
        at = _STAGES.index(stage)
        pairs = [stage_ends(chain, metric)[at : at + 2] for chain in found.chains]
        claim = f"{stage} {'raises' if sign > 0 else 'lowers'} {'RankMe' if metric == 'rankme' else metric}"
        holds = most(sign * (after / before - 1) > _LEAST_MOVE for before, after in pairs)
        return Evidence(claim, paper, _changes(pairs), f"by {_LEAST_MOVE:.0%}, in most chains", holds, large=True)

    inside, outside = ([one.curve("held-out", "loss", name) for one in found.sft] for name in ("loss-id", "loss-ood"))
    wins = [one.curve("judged", "win_rate", "win-rate") for one in found.wins]
    decided = np.nan_to_num([one.curve("judged", "orders_agree", "win-rate") for one in found.wins]).min()
    small, large = (
        [chain.passing.curve("sampled", f"pass@{k}") for chain in found.chains] for k in (s.small_k, s.large_k)
    )
    rewards = np.random.default_rng(0).normal(0, 5, (1000, 2))
    gap = np.abs(pair_losses(*torch.tensor(rewards).T).numpy() + log_softmax(rewards, axis=1)[:, 0]).max()
    return [
        moves("SFT", "rankme", 1, "about 670 to 930"),
        moves("DPO", "rankme", 1, "about 930 to 1,190"),
        moves("DPO", "alpha", -1, "it falls"),
        moves("RL", "rankme", -1, "about 1,190 to 1,100"),
        Evidence(
            "In SFT, the in-distribution loss keeps improving",
            "throughout",
            _changes(inside),
            "lower at the end than halfway, and there than at the start, in most seeds",
            most(c[-1] < c[len(c) // 2] < c[0] for c in inside),
            large=True,
        ),
        Evidence(
            "The out-of-distribution loss falls, and then levels off or rebounds",
            "in its plots",
            _changes(outside),
            "it falls by halfway, and by under a tenth as much after, in most seeds",
            most(c[len(c) // 2] < c[0] and c[len(c) // 2] - c[-1] < (c[0] - c[len(c) // 2]) / 10 for c in outside),
            large=True,
        ),
        Evidence(
            "The win rate against SFT on AlpacaFarm drops",
            "from about 0.14 to 0.09",
            f"{_changes(wins)}; as few as {decided:.0%} of the judge's choices survive swapping the answers",
            "under 0.25, and lower by 0.02 at the end than after a quarter, in most seeds; if half of them do",
            None if decided < 0.5 else most(c[-1] < min(0.25, c[0] - 0.02) for c in wins),
            stand_in=True,
        ),
        Evidence(
            "DPO's loss is a two-way contrastive softmax",
            "exactly",
            f"they differ by at most {gap:.0e} on 1,000 random pairs of rewards",
            "under 1e-9",
            within(gap, 0, 1e-9),
        ),
        Evidence(
            "At small k, late RL beats DPO",
            "at pass@16",
            f"pass@{s.small_k} after DPO, halfway and at the end: {_changes(small)}",
            "higher, in most chains",
            most(c[-1] > c[0] for c in small),
            large=True,
        ),
        Evidence(
            "At large k, DPO and earlier RL beat late RL",
            "at pass@256",
            f"pass@{s.large_k}: {_changes(large)}",
            "both are higher, in most chains",
            most(c[-1] < min(c[:-1]) for c in large),
            large=True,
        ),
    ]


def _changes(curves: list[list[float]]) -> str:
    return "; ".join(each_of(curve).replace(", ", " → ") for curve in curves)


def draw(found: Outcome, s: Settings) -> list[Figure]:
    names = found.chains[0].stage_names
    geometry = []
    for metric, title in (("rankme", "RankMe"), ("alpha", "Alpha-ReQ")):
        curves, lines = np.array([chain.geometry.curve("last", metric, "geometry") for chain in found.chains]), []
        for stage, name in zip(_STAGES, list(dict.fromkeys(names))[1:], strict=True):
            places = range(names.index(name) - 1, names.index(name) + names.count(name))
            lines.append(line(stage, places, curves[:, places], dots=True))
        geometry.append(Panel("Checkpoint, from the base model on", title, lines))
    losses = [
        Panel(
            "SFT step",
            f"Loss, {title}",
            [
                line(
                    "SFT on Anthropic-HH",
                    found.sft[0].steps,
                    [one.curve("held-out", "loss", name) for one in found.sft],
                    dots=True,
                )
            ],
        )
        for name, title in (("loss-id", "in distribution"), ("loss-ood", "out of distribution"))
    ]
    wins = line(
        "SFT on Anthropic-HH",
        found.wins[0].steps,
        [one.curve("judged", "win_rate", "win-rate") for one in found.wins],
        dots=True,
    )
    ks = [2**power for power in range(s.large_k.bit_length())]
    table = np.array([[chain.passing.curve("sampled", f"pass@{k}") for k in ks] for chain in found.chains])
    passing = [
        line(name, ks, table[:, :, at], dots=True)
        for at, name in zip((0, -2, -1), ("after DPO", "halfway through RL", "after RL"), strict=True)
    ]
    caption = "With several seeds, lines are medians and bands span them."
    return [
        Figure("Geometry through post-training", caption, geometry),
        Figure(
            "SFT under a shift of distribution",
            caption,
            [*losses, Panel("SFT step", "Win rate against SFT on Alpaca", [wins])],
        ),
        Figure("pass@k through RL", caption, [Panel("k", "pass@k", passing, log_x=True)]),
    ]


RECIPE = Recipe(
    {
        "laptop": Settings(
            model="HuggingFaceTB/SmolLM2-135M",
            published=None,
            judge="HuggingFaceTB/SmolLM2-135M-Instruct",
            lora=True,
            rows=800,
            held_out=48,
            max_tokens=128,
            sft_steps=32,
            batch_size=8,
            sft_rate=1e-3,
            judged=24,
            answer_tokens=32,
            probe_texts=600,
            probe_tokens=16,
            problems=32,
            samples=64,
            small_k=1,
            large_k=32,
            rl_checkpoints=2,
        ),
        "paper": Settings(
            model="allenai/OLMo-2-0425-1B",
            published="tulu-3.1-8b",
            judge="meta-llama/Llama-3.1-8B-Instruct",
            lora=False,
            rows=200_000,
            held_out=10_000,
            max_tokens=1024,
            sft_steps=None,
            batch_size=32,
            sft_rate=1e-5,
            judged=805,
            answer_tokens=512,
            probe_texts=15_000,
            probe_tokens=512,
            problems=40,
            samples=512,
            small_k=16,
            large_k=256,
            rl_checkpoints=12,
        ),
    },
    describe,
    run,
    judge,
    draw,
    seeds={"laptop": (0,), "paper": range(5)},
    data=lambda s: ("hh", "alpaca", "probe", *["amc23"] * bool(s.published)),
    downloads=lambda s: [
        (s.model, None),
        (s.judge, None),
        *([(s.published, s.rl_checkpoints + 3)] if s.published else []),
    ],
)
