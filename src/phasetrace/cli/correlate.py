from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from phasetrace.cli import options
from phasetrace.cli.output import print_json, print_table


def correlate(
    run: Annotated[Path, typer.Argument(metavar="RUN")],
    metric: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Any metric, such as pass@16 or length. Default: the leading ones."),
    ] = None,
    json: options.Json = False,
) -> None:
    """Correlate behaviour with RankMe and alpha: overall, within phases, and without the trend in training time."""
    from phasetrace.report.sections import correlations

    found = correlations.correlate(run, metric)
    print_json(map(asdict, found)) if json else print_table(correlations.correlation_table(found))
