"""The paper's recurrence, for a checkpoint that has both long and short answers: their shares, and rounds of STaR."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from phasetrace import keys
from phasetrace.analysis.forecast.answer_formats import Formats
from phasetrace.analysis.forecast.bootstrap import Array, estimate
from phasetrace.analysis.forecast.branch_point import find_branch_point
from phasetrace.analysis.forecast.format_verdict import best_long_format
from phasetrace.analysis.forecast.sample_counts import SampleCounts
from phasetrace.analysis.forecast.star_rounds import Rounds, simulate_rounds
from phasetrace.runs.records import Sample
from phasetrace.stats.mean_intervals import share_estimate

# Estimates by the variant and metric of their rows.
Estimates = dict[tuple[str, str], dict[str, Any]]

_LATEST_SWITCH = 20


class FormatForecast:
    """What filtering does to the mixture of formats, over `rounds` that each draw `round_samples`.

    Attributes:
        estimates: The figures so far.
    """

    def __init__(self, counts: SampleCounts, formats: Formats, rounds: int, round_samples: int) -> None:
        best, lead = best_long_format(counts)
        self.estimates: Estimates = ({(keys.FORECAST, "lead"): lead} if lead else {}) | _format_estimates(
            counts, formats
        )
        self._turning_long: Rounds | None = None
        if counts.kept.any():
            forecast = simulate_rounds(counts, max(rounds, _LATEST_SWITCH), round_samples)
            self.estimates |= _round_estimates(forecast, rounds, formats)
            highest = np.hstack([forecast.format_accuracy[:, [0, best or 0]], forecast.accuracy]).max(axis=1)
            self.estimates[keys.FORECAST, "better_format_accuracy"] = estimate(highest)
            if best and forecast.shares[0, -1, 0] <= forecast.shares[0, 0, 0]:
                self._turning_long = forecast

    def add_switch(self, samples: Iterable[Sample], is_long: Array, *, greedy_is_long: bool) -> dict[str, Any]:
        """Add the long share and the round at which greedy decoding turns long, if it does, and return the details."""
        if self._turning_long is None:
            return {}
        if (branch := find_branch_point(samples, is_long)) is None:
            return {"parting_word": None}
        short = self._turning_long.shares[:, : _LATEST_SWITCH + 1, 0]
        has_turned = 1 - short > branch.odds[:, None] * short
        has_turned[:, 0] = greedy_is_long
        first = np.where(has_turned.any(axis=1), has_turned.argmax(axis=1), np.inf)
        for name, values in {"switch_share": branch.odds / (1 + branch.odds), "switch_round": first}.items():
            if np.isfinite(values[0]):
                self.estimates[keys.FORECAST, name] = estimate(values)
        return {"parting_word": branch.word}


def _format_estimates(counts: SampleCounts, formats: Formats) -> Estimates:
    count, kept, correct = (totals.sum(axis=1) for totals in (counts.count, counts.kept, counts.correct))
    estimates: Estimates = {}
    for index in np.flatnonzero(count.any(axis=0)):
        variant = keys.forecast_format_variant(formats.names[index])
        estimates[variant, "format_share"] = share_estimate(count[:, index], count.sum(axis=1))
        estimates[variant, "format_accuracy"] = share_estimate(correct[:, index], count[:, index])
        estimates[variant, "format_kept"] = share_estimate(kept[:, index], count[:, index])
    return estimates


def _round_estimates(rounds: Rounds, last: int, formats: Formats) -> Estimates:
    first_long = 0 if formats.names[0] == "long" else 1
    curves = {
        "accuracy": rounds.accuracy,
        "length": rounds.length,
        "share_long": rounds.shares[..., first_long:-1].sum(2),
    }
    return {(keys.round_variant(n), name): estimate(curves[name][:, n]) for n in range(last + 1) for name in curves}
