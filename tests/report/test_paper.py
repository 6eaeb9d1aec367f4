"""Figures and tables for papers, and a run in a notebook."""

import base64
import csv
import json
import re
from itertools import combinations
from pathlib import Path
from statistics import fmean

import pytest
from markdown_it import MarkdownIt
from matplotlib.text import Text

from phasetrace import (
    GRPO,
    NTP,
    Accuracy,
    Checkpoint,
    Geometry,
    Loss,
    Parity,
    PhasetraceError,
    PhasetraceWarning,
    Run,
    Scratch,
    import_results,
    plot,
    train,
)
from phasetrace.runs.run import open_or_create

from support.runs import NOISE, STEPS, THREE_PHASES, features, pretraining, simulated_run

ODD = r"_a|b & 5% $x$ {c} \d #1 <i>~^"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, task = tmp_path_factory.mktemp("paper"), Parity(8)
    watch = [Geometry(task.probe(), layers="all"), Accuracy(task), Loss(task.demonstrations(0.5))]
    objective, model = NTP(task.demonstrations(0.5), batch_size=10), Scratch(width=16)
    pre = train(model, objective, measures=watch, out=folder / "pre", steps=6, measure_at=2, save_at=[4])
    return pre, train(pre.checkpoints()[1], GRPO(task, prompts=2), out=folder / "rl", steps=2, measure_at=1, save_at=[])


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stored(run, metric, variant):
    return [row for row in run.rows() if (row["metric"], row["variant"]) == (metric, variant)]


def texts_of(figure):
    """Every text that is drawn, with its box. A tick beyond its axis is not."""
    figure.canvas.draw()
    ticks = {
        label: min(axis.get_view_interval()) <= tick.get_loc() <= max(axis.get_view_interval())
        for axes in figure.axes
        for axis in (axes.xaxis, axes.yaxis)
        for tick in axis.majorTicks
        for label in [tick.label1]
    }
    shown = [text for text in figure.findobj(Text) if text.get_visible() and text.get_text() and ticks.get(text, True)]
    return [(text, text.get_window_extent()) for text in shown]


def test_the_command_writes_the_exact_width_and_the_plotted_numbers(trained, cli):
    ended = cli(
        "plot", trained[0].path, "--metric", "rankme", "--metric", "loss", "--width", "3.25in", "--out", "f.pdf"
    )
    content, rows = Path("f.pdf").read_bytes(), list(csv.DictReader(Path("f.csv").read_text().splitlines()))
    assert ended.status == 0 and re.search(rb"/MediaBox \[ 0 0 234 ", content) and b"/Type3" not in content
    expected = stored(trained[0], "rankme", "last") + stored(trained[0], "loss", "held-out")
    assert [[float(row[name]) for name in ("x", "value", "low", "high")] for row in rows] == [
        [row[name] for name in ("tokens", "value", "low", "high")] for row in expected
    ]


@pytest.mark.parametrize(
    "options", [{}, {"width": "8cm", "font_size": 7, "x": "steps"}, {"width": 6.75, "log_x": True}]
)
def test_no_label_is_small_cut_off_or_on_another(trained, options):
    figure = plot(trained, ["rankme", "accuracy", "layer-1/alpha"], labels=["A rather long name " * 4, ODD], **options)
    texts = texts_of(figure)
    assert {text.get_fontsize() for text, _ in texts} == {options.get("font_size", 8)}
    assert all(figure.bbox.padded(0.5).contains(*corner) for _, box in texts for corner in box.corners())
    assert [(a, b) for (a, one), (b, other) in combinations(texts, 2) if one.padded(-0.5).overlaps(other)] == []


def test_the_figure_can_be_changed_and_keeps_labels_as_text(trained):
    figure = trained[0].plot("rankme")
    figure.axes[0].set_ylabel("Directions")
    assert ">Directions<" in figure.save("mine.svg").read_text()
    drawn = plot(trained, "rankme", labels=["plain", ODD]).save("odd.svg").read_text()
    assert r"_a|b &amp; 5% $x$ {c} \d #1 &lt;i&gt;~^" in drawn
    assert figure.save("mine.png").read_bytes()[16:20] == (975).to_bytes(4, "big")


@pytest.mark.parametrize(
    ("name", "curves"),
    [
        ("RankMe", ["RankMe"]),
        ("geometry", ["RankMe", "Alpha-ReQ"]),
        ("layer-1/rankme", ["RankMe, layer 1"]),
        ("loss", ["Held-out loss"]),
        ("training/loss", ["Training loss"]),
        ("grad_norm", ["Gradient norm"]),
        ("accuracy", ["Greedy accuracy", "Sampled accuracy"]),
        ("accuracy/greedy/length", ["Greedy length"]),
    ],
)
def test_a_name_means_these_curves(trained, name, curves):
    assert list(dict.fromkeys(row["curve"] for row in trained[0].plot(name).data)) == curves


def test_a_branch_goes_on_from_its_parent_only_if_that_is_drawn(trained):
    places = [[row["x"] for row in plot(runs, "rankme", x="steps").data] for runs in (trained, trained[1])]
    assert places == [[0, 2, 4, 6, 4, 5, 6], [0, 1, 2]]


def test_runs_of_one_label_are_their_mean_and_range(tmp_path):
    runs = [simulated_run(tmp_path / str(seed), pretraining([a + seed / 9 for a in THREE_PHASES])) for seed in range(3)]
    figure, ends = (
        plot(runs, "rankme", labels=["ours"] * 3, phases=True),
        [stored(r, "rankme", "last")[-1]["value"] for r in runs],
    )
    last = figure.data[-1]
    assert [last[name] for name in ("value", "low", "high")] == pytest.approx([fmean(ends), min(ends), max(ends)])
    assert [row["x"] for row in figure.data] == STEPS and figure.axes[0].get_xscale() == "symlog"
    legend = [text.get_text() for text in figure.legends[0].texts]
    assert legend[:3] == ["Warm-up", "Expansion", "Compression"] and legend[-1] == "Range over runs"


def test_probes_of_two_sizes_are_drawn_at_the_smaller_and_a_stale_copy_not_at_all(tmp_path):
    whole = simulated_run(tmp_path / "whole", pretraining()[:4], digests="abcb")
    halves = [(checkpoint, matrix[:200]) for checkpoint, matrix in pretraining()[:3]]
    half = simulated_run(tmp_path / "half", halves, texts=[f"text {number}" for number in range(len(NOISE) // 2)])
    with pytest.warns(PhasetraceWarning) as caught:
        figure = plot([whole, half], "rankme")
    values = [row["value"] for row in figure.data]
    assert values[:3] == pytest.approx(values[3:]) and figure.axes[0].get_ylabel() == "RankMe, 200 texts"
    assert "stale copies" in " ".join(str(warning.message) for warning in caught)


def test_stages_with_no_steps_are_drawn_in_order(tmp_path):
    run = simulated_run(
        tmp_path / "run", [(Checkpoint(n, stage=n), features(a)) for n, a in (("base", 1), ("sft", 0.9))]
    )
    assert [label.get_text() for label in run.plot("rankme").axes[0].get_xticklabels()] == ["base", "sft"]
    with pytest.raises(PhasetraceError, match="use checkpoints as the x axis"):
        run.plot("rankme", x="steps")


def test_a_long_log_is_drawn_as_its_means(tmp_path):
    run = import_results([{"step": step, "train/loss": step % 2} for step in range(1, 3001)], tmp_path / "run")
    data = Run.open(tmp_path / "run").plot("loss").data
    assert run and len(data) == 300 and sum(row["n"] for row in data) == 3000
    assert all(abs(row["value"] - 0.5) < 0.06 and (row["low"], row["high"]) == (0, 1) for row in data)


def test_a_branch_is_never_drawn_where_it_did_not_happen(trained):
    with pytest.raises(PhasetraceError, match="start at different steps"):
        plot(trained, "rankme", labels=["same", "same"])
    with pytest.raises(PhasetraceError, match="need steps or tokens"):
        plot(trained, "rankme", x="checkpoints")


def test_a_logs_table_is_in_order_and_its_metrics_go_by_their_roles(tmp_path, cli):
    rows = [{"step": step, "eval_acc": None if step % 4 else 0.5, "reward_avg": step} for step in range(1, 13)]
    import_results(rows, tmp_path / "run")
    shown = cli("export", tmp_path / "run", "--format", "md", "--metric", "accuracy", "--metric", "reward").out
    assert [line.split()[1] for line in shown.splitlines()[2:]] == list(map(str, range(1, 13)))


def test_two_files_of_rollouts_share_a_panel(tmp_path):
    for name, right in (("before", 1), ("after", 3)):
        rows = [{"question": f"q{n // 4}", "completion": "x", "reward": int(n % 4 < right)} for n in range(40)]
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    import_results(["before.jsonl", "after.jsonl"], "run")
    figure = plot("run", "accuracy")
    places = {
        label.get_text(): row["value"] for label, row in zip(figure.axes[0].get_xticklabels(), figure.data, strict=True)
    }
    assert places == {"before": 0.25, "after": 0.75} and {row["curve"] for row in figure.data} == {"accuracy"}


def rollout_files(*names):
    for right, name in enumerate(names, 1):
        rows = [{"question": f"q{n // 4}", "completion": name, "reward": int(n % 4 < right)} for n in range(40)]
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [f"{name}.jsonl" for name in names]


def tick_names(figure):
    return [label.get_text().replace("\n", "") for label in figure.axes[0].get_xticklabels()]


def test_results_with_no_step_stand_as_they_were_given_and_are_not_joined():
    before, after, again = rollout_files("before", "after", "again")
    import_results([before, after], "run")
    import_results(again, "run")
    import_results(before, "run")
    figure = plot("run", "accuracy")
    assert tick_names(figure) == ["before", "after", "again"]
    ((x, y),) = [line.get_data() for line in figure.axes[0].lines]
    assert (list(x), list(y), figure.axes[0].lines[0].get_linestyle()) == ([0, 1, 2], [0.25, 0.5, 0.75], "None")
    import_results([again, before, after], "run")
    assert tick_names(plot("run", "accuracy")) == ["again", "before", "after"]


def test_long_names_on_the_axis_are_whole_or_warned_of():
    names = [f"{word}_qwen_3b_500_to_algebra" for word in ("algorithmic", "games", "original")]
    import_results(rollout_files(*names), "run")
    assert tick_names(plot("run", "accuracy")) == names
    with pytest.warns(PhasetraceWarning, match="names on the x axis are shortened"):
        plot("run", "accuracy", width="2in")


def test_ranges_over_runs_and_over_steps_share_one_entry_of_the_legend():
    for name in "abc":
        import_results([{"step": step, "reward": step % 7 + ord(name)} for step in range(1, 400)], name)
    (legend,) = plot(list("abc"), "reward", labels=["one", "two", "two"]).legends
    assert [text.get_text() for text in legend.get_texts()] == ["one", "two", "Range of the values averaged"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--metric rank --out f.pdf", "There are: rankme, alpha"),
        ("--width 3,25in --out f.pdf", "such as 3.25in"),
        ("--label a --label b --out f.pdf", "2 labels"),
        ("--x time --out f.pdf", "steps, tokens or checkpoints"),
        ("--out f.jpg", ".pdf, .svg or .png"),
        ("--out theirs.pdf", "theirs.csv exists"),
    ],
)
def test_a_wrong_call_names_its_cause_and_writes_nothing(trained, cli, words, cause):
    Path("theirs.csv").write_text("mine")
    ended = cli("plot", trained[0].path, *words.split())
    assert ended.status == 2 and cause in ended.err
    assert not list(Path().glob("*.pdf")) and Path("theirs.csv").read_text() == "mine"


def test_a_table_has_each_checkpoints_values_and_intervals(trained, cli):
    assert cli("export", trained[0].path, "--metric", "rankme", "--metric", "loss", "--out", "t.md").status == 0
    lines = [line.strip("| ").split(" | ") for line in Path("t.md").read_text().splitlines()]
    assert lines[0] == ["Checkpoint", "Step", "Tokens", "RankMe", "Held-out loss"]
    for cells, row in zip(lines[2:6], stored(trained[0], "rankme", "last"), strict=True):
        shown = list(map(float, re.findall(r"[\d.]+", cells[3])))
        assert shown == pytest.approx(
            [row[part] for part in ("value", "low", "high")], abs=(row["high"] - row["low"]) / 7.9
        )


def test_names_in_a_table_stay_text(tmp_path, cli):
    run = simulated_run(
        tmp_path / "run",
        [(Checkpoint("a", "first", ODD), features(1)), (Checkpoint("b", "[x]--\n", "sft"), features(2))],
    )
    cells = [
        token
        for token in MarkdownIt("js-default").parse(cli("export", run.path, "--format", "markdown").out)
        if token.children
    ]
    assert all(child.type == "text" for cell in cells for child in cell.children)
    assert ODD in ["".join(child.content for child in cell.children) for cell in cells]
    latex = cli("export", run.path, "--format", "latex").out
    assert r"\_a\textbar{}b \& 5\% \$x\$ \{c\} \textbackslash{}d \#1 \textless{}i\textgreater{}" in latex
    assert "\n{[}x]-{}-\\textbackslash{}n & " in latex


def test_a_run_in_a_notebook_shows_its_findings_and_its_chart(tmp_path):
    html = simulated_run(tmp_path / "<b>", pretraining())._repr_html_()
    assert "then compression" in html and "&lt;b&gt;" in html and "<script" not in html
    assert b"Alpha-ReQ" in base64.b64decode(re.search('base64,([^"]*)', html)[1])
    assert "Nothing has been measured yet" in open_or_create(tmp_path / "empty")._repr_html_()


def test_force_replaces_neither_an_imported_log_nor_a_table_that_was_not_named(cli):
    log = "step,reward\n1,0.5\n2,0.7\n"
    dump = "".join(json.dumps({"input": f"q{n // 2}", "output": "x", "score": n % 2}) + "\n" for n in range(8))
    Path("dump").mkdir()
    files = {"grpo.csv": log, "theirs.csv": log, "dump/1.jsonl": dump, "dump/2.jsonl": dump}
    for name, text in files.items():
        Path(name).write_text(text)
    import_results(["grpo.csv", "dump"], "run")
    for words in ("plot grpo.pdf", "plot theirs.pdf", "export grpo.csv", "export dump/2.jsonl"):
        ended = cli(words.split()[0], "run", "--out", words.split()[1], "--force")
        assert ended.status == 2 and "--force" not in ended.err
    assert {name: Path(name).read_text() for name in files} == files


def test_force_replaces_a_figures_own_edited_data(trained):
    trained[0].plot("rankme").save("f.svg")
    Path("f.csv").write_text((data := Path("f.csv").read_text()) + "a note")
    trained[0].plot("rankme").save("f.svg", force=True)
    assert Path("f.csv").read_text() == data


def test_a_mean_of_runs_has_no_cell_of_one_run_alone():
    for name, tokens in (("a", 10), ("b", 30)):
        import_results([{"step": n, "tokens": n * tokens, "loss": tokens} for n in range(1, 601)], name)
    data = plot(["a", "b"], "loss", labels=["both"] * 2, x="steps").data
    assert {(row["tokens"], row["value"], row["low"], row["high"], row["n"]) for row in data} == {(None, 20, 10, 30, 4)}
    assert data[0]["band"] == "range over runs and nearby steps"


def test_a_branch_of_a_branch_goes_on_from_its_nearest_drawn_ancestor(trained):
    objective, settings = GRPO(Parity(8), prompts=2), {"steps": 1, "save_at": []}
    third = train(trained[1].checkpoints()[-1], objective, out="third", stage="third", **settings)
    assert [row["x"] for row in plot([trained[0], third], "rankme", x="steps").data] == [0, 2, 4, 6, 6, 7]
    other = train(trained[0].checkpoints()[-1], objective, out="other", **settings)
    with pytest.warns(PhasetraceWarning) as caught:
        plot([trained[1], other], "rankme", labels=["rl", "rl"], x="steps")
    assert any("began after 4 and 6 steps" in str(warning.message) for warning in caught)


def test_a_short_later_stage_leaves_the_axis_logarithmic(tmp_path):
    steps = [0, *(2**power for power in range(10)), *range(1000, 30_001, 1000)]
    early = [(Checkpoint(f"s{step}", step=step, stage="pre"), features(1 + step / 1e5)) for step in steps]
    late = [(Checkpoint(f"d{step}", step=step, stage="dpo"), features(0.9 - step / 1e3)) for step in (1, 2, 3)]
    assert simulated_run(tmp_path / "run", early + late).plot("rankme").axes[0].get_xscale() == "symlog"


def test_a_table_says_which_values_it_leaves_out(tmp_path, cli):
    run = simulated_run(tmp_path / "run", pretraining()[:3])
    import_results([{"step": step, "score": 0.5} for step in (STEPS[1], 77_777)], run.path)
    ended = cli("export", run.path, "--format", "md", "--metric", "rankme", "--metric", "score")
    assert re.search(r"has [01] of the 2 values of score", ended.err)


def test_latex_has_greek_letters_and_its_footnote_and_names_what_it_cannot_set(tmp_path, cli):
    run = simulated_run(
        tmp_path / "run", [(Checkpoint("a", "λ≥1", "pre"), features(1)), (Checkpoint("b", "模", "sft"), features(2))]
    )
    ended = cli("export", run.path, "--format", "latex")
    assert r"$\lambda$$\geq$1" in ended.out and r"{\footnotesize In brackets: 95\% intervals.}" in ended.out
    assert "pdfLaTeX cannot set 模." in ended.err


def test_a_logs_default_panels_move_and_their_names_break_between_words():
    rows = [{"step": n, "accuracy": 0, "completions/mean_length": n, "reward": -n} for n in range(5)]
    import_results(rows, "run")
    figure = plot("run", font_size=10)
    names = [axes.get_ylabel() for axes in figure.axes]
    assert names[-1] == "accuracy" and re.fullmatch(r"completions/\n?mean_\n?length", names[1]) and "\n" in names[1]
