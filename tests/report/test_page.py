"""The report in headless Chromium."""

import pytest

from phasetrace import Checkpoint, Geometry, compare_stages, trace, write_report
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
        assert "The boundary lies between these" in chart.text_content() and "95% interval" in chart.text_content()
        lefts = [points(page).nth(index).bounding_box()["x"] for index in range(len(STEPS))]
        assert lefts == sorted(lefts) and lefts[0] > chart.bounding_box()["x"]
        assert lefts[-1] - lefts[-2] == pytest.approx(lefts[-2] - lefts[-3], abs=1), "equal ratios, equal distances"
        shown = tooltip_of(page, points(page).first)
        assert "pretrain-step0" in shown and f"{run.rows()[0]['value']:.1f}" in shown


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
        assert page.locator('[data-chart="trajectory"] path[stroke="#d7191c"]').count() == 3, "and in the legend"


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


def test_a_brief_second_stage_is_stretched(visit, tmp_path):
    places = [("stage1", step, step) for step in (1, 10, 100, 10_000)] + [
        ("stage2", step, 10_000 + step) for step in (5, 90)
    ]
    measured = [
        (Checkpoint("lab/m", f"{s}-{n}", s, n, t * 10**6), features(1 + index / 9))
        for index, (s, n, t) in enumerate(places)
    ]
    with visit(write_report(simulated_run(tmp_path / "run", measured))) as page:
        parent, _, end = (dot.bounding_box()["x"] for dot in points(page).all()[3:6])
        assert end - parent > 180 and "+90M" in page.locator('[data-chart="trajectory"] svg').text_content()


OVERLAPS = """() => [...document.querySelectorAll('figure svg')].flatMap(svg => {
    const frame = svg.getBoundingClientRect();
    const texts = [...svg.querySelectorAll('text:not([opacity="0"])')].filter(text => text.textContent);
    const boxes = texts.map(text => [text.textContent, text.getBoundingClientRect(), /e.330/.test(text.outerHTML)]);
    const shared = (a, b) => Math.min(Math.min(a.right, b.right) - Math.max(a.left, b.left),
                                      Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top));
    return boxes.filter(([, box, slanted], index) => box.left < frame.left - 1 || box.right > frame.right + 1
        || !slanted && boxes.slice(0, index).some(([, other]) => shared(box, other) > 2)).map(([text]) => text);
})"""


@pytest.mark.parametrize("width", [1000, 390])
def test_six_runs_open_with_five_findings_and_one_chart_and_no_label_is_lost(visit, tmp_path, width):
    shapes = [THREE_PHASES] * 3 + [THREE_PHASES[:6], THREE_PHASES[:5], [0.9] * 9]
    runs = [
        simulated_run(
            tmp_path / f"model-{index}",
            pretraining([alpha + index / 50 + step / 1e3 for step, alpha in enumerate(shape)]),
        )
        for index, shape in enumerate(shapes)
    ]
    with visit(write_report(runs, tmp_path / "six.html"), unfolded=False, width=width) as page:
        findings = page.locator("#findings li").all_inner_texts()
        assert len(findings) == 5 and "then compression in 3 runs" in findings[0]
        assert page.locator("figure:visible").count() == 1 and page.locator("table:visible").count() == 0
        assert page.evaluate("document.body.scrollWidth") == width
        scale = "svg => svg.getBoundingClientRect().width / svg.getAttribute('width')"
        assert page.locator("#main-chart svg").evaluate(scale) > 0.85, "its text is not shrunk"
        page.locator("#spectra summary").click()
        page.locator("#trajectories summary").click()
        assert (
            page.locator("figure:visible").count() == page.locator("figure").count() and page.evaluate(OVERLAPS) == []
        )


def test_a_link_unfolds_its_section(visit, tmp_path):
    with visit(write_report(simulated_run(tmp_path / "run", pretraining())), unfolded=False, width=1400) as page:
        page.locator("nav").get_by_text("Method").click()
        assert "400 texts from a simulation" in page.locator("#method").inner_text()


def test_two_stages_open_with_their_paired_change(visit, tmp_path):
    measured = [(Checkpoint(name, stage=name), features(alpha)) for name, alpha in (("base", 1), ("sft", 0.98))]
    run = simulated_run(tmp_path / "run", measured)
    change = compare_stages(run)[0]
    with visit(write_report(run), unfolded=False) as page:
        assert "Paired 95% interval" in page.locator('#main-chart [data-chart="paired-changes"] svg').text_content()
        bar = page.evaluate("specs['paired-changes'].vconcat[0].vconcat[0].layer[1].data.values[0]")
        assert (bar["low"], bar["high"]) == (change.low, change.high)
