"""Finds warm-up, expansion and compression in each stage of a run, or of a table of RankMe made elsewhere.

The rule for one curve is in `stats.curves.phases`. This module chooses the curves, and decides whether each one starts
near initialisation.
"""

import math
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from phasetrace import keys
from phasetrace.analysis.traces import Stage, Trace, latest_geometry
from phasetrace.console import join_and
from phasetrace.data.formats.score_tables import ScoreRow, read_table
from phasetrace.errors import InputError, warn
from phasetrace.runs.run import Run
from phasetrace.stats.curves.phases import MIN_CHECKPOINTS, Phase, detect_phases, find_plateaus, too_few_to_tell

_LATER_STAGE = re.compile(
    r"(?<![a-z])(sft|dpo|rl|rlvr|rlhf|grpo|ppo|star|reinforce|lora|instruct|fine-?tun\w*|stage[2-9])(?![a-z])", re.I
)
# A series starts near initialisation if it starts by the first number, or within its first 2% and by the second.
_NEAR_INIT = {"step": (10, 1000), "tokens": (1e4, 2.2e9)}


@dataclass(frozen=True)
class StagePhases:
    """The phases that were found in one stage.

    Attributes:
        axis: `step` or `tokens`; None where the stage has neither to order it by, or hardly any checkpoints.
        checkpoints: The number of checkpoints that were used.
        spikes: The positions of checkpoints that lie far off the trend, and were set aside.
        too_few: Whether no phase was found in a series that is too short for that to mean that it has none.
        plateaus: The first and last position of each level stretch before, between or after the phases.
    """

    stage: str | None
    axis: str | None
    checkpoints: int
    phases: list[Phase]
    spikes: list[float]
    too_few: bool = False
    plateaus: list[tuple[float, float]] = field(default_factory=list)


def find_phases(
    source: str | os.PathLike[str], *, from_init: bool | None = None, axis: str | None = None
) -> list[Phase]:
    """Find the warm-up, expansion and compression phases of a run or a table.

    Args:
        source: A run that has a geometry, or its folder; or a table with a `step` or `tokens` column, a `rankme`
            column, and optionally `alpha` and `stage`.
        from_init: Whether the first stage starts near initialisation, which makes a first fall of RankMe warm-up and
            not compression. By default, that is inferred.
        axis: `step` or `tokens`, the unit of the phases' boundaries. By default, tokens where they are known.

    Returns:
        The phases of each stage in turn, in training order.
    """
    return [phase for stage in phases_by_stage(source, from_init, axis) for phase in stage.phases]


def phases_by_stage(source: str | os.PathLike[str], from_init: bool | None, axis: str | None) -> list[StagePhases]:
    """Return what `find_phases` finds, stage by stage, with each stage's spikes and plateaus."""
    if axis not in (None, *_NEAR_INIT):
        raise InputError(f"The axis is step or tokens, not {axis!r}.")
    path = Path(source).expanduser()
    if not path.exists():
        raise InputError(f"There is no run or table {source}.")
    if path.is_dir():
        trace = latest_geometry(Run.open(path))
        if axis and not any(stage.has_axis(axis) for stage in trace.stages):
            raise InputError(f"The checkpoints of {source} have no {axis} values.")
        return [phases_of_stage(trace, stage, from_init=from_init, axis=axis) for stage in trace.stages]
    table = read_table(path, required=("rankme",))
    rows = [row for row in table if "rankme" in row.values]
    if not rows:
        raise InputError(f"{path} has no value in its rankme column.")
    if gaps := [row.place for row in table if "rankme" not in row.values]:
        warn(f"{path}: left out for want of a rankme value: {join_and(gaps)}.")
    return [
        _phases_of_table(path, [row for row in rows if row.stage == stage], from_init if index == 0 else False, axis)
        for index, stage in enumerate(dict.fromkeys(row.stage for row in rows))
    ]


def phases_of_stage(
    trace: Trace,
    stage: Stage,
    *,
    from_init: bool | None = None,
    axis: str | None = None,
    variant: str | None = None,
    text_count: int | None = None,
) -> StagePhases:
    """Find the phases in one stage of a geometry. `from_init` and `axis` are as in `find_phases`.

    `variant` chooses a curve other than the headline, and `text_count` the curve over only that many of the texts.
    """
    rankme, alpha = keys.at_text_count("rankme", text_count), keys.at_text_count("alpha", text_count)
    axis = next((name for name in (axis, "tokens", "step") if name and stage.has_axis(name)), None)
    points = [point for point in stage.points if point.row(rankme, variant)]
    if axis is None or len(points) < MIN_CHECKPOINTS:
        return StagePhases(stage.name, None, len(points), [], [], too_few=len(points) < MIN_CHECKPOINTS)
    points.sort(key=lambda point: getattr(point.checkpoint, axis))
    rows = [point.row(rankme, variant) or {} for point in points]
    same_window = len({point.alpha_window for point in points}) == 1
    errors = [math.log(row["value"] / row["low"]) / 2 for row in rows if row["low"]]
    return _phases_of_curve(
        stage.name,
        axis,
        [getattr(point.checkpoint, axis) for point in points],
        [row["value"] for row in rows],
        [row["value"] for point in points if same_window and (row := point.row(alpha, variant))],
        from_init=from_init if from_init is not None and stage is trace.stages[0] else _starts_from_init(trace, stage),
        uncertainty=float(np.median(errors)) if errors else 0.0,
        first_is_sound=stage.from_init is not None and points[0].checkpoint.step == 0,
    )


def _phases_of_curve(
    stage: str | None,
    axis: str,
    positions: list[float],
    rankmes: list[float],
    alphas: list[float],
    *,
    from_init: bool,
    uncertainty: float = 0.0,
    first_is_sound: bool = False,
) -> StagePhases:
    """Apply the rule for phases to one curve. Alpha is used only if every checkpoint has one."""
    x, rankme = np.array(positions, dtype=float), np.array(rankmes)
    alpha = np.array(alphas) if len(alphas) == len(x) else None
    phases, spikes = detect_phases(
        x, rankme, alpha, from_init=from_init, uncertainty=uncertainty, first_is_sound=first_is_sound
    )
    too_few = not phases and too_few_to_tell(x, rankme, uncertainty=uncertainty)
    labelled = [replace(phase, stage=stage, axis=axis) for phase in phases]
    on_trend = ~np.isin(x, spikes)
    plateaus = find_plateaus(x[on_trend], rankme[on_trend], phases)
    return StagePhases(stage, axis, len(x), labelled, spikes, too_few, plateaus)


def _is_near_init(positions: list[float], axis: str) -> bool:
    surely, at_most = _NEAR_INIT[axis]
    return min(positions) <= surely or min(positions) <= min(at_most, 0.02 * max(positions))


def _starts_from_init(trace: Trace, stage: Stage) -> bool:
    """Infer whether a stage starts near initialisation, from its training's record, its name and its first losses."""
    first, axis = stage.points[0], "step" if stage.has_axis("step") else "tokens"
    is_early = _is_near_init([getattr(point.checkpoint, axis) for point in stage.points], axis)
    if stage.from_init is not None:
        return stage.from_init and is_early
    if stage.parent or _LATER_STAGE.search(stage.name) or (first.entry.weights and first.entry.weights.adapter):
        return False
    # A published family's stage is a pretraining of its own, wherever it stands in the run.
    if stage is not trace.stages[0] and not (first.checkpoint.revision and stage.has_axis("tokens")):
        return False
    # An untrained model's loss is about the logarithm of its vocabulary; a fine-tune starts far below that.
    losses = [row for owner, row in trace.scores if row["metric"] == "loss" and owner is stage]
    first_losses = [row["value"] for row in losses if row["step"] is not None and row["step"] <= 50]
    if first_losses and max(first_losses) < 0.5 * math.log(first.details["vocabulary"]):
        return False
    return is_early


def _phases_of_table(path: Path, rows: list[ScoreRow], from_init: bool | None, axis: str | None) -> StagePhases:
    """Check that the rows of one stage of a table form a curve, and find its phases."""
    axes = [name for name in ("tokens", "step") if all(getattr(row, name) is not None for row in rows)]
    axes = [name for name in axes if len(rows) == 1 or any(getattr(row, name) for row in rows)] or axes
    if not axes or (axis and axis not in axes):
        raise InputError(f"{path}: not every row has a {axis or 'step, nor every row a tokens'} value.")
    axis = axis or axes[0]
    by_position: dict[float, ScoreRow] = {}
    for row in rows:
        if row.values["rankme"] <= 0:
            raise InputError(f"{path}, {row.place}: RankMe is always positive, but this is {row.values['rankme']:g}.")
        if (first := by_position.setdefault(getattr(row, axis), row)).values != row.values:
            raise InputError(
                f"{path}: {first.place} and {row.place} give different values for {axis} {getattr(row, axis):g}. "
                "Keep one curve in a table, or tell curves apart with a stage column."
            )
    stage, positions = rows[0].stage, sorted(by_position)
    if len(positions) < MIN_CHECKPOINTS:
        return StagePhases(stage, None, len(positions), [], [], too_few=True)
    curve = [by_position[position].values for position in positions]
    alphas = [values["alpha"] for values in curve if "alpha" in values]
    if 0 < len(alphas) < len(curve):
        warn(f"{path}: only {len(alphas)} of {len(curve)} rows have an alpha, so the phases come from RankMe alone.")
    if from_init is None:
        is_early = _is_near_init([getattr(row, axes[-1]) for row in rows], axes[-1])
        from_init = is_early and not _LATER_STAGE.search(stage or "")
    return _phases_of_curve(stage, axis, positions, [values["rankme"] for values in curve], alphas, from_init=from_init)
