"""Heat maps with a row for each layer and a column for each checkpoint."""

from collections.abc import Sequence

from phasetrace.analysis.traces import Point, Trace
from phasetrace.report.charts import vega_lite as vl
from phasetrace.report.charts.count_axes import spaced_ticks, tick_labels
from phasetrace.report.charts.stretch import Stretch
from phasetrace.runs.records import Row

_LABEL_HEIGHT = 22


def checkpoint_columns(trace: Trace, width: int) -> tuple[dict[Point, Row], vl.Spec]:
    """Return each checkpoint's column, from `x` to `end` around its `middle`, and the encoding of that axis.

    The columns of a short stage are wider, so that it does not vanish beside a long one.
    """
    points = trace.points
    indices = [[index for index, point in enumerate(points) if point in stage.points] for stage in trace.stages]
    stages = [(each[0], each[-1] + 1) for each in indices if each] if max(map(len, indices), default=0) > 1 else []
    stretch, by_step = Stretch(0, len(points), stages), len(trace.stages) == 1 and trace.stages[0].has_axis("step")
    columns = {
        point: {"x": stretch(index), "middle": stretch(index + 0.5), "end": stretch(index + 1)}
        for index, point in enumerate(points)
    }
    labels = [(columns[point]["middle"], f"{point.checkpoint.step:,}" if by_step else point.name) for point in points]
    ticks = spaced_ticks([labels[-1], *labels], _LABEL_HEIGHT / width)
    fits_level = 7 * (max(map(len, ticks.values())) + 1) * len(ticks) < width and len(ticks) == len(points)
    axis = tick_labels(ticks) | {"labelAngle": 0 if fits_level else -90, "labelLimit": 170, "labelFlush": False}
    x = vl.quantity("x", "Training step" if by_step else None, domain=[0, 1], nice=False)
    return columns, x | {"axis": axis}


def heat_map(cells: Sequence[Row], x: vl.Spec, layers: Sequence[str], tips: Sequence[str], title: str) -> vl.Spec:
    """Return the layer that draws the cells, with the first of the `layers` at the bottom."""
    y = {"field": "Layer", "type": "ordinal", "sort": layers[::-1], "title": title, "axis": {"labelOverlap": "greedy"}}
    return vl.layer(cells, {"type": "rect"}, x=x, x2={"field": "end"}, y=y, tooltip=vl.tooltip(*tips))
