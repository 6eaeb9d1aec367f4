"""Gathers the sentences, tables, charts and warnings that `templates/page.html` lays out."""

from typing import Any

from phasetrace.analysis.robustness import robustness_variations
from phasetrace.analysis.traces import Trace, run_names
from phasetrace.analysis.training.seed_groups import SeedGroup
from phasetrace.console import join_and, upper_first
from phasetrace.report.change.content import change_content
from phasetrace.report.charts.line_figures import figure_chart
from phasetrace.report.charts.vega_lite import SEED_RANGE
from phasetrace.report.key_findings import geometry_label, key_findings, subjects_of
from phasetrace.report.page_charts import main_chart, page_charts, suffixed
from phasetrace.report.redaction import Redaction, without_quotations
from phasetrace.report.results import Results
from phasetrace.report.sections import claims, geometry_tables, samples, training
from phasetrace.report.sections.behaviour_tables import behaviour_tables
from phasetrace.report.sections.correlations import correlation_table
from phasetrace.report.sections.imported import import_summary, results_without_step
from phasetrace.report.sections.method import imported_method, method_sentences, software_sentences, training_method
from phasetrace.report.sections.rollouts import disagreement_table
from phasetrace.report.seed_content import seed_content
from phasetrace.runs.claims import Reproduction, read_reproductions
from phasetrace.runs.run import Run

Content = dict[str, Any]


def page_content(runs: list[Run], from_init: bool | None, axis: str | None, *, with_texts: bool) -> Content:
    """Return the template's variables, redacted. `charts` lists every chart. The arguments are `write_report`'s."""
    results = Results(runs, from_init)
    charts, chart_warnings, curve_names = page_charts(results, axis)
    reproductions = [_reproduction_content(each) for run in runs for each in read_reproductions(run)]
    warnings = [*results.warnings(), *chart_warnings]
    subjects, details = subjects_of(results, [each["summary"] for each in reproductions])
    labelled = len(results.geometry) > 1 or len(results.groups) > 1
    content: Content = {
        "title": join_and([run.path.resolve().name for run in runs]),
        "findings": key_findings(subjects),
        "all_findings": list(dict.fromkeys(sentence for subject in [*subjects, details] for sentence in subject)),
        "geometries": [_geometry_content(trace, from_init, labelled, with_texts) for trace in results.geometry],
        "phases": geometry_tables.phase_table(
            [(curve_names.get(stage, ""), phases) for stage, phases in results.phases.items()]
        ),
        "behaviour_tables": [
            *(table for trace in results.tabled for table in behaviour_tables(trace, with_texts=with_texts)),
            *(table for part in results.of_rollouts.values() for table in part.tables),
        ],
        "correlations": {label: correlation_table(found) for label, found in results.correlations.items() if found},
        "imported_tables": [
            table for table in (import_summary(results.scores), results_without_step(results.scores)) if table.rows
        ],
        "summaries": list(map(training.summary_table, results.studies)),
        "groups": list(map(_group_content, results.groups)),
        "reproductions": reproductions,
        "changes": _change_sections(results, with_texts),
        "seeds": seed_content(runs),
        "has_geometry": bool(results.all_geometry),
        "methods": _methods(results),
        "warnings": warnings if with_texts else list(map(without_quotations, warnings)),
    }
    # A finding may put a training's summary between its name and its warning.
    shown = " ".join(content["findings"])
    content["has_other_warnings"] = any((text.partition(": ")[2] or text) not in shown for text in warnings)
    parts = [*reproductions, *content["changes"], content["seeds"]]
    content["main_chart"] = main_chart(results, charts, [chart for part in parts for chart in part["charts"]])
    every_run = dict.fromkeys([*runs, *(member.run for member in results.trainings)])
    content = dict(Redaction(list(every_run))(content | charts))
    parts = [*content["reproductions"], *content["changes"], content["seeds"]]
    chart_lists = [*(content[name] for name in charts), *(part["charts"] for part in parts)]
    content["charts"] = [chart for chart_list in chart_lists for chart in chart_list]
    # Samples are the model's and the user's own words, and are not redacted.
    examples = [(group.name, samples.example_table(group.first)) for group in results.groups if with_texts]
    content["examples"] = [(name, table) for name, table in examples if table.rows]
    all_rollouts = [each for many in results.rollouts.values() for each in many if with_texts]
    content["behaviour_tables"] += [table for table in [disagreement_table(all_rollouts)] if table.rows]
    content["graded"] = samples.searchable_samples(results.behaviour if with_texts else [], all_rollouts)
    return content


def _geometry_content(trace: Trace, from_init: bool | None, labelled: bool, with_texts: bool) -> Content:
    return {
        "label": geometry_label(trace) if labelled else "",
        "checkpoints": geometry_tables.checkpoint_table(trace.table_points),
        "robustness": geometry_tables.robustness_table(robustness_variations(trace, from_init)),
        "dominant": geometry_tables.dominant_table(trace, with_texts=with_texts),
        "has_layers": len(trace.points[0].layers) > 1,
    }


def _change_sections(results: Results, with_texts: bool) -> list[Content]:
    """Return the section on what changed for each run that has anything to say there."""
    sections = []
    for run, suffix in suffixed(results.runs):
        own = next((trace for trace in results.latest_geometry if trace.run is run), None)
        moved = [trace for trace in results.changes if trace.run is run]
        section = change_content(own, moved, results.from_init, suffix, with_texts=with_texts)
        if section["sentences"] or section["tables"] or section["directions"]:
            sections.append(section | {"label": run_names(results.runs)[run] if suffix else ""})
    return sections


def _methods(results: Results) -> list[tuple[str, str]]:
    """Return a heading and a paragraph for each training and measure. Runs that were measured alike share one."""
    traces = [*results.all_geometry, *results.all_behaviour]
    ancestors = [member for member in results.trainings if member.run not in results.runs]
    traces += [trace for member in ancestors for trace in [*member.geometry, *member.behaviour] if not trace.superseded]
    owners: dict[tuple[str, str], list[str]] = {}
    for group in results.groups:
        owners.setdefault(("training", " ".join(training_method(group))), []).append(group.name)
    for trace in traces:
        owners.setdefault((trace.series.measure, " ".join(method_sentences(trace))), []).append(geometry_label(trace))
    for run, name in run_names(results.runs).items():
        if sentences := imported_method(results.imported[run].current, results.rollouts.get(run, ())):
            owners.setdefault(("imported values", " ".join(sentences)), []).append(name)
    for run, name in run_names(results.runs).items():
        if sentences := software_sentences(run):
            owners.setdefault(("software", " ".join(sentences)), []).append(name)
    return [(f"{upper_first(subject)} of {join_and(names, 8)}", text) for (subject, text), names in owners.items()]


def _group_content(group: SeedGroup) -> Content:
    tables = {member.name: training.training_table(member) for member in group.members}
    return {"label": group.name, "settings": training.settings_table(group), "tables": tables}


def _reproduction_content(reproduction: Reproduction) -> Content:
    label = reproduction.label
    summary = claims.claims_summary(reproduction)
    table = claims.claims_table(reproduction)
    charts = [
        figure_chart(f"{label}-{number}", figure, SEED_RANGE) for number, figure in enumerate(reproduction.figures, 1)
    ]
    return {"label": label, "summary": summary, "tried": reproduction.tried, "table": table, "charts": charts}
