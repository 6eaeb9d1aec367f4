"""The sentences that sum up a geometry: its phases, and its changes from stage to stage."""

from collections.abc import Sequence

from phasetrace.analysis.geometry_changes import stage_spans
from phasetrace.analysis.phases import StagePhases, phases_of_stage
from phasetrace.analysis.traces import Trace
from phasetrace.console import amount, join_and, plural
from phasetrace.report.formatting import METRIC_TITLES, PHASE_TITLES, describe_change, with_interval
from phasetrace.stats.curves.phases import MIN_CHECKPOINTS, Phase


def findings(trace: Trace, from_init: bool | None = None, axis: str | None = None) -> list[str]:
    """Return a geometry's findings, or just its last values if it has neither phases nor stages to compare."""
    sentences = []
    for stage in trace.stages:
        if len(stage.points) >= MIN_CHECKPOINTS:
            result = phases_of_stage(trace, stage, from_init=from_init, axis=axis)
            sentences += phase_sentences(result, named=len(trace.stages) > 1)
    sentences += stage_sentences(trace)
    last = trace.points[-1]
    values = [f"{title} {with_interval(row)}" for metric, title in METRIC_TITLES.items() if (row := last.row(metric))]
    return sentences or [f"{last.name} has {join_and(values)}."]


def stage_sentences(trace: Trace) -> list[str]:
    """Return how RankMe and alpha changed from each stage to the next."""
    sentences = []
    for span in stage_spans(trace):
        if changes := span.changes():
            clauses = [describe_change(METRIC_TITLES[change.metric], change) for change in changes]
            start, end = span.names
            sentences.append(f"From {start} to {end}, {'; '.join(clauses)}. {changes[-1].reason or ''}".rstrip())
    return sentences


def phase_sentences(result: StagePhases, *, named: bool = False) -> list[str]:
    """Return the sentences about one stage's phases, plateaus and spikes. With `named`, the first names the stage."""
    subject = f"Over {plural(result.checkpoints, 'checkpoint')}{f' of {result.stage}' if named else ''}"
    axis = result.axis
    if result.too_few:
        return [f"{subject}, there are too few checkpoints to tell a phase from noise."]
    if axis is None:
        return [f"{subject}, no phases can be found: that needs a different step for each checkpoint."]
    if result.phases:
        sentences = [f"{subject}, the geometry goes through {in_turn(result.phases)}."]
        sentences += [_describe(result, phase) for phase in result.phases]
    else:
        sentences = [f"{subject}, RankMe shows no phase: it moves by no more than noise, or by under 5%."]
    if spans := [_span(start, end, axis) for start, end in result.plateaus]:
        sentences.append(f"RankMe is on a plateau {join_and(spans)}, which counts as no phase.")
    if spikes := [_position(spike, axis) for spike in result.spikes]:
        sentences.append(f"RankMe is far off its trend at {join_and(spikes)}; one checkpoint alone makes no phase.")
    return sentences


def in_turn(phases: Sequence[Phase]) -> str:
    """Return the names of some phases, as in `warm-up, then expansion`."""
    return ", then ".join(PHASE_TITLES[phase.name].lower() for phase in phases)


def _describe(result: StagePhases, phase: Phase) -> str:
    verb = "rises" if phase.rankme_end > phase.rankme_start else "falls"
    movements = f"RankMe {_movement(verb, *result.levels(phase, 'rankme'))}"
    if alphas := result.levels(phase, "alpha"):
        # The rule for phases tests RankMe's move alone, so alpha's gets no verdict.
        alpha = _movement("goes", *alphas)
        movements += f", and alpha {alpha}" if phase.alpha_agrees else f", but alpha does not confirm it: it {alpha}"
    sentence = f"{PHASE_TITLES[phase.name]}, {_span(phase.start, phase.end, phase.axis)}: {movements}."
    if collapses := [_position(at, phase.axis) for at in result.collapses if phase.start < at <= phase.end]:
        sentence += f" It includes a collapse at {join_and(collapses)}, which is not ordinary."
    if phase.end_low != phase.end_high:
        sentence += f" Its end is uncertain, anywhere {_span(phase.end_low, phase.end_high, phase.axis)}."
    return sentence


def _position(value: float, axis: str) -> str:
    return f"step {value:,.0f}" if axis == "step" else f"{amount(value)} tokens"


def _span(start: float, end: float, axis: str) -> str:
    return f"from {_position(start, axis)} to {_position(end, axis)}"


def _movement(verb: str, start: str, end: str) -> str:
    return f"stays at {end}" if start == end else f"{verb} from {start} to {end}"
