"""Writes the report: one HTML file that needs no network, and each of its charts as an image."""

import base64
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import jinja2
import vl_convert

from phasetrace.analysis.imported_scores import import_scores, runs_and_others
from phasetrace.data.logs.score import ScoreFile
from phasetrace.data.logs.sources import ScoreSources, as_sources, read_scores
from phasetrace.errors import InputError, PhasetraceError
from phasetrace.outputs.output_file import OutputFile, input_files_of
from phasetrace.report.charts.vega_lite import Chart
from phasetrace.report.page_content import page_content
from phasetrace.runs.manifest_updates import end_command
from phasetrace.runs.run import Run, open_or_create
from phasetrace.runs.storage.atomic_files import user_cache, write_file

PathLike = str | os.PathLike[str]

CHART_FORMATS = ("png", "svg", "pdf")


def write_report(
    runs: ScoreSources,
    out: PathLike | None = None,
    *,
    scores: ScoreSources = (),
    charts: PathLike | None = None,
    chart_formats: Sequence[str] = ("png",),
    from_init: bool | None = None,
    axis: str | None = None,
    with_texts: bool = False,
    force: bool = False,
) -> Path:
    """Write the report of one run, or of several overlaid. A branch's ancestors are drawn with it.

    Args:
        runs: A run or its folder, or several. Other tools' logs and results may stand here too, as in `scores`.
        out: The page to write. By default, a lone run's own report.html, or ./report.html for several.
        scores: Other tools' logs and results, in any form that `import_results` takes, to copy into the first run.
        charts: A folder in which to save each chart as a file too.
        chart_formats: The formats of those files: any of `png`, `svg` and `pdf`.
        from_init: Whether the first stage starts near initialisation, which makes a first fall of RankMe warm-up and
            not compression. By default, that is inferred.
        axis: The x axis of the charts of training runs: `sequences`, `tokens` or `step`.
        with_texts: Include questions, answers and probe texts in a page outside its run. Such a page is meant for
            sharing, and so leaves them out by default.
        force: Overwrite files that are not earlier pages or charts.

    Returns:
        The path of the page.
    """
    chart_formats = [chart_formats] if isinstance(chart_formats, str) else chart_formats
    if unknown := [name for name in chart_formats if name not in CHART_FORMATS]:
        raise InputError(f"There is no chart format {unknown[0]!r}. Choose from: {', '.join(CHART_FORMATS)}.")
    opened, others = runs_and_others(runs)
    if not opened and not others:
        raise InputError("Name at least one run.")
    score_files = read_scores([*others, *as_sources(scores)])
    with ExitStack() as stack:
        if not opened:
            name = Path(others[0]).resolve().name if isinstance(others[0], str | os.PathLike) else "table"
            opened, out = [stack.enter_context(_temporary_run(name))], out or "report.html"
        return _write(opened, out, score_files, charts, chart_formats, from_init, axis, with_texts, force)


@contextmanager
def _temporary_run(name: str) -> Iterator[Run]:
    with tempfile.TemporaryDirectory() as folder:
        end_command(run := open_or_create(Path(folder, name)), "finished")
        yield run


def _write(
    opened: list[Run],
    out: PathLike | None,
    score_files: list[ScoreFile],
    charts: PathLike | None,
    chart_formats: Sequence[str],
    from_init: bool | None,
    axis: str | None,
    with_texts: bool,
    force: bool,
) -> Path:
    page = Path(out).expanduser() if out else (opened[0].path if len(opened) == 1 else Path()) / "report.html"
    if page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report is a web page, so {page} must end in .html. For images, use --charts.")
    home = opened[0].path.resolve()
    inputs = [
        *(Path(file.source) for file in score_files),
        *(source for run in opened for source in input_files_of(run)),
    ]
    is_inside = len(opened) == 1 and Path(os.path.realpath(page)).is_relative_to(home)
    is_default_page = len(opened) == 1 and page.parent.resolve() / page.name == home / "report.html"
    target = None if is_default_page else OutputFile(page, "page", inputs=inputs, force=force)
    import_scores(opened[0], score_files)
    content = page_content(opened, from_init, axis, with_texts=with_texts or is_inside or is_default_page)
    images = [
        (OutputFile(Path(charts) / f"{chart.name}.{extension}", "chart", inputs=inputs, force=force), chart, extension)
        for chart in content["charts"]
        for extension in chart_formats
        if charts
    ]
    specs = {chart.name: chart.spec for chart in content["charts"]}
    html = _template("page.html").render(**content, specs=specs, vega=_vega()).encode(errors="replace")
    if target:
        target.write(html)
    else:
        write_file(page, html)
    for image, chart, extension in images:
        image.write(chart_image(chart, extension))
    return page


def chart_image(chart: Chart, extension: str) -> bytes:
    """Return a chart as the content of a `png`, `pdf` or `svg` file."""
    spec = json.dumps(chart.spec)
    if extension == "png":
        return bytes(vl_convert.vegalite_to_png(spec, scale=2, allowed_base_urls=[]))
    if extension == "pdf":
        return bytes(vl_convert.vegalite_to_pdf(spec, allowed_base_urls=[]))
    return str(vl_convert.vegalite_to_svg(spec, allowed_base_urls=[])).encode()


def notebook_summary(run: Run) -> str:
    """Return a run's key findings and main chart as a piece of HTML that needs no script."""
    content = page_content([run], None, None, with_texts=False)
    chart = content["main_chart"]
    image = base64.b64encode(chart_image(chart, "svg")).decode() if chart else ""
    return _template("notebook.html").render(**content, image=image)


@cache
def _template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("phasetrace.report")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.get_template(name)


@cache
def _vega() -> str:
    """Return the script that draws the charts. Building it takes seconds, so it is cached on disk."""
    cached = user_cache() / f"vega-{metadata.version('vl-convert-python')}.js"
    with suppress(OSError, UnicodeError):
        return cached.read_bytes().decode()
    script = str(vl_convert.javascript_bundle()).replace("</script", "<\\/script")  # type: ignore[call-arg]
    with suppress(PhasetraceError):
        write_file(cached, script.encode())
    return script
