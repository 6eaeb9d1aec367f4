"""The report's method section."""

import html
import json
import re

import pytest

from phasetrace import Ablation, Accuracy, Change, Forecast, Geometry, Intervention, Loss, load_task, trace

from support import tiny


def own_measure(lm):
    return 1.5


@pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")
def test_every_measure_has_a_paragraph_that_names_its_data(tmp_path):
    tiny.save_series(tmp_path / "models", [0, 5])
    for name in ("probe.jsonl", "web.jsonl"):
        tiny.write_texts(tmp_path / name)
    rows = [{"question": f"w{number} w2", "answer": "w3"} for number in range(4)]
    (tmp_path / "quiz.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task, probe, brief = (
        load_task("short-answer", tmp_path / "quiz.jsonl"),
        tmp_path / "probe.jsonl",
        {"max_new_tokens": 2},
    )
    measures = [
        *(Geometry(probe), Change(probe, against="first"), Loss(tmp_path / "web.jsonl"), own_measure),
        *(Accuracy(task, samples=2, **brief), Forecast(task, samples=4, **brief)),
        *(Ablation(task, probe, top=[2], **brief), Intervention(task, probe, head=2, scales=[0], noise=[], **brief)),
    ]
    page = (trace(tmp_path / "models", measures, tmp_path / "run").path / "report.html").read_text()
    section = html.unescape(page.partition('id="method"')[2].partition("</details>")[0])
    paragraphs = dict(re.findall(r"<h3>(\S+) of run</h3><p>(.*?)</p>", section))
    assert {name: set(re.findall(r"\w+(?=\.jsonl)", text)) for name, text in paragraphs.items()} == {
        **{name: {"probe"} for name in ("Geometry", "Change")},
        **{name: {"quiz"} for name in ("Accuracy", "Forecast")},
        **{name: {"quiz", "probe"} for name in ("Ablation", "Intervention")},
        "Loss": {"web"},
        "Software": set(),
        "Own_measure": set(),
    }
    assert "only the top 2, random control" in page and ">keep-2" not in page
