"""A finding rests only on a correlation that passes."""

import numpy as np

from phasetrace import correlate, write_report
from phasetrace.analysis.correlations import Correlation
from phasetrace.report.sections.correlations import correlation_sentences, correlation_table
from phasetrace.runs import manifest_updates
from phasetrace.runs.records import Measurement, Series
from phasetrace.runs.run import store_measurement
from phasetrace.runs.storage.manifest import read_entries

from support.runs import pretraining, simulated_run


def add_curve(run, name, values):
    series, known = Series(name, {}), read_entries(run)
    manifest_updates.begin_command(run, [entry.checkpoint for entry in known], [series], {})
    for entry, value in zip(known, values, strict=True):
        row = {"variant": "", "metric": "accuracy", "value": value, "low": None, "high": None, "n": 100}
        store_measurement(run, series, entry.checkpoint, entry.weights, Measurement([row]))
    manifest_updates.end_command(run, "finished")


def test_of_two_large_correlations_only_the_one_that_passes_is_a_finding(tmp_path):
    walk, other = np.random.default_rng(0).normal(-1, 1, (2, 25)).cumsum(axis=1)
    run = simulated_run(tmp_path / "run", pretraining(0.6 + walk / 80, range(0, 2500, 100)))
    rankme = np.array([row["value"] for row in run.rows() if row["metric"] == "rankme"])
    add_curve(run, "linked", (rankme / 100).round(4).tolist())
    add_curve(run, "unrelated", (-other / 40).tolist())
    found = {
        correlation.behaviour: correlation
        for correlation in correlate(run)
        if (correlation.geometry, correlation.scope) == ("rankme", "all")
    }
    assert found["unrelated accuracy"].pearson > 0.9
    assert found["linked accuracy"].pearson_p < 0.001 and found["unrelated accuracy"].pearson_p > 0.05
    page = write_report(run).read_text()
    assert "linked accuracy has a Pearson" in page and "unrelated accuracy has a Pearson" not in page


def test_findings_allow_for_the_number_of_behaviours_and_short_series_say_so():
    def found(*ps, n=25):
        return [Correlation(f"task {index}", "rankme", "all", n, 0.9, p, 0.9, p) for index, p in enumerate(ps)]

    assert correlation_sentences(found(0.03)) and not correlation_sentences(found(0.03, 0.5))
    assert correlation_table(found(1.0, n=6)).rows[0][-1] == "+0.90 (too few to test)"
