"""The recipe `geometry-intervention`: does compression help a model, or only accompany its training?

A penalty gives three arms, which differ in RankMe but not in loss. They are compared on tasks that need short and
long contexts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from phasetrace import NTP, Accuracy, Geometry, Intervention, Loss, RankPenalty, Run, Scratch, trace, train
from phasetrace.console import join_and
from phasetrace.keys import CHOICES, ORIGINAL, control_variant, noise_variant, scale_variant
from phasetrace.recipes.framework.claim_rules import clearly_above, every
from phasetrace.recipes.framework.curves import LOSS, RANKME, CurveKey, RunCurves, list_values, read_curves
from phasetrace.recipes.framework.figures import LINES_CAPTION, median_line, runs_line
from phasetrace.recipes.framework.recipe import OPEN_QUESTION, SCALES, Evidence, Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.geometry.support.echo_task import LAGS, Echoes, NextEcho
from phasetrace.runs.claims import Figure, Panel
from phasetrace.settings import Count, Positive, ValidatedSettings

# The direction of each arm's penalty on RankMe, with its title.
_ARMS = {"up": "held up", "none": "no penalty", "down": "driven down"}
_MAX_LOSS_GAP, _MIN_DIFFERENCE = 0.02, 0.02
# An arm that is more accurate than this leaves another no room to be better.
_CEILING = 0.95


@dataclass(kw_only=True)
class GeometryInterventionSettings(ValidatedSettings):
    """The settings of `geometry-intervention`, with laptop scale as the defaults.

    `penalty` is the weight of the penalty on RankMe, and `compressed_to` the RankMe that one arm is driven down to.
    `head` is the number of top directions, and `noise` the variance added, as a multiple of the total variance.
    """

    layers: Count = 2
    width: Count = 32
    steps: Count = 1000
    batch_size: Count = 32
    learning_rate: Positive = 5e-3
    penalty: Positive = 0.1
    compressed_to: Positive = 8.0
    checkpoints: Count = 10
    head: Count = 4
    noise: Positive = 2.0
    problems: Count = 300


@dataclass(frozen=True)
class ArmCurves:
    """What was measured of one arm of the experiment, with one seed.

    Attributes:
        training: RankMe and the loss over its training.
        matched: The index of its matched checkpoint, the one whose loss is nearest the worst arm's final loss.
        edited: The accuracies of that checkpoint, with and without edits to its hidden states.
        last: The accuracies of its last checkpoint.
    """

    training: RunCurves
    matched: int
    edited: RunCurves
    last: RunCurves

    def accuracy(self, variant: str = ORIGINAL) -> list[float]:
        """Return the matched checkpoint's accuracy at each lag, under the edit that `variant` names."""
        return [self.edited.final(variant, measure=f"lag-{lag}") for lag in LAGS]

    def last_accuracy(self) -> list[float]:
        """Return the last checkpoint's accuracy at each lag."""
        return [self.last.final(CHOICES, measure=f"lag-{lag}") for lag in LAGS]

    def edit_cost(self, variant: str) -> Any:
        """Return the accuracy that an edit costs at each lag, beyond that of an equal edit in random directions."""
        return np.subtract(self.accuracy(control_variant(variant)), self.accuracy(variant))

    def matched_value(self, key: CurveKey) -> float:
        """Return a training curve's value at the matched checkpoint."""
        return self.training.curve(*key)[self.matched]


def describe(settings: GeometryInterventionSettings) -> list[str]:
    return [
        f"A GPT-NeoX of {settings.layers} layers and width {settings.width} takes {settings.steps:,} steps of "
        f"{settings.batch_size} texts, in which a word mostly repeats the one {list(LAGS)} places before. Its RankMe "
        f"is held up, left alone, or driven down to {settings.compressed_to:g}, with a weight of {settings.penalty}.",
        f"At equal steps and at equal loss, each arm picks the next of 16 words, {settings.problems} times a lag. "
        f"Its top {settings.head} directions and the rest are then removed, or given noise of {settings.noise:g} times "
        "the total variance.",
    ]


def _pretrain(workspace: Workspace, settings: GeometryInterventionSettings, arm: Any, seed: int) -> RunCurves:
    task, spacing = Echoes(), f"linear:{settings.checkpoints}"
    # Without a target RankMe falls to 1, which is collapse and not compression.
    target = settings.compressed_to if arm == "down" else None
    run = train(
        Scratch("gpt_neox", layers=settings.layers, width=settings.width),
        NTP(task.demonstrations(), batch_size=settings.batch_size),
        measures=[Geometry(task.probe()), Loss(task.demonstrations())],
        steps=settings.steps,
        learning_rate=settings.learning_rate,
        warmup_steps=min(50, settings.steps // 10),
        rank_penalty=None if arm == "none" else RankPenalty(arm, settings.penalty, target),
        save_at=spacing,
        measure_at=spacing,
        **workspace.train_options(arm, seed=seed),
    )
    return read_curves(run)


def _evaluate(
    workspace: Workspace, settings: GeometryInterventionSettings, arm: str, seed: int, trainings: dict[str, Any]
) -> ArmCurves:
    """Measure one arm's accuracies. `trainings` has the training curves of every arm, for each seed."""
    arms = {name: seeds[workspace.seeds.index(seed)] for name, seeds in trainings.items()}
    worst_loss = max(curves.final(*LOSS) for curves in arms.values())
    matched = int(np.abs(np.array(arms[arm].curve(*LOSS)) - worst_loss).argmin())
    saved, probe = Run.open(workspace.out(arm, "seed", seed)).checkpoints(), Echoes().probe()
    edits, accuracies = [], []
    for lag in LAGS:
        # Each seed has problems of its own, so that the interval over seeds covers their noise too.
        task, name = NextEcho(lag=lag, test_size=settings.problems, seed=seed), f"lag-{lag}"
        edits.append(Intervention(task, probe, head=settings.head, scales=[0], noise=[settings.noise], name=name))
        accuracies.append(Accuracy(task, name=name))
    edited = trace(saved[matched], edits, **workspace.trace_options(arm, "seed", seed, "step", saved[matched].step))
    last = trace(saved[-1], accuracies, **workspace.trace_options(arm, "seed", seed, "end"))
    return ArmCurves(arms[arm], matched, read_curves(edited), read_curves(last))


def run(workspace: Workspace, settings: GeometryInterventionSettings) -> dict[str, list[ArmCurves]]:
    trainings = workspace.map_seeds(_pretrain, settings, _ARMS)
    return workspace.map_seeds(partial(_evaluate, trainings=trainings), settings, _ARMS)


def judge(arms: dict[str, list[ArmCurves]], settings: GeometryInterventionSettings) -> list[Evidence]:
    rankme = np.array([[arm.matched_value(RANKME) for arm in seeds] for seeds in arms.values()])
    losses = np.array([[arm.matched_value(LOSS) for arm in seeds] for seeds in arms.values()])
    gaps = losses.max(axis=0) / losses.min(axis=0) - 1
    losses_match = every(gaps < _MAX_LOSS_GAP)

    def exceeds(claim: str, quantity: str, differences: Sequence[float], *conditions: tuple[str, bool]) -> Evidence:
        """Judge a difference. There is no verdict unless each condition, which is words and a truth, is met."""
        rule = f"over {_MIN_DIFFERENCE} on average, and beyond the 95% interval over seeds"
        rule += f"; if {join_and([words for words, _ in conditions])}" if conditions else ""
        holds = clearly_above(differences, _MIN_DIFFERENCE) if all(is_met for _, is_met in conditions) else None
        return Evidence(claim, OPEN_QUESTION, f"{quantity}: {list_values(differences)}", rule, holds)

    def has_room(accuracies: list[float]) -> tuple[str, bool]:
        return f"the other arm is under {_CEILING}", bool(np.mean(accuracies) < _CEILING)

    matched = ("the losses match", losses_match)
    held_up = [up.accuracy()[-1] for up in arms["up"]]
    no_head, no_tail = scale_variant("head", 0), scale_variant("tail", 0)
    noisy_tail, pairs = noise_variant("tail", settings.noise), list(zip(arms["down"], arms["up"], strict=True))
    by_arm = [f"{title} {list_values(seeds)}" for title, seeds in zip(_ARMS.values(), rankme, strict=True)]
    return [
        Evidence(
            "The penalty moves RankMe both ways, and the arms can be matched on loss",
            OPEN_QUESTION,
            f"{'; '.join(by_arm)}; losses within {gaps.max():.1%}",
            f"by 10% each way, with losses within {_MAX_LOSS_GAP:.0%}, in every seed",
            losses_match and every(rankme[0] > 1.1 * rankme[1]) and every(rankme[2] < 0.9 * rankme[1]),
        ),
        exceeds(
            "At equal loss, compression helps with long contexts",
            f"accuracy at lag {LAGS[-1]}, driven down less held up (which has {list_values(held_up)})",
            [down.accuracy()[-1] - up.accuracy()[-1] for down, up in pairs],
            matched,
            has_room(held_up),
        ),
        exceeds(
            "At equal steps, it does",
            "the same",
            [down.last_accuracy()[-1] - up.last_accuracy()[-1] for down, up in pairs],
            has_room([up.last_accuracy()[-1] for up in arms["up"]]),
        ),
        exceeds(
            "Removing the tail costs more than removing the head",
            "by how much, each beyond its control, over all lags, with no penalty",
            [np.mean(arm.edit_cost(no_tail) - arm.edit_cost(no_head)) for arm in arms["none"]],
        ),
        exceeds(
            "It costs long contexts more than short ones",
            f"its cost beyond the control at lag {LAGS[-1]} less that at lag {LAGS[0]}, with no penalty",
            [arm.edit_cost(no_tail)[-1] - arm.edit_cost(no_tail)[0] for arm in arms["none"]],
        ),
        exceeds(
            "Compression makes the tail more fragile",
            "the cost of noise there beyond its control, driven down less held up",
            [np.mean(down.edit_cost(noisy_tail) - up.edit_cost(noisy_tail)) for down, up in pairs],
            matched,
        ),
    ]


def draw(arms: dict[str, list[ArmCurves]], settings: GeometryInterventionSettings) -> list[Figure]:
    titled = {_ARMS[name]: seeds for name, seeds in arms.items()}

    def training_panel(title: str, key: CurveKey) -> Panel:
        lines = [runs_line(name, [arm.training for arm in seeds], *key, x="steps") for name, seeds in titled.items()]
        return Panel("Step", title, lines)

    def lag_panel(title: str, variant: str) -> Panel:
        lines, control = [], control_variant(variant)
        for name, seeds in titled.items():
            lines.append(median_line(name, LAGS, [arm.accuracy(variant) for arm in seeds], dots=True))
            if variant != ORIGINAL:
                lines.append(median_line(name, LAGS, [arm.accuracy(control) for arm in seeds], guide=True))
        return Panel("Lag", f"Accuracy, {title}", lines, log_x=True)

    training = [training_panel("RankMe", RANKME), training_panel("Held-out loss", LOSS)]
    ends = [
        median_line(name, LAGS, [arm.last_accuracy() for arm in seeds], dots=True) for name, seeds in titled.items()
    ]
    scores = [lag_panel("at equal loss", ORIGINAL), Panel("Lag", "Accuracy, at equal steps", ends, log_x=True)]
    edits = [lag_panel(f"{part} removed", scale_variant(part, 0)) for part in ("head", "tail")]
    edits += [lag_panel(f"noisy {part}", noise_variant(part, settings.noise)) for part in ("head", "tail")]
    caption = f"{LINES_CAPTION} Guessing gets 0.06."
    return [
        Figure("Three geometries from one training", caption, [*training, *scores]),
        Figure("Head and tail, perturbed at equal loss", f"{caption} Dashed: as far, in random directions.", edits),
    ]


_PAPER = GeometryInterventionSettings(layers=6, width=48, steps=50_000, batch_size=256, checkpoints=100, problems=5000)
RECIPE = Recipe(
    {"laptop": GeometryInterventionSettings(), "paper": _PAPER},
    describe,
    run,
    judge,
    draw,
    seeds=dict.fromkeys(SCALES, range(5)),
    version=2,
)
