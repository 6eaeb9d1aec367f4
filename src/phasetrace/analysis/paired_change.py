"""The change in one metric from one checkpoint to another, with an interval that is paired by text or by problem.

Both checkpoints saw the same inputs, so this interval is often far narrower than either one's own.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from phasetrace import keys
from phasetrace.analysis.traces import Point
from phasetrace.stats.geometry.intervals import Spread
from phasetrace.stats.mean_intervals import paired_estimate, ratio_change_estimate
from phasetrace.stats.pass_at_k import pass_curves
from phasetrace.stats.spearman import change_estimate

_OTHER_TOKENS = (
    "There is no verdict, since their tokenizers give the texts different ids, which alone can make such a change."
)
_OTHER_RANKS = "There is no verdict on alpha, which was fitted over different ranks. Set them with --alpha-window."
_OTHER_ROWS = "There is no verdict, since some rows were too long for one of the two only. Raise max_tokens."


@dataclass(frozen=True)
class PairedChange:
    """A metric's values at two checkpoints. `low` and `high` bound the change `after - before` at 95%, if known.

    Where the two values cannot be compared, there are no bounds and `reason` says why.
    """

    before: float
    after: float
    low: float | None = None
    high: float | None = None
    reason: str | None = None


def paired_change(
    start: Point, end: Point, metric: str, variant: str | None = None, *, candidates: int = 1
) -> PairedChange | None:
    """Return the change in a metric between two points of one trace, or None if either lacks the metric.

    A geometry's `variant` defaults to its headline. A user's own measure gives no interval, since its values for each
    text are not known. Where an alignment's point was picked among several `candidates`, the interval allows for that.
    """
    before, after = start.value(metric, variant), end.value(metric, variant)
    if before is None or after is None:
        return None
    if reason := _why_incomparable(start, end, metric, variant):
        return PairedChange(before, after, reason=reason)
    bounds: dict[str, Any] = {}
    if start.kind == "geometry":
        bounds = _spectrum_bounds(start, end, metric, variant, before, after)
    elif start.kind == "loss":
        bounds = ratio_change_estimate(_loss_sums(start, metric), _loss_sums(end, metric))
    elif start.kind == "alignment":
        resampled = end.arrays[f"{variant}/resampled"] - start.arrays[f"{variant}/resampled"]
        bounds = change_estimate(after - before, resampled, candidates)
    elif scores := problem_scores(start, end, metric, variant):
        bounds = paired_estimate(scores[0][-1], scores[1][-1])
    return PairedChange(before, after, bounds.get("low"), bounds.get("high"))


def excludes_zero(low: float | None, high: float | None) -> bool | None:
    """Return whether an interval lies wholly above or below 0, or None if there is no interval."""
    return None if low is None or high is None else low > 0 or high < 0


def is_clear_change(before: float, after: float, low: float | None, high: float | None) -> bool | None:
    """Return whether a change is beyond its interval, or None if it has none."""
    # Identical weights give a margin of nothing, which rounding alone would then exceed.
    return excludes_zero(low, high) and not math.isclose(before, after, rel_tol=1e-5)


def problem_scores(start: Point, end: Point, metric: str, variant: str | None) -> list[Any]:
    """Return each problem's accuracy or pass@k at the two points, or an empty list where the run does not hold them.

    Each point gives an array with a column for each problem. Accuracy has one row, and pass@k one for each k from 1.
    """
    if start.kind not in ("accuracy", "forecast"):
        return []
    sides, k = (start.arrays, end.arrays), keys.parse_pass_at(metric)
    if not (k or metric == "accuracy") or any(f"{variant}/correct" not in arrays for arrays in sides):
        return []
    if k:
        return [pass_curves(arrays[f"{variant}/samples"], arrays[f"{variant}/passes"], k).T for arrays in sides]
    return [(arrays[f"{variant}/correct"] / arrays[f"{variant}/samples"])[None] for arrays in sides]


def _why_incomparable(start: Point, end: Point, metric: str, variant: str | None) -> str | None:
    same_ids = start.details.get("token_ids") == end.details.get("token_ids")
    if start.kind == "geometry":
        if not same_ids:
            return _OTHER_TOKENS
        fits = [point.details["variants"][variant or point.headline]["fit"] for point in (start, end)]
        if metric == "alpha" and fits[0]["window"] != fits[1]["window"]:
            return _OTHER_RANKS
    if start.kind == "loss":
        if not np.array_equal(_scored_rows(start), _scored_rows(end)):
            return _OTHER_ROWS
        same_counts = np.array_equal(start.arrays["held-out/tokens"], end.arrays["held-out/tokens"])
        if metric == "loss" and not (same_ids and same_counts):
            return _OTHER_TOKENS
    return None


def _scored_rows(point: Point) -> Any:
    """Return the indices of the examples that a loss was taken on. A run that stored none scored them all."""
    return point.arrays.get("held-out/places", np.arange(len(point.arrays["held-out/tokens"])))


def _loss_sums(point: Point, metric: str) -> tuple[Any, Any]:
    """Return each example's part of the numerator and of the denominator of a loss, margin or bits per byte."""
    logprobs = point.arrays["held-out/logprobs"]
    if metric == "margin":
        return logprobs[:, 0] - logprobs[:, 1], np.ones(len(logprobs))
    if metric == "loss":
        return -logprobs[:, 0], point.arrays["held-out/tokens"]
    return -logprobs[:, 0] / np.log(2), point.arrays["held-out/bytes"]


def _spectrum_bounds(
    start: Point, end: Point, metric: str, variant: str | None, before: float, after: float
) -> dict[str, float]:
    spreads = []
    for point in (start, end):
        layer = variant or point.headline
        if (errors := point.arrays.get(f"{layer}/{metric}_errors")) is None:
            return {}
        spreads.append(Spread(errors, point.details["variants"][layer]["freedom"]))
    margin = (spreads[1] - spreads[0]).margin()
    if metric == "rankme":
        # Its stored errors are those of ln RankMe.
        return {"low": after * math.exp(-margin) - before, "high": after * math.exp(margin) - before}
    return {"low": after - before - margin, "high": after - before + margin}
