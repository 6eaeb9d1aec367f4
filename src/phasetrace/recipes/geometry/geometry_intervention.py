"""Does compression help, or only come along? Models that differ in RankMe but not in loss, by the context needed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from phasetrace.measures.behaviour.accuracy import Accuracy
from phasetrace.measures.behaviour.intervention import Intervention
from phasetrace.measures.behaviour.loss import Loss
from phasetrace.measures.geometry.geometry import Geometry
from phasetrace.models.from_scratch import Scratch
from phasetrace.recipes.framework.claim_rules import every
from phasetrace.recipes.framework.curves import Results, each_of, line
from phasetrace.recipes.framework.recipe import OPEN_QUESTION, Evidence, Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.geometry.echo_task import LAGS, Echoes, NextEcho
from phasetrace.runs.claims import Figure, Panel
from phasetrace.runs.run import Run
from phasetrace.settings import Count, Positive, ValidatedSettings
from phasetrace.sweep.trace import trace
from phasetrace.training.objectives.rank_penalty import RankPenalty
from phasetrace.training.objectives.supervised import NTP
from phasetrace.training.train import train

ARMS: dict[Any, str] = {"up": "held up", "none": "no penalty", "down": "driven down"}
RANKME, LOSS = ("last", "rankme", "geometry"), ("held-out", "loss", "loss")
_PARTS = ("head", "tail")
_MATCHED, _DIFFERENCE = 0.02, 0.02


@dataclass(kw_only=True)
class Settings(ValidatedSettings):
    layers: Count = 2
    width: Count = 32
    steps: Count = 2000
    batch_size: Count = 32
    learning_rate: Positive = 5e-3
    penalty: Positive = 0.1
    compressed_to: Positive = 8.0
    checkpoints: Count = 20
    head: Count = 4
    noise: Positive = 2.0
    problems: Count = 300


@dataclass(frozen=True)
class Arm:
    """`matched` is the place of the checkpoint whose loss is nearest the worst arm's last. `edited` is of it."""

    training: Results
    matched: int
    edited: Results
    at_the_end: Results

    def accuracy(self, variant: str = "original") -> list[float]:
        return [self.edited.last(variant, measure=f"lag-{lag}") for lag in LAGS]

    def last_accuracy(self) -> list[float]:
        return [self.at_the_end.last("choices", measure=f"lag-{lag}") for lag in LAGS]

    def value(self, key: tuple[str, str, str]) -> float:
        return self.training.curve(*key)[self.matched]


def describe(s: Settings) -> list[str]:
    return [
        f"A GPT-NeoX of {s.layers} layers and width {s.width} takes {s.steps:,} steps of {s.batch_size} texts, in "
        f"which a word mostly repeats the one {list(LAGS)} places before. Its RankMe is held up, left alone, or driven "
        f"down to {s.compressed_to:g}, with a weight of {s.penalty}.",
        f"At equal steps and at equal loss, each arm picks the next of four words, {s.problems} times a lag. Its top "
        f"{s.head} directions and the rest are then removed, or given noise of {s.noise:g} times the total variance.",
    ]


def pretrain(lab: Workspace, s: Settings, arm: Any, seed: int) -> Results:
    task, spacing = Echoes(), f"linear:{s.checkpoints}"
    # Without a target RankMe falls to 1, which is collapse and not compression.
    target = s.compressed_to if arm == "down" else None
    run = train(
        Scratch("gpt_neox", layers=s.layers, width=s.width),
        NTP(task.demonstrations(), batch_size=s.batch_size),
        measures=[Geometry(task.probe()), Loss(task.demonstrations())],
        steps=s.steps,
        learning_rate=s.learning_rate,
        warmup_steps=min(50, s.steps // 10),
        rank_penalty=None if arm == "none" else RankPenalty(arm, s.penalty, target),
        save_at=spacing,
        measure_at=spacing,
        seed=seed,
        device=lab.device,
        out=lab.out(arm, "seed", seed),
    )
    return Results.of(run)


def perturb(lab: Workspace, s: Settings, arm: str, seed: int, training: Results, loss: float) -> Arm:
    saved, probe = Run.open(lab.out(arm, "seed", seed)).checkpoints(), Echoes().probe()
    matched = int(np.abs(np.array(training.curve(*LOSS)) - loss).argmin())
    tasks = {f"lag-{lag}": NextEcho(lag=lag, test_size=s.problems) for lag in LAGS}
    edits = [
        Intervention(one, probe, head=s.head, scales=[0], noise=[s.noise], name=name) for name, one in tasks.items()
    ]
    plain = [Accuracy(one, name=name) for name, one in tasks.items()]
    edited = trace(saved[matched], edits, lab.out(arm, "seed", seed, "step", saved[matched].step), device=lab.device)
    last = trace(saved[-1], plain, lab.out(arm, "seed", seed, "end"), device=lab.device)
    return Arm(training, matched, Results.of(edited), Results.of(last))


def run(lab: Workspace, s: Settings) -> dict[str, list[Arm]]:
    cases = [(arm, seed) for arm in ARMS for seed in lab.seeds]
    trained = dict(zip(cases, lab.each(pretrain, [(s, *case) for case in cases]), strict=True))
    worst = {seed: max(trained[arm, seed].last(*LOSS) for arm in ARMS) for seed in lab.seeds}
    found = iter(lab.each(perturb, [(s, arm, seed, trained[arm, seed], worst[seed]) for arm, seed in cases]))
    return {arm: [next(found) for _ in lab.seeds] for arm in ARMS}


def judge(arms: dict[str, list[Arm]], s: Settings) -> list[Evidence]:
    ranks, losses = (np.array([[one.value(key) for one in own] for own in arms.values()]) for key in (RANKME, LOSS))
    gaps, up, down = losses.max(axis=0) / losses.min(axis=0) - 1, arms["up"], arms["down"]
    matched = every(gaps < _MATCHED)

    def exceeds(claim: str, what: str, differences: Sequence[float], *, needs_match: bool = True) -> Evidence:
        holds = every(one > _DIFFERENCE for one in differences) if matched or not needs_match else None
        rule = f"over {_DIFFERENCE} in every seed" + ", if the losses match" * needs_match
        return Evidence(claim, OPEN_QUESTION, f"{what}: {each_of(differences)}", rule, holds)

    def cost(one: Arm, variant: str) -> Any:
        """Beyond that of moving the states as far in random directions."""
        return np.subtract(one.accuracy(f"{variant}-random"), one.accuracy(variant))

    noisy = {part: f"{part}-noise-{s.noise:g}" for part in _PARTS}
    pairs, plain = list(zip(down, up, strict=True)), arms["none"]
    return [
        Evidence(
            "The penalty moves RankMe both ways, and the arms can be matched on loss",
            OPEN_QUESTION,
            "; ".join(f"{title} {each_of(own)}" for title, own in zip(ARMS.values(), ranks, strict=True))
            + f"; losses within {gaps.max():.1%}",
            f"by 10% each way, with losses within {_MATCHED:.0%}, in every seed",
            matched and every(ranks[0] > 1.1 * ranks[1]) and every(ranks[2] < 0.9 * ranks[1]),
        ),
        exceeds(
            "At equal loss, compression helps with long contexts",
            f"accuracy at lag {LAGS[-1]}, driven down less held up",
            [a.accuracy()[-1] - b.accuracy()[-1] for a, b in pairs],
        ),
        exceeds(
            "At equal steps, it does",
            "the same",
            [a.last_accuracy()[-1] - b.last_accuracy()[-1] for a, b in pairs],
            needs_match=False,
        ),
        exceeds(
            "Removing the tail costs more than removing the head",
            "by how much, each beyond its control, over all lags, with no penalty",
            [np.mean(cost(one, "tail-remove") - cost(one, "head-remove")) for one in plain],
            needs_match=False,
        ),
        exceeds(
            "It costs long contexts more than short ones",
            f"its cost beyond the control at lag {LAGS[-1]} less that at lag {LAGS[0]}, with no penalty",
            [cost(one, "tail-remove")[-1] - cost(one, "tail-remove")[0] for one in plain],
            needs_match=False,
        ),
        exceeds(
            "Compression makes the tail more fragile",
            "the cost of noise there beyond its control, driven down less held up",
            [np.mean(cost(a, noisy["tail"]) - cost(b, noisy["tail"])) for a, b in pairs],
        ),
    ]


def draw(arms: dict[str, list[Arm]], s: Settings) -> list[Figure]:
    def by_lag(title: str, variant: str) -> Panel:
        lines = [
            line(ARMS[arm], LAGS, [one.accuracy(variant + suffix) for one in own], dots=not suffix, guide=bool(suffix))
            for arm, own in arms.items()
            for suffix in ["", *["-random"] * (variant != "original")]
        ]
        return Panel("Lag", f"Accuracy, {title}", lines, log_x=True)

    steps = arms["none"][0].training.steps
    training = [
        Panel("Step", title, [line(ARMS[arm], steps, [one.training.curve(*key) for one in arms[arm]]) for arm in ARMS])
        for key, title in ((RANKME, "RankMe"), (LOSS, "Held-out loss"))
    ]
    ends = [line(ARMS[arm], LAGS, [one.last_accuracy() for one in own], dots=True) for arm, own in arms.items()]
    scores = [by_lag("at equal loss", "original"), Panel("Lag", "Accuracy, at equal steps", ends, log_x=True)]
    edits = [by_lag(f"{part} removed", f"{part}-remove") for part in _PARTS]
    edits += [by_lag(f"noisy {part}", f"{part}-noise-{s.noise:g}") for part in _PARTS]
    caption = "Lines are medians over seeds, and bands span them. Ignoring the context gets about 0.3."
    return [
        Figure("Three geometries from one training", caption, [*training, *scores]),
        Figure("Head and tail, perturbed at equal loss", f"{caption} Dashed: as far, in random directions.", edits),
    ]


RECIPE = Recipe(
    {
        "laptop": Settings(),
        "paper": Settings(layers=6, width=48, steps=50_000, batch_size=256, checkpoints=100, problems=5000),
    },
    describe,
    run,
    judge,
    draw,
)
