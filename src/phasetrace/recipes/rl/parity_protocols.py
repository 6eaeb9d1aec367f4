"""The recipe `parity-protocols`: how RL on parity depends on the method, reward, temperature, checkpoint and data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from phasetrace import GRPO, REINFORCE, STaR
from phasetrace.keys import GREEDY, SAMPLED, format_variant
from phasetrace.recipes.framework.claim_rules import most
from phasetrace.recipes.framework.curves import RunCurves, final_values, list_values, read_curves
from phasetrace.recipes.framework.figures import LINES_CAPTION, runs_line
from phasetrace.recipes.framework.recipe import Evidence, Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.rl.support import parity_training
from phasetrace.recipes.rl.support.parity_training import PAPER_SIZE, SOLVED, ParityModelSettings, pretrain
from phasetrace.runs.claims import Figure, Panel
from phasetrace.settings import Positive, Share, Whole

# The seeds' curves, under the keys (method, reward, temperature), ("rare", start) and ("partial", start, penalty).
# The key ("partial",) has the pretraining on partial traces.
ProtocolResults = dict[tuple[Any, ...], list[RunCurves]]

_METHODS: dict[str, Any] = {"STaR": STaR, "REINFORCE": REINFORCE, "GRPO": GRPO}
_REWARDS = ("answer", "trace")
_MIN_GAP = 0.2
_CLEARLY_WORSE = f"it ends {_MIN_GAP} below a run that solves parity"


@dataclass(kw_only=True)
class ParityProtocolsSettings(ParityModelSettings):
    """The settings of `parity-protocols`. `hot` is the higher temperature, and `rare` the lower p_long.

    Rare and partial traces get `longer_steps` of pretraining, with an early checkpoint at `early_share` of it. With 0
    they are not run, as at laptop scale, whose model seldom learns partial traces.
    """

    hot: Positive = 2.0
    rare: Share = 0.05
    longer_steps: Whole = 0
    early_share: Share = 0.4
    length_penalties: Sequence[Positive] = (0.05, 0.15, 0.4)

    @property
    def starts(self) -> dict[str, int]:
        """The early and the late step of the longer pretraining, from which GRPO starts."""
        return {"early": round(self.early_share * self.longer_steps), "late": self.longer_steps}


def describe(settings: ParityProtocolsSettings) -> list[str]:
    early, late = settings.starts.values()
    methods = (
        f"{settings.describe_pretraining()} at p_long 0.25. Each method then takes {settings.rl_steps:,} steps with "
        f"each reward, at temperatures 1 and {settings.hot:g}: STaR on 3,200 samples a round, and the others on 64 a "
        "step."
    )
    checkpoints = (
        f"At p_long {settings.rare}, and with a quarter each of long and partial traces, GRPO takes twice as many from "
        f"steps {early:,} and {late:,}; the latter with length penalties of {[0, *settings.length_penalties]}."
    )
    return [methods, checkpoints] if late else [methods]


def _compare_methods(workspace: Workspace, settings: ParityProtocolsSettings, seed: int) -> dict[Any, RunCurves]:
    """Run each RL method with each reward and temperature, from one pretraining."""
    parent = pretrain(workspace, settings, seed, "pretrain", p_long=0.25)
    branch, curves = partial(parity_training.train_branch, workspace, settings, parent, seed), {}
    for method, reward, temperature in product(_METHODS, _REWARDS, (1.0, settings.hot)):
        objective = _METHODS[method](settings.task, reward=reward, temperature=temperature, track_kl=False)
        curves[method, reward, temperature] = branch(f"{method}-{reward}-{temperature}".lower(), objective)
    return curves


def _with_rare_traces(workspace: Workspace, settings: ParityProtocolsSettings, seed: int) -> dict[Any, RunCurves]:
    """Pretrain with few long demonstrations, and run GRPO from an early and a late checkpoint."""
    settings = replace(settings, steps=settings.longer_steps, rl_steps=2 * settings.rl_steps)
    parent = pretrain(workspace, settings, seed, "rare", save_at=[settings.starts["early"]], p_long=settings.rare)
    branch = partial(parity_training.train_branch, workspace, settings, parent, seed)
    objective = GRPO(settings.task, track_kl=False)
    return {("rare", start): branch(f"rare-{start}", objective, step=step) for start, step in settings.starts.items()}


def _with_partial_traces(workspace: Workspace, settings: ParityProtocolsSettings, seed: int) -> dict[Any, RunCurves]:
    """Pretrain with partial demonstrations too, and run GRPO with each length penalty from two checkpoints."""
    settings = replace(settings, steps=settings.longer_steps, rl_steps=2 * settings.rl_steps)
    starts = settings.starts
    parent = pretrain(workspace, settings, seed, "partial", save_at=[starts["early"]], p_long=0.25, p_partial=0.25)
    branch = partial(parity_training.train_branch, workspace, settings, parent, seed)
    curves: dict[Any, RunCurves] = {("partial",): read_curves(parent)}
    for start, penalty in product(starts, (0, *settings.length_penalties)):
        objective = GRPO(settings.task, length_penalty=penalty, track_kl=False)
        curves["partial", start, penalty] = branch(f"partial-{start}-{penalty}", objective, step=starts[start])
    return curves


def run(workspace: Workspace, settings: ParityProtocolsSettings) -> ProtocolResults:
    longer = [_with_partial_traces, _with_rare_traces] if settings.longer_steps else []
    return parity_training.run_experiments(workspace, settings, _compare_methods, *longer)


def _count_solved(seeds: list[RunCurves]) -> int:
    return sum(accuracy > SOLVED for accuracy in final_values(seeds, GREEDY))


def judge(runs: ProtocolResults, settings: ParityProtocolsSettings) -> list[Evidence]:
    def improves(method: str) -> Evidence:
        at_1, at_hot = (
            " and ".join(str(_count_solved(runs[method, reward, heat])) for reward in _REWARDS)
            for heat in (1, settings.hot)
        )
        return Evidence(
            f"{method} usually improves parity at p_long 0.25",
            "usually, on 50 bits",
            f"on {settings.bits} bits, {at_1} of {len(usual_star)} seeds solved with the answer and trace rewards; "
            f"{at_hot} at temperature {settings.hot:g}",
            f"greedy accuracy goes from under 0.75 to over {SOLVED} in most runs at temperature 1",
            most(parity_training.learns_parity(run) for reward in _REWARDS for run in runs[method, reward, 1]),
        )

    hot_star, usual_star = runs["STaR", "answer", settings.hot], runs["STaR", "answer", 1]
    unstable = Evidence(
        "STaR with the final-answer reward is unstable at a high temperature",
        "unstable",
        f"{list_values(final_values(hot_star, GREEDY))}, against {list_values(final_values(usual_star, GREEDY))} at "
        "temperature 1",
        f"{_CLEARLY_WORSE} at temperature 1, in most seeds",
        _is_clearly_worse(hot_star, usual_star),
    )
    return [*map(improves, _METHODS), unstable, *_judge_checkpoints(runs, settings)]


def _is_clearly_worse(runs: list[RunCurves], others: list[RunCurves]) -> bool:
    """Return whether, in most seeds, the other run solves parity and this one ends well below it."""
    pairs = zip(final_values(runs, GREEDY), final_values(others, GREEDY), strict=True)
    return most(other > SOLVED and accuracy < other - _MIN_GAP for accuracy, other in pairs)


def _judge_checkpoints(runs: ProtocolResults, settings: ParityProtocolsSettings) -> list[Evidence]:
    """Judge the claims about early and late checkpoints, which are not run without the longer pretraining."""
    claims = [
        (
            "At p_long 0.05, RL is unreliable after 20,000 iterations and likelier to succeed after 50,000",
            "more seeds succeed later",
            "more seeds are solved from the later checkpoint, and the mean accuracy is 0.1 higher",
        ),
        (
            "With partial traces, a later checkpoint can benefit from a length penalty",
            "shorter, and still right",
            f"accuracy over {SOLVED} at under 0.8 of the length without, in most seeds, at some penalty",
        ),
        (
            "An earlier checkpoint may fail under such a penalty",
            "may fail",
            f"{_CLEARLY_WORSE} from the later one, in most seeds, at a penalty from which that benefits",
        ),
    ]
    if not settings.longer_steps:
        return [Evidence(claim, paper, None, rule, None) for claim, paper, rule in claims]
    greedy = {key: final_values(seeds, GREEDY) for key, seeds in runs.items()}
    length = {key: final_values(seeds, GREEDY, "length") for key, seeds in runs.items()}

    def describe_penalties(start: str) -> str:
        keys = [("partial", start, penalty) for penalty in (0, *settings.length_penalties)]
        return "; ".join(
            f"at {key[2]}, {_count_solved(runs[key])} solved, length {np.median(length[key]):.0f}" for key in keys
        )

    def benefits_from(penalty: float) -> bool:
        key = ("partial", "late", penalty)
        seeds = zip(greedy[key], length[key], length["partial", "late", 0], strict=True)
        return most(accuracy > SOLVED and penalised < 0.8 * unpenalised for accuracy, penalised, unpenalised in seeds)

    helpful = list(filter(benefits_from, settings.length_penalties))
    partial_accuracy = list_values(final_values(runs["partial",], format_variant(SAMPLED, "partial")))
    gain = np.mean(greedy["rare", "late"]) - np.mean(greedy["rare", "early"])
    outcomes = [
        (
            "; ".join(
                f"{list_values(greedy['rare', start])} from step {step:,}" for start, step in settings.starts.items()
            ),
            bool(_count_solved(runs["rare", "late"]) > _count_solved(runs["rare", "early"]) and gain > 0.1),
        ),
        (f"{describe_penalties('late')}. Before RL, partial answers had accuracy {partial_accuracy}", bool(helpful)),
        (
            describe_penalties("early"),
            any(
                _is_clearly_worse(runs["partial", "early", penalty], runs["partial", "late", penalty])
                for penalty in helpful
            ),
        ),
    ]
    pairs = zip(claims, outcomes, strict=True)
    return [Evidence(claim, paper, measured, rule, holds) for (claim, paper, rule), (measured, holds) in pairs]


def draw(runs: ProtocolResults, settings: ParityProtocolsSettings) -> list[Figure]:
    def panel(x_title: str, keys: dict[str, Any], metric: str = "accuracy") -> Panel:
        lines = [runs_line(name, runs[key], GREEDY, metric, x="steps") for name, key in keys.items()]
        return Panel(x_title, f"Greedy {metric}", lines)

    methods, penalties = [], []
    for temperature, reward in product((1, settings.hot), _REWARDS):
        by_method = {method: (method, reward, temperature) for method in _METHODS}
        methods.append(panel(f"Step: {reward} reward, temperature {temperature:g}", by_method))
    figures = [Figure("Methods, rewards and temperatures", LINES_CAPTION, methods)]
    if not settings.longer_steps:
        return figures
    rare = panel(f"GRPO step, at p_long {settings.rare}", {start: ("rare", start) for start in settings.starts})
    for start, metric in product(settings.starts, ("accuracy", "length")):
        by_penalty = {f"penalty {penalty}": ("partial", start, penalty) for penalty in (0, *settings.length_penalties)}
        penalties.append(panel(f"GRPO step, from the {start} checkpoint", by_penalty, metric))
    return [
        *figures,
        Figure("Rare traces, from an early and a late checkpoint", LINES_CAPTION, [rare]),
        Figure("Partial traces and a length penalty", LINES_CAPTION, penalties),
    ]


_PAPER = ParityProtocolsSettings(bits=50, longer_steps=50_000, **PAPER_SIZE)
RECIPE = Recipe({"laptop": ParityProtocolsSettings(bits=25), "paper": _PAPER}, describe, run, judge, draw)
