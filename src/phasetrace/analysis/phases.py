"""Finds warm-up, expansion and compression in each stage of a run, or of a table of RankMe made elsewhere.

The rule for one curve is in `stats.curves.phases`. This module chooses the curves, and decides whether each one starts
near initialisation.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter

import numpy as np

from phasetrace import keys
from phasetrace.analysis.imported_scores import ImportedCurve, imported_curves, imported_in, runs_and_others
from phasetrace.analysis.traces import Point, Stage, Trace, read_traces
from phasetrace.console import digits_like, join_and
from phasetrace.data.logs.sources import ScoreSources, read_scores
from phasetrace.errors import InputError, warn
from phasetrace.runs.records import Row
from phasetrace.stats.curves.collapse import find_collapses
from phasetrace.stats.curves.phases import MIN_CHECKPOINTS, Phase, detect_phases, find_plateaus, too_few_to_tell

_LATER_STAGE = re.compile(
    r"(?<![a-z])(sft|dpo|rl|rlvr|rlhf|grpo|ppo|star|reinforce|lora|instruct|fine-?tun\w*|stage[2-9])(?![a-z])", re.I
)
# A series starts near initialisation if it starts by the first number, or within its first 2% and by the second.
_NEAR_INIT = {"step": (10, 1000), "tokens": (1e4, 2.2e9)}
# For a collapse, a series that starts later than this is past warm-up, wherever it ends.
_LAST_EARLY_STEP = 1000


@dataclass(frozen=True)
class StagePhases:
    """The phases that were found in one stage.

    Attributes:
        axis: `step` or `tokens`; None where the stage has neither to order it by, or hardly any checkpoints.
        checkpoints: The number of checkpoints that were used.
        spikes: The positions of checkpoints that lie far off the trend, and were set aside.
        too_few: Whether no phase was found in a series that is too short for that to mean that it has none.
        plateaus: The first and last position of each level stretch before, between or after the phases.
        rows: The rows of `rankme` and `alpha` that were used, by that name and their position.
        collapses: The positions at which RankMe collapses.
    """

    stage: str | None
    axis: str | None
    checkpoints: int
    phases: list[Phase]
    spikes: list[float]
    too_few: bool = False
    plateaus: list[tuple[float, float]] = field(default_factory=list)
    rows: dict[tuple[str, float], Row] = field(default_factory=dict)
    collapses: list[float] = field(default_factory=list)

    def levels(self, phase: Phase, metric: str) -> list[str]:
        """Return `rankme` or `alpha` at a phase's start and end, with the digits that their intervals support."""
        ends = [self.rows.get((metric, position)) for position in (phase.start, phase.end)]
        return [digits_like(row["value"], row) for row in ends if row]


def find_phases(source: ScoreSources, *, from_init: bool | None = None, axis: str | None = None) -> list[Phase]:
    """Find the warm-up, expansion and compression phases of a run or a table.

    Args:
        source: A run that has a geometry, or its folder. Or RankMe by step or tokens, and optionally alpha, in any
            form that `import_results` takes, such as a CSV, a DataFrame or TensorBoard's events.
        from_init: Whether the first stage starts near initialisation, which makes a first fall of RankMe warm-up and
            not compression. By default, that is inferred.
        axis: `step` or `tokens`, the unit of the phases' boundaries. By default, tokens where they are known.

    Returns:
        The phases of each stage in turn, in training order.
    """
    return [phase for stage in phases_by_stage(source, from_init, axis) for phase in stage.phases]


def phases_by_stage(source: ScoreSources, from_init: bool | None, axis: str | None) -> list[StagePhases]:
    """Return what `find_phases` finds, stage by stage, with each stage's spikes and plateaus."""
    if axis not in (None, *_NEAR_INIT):
        raise InputError(f"The axis is step or tokens, not {axis!r}.")
    runs, others = runs_and_others(source)
    if len(runs) > 1:
        raise InputError("Name one run at a time.")
    for trace in read_traces(runs)[:1] if not others else ():
        if axis and not any(stage.has_axis(axis) for stage in trace.stages):
            raise InputError(f"The checkpoints of {runs[0].path} have no {axis} values.")
        return [phases_of_stage(trace, stage, from_init=from_init, axis=axis) for stage in trace.stages]
    imported = imported_in(next(iter(runs), None), read_scores(others, geometry_only=True))
    for message in imported.warnings:
        warn(message)
    if stages := phases_of_imported(imported.current, from_init, axis):
        return stages
    if runs and not others:
        raise InputError(f"{runs[0].path} has no geometry yet. Run `phasetrace trace` first.")
    metrics = join_and(list(dict.fromkeys(row["metric"] for row in imported.current)), 12) or "nothing"
    raise InputError(f"Phases need values of rankme by step or tokens, and there are only those of {metrics}.")


def phases_of_imported(rows: Sequence[Row], from_init: bool | None, axis: str | None) -> list[StagePhases]:
    """Find the phases of each imported curve of RankMe. Only the first stage of a training can start untrained."""
    curves, first_stages = imported_curves(rows), dict[str, str]()
    return [
        phases_of_curve(rankme, alpha, name, from_init if is_first else False, axis)
        for name, rankme, alpha in geometry_curves(curves)
        for is_first in [first_stages.setdefault(rankme.rows[0]["run"], rankme.name) == rankme.name]
    ]


def geometry_curves(curves: Sequence[ImportedCurve]) -> list[tuple[str, ImportedCurve, ImportedCurve | None]]:
    """Return each imported curve of RankMe with its name, and with the curve of alpha that was logged beside it."""
    rankmes = [curve for curve in curves if curve.is_metric("rankme")]
    alphas = {curve.key_without_metric: curve for curve in curves if curve.is_metric("alpha")}
    is_one_each = len({curve.name for curve in rankmes}) == len(rankmes)
    return [
        (curve.name if is_one_each else f"{curve.name}, {curve.title}", curve, alphas.get(curve.key_without_metric))
        for curve in rankmes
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
    collapses = collapses_of_stage(trace, stage, {point: row["value"] for point, row in zip(points, rows, strict=True)})
    return _apply_rule(
        stage.name,
        axis,
        [getattr(point.checkpoint, axis) for point in points],
        rows,
        [row for point in points if same_window and (row := point.row(alpha, variant))],
        [getattr(point.checkpoint, axis) for _, point in collapses],
        from_init=from_init if from_init is not None and stage is trace.stages[0] else starts_from_init(trace, stage),
        uncertainty=float(np.median(errors)) if errors else 0.0,
        first_is_sound=stage.from_init is not None and points[0].checkpoint.step == 0,
    )


def collapses_of_stage(trace: Trace, stage: Stage, rankmes: Mapping[Point, float]) -> list[tuple[Point, Point]]:
    """Return each of a stage's checkpoints at which RankMe collapses, after the one that it fell from."""
    if not (rankmes and stage.has_axis("step")):
        return []
    points = sorted(rankmes, key=lambda point: point.checkpoint.step or 0)
    steps = [point.checkpoint.step or 0 for point in points]
    from_init = starts_from_init(trace, stage, is_early=steps[0] <= _LAST_EARLY_STEP)
    found = find_collapses(steps, [rankmes[point] for point in points], from_init=from_init)
    return [(points[peak], points[index]) for peak, index in found]


def _apply_rule(
    stage: str | None,
    axis: str,
    positions: list[float],
    rankmes: list[Row],
    alphas: list[Row],
    collapses: list[float],
    *,
    from_init: bool,
    uncertainty: float = 0.0,
    first_is_sound: bool = False,
) -> StagePhases:
    """Apply the rule for phases to one curve. Alpha is used only if every checkpoint has one."""
    x, rankme = np.array(positions, dtype=float), np.array([row["value"] for row in rankmes])
    alpha = np.array([row["value"] for row in alphas]) if len(alphas) == len(x) else None
    phases, spikes = detect_phases(
        x, rankme, alpha, from_init=from_init, uncertainty=uncertainty, first_is_sound=first_is_sound
    )
    if [phase.name for phase in phases] == ["warmup"] and any(
        phases[0].start < at <= phases[0].end for at in collapses
    ):
        # RankMe had settled before it fell, and no expansion follows to show that this was the warm-up after all.
        phases = [replace(phases[0], name="compression")]
    too_few = not phases and too_few_to_tell(x, rankme, uncertainty=uncertainty)
    labelled = [replace(phase, stage=stage, axis=axis) for phase in phases]
    on_trend = ~np.isin(x, spikes)
    plateaus = find_plateaus(x[on_trend], rankme[on_trend], phases)
    used = {"rankme": rankmes} if alpha is None else {"rankme": rankmes, "alpha": alphas}
    rows = {(name, place): row for name in used for place, row in zip(x.tolist(), used[name], strict=True)}
    return StagePhases(stage, axis, len(x), labelled, spikes, too_few, plateaus, rows, collapses)


def _is_near_init(positions: list[float], axis: str) -> bool:
    surely, at_most = _NEAR_INIT[axis]
    return min(positions) <= surely or min(positions) <= min(at_most, 0.02 * max(positions))


def starts_from_init(trace: Trace, stage: Stage, *, is_early: bool | None = None) -> bool:
    """Infer whether a stage starts near initialisation, from its training's record, its name and its first losses.

    `is_early` says whether its first step is early enough for that. By default, that depends on its last step too.
    """
    first, axis = stage.points[0], "step" if stage.has_axis("step") else "tokens"
    if is_early is None:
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


def phases_of_curve(
    rankme: ImportedCurve, alpha: ImportedCurve | None, name: str, from_init: bool | None, axis: str | None
) -> StagePhases:
    """Check that imported values of RankMe form a curve, and find its phases. They are labelled with `name`."""
    rows = rankme.rows
    axes = [name for name in ("tokens", "step") if all(row[name] is not None for row in rows)]
    axes = [name for name in axes if len({row[name] for row in rows}) == len(rows)]
    if not axes or (axis and axis not in axes):
        raise InputError(f"{name}: not every row has a {axis or 'step, nor every row a tokens'} value of its own.")
    axis = axis or axes[0]
    for row in (row for row in rows if row["value"] <= 0):
        raise InputError(f"{name}, {axis} {row[axis]:,}: RankMe is always positive, but this is {row['value']:g}.")
    values = {row[axis]: row for row in sorted(rows, key=itemgetter(axis))}
    if len(values) < MIN_CHECKPOINTS:
        return StagePhases(name, None, len(values), [], [], too_few=True)
    by_position = {row[axis]: row for row in (alpha.rows if alpha else ())}
    alphas = [by_position[position] for position in values if position in by_position]
    if 0 < len(alphas) < len(values):
        warn(f"{name}: only {len(alphas)} of {len(values)} rows have an alpha, so the phases come from RankMe alone.")
    if from_init is None:
        from_init = _is_near_init([row[axes[-1]] for row in rows], axes[-1]) and not _LATER_STAGE.search(rankme.name)
    positions, rankmes = list(values), list(values.values())
    steps, levels = ([row[column] for row in rankmes] for column in ("step", "value"))
    found = find_collapses(steps, levels, from_init=from_init) if "step" in axes else []
    collapses = [positions[index] for _, index in found]
    return _apply_rule(name, axis, positions, rankmes, alphas, collapses, from_init=from_init)
