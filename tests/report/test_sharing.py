"""What a page must not hold."""

import json
import re
import shutil

import pytest

from phasetrace import (
    SFT,
    Accuracy,
    Alignment,
    Geometry,
    Loss,
    Problems,
    build_index,
    trace,
    train,
    write_report,
)
from phasetrace.report import page

from support import tiny
from support.runs import NOISE, pretraining, simulated_run

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")
# Without the cache in memory, as in a new process.
BUILD = page._vega.__wrapped__


class Keyed(Problems):
    api_key, grader = "", ""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Under a folder whose name has a space, with every text marked."""
    home = tmp_path_factory.mktemp("homes") / "Jo Doe" / "private"
    folders = tiny.save_series(home / "sft", [0, 10, 20])
    (folders[2] / "model.safetensors").write_bytes(b"cut short")
    rows = [{"question": f"MARKED {text}", "answer": f"MARKED {text[:3]}"} for text in tiny.texts(40)]
    (data := home / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (probe := home / "probe.txt").write_text("\n".join(f"MARKED {text}" for text in tiny.texts()))
    task = Keyed(data, test_size=4)
    task.api_key, task.grader = "SECRET1", "https://me:SECRET2@grader.example/SECRET3"
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(page, "_vega", str)
        index = build_index(
            [f"{row['question']} {row['answer']}" for row in rows[:9]] + tiny.texts(300, 1), folders[0], home / "index"
        )
        measures = [Geometry(probe), Accuracy(task, max_new_tokens=3), Loss(probe)]
        found = [trace(home / "sft", [*measures, Alignment(index, data)], home / "traced")]
        for name, start in (("parent", folders[0]), ("child", home / "parent")):
            found.append(train(start, SFT(task.demonstrations(p_long=0)), steps=2, measures=measures, out=home / name))
        shutil.rmtree(home / "parent")
        checkpoint, features = pretraining()[0]
        features[7] *= 100
        texts = [f"MARKED {index}" for index in range(len(NOISE))]
        yield [found[0], found[2], simulated_run(home / "dominated", [(checkpoint, features)], texts)]


def test_no_page_or_chart_holds_an_absolute_path(runs, tmp_path):
    pages = [
        *(write_report(run) for run in runs),
        write_report(runs, tmp_path / "all.html", charts=tmp_path, chart_formats="svg"),
    ]
    for path in [*pages, *tmp_path.glob("*.svg")]:
        assert not re.search(r"Jo Doe|private|pytest|homes", path.read_text(), re.IGNORECASE), path
    assert "…/probe.txt" in pages[0].read_text()


def test_only_a_page_in_the_run_holds_texts_unless_asked(runs, tmp_path):
    for run in runs:
        assert "MARKED" in write_report(run).read_text()
        assert "MARKED" not in write_report(run, tmp_path / "one.html").read_text()
        assert "MARKED" in write_report(run, tmp_path / "one.html", with_texts=True).read_text()
    assert "MARKED" not in write_report(runs, runs[0].path / "all.html").read_text()


def test_a_tasks_credentials_are_not_stored(runs):
    for run in runs[:2]:
        assert not [file for file in run.path.rglob("*") if file.is_file() and b"SECRET" in file.read_bytes()]


def test_a_password_that_a_run_already_holds_is_not_shown(tmp_path):
    run = simulated_run(tmp_path / "run", pretraining())
    manifest = json.loads((run.path / "run.json").read_text())
    manifest["checkpoints"][0]["error"] = "The judge does not answer: nonnumeric port: 'SECRET@judge.example'."
    (run.path / "run.json").write_text(json.dumps(manifest))
    assert "SECRET" not in write_report(run).read_text()


def test_the_script_of_the_charts_is_built_once(tmp_path, monkeypatch):
    built = []
    monkeypatch.setenv("PHASETRACE_CACHE", str(tmp_path))
    monkeypatch.setattr(page.vl_convert, "javascript_bundle", lambda: built.append(1) or "vega</script>")
    assert {BUILD(), BUILD()} == {"vega<\\/script>"} and built == [1]
