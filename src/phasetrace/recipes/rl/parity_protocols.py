"""How the result depends on the method, the reward, the temperature, the checkpoint and the demonstrations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from phasetrace.recipes.framework.claim_rules import most
from phasetrace.recipes.framework.curves import Results, each_of, lasts, line
from phasetrace.recipes.framework.recipe import Evidence, Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.rl.parity_training import PAPER_SIZE, SOLVED, ParitySettings, branch, lifted, pretrain
from phasetrace.runs.claims import Figure, Line, Panel
from phasetrace.settings import Count, Positive, Share
from phasetrace.training.objectives.policy_gradient import GRPO, REINFORCE
from phasetrace.training.objectives.star import STaR

Runs = dict[tuple[Any, ...], list[Results]]

_METHODS: dict[str, Any] = {"STaR": STaR, "REINFORCE": REINFORCE, "GRPO": GRPO}
_REWARDS = ("answer", "trace")
_WHEN = ("early", "late")


@dataclass(kw_only=True)
class Settings(ParitySettings):
    """Rare and partial traces get `longer_steps` of pretraining, with an early checkpoint at `early_share` of it."""

    hot: Positive = 2.0
    rare: Share = 0.05
    longer_steps: Count = 1800
    # Two layers do not learn every second parity of 25 bits in that time.
    partial_bits: Count = 13
    partial_layers: Count = 3
    early_share: Share = 0.4
    length_penalties: Sequence[Positive] = (0.05, 0.15, 0.4)

    @property
    def checkpoints(self) -> dict[str, int]:
        return {"early": round(self.early_share * self.longer_steps), "late": self.longer_steps}


def describe(s: Settings) -> list[str]:
    early, late = s.checkpoints.values()
    return [
        f"{s.model()} is pretrained for {s.steps:,} steps at p_long 0.25. Each method then takes {s.rl_steps:,} steps "
        f"with each reward, at temperatures 1 and {s.hot:g}: STaR on 3,200 samples a round, and the others on 64 a "
        "step.",
        f"At p_long {s.rare}, and with a quarter each of long and partial traces, GRPO takes twice as many from steps "
        f"{early:,} and {late:,}; the latter with {s.partial_layers} layers on {s.partial_bits} bits, and length "
        f"penalties of {[0, *s.length_penalties]}.",
    ]


def methods(lab: Workspace, s: Settings, seed: int) -> dict[Any, Results]:
    parent, found = pretrain(lab, s, seed, "pretrain", p_long=0.25), {}
    for key in product(_METHODS, _REWARDS, (1.0, s.hot)):
        objective = _METHODS[key[0]](s.task, reward=key[1], temperature=key[2], track_kl=False)
        found[key] = branch(lab, s, parent, seed, "-".join(map(str, key)).lower(), objective)
    return found


def rare_traces(lab: Workspace, s: Settings, seed: int) -> dict[Any, Results]:
    s = replace(s, steps=s.longer_steps, rl_steps=2 * s.rl_steps)
    parent = pretrain(lab, s, seed, "rare", saves=[s.checkpoints["early"]], p_long=s.rare)
    objective = GRPO(s.task, track_kl=False)
    return {
        ("rare", when): branch(lab, s, parent, seed, f"rare-{when}", objective, step=s.checkpoints[when])
        for when in _WHEN
    }


def partial_traces(lab: Workspace, s: Settings, seed: int) -> dict[Any, Results]:
    s = replace(s, bits=s.partial_bits, layers=s.partial_layers, steps=s.longer_steps, rl_steps=2 * s.rl_steps)
    parent = pretrain(lab, s, seed, "partial", saves=[s.checkpoints["early"]], p_long=0.25, p_partial=0.25)
    found: dict[Any, Results] = {("partial",): Results.of(parent)}
    for when, penalty in product(_WHEN, (0, *s.length_penalties)):
        objective, name = GRPO(s.task, length_penalty=penalty, track_kl=False), f"partial-{when}-{penalty}"
        found["partial", when, penalty] = branch(lab, s, parent, seed, name, objective, step=s.checkpoints[when])
    return found


def _one(lab: Workspace, part: Any, s: Settings, seed: int) -> Any:
    return part(lab, s, seed)


def run(lab: Workspace, s: Settings) -> Runs:
    found = lab.each(_one, [(part, s, seed) for part in (methods, partial_traces, rare_traces) for seed in lab.seeds])
    return {key: [one[key] for one in found if key in one] for part in found for key in part}


def judge(runs: Runs, s: Settings) -> list[Evidence]:
    greedy, length = (
        {key: lasts(own, "greedy", metric) for key, own in runs.items()} for metric in ("accuracy", "length")
    )
    solved = {key: sum(one > SOLVED for one in values) for key, values in greedy.items()}
    seeds, penalties = len(greedy["rare", "late"]), (0, *s.length_penalties)
    found = []
    for name in _METHODS:
        cool, hot = (" and ".join(str(solved[name, reward, heat]) for reward in _REWARDS) for heat in (1, s.hot))
        measured = f"{cool} of {seeds} seeds solved with the answer and trace rewards; {hot} at temperature {s.hot:g}"
        holds = most(lifted(one) for reward in _REWARDS for one in runs[name, reward, 1])
        rule = f"greedy accuracy goes from under 0.75 to over {SOLVED} in most runs at temperature 1"
        found.append(Evidence(f"{name} usually improves parity at p_long 0.25", "usually", measured, rule, holds))

    partial = lasts(runs["partial",], "sampled:partial")

    def under_penalties(when: str) -> str:
        keys = {penalty: ("partial", when, penalty) for penalty in penalties}
        return "; ".join(
            f"at {penalty}, {solved[key]} solved, length {np.median(length[key]):.0f}" for penalty, key in keys.items()
        )

    def benefits(penalty: float) -> bool:
        seen = zip(
            greedy["partial", "late", penalty],
            length["partial", "late", penalty],
            length["partial", "late", 0],
            strict=True,
        )
        return most(accuracy > SOLVED and own < 0.8 * other for accuracy, own, other in seen)

    found += [
        Evidence(
            "STaR with the final-answer reward is unstable at a high temperature",
            "unstable",
            f"{each_of(greedy['STaR', 'answer', s.hot])}, against {each_of(greedy['STaR', 'answer', 1])} at "
            "temperature 1",
            "fewer seeds are solved than at temperature 1",
            solved["STaR", "answer", s.hot] < solved["STaR", "answer", 1],
        ),
        Evidence(
            "At p_long 0.05, RL is unreliable after 20,000 iterations and likelier to succeed after 50,000",
            "more seeds succeed later",
            "; ".join(f"{each_of(greedy['rare', when])} from step {step:,}" for when, step in s.checkpoints.items()),
            "more seeds are solved from the later checkpoint",
            solved["rare", "late"] > solved["rare", "early"],
        ),
        Evidence(
            "With partial traces, a later checkpoint can benefit from a length penalty",
            "shorter, and still right",
            f"{under_penalties('late')}. Before RL, partial answers had accuracy {each_of(partial)}",
            f"accuracy over {SOLVED} at under 0.8 of the length without, in most seeds, at some penalty",
            any(map(benefits, s.length_penalties)),
        ),
        Evidence(
            "An earlier checkpoint may fail under such a penalty",
            "may fail",
            under_penalties("early"),
            "fewer seeds are solved than from the later one, at some penalty",
            any(solved["partial", "early", one] < solved["partial", "late", one] for one in s.length_penalties),
        ),
    ]
    # The laptop's sequences are at most half as long as the paper's.
    return [replace(one, large=True) for one in found]


def draw(runs: Runs, s: Settings) -> list[Figure]:
    def curve(name: str, key: tuple[Any, ...], metric: str = "accuracy") -> Line:
        return line(name, runs[key][0].steps, [one.curve("greedy", metric) for one in runs[key]])

    by_protocol = [
        Panel(
            f"Step: {reward} reward, temperature {heat:g}",
            "Greedy accuracy",
            [curve(name, (name, reward, heat)) for name in _METHODS],
        )
        for heat, reward in product((1, s.hot), _REWARDS)
    ]
    rare = Panel(f"GRPO step, at p_long {s.rare}", "Greedy accuracy", [curve(when, ("rare", when)) for when in _WHEN])
    partial = [
        Panel(
            f"GRPO step, from the {when} checkpoint",
            f"Greedy {metric}",
            [curve(f"penalty {penalty}", ("partial", when, penalty), metric) for penalty in (0, *s.length_penalties)],
        )
        for when, metric in product(_WHEN, ("accuracy", "length"))
    ]
    caption = "Lines are medians over seeds, and bands span them."
    return [
        Figure("Methods, rewards and temperatures", caption, by_protocol),
        Figure("Rare traces, from an early and a late checkpoint", caption, [rare]),
        Figure("Partial traces and a length penalty", caption, partial),
    ]


RECIPE = Recipe(
    {
        "laptop": Settings(bits=25),
        "paper": Settings(bits=50, longer_steps=50_000, partial_bits=50, partial_layers=4, **PAPER_SIZE),
    },
    describe,
    run,
    judge,
    draw,
)
