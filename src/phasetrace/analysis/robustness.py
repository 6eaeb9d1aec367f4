"""Does the trajectory keep its shape under another layer, text count, text length or probe?"""

from dataclasses import dataclass

import numpy as np

from phasetrace.analysis.phases import phases_of_stage
from phasetrace.analysis.traces import Trace
from phasetrace.stats.curves.phases import Phase


@dataclass(frozen=True)
class Variation:
    """`rankme` is the last checkpoint's. `correlation` is Spearman's, with the headline RankMe over checkpoints."""

    changed: str
    setting: str
    rankme: float
    correlation: float | None
    phases: list[Phase]


def variations(trace: Trace, from_init: bool | None = None) -> list[Variation]:
    """The headline first. Empty unless the run was traced for robustness, or with other probes."""
    if not (trace.series.settings.get("robustness") or trace.series.settings.get("other_probes")):
        return []
    last = max(reversed(trace.stages[-1].points), key=lambda point: point.checkpoint.step or 0)
    counts = [
        metric.removeprefix("rankme")
        for variant, metric in last.rows
        if variant == last.headline and metric.startswith("rankme@")
    ]
    choices = [("nothing", last.headline, last.headline, "")]
    choices += [("text count", f"{int(suffix[1:]):,} texts", last.headline, suffix) for suffix in counts]
    for variant, about in last.details["variants"].items():
        if variant != last.headline:
            changed, setting = {
                "layer": ("layer", variant),
                "length": ("text length", f"{about['cut']} tokens"),
                "probe": ("probe", f"{about['probe']}, {last.rows[variant, 'rankme']['n']:,} texts"),
            }[about["varies"]]
            choices.append((changed, setting, variant, ""))
    return [
        Variation(
            changed,
            setting,
            last.rows[variant, f"rankme{suffix}"]["value"],
            _spearman([(p.rankme, value) for p in trace.points if (value := p.value(f"rankme{suffix}", variant))]),
            [
                phase
                for stage in trace.stages
                for phase in phases_of_stage(trace, stage, from_init=from_init, variant=variant, suffix=suffix).phases
            ],
        )
        for changed, setting, variant, suffix in choices
    ]


def _spearman(pairs: list[tuple[float, float]]) -> float | None:
    from scipy.stats import spearmanr

    if len(pairs) < 3 or not np.ptp(pairs, axis=0).all():
        return None
    return float(spearmanr(pairs).statistic)
