"""Whether alignment with a corpus's n-gram statistics (Mem∞) peaks during training, and in which phase."""

from dataclasses import dataclass

from phasetrace.analysis.behaviour_curves import MEM
from phasetrace.analysis.paired_change import PairedChange, paired_change
from phasetrace.analysis.phases import phases_of_stage
from phasetrace.analysis.traces import Point, Trace, read_traces


@dataclass(frozen=True)
class AlignmentPeak:
    """The checkpoint at which Mem∞ is highest, and the `fall` in Mem∞ from there to the `last` checkpoint.

    `phases` names the phase of the run's geometry that the peak lies in, or two if it is on their boundary.
    """

    point: Point
    last: Point
    fall: PairedChange
    phases: list[str]


def find_alignment_peak(trace: Trace) -> AlignmentPeak | None:
    """Return the peak of Mem∞, if it lies inside the series and is clearly above the first checkpoint's value.

    The highest of many checkpoints is high by chance too, so the intervals allow for all that could have been picked.
    """
    points, (variant, metric) = [point for point in trace.points if MEM in point.rows], MEM
    peak = max(points, key=lambda point: point.rows[MEM]["value"], default=None)
    if peak is None or peak in (points[0], points[-1]):
        return None
    rise = paired_change(points[0], peak, metric, variant, candidates=len(points) - 2)
    fall = paired_change(peak, points[-1], metric, variant, candidates=len(points) - 2)
    if not (rise and fall) or rise.low is None or fall.low is None or rise.low <= 0:
        return None
    return AlignmentPeak(peak, points[-1], fall, _phases_at(peak))


def _phases_at(point: Point) -> list[str]:
    return [
        phase.name
        for geometry in read_traces([point.run])[:1]
        for stage in geometry.stages
        if any(other.checkpoint.address == point.checkpoint.address for other in stage.points)
        for phase in phases_of_stage(geometry, stage).phases
        if phase.start <= getattr(point.checkpoint, phase.axis) <= phase.end
    ]
