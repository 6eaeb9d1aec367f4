"""The graded samples that a page holds for searching. The run has them all; a page must stay small enough to send."""

from collections.abc import Sequence
from typing import Any

from phasetrace.data.row_shapes import spoken
from phasetrace.report.behaviour import kind_of
from phasetrace.report.detail_charts import evenly_chosen
from phasetrace.report.traces import Trace
from phasetrace.runs.results import read_samples

MOST_CHARACTERS = 3_000_000
_MOST_CHECKPOINTS = 4
_LONGEST = 1500
_OVERHEAD = 80


def searchable_samples(traces: Sequence[Trace]) -> dict[str, Any]:
    """Each checkpoint of each measure gets an equal share of the room, for every problem's first draws."""
    graded = [trace for trace in traces if kind_of(trace) in ("accuracy", "forecast", "win rate")]
    chosen = [(trace, point) for trace in graded for point in evenly_chosen(trace.points, _MOST_CHECKPOINTS)]
    rows, total = [], 0
    for trace, point in chosen:
        samples, room, kept = read_samples(trace.run, point.key), MOST_CHARACTERS / len(chosen), []
        total += len(samples)
        for sample in sorted(samples, key=lambda one: (one.get("draw", 0), one["problem"])):
            answer = " | ".join(sample["answer"][:8]) if isinstance(sample["answer"], list) else sample["answer"]
            prompt = sample["prompt"] if isinstance(sample["prompt"], str) else spoken(sample["prompt"])
            texts = [_shortened(text) for text in (prompt, sample["completion"], answer)]
            if (room := room - _OVERHEAD - sum(map(len, texts))) < 0:
                break
            verdict = "right" if sample["correct"] == 1 else "wrong" if sample["correct"] == 0 else "tied"
            cut = "" if sample.get("finished", True) else ", cut off"
            kept.append([trace.series.measure, point.name, sample["variant"] + cut, sample["problem"], verdict, *texts])
        rows += sorted(kept, key=lambda row: row[3])
    return {"rows": rows, "total": total}


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]} … {text[-_LONGEST // 2 :]}"
