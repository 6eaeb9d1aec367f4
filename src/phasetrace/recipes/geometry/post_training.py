"""The recipe `post-training`: SFT and DPO expand the representations, and RL compresses them.

Meanwhile RL gains in pass@k at small k, and loses at large k.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import log_softmax

from phasetrace.keys import HELD_OUT, JUDGED, LAST, SAMPLED, pass_at
from phasetrace.recipes.framework.claim_rules import most, within
from phasetrace.recipes.framework.curves import RunCurves, list_values, read_curves
from phasetrace.recipes.framework.figures import ANY_SEEDS_CAPTION, median_line, runs_line
from phasetrace.recipes.framework.recipe import Evidence, PaperScaleEvidence, Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.geometry.support import post_training_runs
from phasetrace.recipes.geometry.support.post_training_runs import ChainCurves, PostTrainingSettings
from phasetrace.runs.claims import Figure, Panel
from phasetrace.training.objectives.dpo import dpo_losses

_STAGES = ("SFT", "DPO", "RL")
_MIN_CHANGE = 0.01
_ID_LOSS, _OOD_LOSS = (HELD_OUT, "loss", "loss-id"), (HELD_OUT, "loss", "loss-ood")
_WIN_RATE = (JUDGED, "win_rate", "win-rate")


@dataclass(frozen=True)
class PostTrainingResults:
    """The chains of SFT, DPO and RL that were measured, and for each seed the losses and win rates of SFT."""

    chains: list[ChainCurves]
    sft: list[RunCurves]
    win_rates: list[RunCurves]


def describe(settings: PostTrainingSettings) -> list[str]:
    length = f"{settings.sft_steps:,} steps" if settings.sft_steps else "2 epochs"
    chain = f"goes on with {settings.dpo_steps} steps of DPO, and {settings.rl_steps} of GRPO on easy word problems"
    if settings.published:
        chain = f"is {settings.published}, and pass@k is on AMC-23"
    return [
        f"{settings.model} is fine-tuned{' with LoRA' if settings.lora else ''} for {length} in batches of "
        f"{settings.batch_size}, on Anthropic-HH and on Alpaca's instructions.",
        f"{settings.judge}, which is not the paper's judge, compares their answers to {settings.judged:,} of those.",
        f"The chain {chain}. It is probed with {settings.probe_texts:,} texts, and sampled {settings.samples} times on "
        f"{settings.problems} problems.",
    ]


def run(workspace: Workspace, settings: PostTrainingSettings) -> PostTrainingResults:
    tuned = {seed: post_training_runs.train_sft(workspace, settings, seed) for seed in workspace.seeds}
    if settings.published:
        chains = [post_training_runs.measure_published_chain(workspace, settings)]
    else:
        chains = [post_training_runs.train_chain(workspace, settings, sft, seed) for seed, (sft, _) in tuned.items()]
    losses = [read_curves(sft) for sft, _ in tuned.values()]
    return PostTrainingResults(chains, losses, [win_rate for _, win_rate in tuned.values()])


def _stage_ends(chain: ChainCurves, metric: str) -> list[float]:
    """Return a geometry metric of the base model, and at the ends of SFT, DPO and RL."""
    return list(dict(zip(chain.stages, chain.geometry.curve(LAST, metric, "geometry"), strict=True)).values())


def judge(results: PostTrainingResults, settings: PostTrainingSettings) -> list[Evidence]:
    def stage_moves(stage: str, metric: str, sign: int, paper: str) -> Evidence:
        index = _STAGES.index(stage)
        pairs = [_stage_ends(chain, metric)[index : index + 2] for chain in results.chains]
        claim = f"{stage} {'raises' if sign > 0 else 'lowers'} {'RankMe' if metric == 'rankme' else metric}"
        holds = most(sign * (after / before - 1) > _MIN_CHANGE for before, after in pairs)
        return PaperScaleEvidence(claim, paper, _list_curves(pairs), f"by {_MIN_CHANGE:.0%}, in most chains", holds)

    id_losses, ood_losses = ([run.curve(*key) for run in results.sft] for key in (_ID_LOSS, _OOD_LOSS))
    ood_points = [(loss[0], loss[len(loss) // 2], loss[-1]) for loss in ood_losses]
    wins = [run.curve(*_WIN_RATE) for run in results.win_rates]
    agreement = np.nan_to_num([run.curve(JUDGED, "orders_agree", "win-rate") for run in results.win_rates]).min()
    small_k = [chain.pass_at_k.curve(SAMPLED, pass_at(settings.small_k)) for chain in results.chains]
    large_k = [chain.pass_at_k.curve(SAMPLED, pass_at(settings.large_k)) for chain in results.chains]
    rewards = np.random.default_rng(0).normal(0, 5, (1000, 2))
    gap = np.abs(dpo_losses(*torch.tensor(rewards).T).numpy() + log_softmax(rewards, axis=1)[:, 0]).max()
    return [
        stage_moves("SFT", "rankme", 1, "about 670 to 930"),
        stage_moves("DPO", "rankme", 1, "about 930 to 1,190"),
        stage_moves("DPO", "alpha", -1, "it falls"),
        stage_moves("RL", "rankme", -1, "about 1,190 to 1,100"),
        PaperScaleEvidence(
            "In SFT, the in-distribution loss keeps improving",
            "throughout",
            _list_curves(id_losses),
            "lower at the end than halfway, and there than at the start, in most seeds",
            most(loss[-1] < loss[len(loss) // 2] < loss[0] for loss in id_losses),
        ),
        PaperScaleEvidence(
            "The out-of-distribution loss falls, and then levels off or rebounds",
            "in its plots",
            _list_curves(ood_losses),
            "it falls by halfway, and by under a tenth as much after, in most seeds",
            most(halfway < start and halfway - end < (start - halfway) / 10 for start, halfway, end in ood_points),
        ),
        Evidence(
            "The win rate against SFT on AlpacaFarm drops",
            "from about 0.14 to 0.09",
            f"{_list_curves(wins)}; as few as {agreement:.0%} of the judge's choices survive swapping the answers",
            "under 0.25, and lower by 0.02 at the end than after a quarter, in most seeds; if half of them do",
            None if agreement < 0.5 else most(curve[-1] < min(0.25, curve[0] - 0.02) for curve in wins),
            uses_stand_in=True,
        ),
        Evidence(
            "DPO's loss is a two-way contrastive softmax",
            "exactly",
            f"they differ by at most {gap:.0e} on 1,000 random pairs of rewards",
            "under 1e-9",
            within(gap, 0, 1e-9),
        ),
        PaperScaleEvidence(
            "At small k, late RL beats DPO",
            "at pass@16",
            f"pass@{settings.small_k} after DPO, halfway and at the end: {_list_curves(small_k)}",
            "higher, in most chains",
            most(curve[-1] > curve[0] for curve in small_k),
        ),
        PaperScaleEvidence(
            "At large k, DPO and earlier RL beat late RL",
            "at pass@256",
            f"pass@{settings.large_k}: {_list_curves(large_k)}",
            "both are higher, in most chains",
            most(curve[-1] < min(curve[:-1]) for curve in large_k),
        ),
    ]


def _list_curves(curves: list[list[float]]) -> str:
    """Return the curves as text, with arrows between each curve's values."""
    return "; ".join(list_values(curve).replace(", ", " → ") for curve in curves)


def draw(results: PostTrainingResults, settings: PostTrainingSettings) -> list[Figure]:
    def geometry_panel(metric: str, title: str) -> Panel:
        stages, lines = results.chains[0].stages, []
        curves = np.array([chain.geometry.curve(LAST, metric, "geometry") for chain in results.chains])
        for name, stage in zip(_STAGES, list(dict.fromkeys(stages))[1:], strict=True):
            # A stage's line starts at the last checkpoint of the stage before it.
            indices = range(stages.index(stage) - 1, stages.index(stage) + stages.count(stage))
            lines.append(median_line(name, indices, curves[:, indices], dots=True))
        return Panel("Checkpoint, from the base model on", title, lines)

    def sft_panel(title: str, runs: list[RunCurves], key: tuple[str, ...]) -> Panel:
        return Panel("SFT step", title, [runs_line("SFT on Anthropic-HH", runs, *key, x="steps", dots=True)])

    geometry = [geometry_panel("rankme", "RankMe"), geometry_panel("alpha", "Alpha-ReQ")]
    sft = [
        sft_panel("Loss, in distribution", results.sft, _ID_LOSS),
        sft_panel("Loss, out of distribution", results.sft, _OOD_LOSS),
        sft_panel("Win rate against SFT on Alpaca", results.win_rates, _WIN_RATE),
    ]
    ks = [2**power for power in range(settings.large_k.bit_length())]
    table = np.array([[chain.pass_at_k.curve(SAMPLED, pass_at(k)) for k in ks] for chain in results.chains])
    indices = {"after DPO": 0, "halfway through RL": -2, "after RL": -1}
    pass_at_k = [median_line(name, ks, table[:, :, index], dots=True) for name, index in indices.items()]
    return [
        Figure("Geometry through post-training", ANY_SEEDS_CAPTION, geometry),
        Figure("SFT under a shift of distribution", ANY_SEEDS_CAPTION, sft),
        Figure("pass@k through RL", ANY_SEEDS_CAPTION, [Panel("k", "pass@k", pass_at_k, log_x=True)]),
    ]


def _downloads(settings: PostTrainingSettings) -> list[tuple[str, int | None]]:
    # A chain has one checkpoint each of the base model, SFT and DPO before those of RL.
    chain = [(settings.published, settings.rl_checkpoints + 3)] if settings.published else []
    return [(settings.model, None), (settings.judge, None), *chain]


_PAPER = PostTrainingSettings(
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
)
RECIPE = Recipe(
    {"laptop": PostTrainingSettings(), "paper": _PAPER},
    describe,
    run,
    judge,
    draw,
    seeds={"laptop": (0,), "paper": range(5)},
    data=lambda settings: ("hh", "alpaca", "probe", "amc23") if settings.published else ("hh", "alpaca", "probe"),
    downloads=_downloads,
)
