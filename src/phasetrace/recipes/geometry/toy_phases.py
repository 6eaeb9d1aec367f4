"""A linear model under cross-entropy, with skewed classes and a bottleneck, expands and then compresses a little."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from phasetrace.recipes.framework.claim_rules import every, most, most_above
from phasetrace.recipes.framework.curves import line
from phasetrace.recipes.framework.recipe import SCALES, Evidence, Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.runs.claims import Figure, Line, Panel
from phasetrace.settings import Count, Positive, ValidatedSettings
from phasetrace.theory.toy_model import Paths, Start, descend

# By start and variant, a path for each seed.
Descents = dict[tuple[str, str], list[Paths]]

_VARIANTS: dict[str, dict[str, Any]] = {
    "skewed classes": {},
    "uniform classes": {"counts": (2, 2, 2, 2)},
    "no bottleneck": {"width": 3},
    "squared error": {"squared_error": True},
}
_STARTS: tuple[Start, ...] = ("figure", "random")
# The least change of RankMe that counts, as a rise and as a fall.
_RISE, _FALL = 0.02, 0.002
_SMALLER_STEPS = 25
_OURS = "no figure; the test is ours"


@dataclass(kw_only=True)
class Settings(ValidatedSettings):
    steps: Count = 300
    rate: Positive = 0.25


def describe(s: Settings) -> list[str]:
    return [
        f"Classes of 2, 2, 1 and 1 samples in 2 dimensions take {s.steps:,} steps at a rate of {s.rate}, from the "
        "start in the paper's figure and from random ones, with three controls.",
        f"The identities are checked from balanced starts, with steps {_SMALLER_STEPS} times smaller.",
    ]


def run(lab: Workspace, s: Settings) -> Descents:
    found: Descents = {
        (start, name): [descend(seed, start, steps=s.steps, rate=s.rate, **variant) for seed in lab.seeds]
        for start in _STARTS
        for name, variant in _VARIANTS.items()
    }
    small: dict[str, Any] = {"steps": s.steps * _SMALLER_STEPS, "rate": s.rate / _SMALLER_STEPS}
    return found | {("balanced", "skewed classes"): [descend(seed, "balanced", **small) for seed in lab.seeds]}


def compression(rankme: Any) -> float:
    """The largest fall that follows an expansion, whether or not it lasts: that would depend on when one stops."""
    expanded = rankme - np.minimum.accumulate(rankme) > _RISE
    lowest_later = np.minimum.accumulate(rankme[::-1])[::-1]
    return float((rankme - lowest_later)[expanded].max(initial=0))


def reuses_a_direction(paths: Paths) -> bool:
    rankme, (_, values, directions) = paths.rankme(), np.linalg.svd(paths.features, full_matrices=False)
    peak = rankme.argmin() + rankme[rankme.argmin() :].argmax()
    rare, growth = (paths.features[-1] - paths.features[peak])[paths.labels >= 2], values[-1] - values[peak]
    return bool(np.square(rare @ directions[-1, 0]).sum() > np.square(rare).sum() / 2 and growth[0] > growth[1])


def judge(found: Descents, s: Settings) -> list[Evidence]:
    falls = {key: [compression(one.rankme()) for one in paths] for key, paths in found.items() if key[0] in _STARTS}

    def told(start: str, name: str) -> str:
        own, curves = np.array(falls[start, name]), [one.rankme() for one in found[start, name]]
        lasting = sum(curve[curve.argmin() :].max() - curve[-1] > _FALL for curve in curves)
        size = f", by {np.median(own[own > _FALL]):.4f}; {lasting} end below their peak" if (own > _FALL).any() else ""
        return f"{(own > _FALL).sum()} of {len(own)} seeds fall{size}"

    def control(name: str, claim: str, paper: str) -> Evidence:
        curves = [one.rankme() for one in found["figure", name]]
        holds = most(one[-1] > one.min() + _RISE and compression(one) < _FALL for one in curves)
        rule = f"RankMe rises by {_RISE} with no fall of {_FALL} after, in most seeds, from the figure's start"
        return Evidence(claim, paper, told("figure", name), rule, holds)

    def frequent_first(claim: str, paper: str, start: str) -> Evidence:
        steps = np.array([one.learned_at() for one in found[start, main]])
        first = steps[:, :2].max(axis=1) < steps[:, 2:].min(axis=1)
        rule = "both are learned before either rare class, in most seeds"
        return Evidence(claim, paper, f"in {first.sum()} of {len(first)} seeds", rule, most(first))

    def identity(claim: str, errors: list[float]) -> Evidence:
        return Evidence(
            claim,
            "exactly",
            f"a relative error of at most {max(errors):.1e}",
            "under 0.01 in every seed",
            every(one < 0.01 for one in errors),
        )

    rule, main = f"RankMe rises by {_RISE} and then falls by {_FALL}, in most seeds", "skewed classes"
    balanced, reusing = found["balanced", main], list(map(reuses_a_direction, found["figure", main]))
    often = [sum(one > _FALL for one in falls["random", name]) for name in _VARIANTS]
    turning = [bool(np.ptp(np.sign(one.gains()), axis=0).any()) for one in balanced]
    return [
        Evidence(
            "Skewed classes and a bottleneck give expansion, then compression",
            "in its figure",
            told("figure", main),
            rule,
            most_above(falls["figure", main], _FALL),
        ),
        Evidence(
            "That holds from random starts too",
            _OURS,
            told("random", main),
            rule,
            most_above(falls["random", main], _FALL),
        ),
        control("uniform classes", "With uniform classes there is no such compression", "expansion continues"),
        control("no bottleneck", "Without the bottleneck there is none", "expansion continues"),
        control("squared error", "With squared error there is none", "the rank expands and saturates"),
        Evidence(
            "From random starts, each control falls less often than the model",
            _OURS,
            f"the model in {often[0]} seeds, and the controls in {', '.join(map(str, often[1:]))}",
            "each in under half as many seeds",
            max(often[1:]) < often[0] / 2,
        ),
        frequent_first("Frequent classes separate first", "in its figure", "figure"),
        frequent_first("They do from random starts too", _OURS, "random"),
        Evidence(
            "Later classes reuse the same directions, which then grow unequally",
            "its reading of the figure",
            f"in {sum(reusing)} of {len(reusing)} seeds",
            "after RankMe's peak, the rare classes move mostly along the top direction, and it grows by more than the "
            "other, in most seeds",
            most(reusing),
        ),
        identity("The flow conserves FᵀF - WWᵀ", [one.drift() for one in balanced]),
        identity(
            "From a balanced start, the singular values of F and W stay paired",
            [one.pairing_error() for one in balanced],
        ),
        identity("A paired singular value follows ds/dt = -η g s", [one.motion_error() for one in balanced]),
        Evidence(
            "The sign of g changes with training",
            "it can",
            f"in {sum(turning)} of {len(turning)} seeds",
            "in some seed",
            any(turning),
        ),
    ]


def draw(found: Descents, s: Settings) -> list[Figure]:
    def curves(start: str, names: list[str]) -> list[Line]:
        return [line(name, range(s.steps + 1), [one.rankme() for one in found[start, name]]) for name in names]

    narrow, paths = [name for name in _VARIANTS if name != "no bottleneck"], found["figure", "skewed classes"][0]
    ranks = [
        Panel(f"Step, from {words}", "RankMe", curves(start, names))
        for names in (narrow, ["no bottleneck"])
        for start, words in zip(_STARTS, ("the figure's start", "random starts"), strict=True)
    ]
    names = [f"class {label + 1}, {'frequent' if label < 2 else 'rare'}" for label in range(4)]
    features = [Line(names[label], *paths.features[:, at].T.tolist()) for at, label in enumerate(paths.labels)]
    weights = [Line(name, *paths.weights[:, :, at].T.tolist()) for at, name in enumerate(names)]
    return [
        Figure("The linear model and its controls", "Lines are medians over seeds, and bands span them.", ranks),
        Figure(
            "Paths of the features and the head's vectors",
            "The first seed. The rare classes start at the origin.",
            [Panel("Feature 1", "Feature 2", features), Panel("Weight 1", "Weight 2", weights)],
        ),
    ]


RECIPE = Recipe(dict.fromkeys(SCALES, Settings()), describe, run, judge, draw, dict.fromkeys(SCALES, range(20)))
