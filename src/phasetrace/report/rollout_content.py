"""Gathers what a page shows of a run's imported rollouts: before RL, after it, and the audit of the reward."""

from dataclasses import dataclass, field

from phasetrace import keys
from phasetrace.analysis.comparisons import Comparison
from phasetrace.analysis.forecast.readiness import earliest_ready, pass_rows, readiness_of_rollouts
from phasetrace.analysis.forecast.rows import ForecastSettings
from phasetrace.analysis.rollouts.comparison import compare_rollouts, first_and_last
from phasetrace.analysis.rollouts.scores import names_of
from phasetrace.console import Table
from phasetrace.report.charts.forecast import forecast_figure, interval_line
from phasetrace.report.sections.behaviour_findings import comparison_sentences
from phasetrace.report.sections.forecasts import forecast_findings, forecast_tables
from phasetrace.report.sections.rollouts import accuracy_sentences, scoring_sentences
from phasetrace.runs.claims import Figure, Panel
from phasetrace.runs.run import Run
from phasetrace.runs.storage.rollouts import Rollouts

_MOST_CURVES = 8


@dataclass
class RolloutContent:
    """Sentences, tables and figures. None of them quotes a rollout. `findings` has a list for each subject."""

    scoring: list[str]
    changes: list[Comparison] = field(default_factory=list)
    findings: list[list[str]] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)


def rollout_content(run: Run, many: list[Rollouts]) -> RolloutContent:
    """Return the content for the rollouts that a run has imported. A forecast needs several samples of a problem."""
    content, names = RolloutContent(scoring_sentences(many)), names_of(many)
    pairs = first_and_last(many)
    for before, after in pairs:
        for comparison in compare_rollouts(before, after, (names[before], names[after])):
            content.changes.append(comparison)
            content.findings.append(comparison_sentences(comparison, comparison.metric))
    content.findings.append(accuracy_sentences(many))
    results = [result for result in readiness_of_rollouts(many, ForecastSettings()) if result.details["samples"] > 1]
    if not results:
        return content
    content.findings.append(forecast_findings(results))
    content.tables += forecast_tables(results, run)
    content.figures.append(forecast_figure(earliest_ready(results)))
    between = {names[each] for each in many} - {names[each] for pair in pairs for each in pair} if pairs else set()
    ends = [result for result in results if result.name not in between][:_MOST_CURVES]
    if len(ends) > 1:
        lines = [interval_line(result.name, pass_rows(result, keys.GIVEN)) for result in ends]
        caption = "The chance that one of k rollouts is right. Each interval is that checkpoint's own."
        content.figures.append(Figure("rollouts: pass@k", caption, [Panel("k", "pass@k", lines, log_x=True)]))
    return content
