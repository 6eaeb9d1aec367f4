"""The report: one HTML file that needs no network, and its charts as files."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import jinja2
import vl_convert

from phasetrace.analysis.imported_scores import keep_scores, read_score_files
from phasetrace.analysis.phases import phases_of_stage
from phasetrace.analysis.robustness import variations
from phasetrace.analysis.traces import Trace, read_traces
from phasetrace.analysis.training_runs import Study, read_studies
from phasetrace.analysis.warnings import grouped, run_weight_warnings, trace_warnings
from phasetrace.console import listed
from phasetrace.errors import InputError, PhasetraceError
from phasetrace.outputs.targets import Target, sources_of
from phasetrace.report.charts.behaviour import behaviour_charts
from phasetrace.report.charts.forecast import forecast_charts
from phasetrace.report.charts.spectra import detail_charts
from phasetrace.report.charts.training import study_charts
from phasetrace.report.charts.trajectory import Trajectories, later_stage_charts
from phasetrace.report.charts.vega_lite import Chart
from phasetrace.report.redaction import Redaction, without_quotations
from phasetrace.report.sections import geometry_tables, training
from phasetrace.report.sections.behaviour import (
    behaviour_tables,
    behaviour_warnings,
    kind_of,
    largest_k,
    read_behaviour,
)
from phasetrace.report.sections.behaviour_findings import behaviour_findings
from phasetrace.report.sections.claims import claim_charts, claims_table, tally
from phasetrace.report.sections.correlations import correlation_sentences, correlation_table, correlations_of
from phasetrace.report.sections.geometry_findings import findings
from phasetrace.report.sections.method import method
from phasetrace.report.sections.samples import searchable_samples
from phasetrace.runs.claims import read_reproductions
from phasetrace.runs.run import Run, outdated, training_of
from phasetrace.runs.storage.atomic_files import user_cache, write_file

PathLike = str | os.PathLike[str]

CHART_FORMATS = ("png", "svg", "pdf")
_COMPARED = ("probe", "max_tokens", "pooling", "final_norm", "convention", "alpha_window", "dtype", "method")


def write_report(
    runs: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    *,
    scores: PathLike | Sequence[PathLike] = (),
    charts: PathLike | None = None,
    chart_formats: Sequence[str] = ("png",),
    from_init: bool | None = None,
    axis: str | None = None,
    with_texts: bool = False,
    force: bool = False,
) -> Path:
    """Draw one run, or several overlaid, and return the page's path.

    `out` defaults to a lone run's own report.html, and to ./report.html for several. `scores` are tables to copy into
    the first run. `charts` is a folder that gets each chart as a file, in each of `chart_formats`. `axis` is that
    of the training charts: `sequences`, `tokens` or `step`. A branch's ancestors are drawn with it.

    A page outside its run is for sharing, and holds questions, answers and probe texts only `with_texts`. Earlier pages
    and charts are replaced; any other file needs `force`.
    """
    chart_formats = [chart_formats] if isinstance(chart_formats, str) else chart_formats
    if unknown := [name for name in chart_formats if name not in CHART_FORMATS]:
        raise InputError(f"There is no chart format {unknown[0]!r}. Choose from: {', '.join(CHART_FORMATS)}.")
    named = [runs] if isinstance(runs, str | os.PathLike) else runs
    opened = list({(run := Run.open(path)).path.resolve(): run for path in named}.values())
    if not opened:
        raise InputError("Name at least one run.")
    page = Path(out).expanduser() if out else (opened[0].path if len(opened) == 1 else Path()) / "report.html"
    if page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report is a web page, so {page} must end in .html. For images, use --charts.")
    tables_of_scores, home = read_score_files(scores), opened[0].path.resolve()
    inputs = [*tables_of_scores, *(source for run in opened for source in sources_of(run))]
    is_inside = len(opened) == 1 and Path(os.path.realpath(page)).is_relative_to(home)
    is_runs_own = len(opened) == 1 and page.parent.resolve() / page.name == home / "report.html"
    target = None if is_runs_own else Target(page, "page", inputs=inputs, force=force)
    for path, rows in tables_of_scores.items():
        keep_scores(opened[0], path, rows)
    html, drawn = _render(opened, from_init, axis, with_texts=with_texts or is_inside or is_runs_own)
    images = [
        (Target(Path(charts) / f"{chart.name}.{name}", "chart", inputs=inputs, force=force), chart, name)
        for chart in drawn
        for name in chart_formats
        if charts
    ]
    content = html.encode(errors="replace")
    target.write(content) if target else write_file(page, content)
    for image, chart, name in images:
        image.write(_image(chart, name))
    return page


def _render(runs: list[Run], from_init: bool | None, axis: str | None, *, with_texts: bool) -> tuple[str, list[Chart]]:
    studies, every_trace = read_studies(runs), read_traces(runs)
    # Among several runs, a study's own charts show its geometry: spectra for each seed and branch would bury the rest.
    in_studies = [one.run for study in studies if not study.is_plain_geometry for one in study.trainings]
    traces = [trace for trace in every_trace if len(runs) == 1 or trace.run not in in_studies]
    numbers = [f"-{at}" * (len(studies) > 1) for at in range(1, len(studies) + 1)]
    training_charts = [one for study, at in zip(studies, numbers, strict=True) for one in study_charts(study, axis, at)]
    families = [family for study in studies for family in study.families]
    several = len(traces) > 1
    phases = {s: phases_of_stage(trace, s, from_init=from_init).phases for trace in traces for s in trace.stages}
    every_behaviour = read_behaviour(runs)
    behaviour = [trace for trace in every_behaviour if len(runs) == 1 or trace.run not in in_studies]
    # A training's own findings and charts already say how its behaviour moved.
    evaluated = [
        trace for trace in behaviour if not training_of(trace.run) or kind_of(trace) not in ("accuracy", "loss")
    ]
    trajectories = Trajectories(traces, phases, behaviour) if traces or evaluated else None
    current = {trace.run: trace for trace in reversed(traces)}.values()
    correlations = {trace.label: correlations_of(trace, behaviour) for trace in current}
    close_ups = forecast_charts(runs, [one for study in studies for one in study.trainings])
    close_ups += behaviour_charts(behaviour)
    overview = trajectories.charts() if trajectories else []
    overview += later_stage_charts(traces[0], phases) if traces else []
    details = [chart for at, t in enumerate(traces, 1) for chart in detail_charts(t, f"-{at}" * several, several)]
    names = trajectories.names if trajectories and len(phases) > 1 else {}
    sections = [
        {
            "label": trace.label + " (earlier settings)" * trace.superseded if several or len(families) > 1 else "",
            "findings": findings(trace, from_init),
            "checkpoints": geometry_tables.checkpoint_table(trace.listed),
            "robustness": geometry_tables.robustness_table(variations(trace, from_init)),
            "dominant": geometry_tables.dominant_table(trace, with_texts=with_texts),
            "method": method(trace),
        }
        for trace in traces
    ]
    reproduced = [(one, claim_charts(one)) for run in runs for one in read_reproductions(run)]
    drawn = [
        *overview,
        *details,
        *training_charts,
        *close_ups,
        *(chart for _, charts in reproduced for chart in charts),
    ]
    said = [
        f"{one.run.path.resolve().name}: " * (len(runs) > 1) + text
        for one in evaluated
        for text in behaviour_findings(one)
    ]
    cautions = _cautions(runs, every_trace, trajectories, traces, studies)
    cautions += [text for trace in every_behaviour for text in behaviour_warnings(trace)]
    redacted = Redaction([*runs, *(one.run for study in studies for one in study.trainings if one.run not in runs)])
    content = {
        "reproductions": [
            {"label": one.label, "tally": tally(one), "tried": one.tried, "table": claims_table(one), "charts": charts}
            for one, charts in reproduced
        ],
        "title": listed([run.path.resolve().name for run in runs]),
        "sections": sections,
        "behaviour": {
            "findings": list(dict.fromkeys(said))
            + [
                text
                for found in correlations.values()
                if len(correlations) == 1
                for text in correlation_sentences(found)
            ],
            "tables": [
                table for one in behaviour if one in evaluated or largest_k(one) for table in behaviour_tables(one)
            ],
            "charts": close_ups,
            "correlations": {label: correlation_table(found) for label, found in correlations.items() if found},
        },
        "training": training_charts,
        "summaries": [training.summary_table(study) for study in studies],
        "geometry_leads": not in_studies or len(runs) > 1,
        "families": [
            {
                "label": family.name,
                "findings": training.family_findings(family),
                "settings": training.settings_table(family),
                "tables": {one.name: training.training_table(one) for one in family.members},
            }
            for family in families
        ],
        "cautions": cautions if with_texts else list(map(without_quotations, cautions)),
        "overview": overview,
        "details": details,
        "has_layers": any(chart.name.startswith("layers") for chart in details),
        "phases": geometry_tables.phase_table(
            [(names.get(stage, ""), phase) for stage in phases for phase in phases[stage]]
        ),
    }
    drawn = redacted(drawn)
    # These are the model's and the user's own words, and stay as they are.
    graded = searchable_samples(behaviour if with_texts else [])
    examples = [
        (one.name, table) for one in families if with_texts and (table := training.sample_table(one.first)).rows
    ]
    specs = {chart.name: chart.spec for chart in drawn}
    return _template().render(**redacted(content), graded=graded, examples=examples, specs=specs, vega=_vega()), drawn


def _cautions(
    runs: list[Run], traces: list[Trace], trajectories: Trajectories | None, overlaid: list[Trace], studies: list[Study]
) -> list[str]:
    cautions = [caution for study in studies for caution in training.study_warnings(study)]
    for run in runs:
        own = [*run_weight_warnings(run), *outdated(run)]
        if run.status in ("running", "interrupted"):
            own.append("The last command on this run has not finished, so checkpoints may be missing.")
        cautions += [f"{run.path.resolve().name}: " * (len(runs) > 1) + caution for caution in own]
    cautions += grouped(((trace.label, text) for trace in traces for text in trace_warnings(trace)), len(traces))
    differing = [name for name in _COMPARED if len({str(t.series.settings.get(name)) for t in overlaid}) > 1]
    if trajectories and trajectories.count:
        differing.remove("probe")
        cautions.append(
            f"The probes differ in size, so the first chart compares them at {trajectories.count:,} texts. That holds "
            "if their texts are of one kind. The tables give each probe's value over all its texts."
        )
    if differing:
        cautions.append(f"The curves differ in {listed(differing, 9)}, so compare their shapes and not their levels.")
    return cautions + (trajectories.cautions() if trajectories else [])


def _image(chart: Chart, format: str) -> bytes:
    spec = json.dumps(chart.spec)
    if format == "png":
        return bytes(vl_convert.vegalite_to_png(spec, scale=2, allowed_base_urls=[]))
    if format == "pdf":
        return bytes(vl_convert.vegalite_to_pdf(spec, allowed_base_urls=[]))
    return str(vl_convert.vegalite_to_svg(spec, allowed_base_urls=[])).encode()


@cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("phasetrace.report")
    return jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined).get_template(
        "page.html"
    )


@cache
def _vega() -> str:
    """Building it takes seconds, so it is kept for each version of the library that builds it."""
    kept = user_cache() / f"vega-{metadata.version('vl-convert-python')}.js"
    with suppress(OSError, UnicodeError):
        return kept.read_bytes().decode()
    script = str(vl_convert.javascript_bundle()).replace("</script", "<\\/script")  # type: ignore[call-arg]
    with suppress(PhasetraceError):
        write_file(kept, script.encode())
    return script
