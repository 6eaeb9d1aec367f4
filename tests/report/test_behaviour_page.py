"""Behaviour in the report, from simulated answers whose scores are known."""

import numpy as np
import pytest

from phasetrace import Checkpoint, compare_checkpoints, correlate, write_report
from phasetrace.runs import manifest_updates
from phasetrace.runs.records import Series, Weights
from phasetrace.runs.run import open_or_create, store_measurement
from phasetrace.tasks.scores import score_samples

from support.runs import ACCURACY_SETTINGS, STEPS, pretraining, simulated_run

HOSTILE = "</script><img src=x onerror=alert(1)>"


def add_answers(path, checkpoints, right, draws=16):
    """`right` has, for each checkpoint, the number of right samples of each problem."""
    run, series = open_or_create(path), Series("sums", ACCURACY_SETTINGS)
    manifest_updates.begin_command(run, checkpoints, [series], {})
    for checkpoint, counts in zip(checkpoints, right, strict=True):
        samples = [
            {
                "variant": "sampled",
                "problem": index,
                "draw": draw,
                "prompt": f"Problem {index}",
                "answer": "7",
                "correct": draw < count,
            }
            | {"completion": "7" if draw < count else HOSTILE}
            for index, count in enumerate(counts)
            for draw in range(draws)
        ]
        result, weights = (
            score_samples(samples),
            Weights(checkpoint.address, {"model.safetensors": checkpoint.address}),
        )
        result.details["kind"] = "accuracy"
        manifest_updates.record_checkpoints(run, {checkpoint.address: weights})
        store_measurement(run, series, checkpoint, weights, result)
    manifest_updates.end_command(run, "finished")
    return run


@pytest.fixture
def narrowed(tmp_path):
    """The base solves 80 problems now and then. After RL, 40 are solved always and the rest never."""
    stages = [Checkpoint("lab/base", stage="base"), Checkpoint("lab/rl", stage="rl")]
    return add_answers(tmp_path / "run", stages, [[3] * 80, [16] * 40 + [0] * 40])


def test_the_crossing_and_what_only_one_side_solves(narrowed):
    accuracy, passing = compare_checkpoints(narrowed, "base", "rl")
    assert (accuracy.before, accuracy.after) == (3 / 16, 0.5) and accuracy.low > 0
    # 1 - C(13, k) / C(16, k) is 0.489 at k = 3, and 0.607 at 4.
    assert (passing.crossings, passing.crossing_is_clear, passing.only_after) == ([4], True, [])
    assert passing.only_before == list(range(40, 80))


def test_a_page_of_behaviour_alone_draws_and_its_samples_can_be_searched(narrowed, visit):
    with visit(write_report(narrowed)) as page:
        assert "Their pass@k curves cross at k = 4." in page.locator("#findings").inner_text()
        assert "sums pass@16" in page.locator('[data-chart="trajectory"] svg').text_content()
        assert page.locator('[data-chart="pass-at-k"] .mark-line path').count() == 2
        view = page.locator("#graded")
        assert view.locator(".count").inner_text() == "2,560 found" and view.locator(".sample").count() == 25
        view.locator("input").fill("ONERROR #79")
        view.get_by_label("checkpoint").select_option("base")
        assert view.locator(".count").inner_text() == "13 found" and view.locator("pre").first.inner_text() == HOSTILE
        view.get_by_label("grade").select_option("right")
        assert view.locator(".sample").count() == page.locator("main img").count() == 0


def test_behaviour_shares_the_geometrys_axis_and_is_correlated_within_phases(tmp_path, visit):
    steps = [0, *np.geomspace(1, 64000, 16).round().astype(int).tolist()]
    alphas = np.interp(range(17), [0, 4, 11, 16], [0.8, 2.0, 0.4, 1.15])
    measured = pretraining(alphas, steps)
    run = simulated_run(tmp_path / "run", measured)
    add_answers(
        run.path,
        [checkpoint for checkpoint, _ in measured],
        [[int(index < 2 * step) for index in range(40)] for step in range(17)],
        draws=1,
    )
    found = {
        correlation.scope.partition(" to ")[0]: correlation
        for correlation in correlate(run)
        if correlation.geometry == "rankme"
    }
    assert [(found[phase].spearman, found[phase].n) for phase in ("warmup", "expansion", "compression")] == [
        (pytest.approx(r), n) for r, n in ((-1, 5), (1, 8), (-1, 6))
    ]
    with visit(write_report(run)) as page:
        dots = page.locator('[data-chart="trajectory"] .mark-symbol.role-mark path')
        lefts = [dots.nth(index).bounding_box()["x"] for index in range(dots.count())]
        assert (
            lefts[-17:] == pytest.approx(lefts[:17]) and "shows no cause" in page.locator("#correlations").inner_text()
        )


def test_behaviour_at_one_checkpoint_leaves_the_axis_logarithmic(tmp_path):
    run = simulated_run(tmp_path / "run", measured := pretraining())
    add_answers(run.path, [measured[4][0]], [[1, 0]], draws=1)
    page = write_report(run).read_text()
    assert "Training step (log scale)" in page and f"pretrain-step{STEPS[4]} has sums sampled accuracy 0.5 (" in page
