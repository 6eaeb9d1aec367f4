"""The recipe `compression-causes`: what makes a tiny transformer compress, by five controls."""

from collections.abc import Callable, Iterable

from phasetrace.recipes.framework.claim_rules import clearly_above, four_in_five
from phasetrace.recipes.framework.curves import ALPHA, RANKME, list_values
from phasetrace.recipes.framework.figures import LINES_CAPTION, median_line, runs_line
from phasetrace.recipes.framework.recipe import OUR_TEST, SCALES, Evidence, Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.geometry.support import compression_runs as runs
from phasetrace.recipes.geometry.support.class_language import CLASSES, SEQUENCE_TOKENS
from phasetrace.recipes.geometry.support.compression_runs import CompressionCausesSettings, CompressionCurves
from phasetrace.runs.claims import Figure, Panel

# By condition, one training for each seed.
CompressionResults = dict[str, list[CompressionCurves]]

_MIN_RISE, _MIN_FALL = 1.5, 0.05
_COLLAPSED_SHARE = 0.9


def describe(settings: CompressionCausesSettings) -> list[str]:
    return [
        f"A transformer of one block and width {runs.WIDTH} takes {settings.steps:,} steps of {runs.BATCH_SIZE} "
        f"sequences of {SEQUENCE_TOKENS} tokens. Its language has {runs.VOCABULARY} tokens in {CLASSES} classes, which "
        "follow Zipf's law within a class, and the last two classes mostly give the next.",
        f"The controls have equally frequent tokens, only {runs.WIDTH} tokens, squared error, a weight decay of "
        f"{settings.weight_decay}, or a final norm with no weights to learn.",
    ]


def run(workspace: Workspace, settings: CompressionCausesSettings) -> CompressionResults:
    return workspace.map_seeds(runs.run_condition, settings, runs.CONDITIONS)


def _compresses(seed: CompressionCurves) -> bool:
    alpha = seed.series.curves.curve(*ALPHA)
    return seed.rise >= _MIN_RISE and seed.fall >= _MIN_FALL and alpha[-1] > alpha[seed.peak]


def _percentages(shares: Iterable[float]) -> str:
    return ", ".join(f"{share:.0%}" for share in shares)


def judge(results: CompressionResults, settings: CompressionCausesSettings) -> list[Evidence]:
    main = results[runs.MAIN]
    falls = {name: _percentages(seed.fall for seed in seeds) for name, seeds in results.items()}
    compresses = four_in_five(map(_compresses, main))

    def explains(claim: str, paper: str, measured: str, rule: str, holds: bool) -> Evidence:
        """With no compression there is nothing to explain, and so no verdict."""
        return Evidence(claim, paper, measured, rule, holds if compresses else None)

    def control(name: str, claim: str, paper: str) -> Evidence:
        pairs = zip(results[name], main, strict=True)
        rule = "it still expands, and then falls by under half as much with the same seed, in four seeds of five"
        holds = four_in_five(seed.rise >= _MIN_RISE and seed.fall < usual.fall / 2 for seed, usual in pairs)
        return explains(claim, paper, f"RankMe falls by {falls[name]}", rule, holds)

    top_parts = [seed.parts.get("top", 0) for seed in main]
    changes = [sum(seed.parts.values()) for seed in main]
    at_peak, at_end = [seed.class_share[seed.peak] for seed in main], [seed.class_share[-1] for seed in main]
    return [
        Evidence(
            "A tiny transformer expands, and then compresses",
            OUR_TEST,
            f"RankMe rises {list_values(seed.rise for seed in main)} times, and falls by {falls[runs.MAIN]}",
            f"it rises {_MIN_RISE} times, and then falls by {_MIN_FALL:.0%} as alpha rises, in four seeds of five",
            compresses,
        ),
        control(runs.UNIFORM, "With equally frequent tokens it does not compress", "so in its linear model"),
        control(runs.NO_BOTTLENECK, "Without a bottleneck it does not", "so in its linear model"),
        control(runs.SQUARED_ERROR, "With squared error it does not", "so in its linear model"),
        control(runs.FROZEN_NORM, "With a frozen final norm it does not", OUR_TEST),
        explains(
            "With weight decay it compresses more",
            OUR_TEST,
            f"RankMe falls by {falls[runs.DECAY]}",
            "by 0.02 more with the same seed, and beyond the 95% interval over seeds",
            clearly_above(
                [seed.fall - usual.fall for seed, usual in zip(results[runs.DECAY], main, strict=True)], 0.02
            ),
        ),
        explains(
            "It compresses because the top direction grows",
            "a few directions grow",
            f"the top direction's part is {list_values(top_parts)} of a change of {list_values(changes)}",
            "over half of the fall, in four seeds of five",
            four_in_five(top < change / 2 < 0 for top, change in zip(top_parts, changes, strict=True)),
        ),
        explains(
            "Meanwhile the features collapse onto their classes' means",
            OUR_TEST,
            f"the next class explains {_percentages(at_peak)} of their variance at the peak, and "
            f"{_percentages(at_end)} at the end",
            f"that share rises to over {_COLLAPSED_SHARE:.0%}, in four seeds of five",
            four_in_five(end > max(peak, _COLLAPSED_SHARE) for peak, end in zip(at_peak, at_end, strict=True)),
        ),
    ]


def draw(results: CompressionResults, settings: CompressionCausesSettings) -> list[Figure]:
    def rankme_panel(*names: str) -> Panel:
        curves = {name: [seed.series.curves for seed in results[name]] for name in (runs.MAIN, *names)}
        return Panel("Step", "RankMe", [runs_line(name, curves[name], *RANKME, x="steps") for name in curves], True)

    def main_panel(title: str, curve: Callable[[CompressionCurves], list[float]]) -> Panel:
        seeds = results[runs.MAIN]
        return Panel(
            "Step", title, [median_line(runs.MAIN, seeds[0].series.curves.steps, list(map(curve, seeds)))], True
        )

    panels = [
        rankme_panel(runs.UNIFORM, runs.NO_BOTTLENECK, runs.SQUARED_ERROR),
        rankme_panel(runs.DECAY, runs.FROZEN_NORM),
        main_panel("Alpha-ReQ", lambda seed: seed.series.curves.curve(*ALPHA)),
        main_panel("Variance that the next class explains", lambda seed: seed.class_share),
    ]
    return [Figure("A tiny transformer and its controls", LINES_CAPTION, panels)]


RECIPE = Recipe(
    dict.fromkeys(SCALES, CompressionCausesSettings()), describe, run, judge, draw, dict.fromkeys(SCALES, range(5))
)
