"""A forecast for each problem: whether its groups would teach, and its accuracy after RL."""

from collections.abc import Iterator

from phasetrace.analysis.forecast.public_runs import PUBLIC_RUNS, Chances
from phasetrace.runs.records import Row
from phasetrace.runs.storage.rollouts import Rollouts
from phasetrace.stats.beta_binomial import Counts


def problem_rows(rollouts: Rollouts, name: str, group_size: int, *, with_forecast: bool) -> Iterator[Row]:
    """Yield a row for each problem of the checkpoint of this name. Unnamed problems are numbered from 0."""
    counts = Counts.of(rollouts.drawn, rollouts.right)
    columns = {"samples": rollouts.drawn, "right": rollouts.right, "chance": counts.amplified()}
    columns["signal"] = counts.mixed(group_size)
    after = Chances(rollouts).expected(list(PUBLIC_RUNS.values())).clip(0, 1).tolist() if with_forecast else None
    for index, values in enumerate(zip(*(column.tolist() for column in columns.values()), strict=True)):
        row = {"checkpoint": name, "problem": rollouts.names[index] if rollouts.names else index}
        yield row | dict(zip(columns, values, strict=True)) | {"forecast_accuracy": after and after[index]}
