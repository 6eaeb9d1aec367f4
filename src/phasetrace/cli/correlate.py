"""`phasetrace correlate`: how a run's task scores and losses move with its geometry."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from phasetrace.cli.options import Json, Scores, argument, option
from phasetrace.cli.output import print_json, print_table


def correlate(
    sources: Annotated[
        list[Path], argument("RUN|FILE...", "A run with a geometry, or a table of RankMe; and any logs or results.")
    ],
    scores: Scores = None,
    metric: Annotated[
        str | None, option("--metric NAME", "A metric such as pass@16 or length. Default: each measure's main ones.")
    ] = None,
    json: Json = False,
) -> None:
    """Correlate scores with RankMe and alpha over checkpoints.

    RankMe is the effective number of directions that the hidden states use, and alpha is how steeply their variance
    falls. Any two trends correlate, so the p-value tests the changes from one checkpoint to the next.

    Examples:
        phasetrace correlate curve.csv evals.csv
    """
    from phasetrace.analysis import correlations
    from phasetrace.report.sections.correlations import correlation_table

    results = correlations.correlate(sources, metric, scores=scores or ())
    if json:
        print_json(map(asdict, results))
    else:
        print_table(correlation_table(results))
