"""Widens the short stages on an axis of training time, so that a brief DPO or RL is not a sliver at its end."""

import math
from collections.abc import Iterable

import numpy as np

from phasetrace.report.charts import vega_lite as vl

# A stage is short if it has less of the axis than this. Each gains the second share, and all of them at most the third.
_SHORT, _GAIN, _MOST_GAIN = 0.15, 0.4, 1.0


class Stretch:
    """Maps an axis to positions from 0 to 1, in straight pieces that are steeper within short stages.

    Args:
        low: Where the axis starts.
        high: Where it ends.
        stages: The start and the end of each stage that may be widened. They may overlap.

    Attributes:
        stages: Those of them that are short. With none, the axis needs no stretching.
    """

    def __init__(self, low: float, high: float, stages: Iterable[tuple[float, float]]) -> None:
        self.low, self.high = low, high
        self.stages = sorted({(start, end) for start, end in stages if 0 < end - start < _SHORT * (high - low)})
        self._knots = np.unique([low, high, *np.ravel(self.stages)])
        gain = min(_GAIN, _MOST_GAIN / max(len(self.stages), 1))
        widths = (self._knots - low) / ((high - low) or 1)
        for start, end in self.stages:
            widths += gain * np.clip((self._knots - start) / (end - start), 0, 1)
        self._positions = widths / (widths[-1] or 1)

    def __call__(self, value: float) -> float:
        """Return the position of a value, or NaN if it is off the axis."""
        return float(np.interp(value, self._knots, self._positions, left=math.nan, right=math.nan))

    def marks(self) -> vl.Spec:
        """Return a layer with a line wherever the scale changes."""
        rows = [{"x": position} for position in self._positions[1:-1].tolist()]
        return vl.explained(vl.layer(rows, {"type": "rule", "color": "#b0b0b0"}), "The scale changes here")
