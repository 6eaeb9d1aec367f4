"""The model's answers that a page shows: graded samples to search, and a few examples from each training.

The run has all of them, but a page must stay small enough to send.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from phasetrace import keys
from phasetrace.analysis.rollouts.scores import names_of
from phasetrace.analysis.traces import Trace
from phasetrace.analysis.training.headlines import headline_row
from phasetrace.analysis.training.seed_groups import TrainingRun
from phasetrace.console import Table, printable
from phasetrace.report.formatting import evenly_spaced, shortened
from phasetrace.runs.records import Sample
from phasetrace.runs.storage.results import read_samples
from phasetrace.runs.storage.rollouts import Rollouts

_MOST_CHARACTERS = 3_000_000
_MOST_CHECKPOINTS = 4
_LONGEST_TEXT, _LONGEST_EXAMPLE = 1500, 400
# The characters that a sample takes beside its texts.
_OVERHEAD = 80
_SAMPLED_EXAMPLES = 3


def searchable_samples(traces: Sequence[Trace], imported: Sequence[Rollouts]) -> dict[str, Any]:
    """Return the `rows` for the page's search, and the `total` number of samples that they were taken from.

    Each checkpoint of each measure gets an equal share of the space, and fills it with every problem's first draws.
    """
    graded = [trace for trace in traces if trace.kind in ("accuracy", "forecast", "win rate")]
    chosen: list[tuple[str, str, Iterable[Sample]]] = [
        (trace.series.measure, point.name, read_samples(trace.run, point.key))
        for trace in graded
        for point in evenly_spaced(trace.points, _MOST_CHECKPOINTS)
    ]
    names = names_of(imported)
    for rollouts in evenly_spaced([rollouts for rollouts in imported if rollouts.samples], _MOST_CHECKPOINTS):
        scores = [
            {"variant": keys.GIVEN, "correct": rollouts.correct[sample["rollout"]]} for sample in rollouts.samples
        ]
        chosen.append((keys.ROLLOUTS, names[rollouts], map(dict.__or__, rollouts.samples, scores)))
    rows, total = [], 0
    for measure, name, samples in chosen:
        first, count = _first_draws(samples, _MOST_CHARACTERS / len(chosen))
        rows += [[measure, name, *row] for row in sorted(first, key=lambda row: row[1])]
        total += count
    return {"rows": rows, "total": total}


def example_table(training: TrainingRun) -> Table:
    """Return a greedy answer and one of each commonest kind of sampled answer, from the first and the last step."""
    steps, rows = list(training.measured_steps.values()), []
    # A branch's first step is its parent's, which has a table of its own.
    for step in [*([] if training.parent else steps[:1]), *steps[1:][-1:]]:
        accuracy = headline_row(step.rows, "greedy accuracy") or headline_row(step.rows, "sampled accuracy")
        counts, examples = Counter[Any](), dict[Any, Sample]()
        for sample in read_samples(training.run, step.keys[accuracy["measure"]]) if accuracy else ():
            kind = keys.GREEDY if sample["variant"] == keys.GREEDY else (sample["format"], sample["correct"])
            examples.setdefault(kind, sample)
            counts[kind] += 1
        del counts[keys.GREEDY]
        kinds = [keys.GREEDY, *(kind for kind, _ in counts.most_common(_SAMPLED_EXAMPLES))]
        for sample in filter(None, map(examples.get, kinds)):
            texts = map(printable, _texts(sample, _LONGEST_EXAMPLE))
            grade = "right" if sample["correct"] else "wrong"
            rows.append([f"{step.counts['step']:,}", f"{sample['variant']}, {sample['format']}", *texts, grade])
    return Table(["Step", "Kind", "Prompt", "Completion", "Answer", "Grade"], rows)


def _first_draws(samples: Iterable[Sample], space: float) -> tuple[list[list[Any]], int]:
    """Return the rows that fit in `space` characters, by draw and then by problem, and the number of all samples."""
    # The heap has the last of them on top, so that no more than the page's share is ever in memory.
    heap: list[tuple[tuple[int, int, int], int, list[Any]]] = []
    count, dropped = 0, None
    for count, sample in enumerate(samples, 1):
        rank = (-sample.get("draw", 0), -sample["problem"], -count)
        if dropped is None or rank > dropped:
            grade = "right" if sample["correct"] == 1 else "wrong" if sample["correct"] == 0 else "tied"
            kind = sample["variant"] if sample.get("finished", True) else f"{sample['variant']}, cut off"
            texts = _texts(sample, _LONGEST_TEXT)
            size = _OVERHEAD + sum(map(len, texts))
            heapq.heappush(heap, (rank, size, [kind, sample["problem"], grade, *texts]))
            space -= size
            while space < 0:
                dropped, size, _ = heapq.heappop(heap)
                space += size
    return [row for *_, row in sorted(heap, reverse=True)], count


def _texts(sample: Sample, length: int) -> list[str]:
    """Return a sample's prompt, completion and reference answer, each shortened to `length`."""
    prompt, answer = sample["prompt"], sample["answer"]
    answer = " | ".join(answer[:8]) if isinstance(answer, list) else answer
    prompt = prompt if isinstance(prompt, str) else " | ".join(f"{turn['role']}: {turn['content']}" for turn in prompt)
    return [shortened(text, length) for text in (prompt, sample["completion"], answer)]
