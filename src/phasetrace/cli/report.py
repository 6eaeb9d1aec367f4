"""`phasetrace report`: an HTML page for one run or several."""

from pathlib import Path
from typing import Annotated

from phasetrace.cli.options import Force, FromInit, Scores, argument, option
from phasetrace.cli.output import print_lines


def report(
    runs: Annotated[
        list[Path], argument("RUN|FILE...", "Runs, drawn on the same charts; or logs and results, as for `import`.")
    ],
    out: Annotated[
        Path | None, option("--out FILE", "The page. Default: report.html, in the run or, for several, in this folder.")
    ] = None,
    charts: Annotated[Path | None, option("--charts DIR", "Also save each chart in this folder.")] = None,
    format: Annotated[str, option("--format LIST", "The formats of the saved charts: png, svg, pdf.")] = "png",
    scores: Scores = None,
    from_init: FromInit = None,
    axis: Annotated[
        str | None, option("--axis NAME", "The x axis of the training charts: sequences (default), tokens or step.")
    ] = None,
    with_texts: Annotated[
        bool, option("--with-texts", "Keep questions, answers and probe texts in a page that is saved outside the run.")
    ] = False,
    force: Force = False,
) -> None:
    """Write one offline web page for a run, or for several.

    Every command that adds to a run refreshes its own page. A page that is written elsewhere is for sharing, and quotes
    no texts.

    Examples:
        phasetrace report runs/mine runs/other --out both.html
    """
    from phasetrace.report.page import write_report

    page = write_report(
        runs,
        out,
        scores=scores or (),
        charts=charts,
        chart_formats=[name.strip().lower() for name in format.split(",")],
        from_init=from_init,
        axis=axis,
        with_texts=with_texts,
        force=force,
    )
    print_lines([str(page)])
