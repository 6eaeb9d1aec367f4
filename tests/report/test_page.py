"""The report in headless Chromium."""

import pytest

from phasetrace import Checkpoint, Geometry, trace, write_report
from phasetrace.data.probes.probe_texts import probe_of

from support import tiny
from support.runs import NOISE, STEPS, THREE_PHASES, features, pretraining, simulated_run

HOSTILE = "</script><img src=x onerror=alert(1)>'\"\\{{7*7}}"


def points(page):
    return page.locator('[data-chart="trajectory"] .mark-symbol.role-mark path')


def tooltip_of(page, mark):
    mark.hover(force=True)
    return page.locator("#vg-tooltip-element.visible").inner_text()


def test_it_opens_with_findings_and_draws_phases_loss_and_step_0(visit, tmp_path):
    run = simulated_run(tmp_path / "run", pretraining())
    (scores := tmp_path / "scores.csv").write_text("Step;Loss;SciQ;\n4;9,5;0,2\n1000;4,5;0,5\n64000;3;0,8\n")
    with visit(write_report(run, scores=[scores])) as page:
        assert "goes through warm-up, then expansion, then compression" in page.locator("section").first.inner_text()
        chart = page.locator('[data-chart="trajectory"] svg')
        assert all(word in chart.text_content() for word in ("RankMe", "Alpha-ReQ", "Loss", "Warm-up", "Compression"))
        assert "sciq" in page.locator('[data-chart="scores"] svg').text_content()
        assert "between dashed lines is uncertain" in page.locator("figcaption").first.inner_text()
        lefts = [points(page).nth(index).bounding_box()["x"] for index in range(len(STEPS))]
        assert lefts == sorted(lefts) and lefts[0] > chart.bounding_box()["x"]
        assert lefts[-1] - lefts[-2] == pytest.approx(lefts[-2] - lefts[-3], abs=1), "equal ratios, equal distances"
        shown = tooltip_of(page, points(page).first)
        assert "pretrain-step0" in shown and f"{run.rows()[0]['value']:.2f}" in shown


def test_each_chart_saves_from_the_page(visit, tmp_path):
    with visit(write_report(simulated_run(tmp_path / "run", pretraining()))) as page:
        for figure in page.locator("figure").all():
            for name, magic in (("PNG", b"\x89PNG"), ("SVG", b"<svg")):
                with page.expect_download() as download:
                    figure.get_by_role("button", name=name).click()
                assert download.value.path().read_bytes().startswith(magic)
        page.evaluate("window.print = () => { document.body.dataset.printed = true }; 0")
        page.get_by_role("button", name="PDF").first.click()
        page.wait_for_selector("body[data-printed]")
        page.emulate_media(media="print")
        assert page.locator("#printed").is_visible() and not page.locator("main").is_visible()


def test_each_chart_saves_as_a_file(tmp_path):
    write_report(simulated_run(tmp_path / "run", pretraining()), charts=tmp_path, chart_formats=["png", "svg", "pdf"])
    for name in ("trajectory", "spectra", "convergence"):
        for kind, magic in (("png", b"\x89PNG"), ("svg", b"<svg"), ("pdf", b"%PDF")):
            assert (tmp_path / f"{name}.{kind}").read_bytes().startswith(magic)


def test_runs_overlay_with_a_table_of_boundaries_and_a_word_on_unequal_settings(visit, tmp_path):
    runs = [
        simulated_run(tmp_path / "small", pretraining()),
        simulated_run(tmp_path / "big", pretraining([0.7, *THREE_PHASES]), max_tokens=64),
    ]
    with visit(write_report(runs, tmp_path / "both.html")) as page:
        rows = [row.split("\t")[:5] for row in page.locator("#phases tbody tr").all_inner_texts()]
        assert ["small", "Warm-up", "step", "0", "16"] in rows and ["big", "Warm-up", "step", "0", "64"] in rows
        assert points(page).count() == 4 * len(STEPS)
        assert "differ in max_tokens" in page.locator("#warnings").inner_text()


def test_a_stale_copy_is_marked_in_table_and_plot(visit, tmp_path):
    run = simulated_run(tmp_path / "run", pretraining()[:4], digests=["a", "b", "c", "b"])
    with visit(write_report(run)) as page:
        assert [("†" in row) for row in page.locator("#checkpoints tbody tr").all_inner_texts()] == [False] * 3 + [True]
        assert page.locator('[data-chart="trajectory"] path[stroke="#d7191c"]').count() == 2


def test_names_and_texts_stay_text(visit, tmp_path):
    texts = [HOSTILE, *map(str, range(len(NOISE) - 1))]
    dominated = features(1) * [[30 if text == HOSTILE else 1] for text in probe_of(texts).texts]
    measured = [
        (Checkpoint("a", "<img src=x onerror=alert(1)>", HOSTILE), dominated),
        (Checkpoint("b", stage="__proto__"), features(2)),
    ]
    run = simulated_run(tmp_path / "<b>run", measured, texts=texts)
    with visit(write_report(run, charts=tmp_path, chart_formats=["svg"])) as page:
        assert HOSTILE in page.locator("#findings").inner_text()
        assert HOSTILE in page.locator("#dominant").inner_text()
        assert "onerror=alert(1)>" in tooltip_of(page, points(page).first)
        assert page.locator("img, b").count() == 0
    assert "<img" not in (tmp_path / "trajectory.svg").read_text()


@pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")
def test_a_real_sweep_with_stages_layers_robustness_and_earlier_settings(visit, tmp_path):
    tiny.save_series(tmp_path / "sft", [1, 2, 3, 4])
    models = [f"base={tiny.save(tmp_path / 'base', seed=9)}", tmp_path / "sft"]
    trace(models[0], Geometry(tiny.texts(), max_tokens=4), tmp_path / "run")
    run = trace(
        models,
        Geometry(tiny.texts(), layers="all", robustness=True, other_texts=[tiny.texts(seed=1)]),
        tmp_path / "run",
    )
    with visit(run.path / "report.html") as page:
        assert page.locator('[data-chart="layers-1"] .mark-rect.role-mark path').count() == 5 * 5
        changed = {row.split("\t")[0] for row in page.locator("#robustness tbody tr").all_inner_texts()}
        assert changed == {"nothing", "text count", "layer", "text length", "probe"}
        assert "(earlier settings)" in page.locator("#findings").inner_text()
        assert "From base to the end of sft" in page.locator("#findings").inner_text()


def test_a_brief_second_stage_is_enlarged(visit, tmp_path):
    places = [("stage1", step, step) for step in (1, 100, 10_000)] + [
        ("stage2", step, 10_000 + step) for step in (5, 90)
    ]
    measured = [
        (Checkpoint("lab/m", f"{s}-{n}", s, n, t * 10**6), features(1 + index / 9))
        for index, (s, n, t) in enumerate(places)
    ]
    with visit(write_report(simulated_run(tmp_path / "run", measured))) as page:
        first, second = page.locator('[data-chart="later-stages"] .mark-symbol.role-mark path').all()[:2]
        assert second.bounding_box()["x"] - first.bounding_box()["x"] > 500
