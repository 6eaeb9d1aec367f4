"""Warns where a geometry's RankMe collapses after warm-up, as it does when a training diverges."""

from phasetrace.analysis.phases import collapses_of_stage
from phasetrace.analysis.traces import Trace


def collapse_warnings(trace: Trace) -> list[str]:
    """Return a warning for each collapse. It rests on no later step, so it is the same live as afterwards."""
    warnings = []
    for stage in trace.stages:
        name = f" of {stage.name}" if len(trace.stages) > 1 else ""
        warnings += [
            f"RankMe has collapsed at step {point.checkpoint.step:,}{name}: it is {point.rankme_text()}, and was "
            f"{peak.rankme_text()} at step {peak.checkpoint.step:,}. That is too late for warm-up and too fast for "
            "ordinary compression, so look for a loss spike or a change of data."
            for peak, point in collapses_of_stage(trace, stage, {point: point.rankme for point in stage.points})
        ]
    return warnings
