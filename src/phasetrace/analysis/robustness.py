"""Whether a run's RankMe curve keeps its shape under another layer, text count, text length or probe."""

from dataclasses import dataclass

import numpy as np

from phasetrace import keys
from phasetrace.analysis.phases import phases_of_stage
from phasetrace.analysis.traces import Trace
from phasetrace.runs.records import Row
from phasetrace.stats.curves.phases import Phase


@dataclass(frozen=True)
class Variation:
    """The RankMe curve with one choice in its measurement changed.

    Attributes:
        changed: What was changed: `nothing`, `text count`, `layer`, `text length` or `probe`.
        setting: What it was changed to, in words.
        rankme: RankMe at the last checkpoint.
        correlation: Spearman's correlation with the unchanged curve over checkpoints, where that is defined.
        phases: The phases of the changed curve.
        all_texts: RankMe's row there over all of the variant's texts. Only that one has an interval.
    """

    changed: str
    setting: str
    rankme: float
    correlation: float | None
    phases: list[Phase]
    all_texts: Row | None = None


def robustness_variations(trace: Trace, from_init: bool | None = None) -> list[Variation]:
    """Return a geometry's unchanged curve and then each variation of it.

    The list is empty unless the run was traced with `robustness` or with other probes.
    """
    if not (trace.series.settings.get("robustness") or trace.series.settings.get("other_probes")):
        return []
    last = trace.stages[-1].last_by_step

    def vary(changed: str, setting: str, variant: str, text_count: int | None = None) -> Variation:
        metric, phases = keys.at_text_count("rankme", text_count), []
        for stage in trace.stages:
            phases += phases_of_stage(trace, stage, from_init=from_init, variant=variant, text_count=text_count).phases
        pairs = [(point.rankme, value) for point in trace.points if (value := point.value(metric, variant))]
        rankme = last.rows[variant, metric]["value"]
        return Variation(changed, setting, rankme, _spearman(pairs), phases, last.row("rankme", variant))

    results = [vary("nothing", last.headline, last.headline)]
    results += [vary("text count", f"{n:,} texts", last.headline, n) for n in last.rows_by_text_count("rankme")]
    for variant, details in last.details["variants"].items():
        if details["varies"] == "length":
            results.append(vary("text length", f"{details['cut']} tokens", variant))
        elif details["varies"] == "probe":
            results.append(vary("probe", f"{details['probe']}, {last.rows[variant, 'rankme']['n']:,} texts", variant))
        elif variant != last.headline:
            results.append(vary("layer", variant, variant))
    return results


def _spearman(pairs: list[tuple[float, float]]) -> float | None:
    from scipy.stats import spearmanr

    if len(pairs) < 3 or not np.ptp(pairs, axis=0).all():
        return None
    return float(spearmanr(pairs).statistic)
