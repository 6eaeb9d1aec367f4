"""Gathers the findings of a report by subject, and chooses the few that it opens with."""

from collections.abc import Sequence

from phasetrace.analysis.collapse import collapse_warnings
from phasetrace.analysis.imported_scores import leading_scores
from phasetrace.analysis.traces import Trace
from phasetrace.console import join_and
from phasetrace.report.change.movement import movement_sentences
from phasetrace.report.results import Results
from phasetrace.report.sections import geometry_findings
from phasetrace.report.sections.behaviour_findings import behaviour_findings
from phasetrace.report.sections.correlations import correlation_sentences
from phasetrace.report.sections.imported import curve_findings, imported_findings
from phasetrace.report.sections.training import training_findings

MOST_FINDINGS = 5


def key_findings(subjects: Sequence[Sequence[str]]) -> list[str]:
    """Return every subject's first sentence, then every second one and so on, as far as there is room.

    The subjects come in order of importance, and the result keeps each one's sentences together. A sentence is never
    there without those before it, on which it may lean.
    """
    places = sorted((depth, index) for index, sentences in enumerate(subjects) for depth in range(len(sentences)))
    chosen: dict[str, tuple[int, int]] = {}
    for depth, index in places:
        if len(chosen) < MOST_FINDINGS:
            chosen.setdefault(subjects[index][depth], (index, depth))
    return sorted(chosen, key=chosen.__getitem__)


def subjects_of(results: Results, reproductions: Sequence[str]) -> tuple[list[list[str]], list[str]]:
    """Return a list of findings for each subject, with the most important first, and those that must not lead."""
    named = results.with_name
    failing, other_logs = _of_imported(results)
    collapses = [named(text, trace.run) for trace in results.latest_geometry for text in collapse_warnings(trace)]
    # The geometry says more about a plain pretraining than its loss does.
    plain = [group for study in results.studies if study.is_plain_geometry for group in study.groups]
    subjects = [collapses, *failing, *([summary] for summary in reproductions)]
    for group in (group for group in results.groups if group not in plain):
        subjects.append(training_findings(group) + [sign for member in group.members for sign in member.signs])
    of_geometry, details = _of_geometry(results)
    subjects += of_geometry
    subjects += [[named(text, trace.run) for text in behaviour_findings(trace)] for trace in results.evaluated]
    subjects += [[named(text, trace.run) for text in movement_sentences(trace)] for trace in results.changes]
    for run, part in results.of_rollouts.items():
        subjects += [[named(text, run) for text in sentences] for sentences in [*part.findings, part.scoring]]
    subjects += [imported_findings(results.scores, results.from_init)]
    subjects += other_logs
    if len(results.correlations) == 1:
        subjects.append(correlation_sentences(*results.correlations.values()))
    # Among several runs, each plain pretraining's own line would crowd out the rest.
    if len(results.runs) > 1:
        return subjects, details + [text for group in plain for text in training_findings(group)]
    return [*subjects, *map(training_findings, plain)], details


def geometry_label(trace: Trace) -> str:
    """Return the name of a trace, which says so if the run has been measured with other settings since."""
    return f"{trace.label} (earlier settings)" if trace.superseded else trace.label


def _of_geometry(results: Results) -> tuple[list[list[str]], list[str]]:
    """Return a subject for each geometry, and details. Three or more with the same phases are summed up as one."""
    several = len(results.geometry) > 1 or len(results.runs) > 1
    alike: dict[object, list[Trace]] = {}
    for trace in results.geometry:
        found = results.phases[trace.stages[0]].phases if trace.stages else []
        alike.setdefault(geometry_findings.in_turn(found) or trace, []).append(trace)
    subjects, details = [], []
    for phases, traces in alike.items():
        each = [
            [
                f"{geometry_label(trace)}: {text}" if several else text
                for text in geometry_findings.findings(trace, results.from_init)
            ]
            for trace in traces
        ]
        if len(traces) > 2:
            ends = [f"{run.stages[0].points[-1].rankme_text()} in {geometry_label(run)}" for run in traces]
            ending = "ends the first stage" if any(len(trace.stages) > 1 for trace in traces) else "ends"
            summary = f"The geometry goes through {phases} in {len(traces)} runs. "
            summary += f"RankMe {ending} at {join_and(ends, 8)}."
            details += [text for sentences in each for text in sentences]
            between_stages = [(trace, text) for trace in traces for text in geometry_findings.stage_sentences(trace)]
            each = [[summary, *(f"{geometry_label(trace)}: {text}" for trace, text in between_stages)]]
        subjects += each
    return subjects, details


def _of_imported(results: Results) -> tuple[list[list[str]], list[list[str]]]:
    """Return a subject for each imported training: those with signs of failing, the worst first, and the others."""
    failing, others = [], []
    for run in results.runs:
        # The comparison of their rollouts says more about these.
        compared = {each.source for each in results.rollouts.get(run, ()) if results.of_rollouts[run].changes}
        rows = [row for row in leading_scores(results.imported[run].current) if row["source"] not in compared]
        summaries = curve_findings(rows, results.imported_signs[run])
        for name, signs in results.imported_signs[run].items():
            if signs:
                texts = [f"{summaries.pop(name, f'{name}:')} {signs[0]}", *(f"{name}: {sign}" for sign in signs[1:])]
                failing.append([results.with_name(text, run) for text in texts])
        others += [[results.with_name(text, run)] for text in summaries.values()]
    return sorted(failing, key=len, reverse=True), others
