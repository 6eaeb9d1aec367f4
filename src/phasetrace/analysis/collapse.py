"""Warns where a geometry's RankMe collapses after warm-up, as it does when a training diverges."""

from phasetrace.analysis.phases import starts_from_init
from phasetrace.analysis.traces import Trace
from phasetrace.stats.curves.collapse import find_collapses

# A series that starts later than this is past warm-up. Unlike the phases' rule, it ignores where the series ends.
_LAST_EARLY_STEP = 1000


def collapse_warnings(trace: Trace) -> list[str]:
    """Return a warning for each collapse. It rests on no later step, so it is the same live as afterwards."""
    warnings = []
    for stage in (stage for stage in trace.stages if stage.points and stage.has_axis("step")):
        points = sorted(stage.points, key=lambda point: point.checkpoint.step or 0)
        steps, values = [point.checkpoint.step or 0 for point in points], [point.rankme for point in points]
        from_init = starts_from_init(trace, stage, is_early=steps[0] <= _LAST_EARLY_STEP)
        name = f" of {stage.name}" if len(trace.stages) > 1 else ""
        warnings += [
            f"RankMe has collapsed at step {steps[index]:,}{name}: it is {points[index].rankme_text()}, and was "
            f"{points[peak].rankme_text()} at step {steps[peak]:,}. That is too late for warm-up and too fast for "
            "compression, so look for a loss spike or a change of data."
            for peak, index in find_collapses(steps, values, from_init=from_init)
        ]
    return warnings
