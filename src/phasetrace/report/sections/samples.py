"""The graded samples that a page holds for searching. The run has them all; a page must stay small enough to send."""

import heapq
from collections.abc import Iterable, Sequence
from typing import Any

from phasetrace.analysis.traces import Trace
from phasetrace.data.messages import spoken
from phasetrace.report.charts.spectra import evenly_chosen
from phasetrace.report.sections.behaviour import kind_of
from phasetrace.runs.records import Sample
from phasetrace.runs.storage.results import read_samples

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
        first, count = _first_draws(read_samples(trace.run, point.key), MOST_CHARACTERS / len(chosen))
        rows += [[trace.series.measure, point.name, *row] for row in sorted(first, key=lambda row: row[1])]
        total += count
    return {"rows": rows, "total": total}


def _first_draws(samples: Iterable[Sample], room: float) -> tuple[list[list[Any]], int]:
    """The rows that fit, by draw and then by problem, and the number of all samples."""
    # A heap with the last of them on top, so that no more than the page's share is ever held.
    held: list[tuple[tuple[int, int, int], list[Any]]] = []
    count, dropped = 0, None
    for count, sample in enumerate(samples, 1):
        rank = (-sample.get("draw", 0), -sample["problem"], -count)
        if dropped is None or rank > dropped:
            heapq.heappush(held, (rank, row := _row(sample)))
            room -= _size(row)
            while room < 0:
                dropped, row = heapq.heappop(held)
                room += _size(row)
    return [row for _, row in sorted(held, reverse=True)], count


def _row(sample: Sample) -> list[Any]:
    answer = " | ".join(sample["answer"][:8]) if isinstance(sample["answer"], list) else sample["answer"]
    prompt = sample["prompt"] if isinstance(sample["prompt"], str) else spoken(sample["prompt"])
    verdict = "right" if sample["correct"] == 1 else "wrong" if sample["correct"] == 0 else "tied"
    cut = "" if sample.get("finished", True) else ", cut off"
    return [
        sample["variant"] + cut,
        sample["problem"],
        verdict,
        *map(_shortened, (prompt, sample["completion"], answer)),
    ]


def _size(row: list[Any]) -> int:
    return _OVERHEAD + sum(map(len, row[-3:]))


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]} … {text[-_LONGEST // 2 :]}"
