"""The recipe `toy-phases`: a linear model with skewed classes and a bottleneck expands, and then compresses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from phasetrace.recipes.framework.claim_rules import every, most, most_above
from phasetrace.recipes.framework.figures import LINES_CAPTION, median_line
from phasetrace.recipes.framework.recipe import OUR_TEST, SCALES, Evidence, Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.geometry.support import large_toy
from phasetrace.runs.claims import Figure, Line, Panel
from phasetrace.settings import Count, Positive, ValidatedSettings
from phasetrace.theory.toy_model import Initialisation, ToyTrajectory, train_toy_model

# By initialisation and condition, one trajectory for each seed.
Trajectories = dict[tuple[str, str], list[ToyTrajectory]]

_MAIN = "skewed classes"
# The paper's model and its three controls, with their keywords for `train_toy_model`.
CONDITIONS: dict[str, dict[str, Any]] = {
    _MAIN: {},
    "uniform classes": {"class_sizes": (2, 2, 2, 2)},
    "no bottleneck": {"width": 3},
    "squared error": {"squared_error": True},
}
_INITS: dict[Initialisation, str] = {"figure": "the figure's start", "random": "random starts"}
# The least change of RankMe that counts, as a rise and as a fall.
_RISE, _FALL = 0.02, 0.002
# The identities are those of gradient flow, so they are checked with steps that are this many times smaller.
_FINER = 25
# The large model takes this many times as many steps.
_LONGER = 8


@dataclass(kw_only=True)
class ToyPhasesSettings(ValidatedSettings):
    """The number of steps of gradient descent, and its learning rate."""

    steps: Count = 300
    rate: Positive = 0.25


@dataclass(frozen=True)
class ToyResults:
    """The trajectories of the paper's four classes, and the curves of the large model."""

    four_classes: Trajectories
    large: large_toy.LargeToyCurves


def describe(settings: ToyPhasesSettings) -> list[str]:
    return [
        f"Classes of 2, 2, 1 and 1 samples in 2 dimensions take {settings.steps:,} steps at a rate of {settings.rate}, "
        "from the start in the paper's figure and from random ones, with three controls.",
        f"The identities are checked from balanced starts, with steps {_FINER} times smaller.",
        f"A larger model of {large_toy.FREQUENT} frequent and {large_toy.RARE} rare classes in {large_toy.WIDTH} "
        f"dimensions takes {_LONGER * settings.steps:,} steps from small random values, with the same controls.",
    ]


def run(workspace: Workspace, settings: ToyPhasesSettings) -> ToyResults:
    def train_seeds(init: Initialisation, finer: int = 1, **condition: Any) -> list[ToyTrajectory]:
        steps, rate = settings.steps * finer, settings.rate / finer
        return [train_toy_model(seed, init, steps=steps, learning_rate=rate, **condition) for seed in workspace.seeds]

    results: Trajectories = {
        (init, name): train_seeds(init, **CONDITIONS[name]) for init in _INITS for name in CONDITIONS
    }
    results["balanced", _MAIN] = train_seeds("balanced", _FINER)
    return ToyResults(results, large_toy.train_large_toy(workspace.seeds, _LONGER * settings.steps))


def _largest_fall(rankme: Any) -> float:
    """Return the largest fall of a RankMe curve that follows an expansion.

    The fall need not last, since that would depend on when training stops.
    """
    expanded = rankme - np.minimum.accumulate(rankme) > _RISE
    lowest_later = np.minimum.accumulate(rankme[::-1])[::-1]
    return float((rankme - lowest_later)[expanded].max(initial=0))


def _reuses_a_direction(toy: ToyTrajectory) -> bool:
    """Return whether, after RankMe's peak, the rare classes move mostly along the top direction, which grows most."""
    rankme, (_, values, directions) = toy.rankme(), np.linalg.svd(toy.features, full_matrices=False)
    peak = rankme.argmin() + rankme[rankme.argmin() :].argmax()
    rare, growth = (toy.features[-1] - toy.features[peak])[toy.labels >= 2], values[-1] - values[peak]
    return bool(np.square(rare @ directions[-1, 0]).sum() > np.square(rare).sum() / 2 and growth[0] > growth[1])


def judge(results: ToyResults, settings: ToyPhasesSettings) -> list[Evidence]:
    return [*_judge_four_classes(results.four_classes), *large_toy.judge_large_toy(results.large)]


def _judge_four_classes(results: Trajectories) -> list[Evidence]:
    rankme = {key: [toy.rankme() for toy in seeds] for key, seeds in results.items() if key[0] in _INITS}
    falls = {key: np.array([_largest_fall(curve) for curve in curves]) for key, curves in rankme.items()}

    def describe_falls(init: str, name: str) -> str:
        counted = falls[init, name][falls[init, name] > _FALL]
        lasting = sum(curve[curve.argmin() :].max() - curve[-1] > _FALL for curve in rankme[init, name])
        size = f", by {np.median(counted):.4f}; {lasting} end below their peak" if len(counted) else ""
        return f"{len(counted)} of {len(falls[init, name])} seeds fall{size}"

    def compresses(claim: str, paper: str, init: str) -> Evidence:
        rule = f"RankMe rises by {_RISE} and then falls by {_FALL}, in most seeds"
        return Evidence(claim, paper, describe_falls(init, _MAIN), rule, most_above(falls[init, _MAIN], _FALL))

    def control(name: str, claim: str, paper: str) -> Evidence:
        holds = most(
            curve[-1] > curve.min() + _RISE and _largest_fall(curve) < _FALL for curve in rankme["figure", name]
        )
        rule = f"RankMe rises by {_RISE} with no fall of {_FALL} after, in most seeds, from the figure's start"
        return Evidence(claim, paper, describe_falls("figure", name), rule, holds)

    def frequent_first(claim: str, paper: str, init: str) -> Evidence:
        steps = np.array([toy.steps_to_learn() for toy in results[init, _MAIN]])
        first = steps[:, :2].max(axis=1) < steps[:, 2:].min(axis=1)
        rule = "both are learned before either rare class, in most seeds"
        return Evidence(claim, paper, f"in {first.sum()} of {len(first)} seeds", rule, most(first))

    def identity(claim: str, error_of: Callable[[ToyTrajectory], float]) -> Evidence:
        errors = list(map(error_of, results["balanced", _MAIN]))
        measured = f"a relative error of at most {max(errors):.1e}"
        return Evidence(claim, "exactly", measured, "under 0.01 in every seed", every(error < 0.01 for error in errors))

    reusing = list(map(_reuses_a_direction, results["figure", _MAIN]))
    model_falls, *control_falls = (int((falls["random", name] > _FALL).sum()) for name in CONDITIONS)
    sign_changes = [bool(np.ptp(np.sign(toy.gains()), axis=0).any()) for toy in results["balanced", _MAIN]]
    return [
        compresses("Skewed classes and a bottleneck give expansion, then compression", "in its figure", "figure"),
        compresses("That holds from random starts too", OUR_TEST, "random"),
        control("uniform classes", "With uniform classes there is no such compression", "expansion continues"),
        control("no bottleneck", "Without the bottleneck there is none", "expansion continues"),
        control("squared error", "With squared error there is none", "the rank expands and saturates"),
        Evidence(
            "From random starts, each control falls less often than the model",
            OUR_TEST,
            f"the model in {model_falls} seeds, and the controls in {', '.join(map(str, control_falls))}",
            "each in under half as many seeds",
            max(control_falls) < model_falls / 2,
        ),
        frequent_first("Frequent classes separate first", "in its figure", "figure"),
        frequent_first("They do from random starts too", OUR_TEST, "random"),
        Evidence(
            "Later classes reuse the same directions, which then grow unequally",
            "its reading of the figure",
            f"in {sum(reusing)} of {len(reusing)} seeds",
            "after RankMe's peak, the rare classes move mostly along the top direction, and it grows by more than the "
            "other, in most seeds",
            most(reusing),
        ),
        identity("The flow conserves FᵀF - WWᵀ", ToyTrajectory.conservation_error),
        identity("From a balanced start, the singular values of F and W stay paired", ToyTrajectory.pairing_error),
        identity("A paired singular value follows ds/dt = -η g s", ToyTrajectory.motion_error),
        Evidence(
            "The sign of g changes with training",
            "it can",
            f"in {sum(sign_changes)} of {len(sign_changes)} seeds",
            "in some seed",
            any(sign_changes),
        ),
    ]


def draw(results: ToyResults, settings: ToyPhasesSettings) -> list[Figure]:
    def rankme_panel(init: Initialisation, names: list[str]) -> Panel:
        steps = range(settings.steps + 1)
        lines = [median_line(name, steps, [toy.rankme() for toy in results.four_classes[init, name]]) for name in names]
        return Panel(f"Step, from {_INITS[init]}", "RankMe", lines)

    narrow, toy = [name for name in CONDITIONS if name != "no bottleneck"], results.four_classes["figure", _MAIN][0]
    rankme = [rankme_panel(init, names) for names in (narrow, ["no bottleneck"]) for init in _INITS]
    classes = [f"class {label + 1}, {'frequent' if label < 2 else 'rare'}" for label in range(4)]
    features = [Line(classes[label], *toy.features[:, sample].T.tolist()) for sample, label in enumerate(toy.labels)]
    weights = [Line(name, *toy.weights[:, :, label].T.tolist()) for label, name in enumerate(classes)]
    return [
        Figure("The linear model and its controls", LINES_CAPTION, rankme),
        Figure(
            "Paths of the features and the head's vectors",
            "The first seed. The rare classes start at the origin.",
            [Panel("Feature 1", "Feature 2", features), Panel("Weight 1", "Weight 2", weights)],
        ),
        large_toy.draw_large_toy(results.large),
    ]


RECIPE = Recipe(
    dict.fromkeys(SCALES, ToyPhasesSettings()), describe, run, judge, draw, dict.fromkeys(SCALES, range(20))
)
