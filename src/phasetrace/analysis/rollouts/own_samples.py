"""Reads the samples that phasetrace drew itself into the same arrays as other tools' rollouts."""

import sys
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from phasetrace import keys
from phasetrace.runs.records import Sample
from phasetrace.runs.storage.rollouts import RIGHT, UNKNOWN, WRONG, Rollouts
from phasetrace.stats.pass_at_k import chance_of_agreement

_FIELDS = [("problem", "i4"), ("length", "i4"), ("correct", "?"), ("trace_correct", "?"), ("finished", "?")]
_DERIVED = [("exact", "?"), ("passes", "?"), ("format", "O"), ("given", "i8")]
# The one number that `hash` never gives.
_NO_ANSWER = -1


class OwnSamples:
    """The samples of one variant of a measurement, or by default all that are not greedy.

    Attributes:
        rollouts: Their scores. An answer that only the task's lenient rule accepts is in the wrong form.
        formats: The task's name for the format of each.
        trace_correct: Whether each has every step right.
        passes: For each problem, how many count for pass@k.
    """

    def __init__(self, samples: Sequence[Sample], variant: str | None) -> None:
        self._samples, self._variant = samples, variant
        records = np.fromiter(map(_record, self.samples()), _FIELDS + _DERIVED)
        numbers, problem = np.unique(records["problem"], return_inverse=True)
        answered = records[records["given"] != _NO_ANSWER]
        self.rollouts = Rollouts(
            source="",
            step=None,
            stored_score=None,
            grader="task's",
            is_by_grader=True,
            length_unit="tokens",
            chance=chance_of_agreement(zip(answered["problem"].tolist(), answered["given"].tolist(), strict=True)),
            keys=numbers.astype(np.uint64),
            problem=problem.astype(np.int32),
            correct=records["exact"].astype(np.int8),
            stored=np.full(len(records), UNKNOWN, np.int8),
            reward=np.full(len(records), np.nan, np.float32),
            graded=np.where(records["correct"], RIGHT, WRONG).astype(np.int8),
            finished=records["finished"].astype(np.int8),
            length=records["length"],
        )
        self.formats, self.trace_correct = records["format"], records["trace_correct"]
        self.passes = self.rollouts.count(records["passes"])

    def samples(self) -> Iterator[Sample]:
        """Yield the samples themselves, which may be on disk."""
        for sample in self._samples:
            if sample["variant"] == self._variant if self._variant else sample["variant"] != keys.GREEDY:
                yield sample

    @cached_property
    def greedy(self) -> "OwnSamples | None":
        """The greedy answers of the same measurement, if it has any."""
        greedy = OwnSamples(self._samples, keys.GREEDY)
        return greedy if len(greedy.formats) else None


def _record(sample: Sample) -> tuple[object, ...]:
    given = _NO_ANSWER if sample.get("given") is None else hash(str(sample["given"]))
    exact, passes = (sample.get(name, sample["correct"]) for name in ("exact", "passes"))
    return *(sample[name] for name, _ in _FIELDS), exact, passes, sys.intern(str(sample["format"])), given
