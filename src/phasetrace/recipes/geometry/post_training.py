"""The recipe `post-training`: SFT and DPO expand the representations, and RL compresses them.

Meanwhile RL gains in pass@k at small k, and loses at large k. These claims are about the paper's own models, so laptop
scale checks only the form of DPO's loss.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import log_softmax

from phasetrace.keys import HELD_OUT, LAST, SAMPLED, pass_at
from phasetrace.recipes.framework.claim_rules import most, within
from phasetrace.recipes.framework.curves import RunCurves, list_values
from phasetrace.recipes.framework.figures import ANY_SEEDS_CAPTION, median_line, runs_line
from phasetrace.recipes.framework.recipe import Evidence, Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.geometry.support import post_training_runs
from phasetrace.recipes.geometry.support.post_training_runs import ChainCurves, PostTrainingSettings
from phasetrace.runs.claims import Figure, Panel
from phasetrace.training.objectives.dpo import dpo_losses

_STAGES = ("SFT", "DPO", "RL")
_MIN_CHANGE = 0.01
_ID_LOSS, _OOD_LOSS = (HELD_OUT, "loss", "loss-id"), (HELD_OUT, "loss", "loss-ood")


@dataclass(frozen=True)
class PostTrainingResults:
    """The chain of SFT, DPO and RL, if one was measured, and for each seed the losses of SFT."""

    chain: ChainCurves | None
    sft: list[RunCurves]


def describe(settings: PostTrainingSettings) -> list[str]:
    length = f"{settings.sft_steps:,} steps" if settings.sft_steps else "2 epochs"
    sentences = ["DPO's loss is compared with a softmax over two rewards."]
    if settings.model:
        sentences.append(
            f"{settings.model} is fine-tuned on Anthropic-HH for {length} in batches of {settings.batch_size}."
        )
    if settings.published:
        sentences.append(
            f"The chain {settings.published} is probed with {settings.probe_texts:,} texts, and sampled "
            f"{settings.samples} times on {settings.problems} problems of AMC-23."
        )
    return sentences


def run(workspace: Workspace, settings: PostTrainingSettings) -> PostTrainingResults:
    model, published = settings.model, settings.published
    sft = [post_training_runs.train_sft(workspace, settings, model, seed) for seed in workspace.seeds if model]
    return PostTrainingResults(
        post_training_runs.measure_chain(workspace, settings, published) if published else None, sft
    )


def _stage_ends(chain: ChainCurves, metric: str) -> list[float]:
    """Return a geometry metric of the base model, and at the ends of SFT, DPO and RL."""
    return list(dict(zip(chain.stages, chain.geometry.curve(LAST, metric, "geometry"), strict=True)).values())


def judge(results: PostTrainingResults, settings: PostTrainingSettings) -> list[Evidence]:
    chain = results.chain

    def stage_moves(stage: str, metric: str, sign: int, paper: str) -> Evidence:
        ends = _stage_ends(chain, metric)[_STAGES.index(stage) :][:2] if chain else []
        claim = f"{stage} {'raises' if sign > 0 else 'lowers'} {'RankMe' if metric == 'rankme' else metric}"
        holds = sign * (ends[1] / ends[0] - 1) > _MIN_CHANGE if ends else None
        return Evidence(claim, paper, _list_curves([ends]) or None, f"by {_MIN_CHANGE:.0%}", holds)

    def coverage(claim: str, paper: str, k: int, rule: str, holds: Callable[[list[float]], bool]) -> Evidence:
        curve = chain.pass_at_k.curve(SAMPLED, pass_at(k)) if chain else []
        measured = f"pass@{k} after DPO, halfway and at the end: {_list_curves([curve])}" if curve else None
        return Evidence(claim, paper, measured, rule, holds(curve) if curve else None)

    id_losses, ood_losses = ([run.curve(*key) for run in results.sft] for key in (_ID_LOSS, _OOD_LOSS))
    ood_points = [(loss[0], loss[len(loss) // 2], loss[-1]) for loss in ood_losses]
    levels_off = most(halfway < start and halfway - end < (start - halfway) / 10 for start, halfway, end in ood_points)
    rewards = np.random.default_rng(0).normal(0, 5, (1000, 2))
    gap = np.abs(dpo_losses(*torch.tensor(rewards).T).numpy() + log_softmax(rewards, axis=1)[:, 0]).max()
    return [
        stage_moves("SFT", "rankme", 1, "about 670 to 930"),
        stage_moves("DPO", "rankme", 1, "about 930 to 1,190"),
        stage_moves("DPO", "alpha", -1, "it falls"),
        stage_moves("RL", "rankme", -1, "about 1,190 to 1,100"),
        Evidence(
            "In SFT, the in-distribution loss keeps improving",
            "throughout",
            _list_curves(id_losses) or None,
            "lower at the end than halfway, and there than at the start, in most seeds",
            most(loss[-1] < loss[len(loss) // 2] < loss[0] for loss in id_losses) if id_losses else None,
        ),
        Evidence(
            "The out-of-distribution loss falls, and then levels off or rebounds",
            "in its plots",
            _list_curves(ood_losses) or None,
            "it falls by halfway, and by under a tenth as much after, in most seeds",
            levels_off if ood_losses else None,
        ),
        Evidence(
            "The win rate against SFT on AlpacaFarm drops",
            "from about 0.14 to 0.09",
            None,
            "no scale tests it, since it needs the paper's judge and AlpacaFarm's own split",
            None,
        ),
        Evidence(
            "DPO's loss is a two-way contrastive softmax",
            "exactly",
            f"they differ by at most {gap:.0e} on 1,000 random pairs of rewards",
            "under 1e-9",
            within(gap, 0, 1e-9),
        ),
        coverage(
            "At small k, late RL beats DPO",
            "at pass@16",
            settings.small_k,
            f"by {_MIN_CHANGE}",
            lambda curve: curve[-1] > curve[0] + _MIN_CHANGE,
        ),
        coverage(
            "At large k, DPO and earlier RL beat late RL",
            "at pass@256",
            settings.large_k,
            f"both by {_MIN_CHANGE}",
            lambda curve: curve[-1] < min(curve[:-1]) - _MIN_CHANGE,
        ),
    ]


def _list_curves(curves: list[list[float]]) -> str:
    """Return the curves as text, with arrows between each curve's values."""
    return "; ".join(list_values(curve).replace(", ", " → ") for curve in curves)


def draw(results: PostTrainingResults, settings: PostTrainingSettings) -> list[Figure]:
    figures = _draw_chain(results.chain, settings.large_k) if results.chain else []
    if results.sft:
        panels = [
            Panel("SFT step", title, [runs_line("SFT on Anthropic-HH", results.sft, *key, x="steps", dots=True)])
            for title, key in (("Loss, in distribution", _ID_LOSS), ("Loss, out of distribution", _OOD_LOSS))
        ]
        figures.append(Figure("SFT under a shift of distribution", ANY_SEEDS_CAPTION, panels))
    return figures


def _draw_chain(chain: ChainCurves, large_k: int) -> list[Figure]:
    def geometry_panel(metric: str, title: str) -> Panel:
        stages, curve, lines = chain.stages, np.array(chain.geometry.curve(LAST, metric, "geometry")), []
        for name, stage in zip(_STAGES, list(dict.fromkeys(stages))[1:], strict=True):
            # A stage's line starts at the last checkpoint of the stage before it.
            indices = range(stages.index(stage) - 1, stages.index(stage) + stages.count(stage))
            lines.append(median_line(name, indices, curve[indices], dots=True))
        return Panel("Checkpoint, from the base model on", title, lines)

    geometry = [geometry_panel("rankme", "RankMe"), geometry_panel("alpha", "Alpha-ReQ")]
    ks = [2**power for power in range(large_k.bit_length())]
    table = np.array([chain.pass_at_k.curve(SAMPLED, pass_at(k)) for k in ks])
    indices = {"after DPO": 0, "halfway through RL": -2, "after RL": -1}
    pass_at_k = [median_line(name, ks, table[:, index], dots=True) for name, index in indices.items()]
    return [
        Figure("Geometry through post-training", "Each stage starts where the last one ends.", geometry),
        Figure("pass@k through RL", "On AMC-23, at temperature 1.", [Panel("k", "pass@k", pass_at_k, log_x=True)]),
    ]


def _data(settings: PostTrainingSettings) -> list[str]:
    return [*(("hh", "alpaca") if settings.model else ()), *(("probe", "amc23") if settings.published else ())]


def _downloads(settings: PostTrainingSettings) -> list[tuple[str, int | None]]:
    # A chain has one checkpoint each of the base model, SFT and DPO before those of RL.
    counts = ((settings.model, None), (settings.published, settings.rl_checkpoints + 3))
    return [(model, count) for model, count in counts if model]


RECIPE = Recipe(
    {"laptop": PostTrainingSettings(model=None, published=None), "paper": PostTrainingSettings()},
    describe,
    run,
    judge,
    draw,
    seeds={"laptop": (), "paper": range(5)},
    data=_data,
    downloads=_downloads,
    version=2,
)
