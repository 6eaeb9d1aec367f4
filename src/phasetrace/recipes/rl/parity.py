"""Pretraining on parity leaves greedy decoding at chance, and GRPO from a mature checkpoint solves it."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from phasetrace.console import amount
from phasetrace.data.seeding import seed_of
from phasetrace.errors import InputError
from phasetrace.recipes.framework.claim_rules import most, most_below, within
from phasetrace.recipes.framework.curves import Results, each_of, lasts, line, over_sequences
from phasetrace.recipes.framework.recipe import Evidence, Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.rl.parity_training import CHANCE, PAPER_SIZE, SOLVED, ParitySettings, branch, lifted, pretrain
from phasetrace.runs.claims import Figure, Panel
from phasetrace.settings import Count, Share
from phasetrace.theory.recurrence import sampled_accuracy
from phasetrace.training.objectives.policy_gradient import GRPO
from phasetrace.training.objectives.supervised import NTP

Runs = dict[str, list[Results]]

_TITLES = {
    "pretrain": "pretraining",
    "mature": "GRPO, mature",
    "more": "more pretraining",
    "random": "GRPO, random rewards",
    "no-long-grpo": "GRPO, p_long 0",
}


@dataclass(kw_only=True)
class Settings(ParitySettings):
    p_long: Share = 0.25
    early_steps: Sequence[Count] = (100, 200, 300)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.early_steps or max(self.early_steps) >= self.steps:
            raise InputError(f"early_steps must come before the last of the {self.steps:,} steps.")


def describe(s: Settings) -> list[str]:
    return [
        f"{s.model()} is pretrained for {s.steps:,} steps of {s.batch_size}, with p_long {s.p_long} and with 0.",
        f"GRPO takes {s.rl_steps:,} steps of 16 × 4 samples from steps {list(s.early_steps)} and from the end, "
        "beside random rewards and more pretraining.",
    ]


def _early(step: int) -> str:
    return f"GRPO from step {step:,}"


def random_reward(prompts: list[str], trainer_state: Any) -> list[float]:
    generator = random.Random(seed_of(trainer_state.global_step, prompts))
    return [float(generator.random() < 0.5) for _ in prompts]


def with_long_answers(lab: Workspace, s: Settings, seed: int) -> dict[str, Results]:
    task, parent = s.task, pretrain(lab, s, seed, "pretrain", saves=s.early_steps, points=9, p_long=s.p_long)
    return {
        "pretrain": Results.of(parent),
        "mature": branch(lab, s, parent, seed, "mature", GRPO(task), points=10),
        **{_early(at): branch(lab, s, parent, seed, f"early-{at}", GRPO(task), step=at) for at in s.early_steps},
        "more": branch(lab, s, parent, seed, "more", NTP(task.demonstrations(s.p_long)), points=2),
        "random": branch(lab, s, parent, seed, "random", GRPO(task, reward=random_reward)),
    }


def without_long_answers(lab: Workspace, s: Settings, seed: int) -> dict[str, Results]:
    parent = pretrain(lab, s, seed, "no-long", p_long=0)
    return {"no-long-grpo": branch(lab, s, parent, seed, "no-long-grpo", GRPO(s.task), points=2)}


def _one(lab: Workspace, s: Settings, seed: int, has_long: bool) -> dict[str, Results]:
    return (with_long_answers if has_long else without_long_answers)(lab, s, seed)


def run(lab: Workspace, s: Settings) -> Runs:
    found = lab.each(_one, [(s, seed, has_long) for has_long in (True, False) for seed in lab.seeds])
    return {name: [one[name] for one in found if name in one] for part in found for name in part}


def judge(runs: Runs, s: Settings) -> list[Evidence]:
    greedy, length = ({name: lasts(runs[name], "greedy", metric) for name in runs} for metric in ("accuracy", "length"))
    sampled, expected = lasts(runs["pretrain"], "sampled"), sampled_accuracy(s.p_long)
    early = {at: runs[_early(at)] for at in s.early_steps}
    lengthened = [
        one.last("greedy")
        for own in early.values()
        for one in own
        if one.last("greedy", "length") >= 2 * max(1, one.curve("greedy", "length")[0])
    ]
    gains = most(lifted(one) and one.seen[-1] < 1.25 * one.seen[0] for one in runs["mature"])
    return [
        Evidence(
            "At p_long 0.25, sampling is better than chance and greedy decoding is not",
            "sampled 0.625, greedy 0.5",
            f"sampled {each_of(sampled)}; greedy {each_of(greedy['pretrain'])}",
            f"sampled within 0.04 and greedy within {CHANCE}, in most seeds",
            most(
                within(a, expected, 0.04) and within(b, 0.5, CHANCE)
                for a, b in zip(sampled, greedy["pretrain"], strict=True)
            ),
        ),
        Evidence(
            "Pretraining alone stays at chance even near 10 million sequences",
            "greedy 0.5",
            f"{each_of(greedy['more'])} after {amount(runs['more'][0].seen[-1])} sequences",
            f"within {CHANCE} in most seeds",
            most(within(one, 0.5, CHANCE) for one in greedy["more"]),
            large=True,
        ),
        Evidence(
            "GRPO from a mature checkpoint quickly nears full greedy accuracy",
            "near 1",
            f"{each_of(greedy['mature'])} after {s.rl_steps:,} steps",
            f"from under 0.75 to over {SOLVED}, on under a quarter of pretraining's sequences, in most seeds",
            gains,
        ),
        Evidence(
            "The jump in accuracy comes with longer answers",
            "length 1, then 50",
            f"{each_of(length['pretrain'])}, then {each_of(length['mature'])}",
            "from under 2 to within 5% of the bits, in most seeds",
            most(
                a < 2 and within(b, s.bits, s.bits / 20)
                for a, b in zip(length["pretrain"], length["mature"], strict=True)
            ),
        ),
        Evidence(
            "RL that starts too early can lengthen answers without making them right",
            "longer, and not reliably right",
            "; ".join(
                f"from step {at:,}, length {each_of(length[_early(at)])} and accuracy {each_of(greedy[_early(at)])}"
                for at in early
            ),
            f"length at least doubles, with accuracy under {SOLVED}, in some run",
            any(one < SOLVED for one in lengthened),
        ),
        Evidence(
            "Without long demonstrations, neither pretraining nor RL learns parity",
            "chance",
            each_of(greedy["no-long-grpo"]),
            f"within {CHANCE} of 0.5 in most seeds",
            most(within(one, 0.5, CHANCE) for one in greedy["no-long-grpo"]),
        ),
        Evidence(
            "The gain needs a valid reward",
            "no figure; the control is ours",
            f"{each_of(greedy['random'])} with random rewards",
            f"under {SOLVED} in most seeds, while the real reward gains",
            gains and most_below(greedy["random"], SOLVED),
        ),
    ]


def draw(runs: Runs, s: Settings) -> list[Figure]:
    def lines(metric: str, names: Any) -> list[Any]:
        return [over_sequences(_TITLES.get(name, name), runs[name], "greedy", metric) for name in names]

    seen, titles = runs["pretrain"][0].seen, {"accuracy": "Greedy accuracy", "length": "Greedy length"}
    whole = [
        Panel("Sequences", title, lines(metric, ["pretrain", "mature", *map(_early, s.early_steps)]))
        for metric, title in titles.items()
    ]
    late = [
        Panel("Sequences", title, lines(metric, ["mature", "more", "random", "no-long-grpo"]))
        for metric, title in titles.items()
    ]
    decoding = [over_sequences(name, runs["pretrain"], name) for name in ("greedy", "sampled")]
    decoding.append(line("(1 + p_long) / 2", seen, [sampled_accuracy(s.p_long)] * len(seen), guide=True))
    caption = "Lines are medians over seeds, and bands span them."
    return [
        Figure("Parity: pretraining, and GRPO branches", f"{caption} Below: the controls.", [*whole, *late]),
        Figure("Parity: what sampling shows in pretraining", caption, [Panel("Sequences", "Accuracy", decoding)]),
    ]


RECIPE = Recipe(
    {"laptop": Settings(bits=50), "paper": Settings(bits=50, early_steps=(200, 1000, 5000), **PAPER_SIZE)},
    describe,
    run,
    judge,
    draw,
)
