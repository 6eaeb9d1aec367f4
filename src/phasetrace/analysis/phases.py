"""The phases of a run's stages, or of a table made elsewhere."""

import math
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from phasetrace.analysis.traces import Stage, Trace, read_traces
from phasetrace.console import listed
from phasetrace.data.formats.score_tables import ScoreRow, read_table
from phasetrace.errors import InputError, warn
from phasetrace.runs.run import Run
from phasetrace.stats.curves.phases import FEWEST_CHECKPOINTS, Phase, detect_phases, plateaus_of, too_few_to_tell

_LATER_STAGE = re.compile(
    r"(?<![a-z])(sft|dpo|rl|rlvr|rlhf|grpo|ppo|star|reinforce|lora|instruct|fine-?tun\w*|stage[2-9])(?![a-z])", re.I
)
# "Near initialisation": this early in any case, or within the first 2% of the series and no later than this.
_EARLY = {"step": (10, 1000), "tokens": (1e4, 2.2e9)}


@dataclass(frozen=True)
class StagePhases:
    """`axis` is None where the stage has no steps to order it by, or hardly any checkpoints.

    `too_few` says that no phase was found, and that the series is too short for that to mean that it has none.
    `plateaus` has the first and last position of each level stretch before, between or after the phases.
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
    """The phases of a run, stage by stage, or of a table with a step or tokens column, rankme and perhaps alpha.

    `from_init` says whether the series starts near initialisation, which makes a first fall warm-up rather than
    compression; left out, it is inferred. `axis` is `step` or `tokens`; left out, tokens where they are known.
    """
    return [phase for phasing in phases_by_stage(source, from_init, axis) for phase in phasing.phases]


def phases_by_stage(source: str | os.PathLike[str], from_init: bool | None, axis: str | None) -> list[StagePhases]:
    if axis not in (None, *_EARLY):
        raise InputError(f"The axis is step or tokens, not {axis!r}.")
    path = Path(source).expanduser()
    if not path.exists():
        raise InputError(f"There is no run or table {source}.")
    if path.is_dir():
        trace = current_trace(Run.open(path))
        if axis and not any(stage.has(axis) for stage in trace.stages):
            raise InputError(f"The checkpoints of {source} have no {axis} values.")
        return [phases_of_stage(trace, stage, from_init=from_init, axis=axis) for stage in trace.stages]
    table = read_table(path, required=("rankme",))
    rows = [row for row in table if "rankme" in row.values]
    if not rows:
        raise InputError(f"{path} has no value in its rankme column.")
    if gaps := [row.place for row in table if "rankme" not in row.values]:
        warn(f"{path}: left out for want of a rankme value: {listed(gaps)}.")
    stages = dict.fromkeys(row.stage for row in rows)
    return [
        _table_phasing(path, [row for row in rows if row.stage == stage], at == 0 and from_init, axis)
        for at, stage in enumerate(stages)
    ]


def current_trace(run: Run) -> Trace:
    traces = read_traces([run])
    if not traces:
        raise InputError(f"{run.path} has no geometry yet. Run `phasetrace trace` first.")
    return traces[0]


def phases_of_stage(
    trace: Trace,
    stage: Stage,
    *,
    from_init: bool | None = None,
    axis: str | None = None,
    variant: str | None = None,
    suffix: str = "",
) -> StagePhases:
    """`variant` and `suffix`, as in `rankme@500`, choose a curve other than the headline."""
    axis = next((one for one in (axis, "tokens", "step") if one and stage.has(one)), None)
    points = [point for point in stage.points if point.row(f"rankme{suffix}", variant)]
    if axis is None or len(points) < FEWEST_CHECKPOINTS:
        return StagePhases(stage.name, None, len(points), [], [], too_few=len(points) < FEWEST_CHECKPOINTS)
    points.sort(key=lambda point: getattr(point.checkpoint, axis))
    rows = [point.row(f"rankme{suffix}", variant) or {} for point in points]
    one_window = len({point.alpha_window for point in points}) == 1
    alphas = [point.value(f"alpha{suffix}", variant) for point in points if one_window]
    errors = [math.log(row["value"] / row["low"]) / 2 for row in rows if row["low"]]
    return _phasing(
        stage.name,
        axis,
        [getattr(point.checkpoint, axis) for point in points],
        [row["value"] for row in rows],
        [alpha for alpha in alphas if alpha is not None],
        from_init=from_init if from_init is not None and stage is trace.stages[0] else _from_init(trace, stage),
        uncertainty=float(np.median(errors)) if errors else 0.0,
        first_is_sound=stage.from_init is not None and points[0].checkpoint.step == 0,
    )


def _phasing(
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
    """Alpha is used only if every checkpoint has one."""
    x, rankme = np.array(positions, dtype=float), np.array(rankmes)
    alpha = np.array(alphas) if len(alphas) == len(x) else None
    phases, spikes = detect_phases(
        x, rankme, alpha, from_init=from_init, uncertainty=uncertainty, first_is_sound=first_is_sound
    )
    too_few = not phases and too_few_to_tell(x, rankme, uncertainty=uncertainty)
    placed = [replace(phase, stage=stage, axis=axis) for phase in phases]
    sound = ~np.isin(x, spikes)
    return StagePhases(stage, axis, len(x), placed, spikes, too_few, plateaus_of(x[sound], rankme[sound], phases))


def _near_init(positions: list[float], axis: str) -> bool:
    surely, at_most = _EARLY[axis]
    return min(positions) <= surely or min(positions) <= min(at_most, 0.02 * max(positions))


def _from_init(trace: Trace, stage: Stage) -> bool:
    checkpoints = [point.checkpoint for point in stage.points]
    weights = stage.points[0].entry.weights
    axis = "step" if stage.has("step") else "tokens"
    positions = [getattr(checkpoint, axis) for checkpoint in checkpoints]
    if stage.from_init is not None:
        return stage.from_init and _near_init(positions, axis)
    if stage.parent or _LATER_STAGE.search(stage.name) or (weights and weights.adapter):
        return False
    # A published family's stage is a pretraining of its own, wherever it stands in the run.
    if stage is not trace.stages[0] and not (checkpoints[0].revision and stage.has("tokens")):
        return False
    # An untrained model's loss is about the logarithm of its vocabulary; a fine-tune starts far below that.
    losses = [row for owner, row in trace.scores if row["metric"] == "loss" and owner is stage]
    early = [row["value"] for row in losses if row["step"] is not None and row["step"] <= 50]
    if early and max(early) < 0.5 * math.log(stage.points[0].details["vocabulary"]):
        return False
    return _near_init(positions, axis)


def _table_phasing(path: Path, rows: list[ScoreRow], from_init: bool | None, axis: str | None) -> StagePhases:
    complete = [name for name in ("tokens", "step") if all(getattr(row, name) is not None for row in rows)]
    complete = [name for name in complete if len(rows) == 1 or any(getattr(row, name) for row in rows)] or complete
    if not complete or (axis and axis not in complete):
        raise InputError(f"{path}: not every row has a {axis or 'step, nor every row a tokens'} value.")
    axis = axis or complete[0]
    by_position: dict[float, ScoreRow] = {}
    for row in rows:
        if row.values["rankme"] <= 0:
            raise InputError(f"{path}, {row.place}: RankMe is always positive, but this is {row.values['rankme']:g}.")
        if (first := by_position.setdefault(getattr(row, axis), row)).values != row.values:
            raise InputError(
                f"{path}: {first.place} and {row.place} give different values for {axis} {getattr(row, axis):g}. "
                "Keep one curve in a table, or tell curves apart with a stage column."
            )
    stage, x = rows[0].stage, sorted(by_position)
    if len(x) < FEWEST_CHECKPOINTS:
        return StagePhases(stage, None, len(x), [], [], too_few=True)
    alphas = [by_position[at].values["alpha"] for at in x if "alpha" in by_position[at].values]
    if 0 < len(alphas) < len(x):
        warn(f"{path}: only {len(alphas)} of {len(x)} rows have an alpha, so the phases come from RankMe alone.")
    if from_init is None:
        positions = [getattr(row, complete[-1]) for row in rows]
        from_init = not _LATER_STAGE.search(stage or "") and _near_init(positions, complete[-1])
    return _phasing(stage, axis, x, [by_position[at].values["rankme"] for at in x], alphas, from_init=from_init)
