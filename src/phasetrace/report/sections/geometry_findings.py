"""A trace's results in plain sentences."""

from phasetrace.analysis.phases import StagePhases, phases_of_stage
from phasetrace.analysis.stage_changes import StageChange, stage_changes_of
from phasetrace.analysis.traces import Point, Trace
from phasetrace.console import amount, counted, listed, number
from phasetrace.runs.records import Row
from phasetrace.stats.curves.phases import FEWEST_CHECKPOINTS, Phase

PHASE_TITLES = {"warmup": "Warm-up", "expansion": "Expansion", "compression": "Compression"}


def findings(trace: Trace, from_init: bool | None = None, axis: str | None = None) -> list[str]:
    sentences = []
    for stage in trace.stages:
        phasing = phases_of_stage(trace, stage, from_init=from_init, axis=axis)
        if phasing.axis or len(stage.points) >= FEWEST_CHECKPOINTS:
            sentences += phase_sentences(phasing, named=len(trace.stages) > 1)
    shifts = stage_changes_of(trace)
    for start, end in dict.fromkeys((shift.start, shift.end) for shift in shifts):
        sentences.append(_shift_sentence([shift for shift in shifts if (shift.start, shift.end) == (start, end)]))
    return sentences or [_level_sentence(trace.points[-1])]


def phase_sentences(phasing: StagePhases, *, named: bool = False) -> list[str]:
    subject = f"Over {counted(phasing.checkpoints, 'checkpoint')}{f' of {phasing.stage}' if named else ''}"
    if phasing.too_few:
        return [f"{subject}, there are too few checkpoints to tell a phase from noise."]
    if phasing.axis is None:
        return [f"{subject}, no phase can be told: that needs a step of its own for each."]
    if phasing.phases:
        titles = [PHASE_TITLES[phase.name].lower() for phase in phasing.phases]
        sentences = [f"{subject}, the geometry goes through {', then '.join(titles)}."]
    else:
        sentences = [f"{subject}, RankMe shows no phase: it moves by no more than noise, or by under 5%."]
    sentences += [_phase_sentence(phase) for phase in phasing.phases]
    if phasing.plateaus:
        spans = [f"from {position(a, phasing.axis)} to {position(b, phasing.axis)}" for a, b in phasing.plateaus]
        sentences.append(f"RankMe is on a plateau {listed(spans)}, which counts as no phase.")
    if phasing.spikes:
        places = listed([position(at, phasing.axis) for at in phasing.spikes])
        sentences.append(f"RankMe is far off its trend at {places}; one checkpoint alone makes no phase.")
    return sentences


def position(value: float, axis: str) -> str:
    return f"step {value:,.0f}" if axis == "step" else f"{amount(value)} tokens"


def boundary(best: float, low: float, high: float) -> str:
    return amount(best) if low == high else f"{amount(best)} ({amount(low)} to {amount(high)})"


def _phase_sentence(phase: Phase) -> str:
    span = f"from {position(phase.start, phase.axis)} to {position(phase.end, phase.axis)}"
    moves = _move("RankMe", phase.rankme_start, phase.rankme_end)
    if phase.alpha_start is not None and phase.alpha_end is not None:
        alpha = _move("alpha", phase.alpha_start, phase.alpha_end)
        moves += f" and {alpha}" if phase.alpha_agrees else f", but alpha does not confirm it: {alpha}"
    sentence = f"{PHASE_TITLES[phase.name]}, {span}: {moves}."
    if phase.end_low != phase.end_high:
        ends = f"{position(phase.end_low, phase.axis)} to {position(phase.end_high, phase.axis)}"
        sentence += f" Its end is uncertain, anywhere from {ends}."
    return sentence


def _move(name: str, before: float, after: float) -> str:
    if number(before) == number(after):
        return f"{name} stays at {number(after)}"
    return f"{name} {'rises' if after > before else 'falls'} from {number(before)} to {number(after)}"


def _shift_sentence(shifts: list[StageChange]) -> str:
    clauses = []
    for shift in shifts:
        clause = _move("RankMe" if shift.metric == "rankme" else "alpha", shift.before, shift.after)
        if shift.low is not None and shift.high is not None:
            verdict = "more than" if shift.significant else "within"
            clause += f", {verdict} the uncertainty of the change ({signed(shift.low)} to {signed(shift.high)})"
        clauses.append(clause)
    return f"From {shifts[0].start} to {shifts[0].end}, {'; '.join(clauses)}. {shifts[-1].reason or ''}".rstrip()


def signed(value: float) -> str:
    return ("+" if value > 0 else "") + number(value)


def with_interval(point: Point, metric: str, variant: str | None = None) -> str:
    return shown(point.row(metric, variant))


def shown(row: Row | None) -> str:
    if row is None:
        return ""
    return number(row["value"]) + ("" if row["low"] is None else f" ({number(row['low'])} to {number(row['high'])})")


def _level_sentence(point: Point) -> str:
    alpha = f" and alpha {with_interval(point, 'alpha')}" if point.row("alpha") else ""
    return f"{point.name} has RankMe {with_interval(point, 'rankme')}{alpha}."
