"""Gathers the sentences, tables, charts and warnings that `templates/page.html` lays out."""

from collections.abc import Sequence
from typing import Any

from phasetrace.analysis import warnings as checks
from phasetrace.analysis.behaviour_curves import largest_k
from phasetrace.analysis.correlations import correlations_of, correlations_of_imported
from phasetrace.analysis.imported_scores import imported_curves, imported_in, leading_scores
from phasetrace.analysis.phases import phases_of_stage
from phasetrace.analysis.robustness import robustness_variations
from phasetrace.analysis.rollouts.run_warnings import imported_signs
from phasetrace.analysis.traces import Trace, read_behaviour, read_traces, run_names
from phasetrace.analysis.training.seed_groups import SeedGroup, Study, read_studies
from phasetrace.console import join_and
from phasetrace.report.change.content import change_content
from phasetrace.report.charts.behaviour import behaviour_charts
from phasetrace.report.charts.forecast import forecast_charts
from phasetrace.report.charts.imported import imported_charts
from phasetrace.report.charts.line_figures import figure_chart
from phasetrace.report.charts.spectra import spectrum_charts
from phasetrace.report.charts.training import study_charts
from phasetrace.report.charts.trajectory import Trajectories, later_stage_charts
from phasetrace.report.redaction import Redaction, without_quotations
from phasetrace.report.rollout_content import rollout_content
from phasetrace.report.sections import claims, geometry_findings, geometry_tables, samples, training
from phasetrace.report.sections.behaviour_findings import behaviour_findings
from phasetrace.report.sections.behaviour_tables import behaviour_tables
from phasetrace.report.sections.correlations import correlation_sentences, correlation_table
from phasetrace.report.sections.imported import import_summary, imported_findings, results_without_step
from phasetrace.report.sections.method import method_sentences
from phasetrace.report.sections.rollouts import disagreement_table
from phasetrace.report.seed_content import seed_content
from phasetrace.runs.claims import Reproduction, read_reproductions
from phasetrace.runs.run import Run, outdated_warnings
from phasetrace.runs.storage.manifest import training_of
from phasetrace.runs.storage.rollouts import read_stored_rollouts

Content = dict[str, Any]


def page_content(runs: list[Run], from_init: bool | None, axis: str | None, *, with_texts: bool) -> Content:
    """Return the template's variables, redacted. `charts` lists every chart. The arguments are `write_report`'s."""
    studies, all_geometry, all_behaviour = read_studies(runs), read_traces(runs), read_behaviour(runs)
    groups = [group for study in studies for group in study.groups]
    trainings = [member for group in groups for member in group.members]
    in_studies = [member.run for study in studies if not study.is_plain_geometry for member in study.trainings]
    # Among several runs, a study's charts stand for its built-in measures: those of each seed would bury the rest.
    summarised = in_studies if len(runs) > 1 else []
    geometry = [trace for trace in all_geometry if trace.run not in summarised]
    changes = [trace for trace in all_behaviour if trace.kind == "change"]
    behaviour = [trace for trace in all_behaviour if trace.run not in summarised or trace.kind is None]
    behaviour = [trace for trace in behaviour if trace not in changes]
    # A training's own findings already say how its accuracy and loss moved.
    evaluated = [
        trace
        for trace in behaviour
        if not training_of(trace.run)
        or trace.kind not in ("accuracy", "loss")
        or "contamination" in trace.series.settings
    ]
    tabled = [trace for trace in behaviour if trace in evaluated or largest_k(trace)]
    phases = {
        stage: phases_of_stage(trace, stage, from_init=from_init).phases for trace in geometry for stage in trace.stages
    }
    latest = {trace.run: trace for trace in reversed(geometry)}.values()
    correlations = {trace.label: correlations_of(trace, behaviour) for trace in latest}
    imported = {run: imported_in(run) for run in runs}
    scores = [
        row | {"stage": _naming_run(row["stage"], run, runs)}
        for run in runs
        for row in leading_scores(imported[run].current)
    ]
    if not geometry and (results := correlations_of_imported(scores, None)):
        correlations["imported"] = results
    sentences = [_naming_run(text, trace.run, runs) for trace in evaluated for text in behaviour_findings(trace)]
    rollouts = {run: many for run in runs if (many := read_stored_rollouts(run))}
    of_rollouts = {run: rollout_content(run, many) for run, many in rollouts.items()}
    sentences += [_naming_run(text, run, runs) for run, part in of_rollouts.items() for text in part.findings]
    figures = [figure for part in of_rollouts.values() for figure in part.figures]
    if len(correlations) == 1:
        sentences += correlation_sentences(*correlations.values())
    warnings, overview, curve_names = _data_warnings(runs, studies, all_geometry), [], {}
    if geometry or evaluated:
        trajectories = Trajectories(geometry, phases, behaviour)
        warnings += checks.overlay_warnings(geometry) + trajectories.warnings()
        overview = trajectories.charts() + (later_stage_charts(geometry[0], phases) if geometry else [])
        curve_names = trajectories.names if len(phases) > 1 else {}
    warnings += [text for trace in all_behaviour for text in checks.behaviour_warnings(trace)]
    # Scores that are joined to checkpoints are drawn among the trajectories, if there are any.
    unjoined, undrawn = imported_charts(imported_curves([row for row in scores if not (row["joined"] and overview)]))
    warnings += [
        _naming_run(text, run, runs)
        for run in runs
        for text in [*imported[run].warnings, *imported_signs(imported[run].current)]
    ] + undrawn
    charts = {
        "imported_charts": unjoined,
        "overview": overview,
        "spectrum_charts": [chart for trace, suffix in _suffixed(geometry) for chart in spectrum_charts(trace, suffix)],
        "training_charts": [
            chart for study, suffix in _suffixed(studies) for chart in study_charts(study, axis, suffix)
        ],
        "behaviour_charts": forecast_charts(runs, trainings)
        + behaviour_charts(behaviour)
        + [figure_chart(f"rollouts{suffix}", figure) for figure, suffix in _suffixed(figures)],
    }
    reproductions = [_reproduction_content(reproduction) for run in runs for reproduction in read_reproductions(run)]
    labelled = len(geometry) > 1 or len(groups) > 1
    content: Content = {
        "title": join_and([run.path.resolve().name for run in runs]),
        "geometry_leads": not in_studies or len(runs) > 1,
        "geometries": [_geometry_content(trace, from_init, labelled, with_texts) for trace in geometry],
        "phases": geometry_tables.phase_table(
            [(curve_names.get(stage, ""), phase) for stage in phases for phase in phases[stage]]
        ),
        "behaviour_findings": list(dict.fromkeys(sentences)),
        "behaviour_tables": [table for trace in tabled for table in behaviour_tables(trace, with_texts=with_texts)]
        + [table for part in of_rollouts.values() for table in part.tables],
        "correlations": {label: correlation_table(results) for label, results in correlations.items() if results},
        "imported_findings": imported_findings(scores, from_init),
        "imported_tables": [table for table in (import_summary(scores), results_without_step(scores)) if table.rows],
        "summaries": list(map(training.summary_table, studies)),
        "groups": list(map(_group_content, groups)),
        "reproductions": reproductions,
        "changes": _change_sections(runs, list(latest), changes, from_init, with_texts),
        "seeds": seed_content(runs),
        "warnings": warnings if with_texts else list(map(without_quotations, warnings)),
    }
    content = dict(Redaction(list(dict.fromkeys([*runs, *(member.run for member in trainings)])))(content | charts))
    parts = [*content["reproductions"], *content["changes"], content["seeds"]]
    chart_lists = [*(content[name] for name in charts), *(part["charts"] for part in parts)]
    content["charts"] = [chart for chart_list in chart_lists for chart in chart_list]
    # Samples are the model's and the user's own words, and are not redacted.
    examples = [(group.name, samples.example_table(group.first)) for group in groups if with_texts]
    content["examples"] = [(name, table) for name, table in examples if table.rows]
    all_rollouts = [each for many in rollouts.values() for each in many if with_texts]
    content["behaviour_tables"] += [table for table in [disagreement_table(all_rollouts)] if table.rows]
    content["graded"] = samples.searchable_samples(behaviour if with_texts else [], all_rollouts)
    return content


def _geometry_content(trace: Trace, from_init: bool | None, labelled: bool, with_texts: bool) -> Content:
    label = f"{trace.label} (earlier settings)" if trace.superseded else trace.label
    return {
        "label": label if labelled else "",
        "findings": geometry_findings.findings(trace, from_init),
        "checkpoints": geometry_tables.checkpoint_table(trace.table_points),
        "robustness": geometry_tables.robustness_table(robustness_variations(trace, from_init)),
        "dominant": geometry_tables.dominant_table(trace, with_texts=with_texts),
        "method": method_sentences(trace),
        "has_layers": len(trace.points[0].layers) > 1,
    }


def _change_sections(
    runs: list[Run], geometry: list[Trace], changes: list[Trace], from_init: bool | None, with_texts: bool
) -> list[Content]:
    """Return the section on what changed for each run that has anything to say there."""
    sections = []
    for run, suffix in _suffixed(runs):
        own = next((trace for trace in geometry if trace.run is run), None)
        moved = [trace for trace in changes if trace.run is run]
        section = change_content(own, moved, from_init, suffix, with_texts=with_texts)
        if section["sentences"] or section["tables"] or section["directions"]:
            sections.append(section | {"label": run_names(runs)[run] if suffix else ""})
    return sections


def _group_content(group: SeedGroup) -> Content:
    tables = {member.name: training.training_table(member) for member in group.members}
    findings, settings = training.training_findings(group), training.settings_table(group)
    return {"label": group.name, "findings": findings, "settings": settings, "tables": tables}


def _reproduction_content(reproduction: Reproduction) -> Content:
    label = reproduction.label
    summary = claims.claims_summary(reproduction)
    table = claims.claims_table(reproduction)
    charts = [figure_chart(f"{label}-{number}", figure) for number, figure in enumerate(reproduction.figures, 1)]
    return {"label": label, "summary": summary, "tried": reproduction.tried, "table": table, "charts": charts}


def _data_warnings(runs: list[Run], studies: list[Study], geometry: list[Trace]) -> list[str]:
    """Return the warnings about the trainings, the checkpoints and the geometries."""
    warnings = [text for study in studies for text in checks.study_warnings(study)]
    for run in runs:
        texts = [*checks.checkpoint_warnings(run), *outdated_warnings(run)]
        if run.status in ("running", "interrupted"):
            texts.append("The last command on this run has not finished, so checkpoints may be missing.")
        warnings += [_naming_run(text, run, runs) for text in texts]
    notes = ((trace.label, text) for trace in geometry for text in checks.geometry_warnings(trace))
    return warnings + checks.merge_notes(notes, len(geometry))


def _naming_run(text: str, run: Run, runs: list[Run]) -> str:
    return f"{run.path.resolve().name}: {text}" if len(runs) > 1 else text


def _suffixed(items: Sequence[Any]) -> list[tuple[Any, str]]:
    """Return each item with the suffix of its charts' names: `-1`, `-2` and so on, or none for a lone item."""
    return [(item, f"-{number}" if len(items) > 1 else "") for number, item in enumerate(items, 1)]
