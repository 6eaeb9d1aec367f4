"""The table and sentences about correlations between behaviour and geometry."""

from collections.abc import Sequence

from phasetrace.analysis.correlations import Correlation, significant_correlations
from phasetrace.console import Table
from phasetrace.report.formatting import METRIC_TITLES
from phasetrace.stats.curves.correlation import MIN_TESTED

_FOOTNOTE = (
    "Unrelated curves often have a large correlation, so rely only on one with a small p. That is from a test of the "
    "changes between checkpoints, one row at a time. Even a correlation that passes shows no cause."
)


def correlation_table(correlations: Sequence[Correlation]) -> Table:
    """Return a line for each correlation, with its p-values if it has enough checkpoints for a test."""
    rows = []
    for result in correlations:
        pairs = [(result.pearson, result.pearson_p), (result.spearman, result.spearman_p)]
        cells = [f"{r:+.2f} (p {p:.2g})" if result.n >= MIN_TESTED else f"{r:+.2f} (too few to test)" for r, p in pairs]
        rows.append([result.behaviour, METRIC_TITLES[result.geometry], result.scope, str(result.n), *cells])
    return Table(["Behaviour", "Against", "Checkpoints", "Count", "Pearson", "Spearman"], rows, _FOOTNOTE)


def correlation_sentences(correlations: Sequence[Correlation]) -> list[str]:
    """Return a sentence for each of the three clearest correlations with RankMe that pass their test."""
    return [
        f"Over {result.n} checkpoints, {result.behaviour} has a Pearson correlation of {result.pearson:+.2f} with "
        f"RankMe, and their changes from one checkpoint to the next bear that out (p {result.pearson_p:.2g}). "
        "A correlation shows no cause."
        for result in significant_correlations(correlations)[:3]
    ]
