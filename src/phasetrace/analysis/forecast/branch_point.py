"""The odds of a long answer at which greedy decoding turns long, from the word at which the formats part.

Greedy decoding follows the long answers' path for as long as, at each word, more answers stay on it than leave it by
any one other word. Some of a problem's samples choose that path and that word, and the others are counted on them,
since the commonest word of a few samples would always look commoner than it is.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from phasetrace.analysis.forecast.answer_formats import FEWEST
from phasetrace.analysis.forecast.sample_counts import Array, ratio, resampled
from phasetrace.runs.records import Sample

Words = list[str]

_MOST_WORDS = 48
_FOLDS = 4
_END = ""


@dataclass(frozen=True)
class BranchPoint:
    """`odds` has the first axis of `resampled`. `word` counts from 1.

    It is not `seen` where answers are worded so variously that few follow one path as far as the parting.
    """

    odds: Array
    word: int
    seen: bool


def find_branch_point(samples: Iterable[Sample], is_long: Array) -> BranchPoint:
    """The samples of each problem stand together."""
    problems = {
        problem: _counted([(_words(sample), bool(long)) for sample, long in own])
        for problem, own in groupby(zip(samples, is_long, strict=True), key=lambda pair: pair[0]["problem"])
    }
    counts = resampled(np.array([problems[at] for at in sorted(problems)]))
    longs, long_staying, shorts, short_staying, short_leaving = np.moveaxis(counts, 1, 0)
    # Where long answers are rare, no problem has two to compare. They are then taken to agree.
    agreement = (long_staying + 1) / (longs + 1)
    odds = np.maximum(0, ratio(short_leaving - short_staying, shorts)) / agreement
    word = int(odds[0].argmax())
    seen = short_leaving[0, word] >= FEWEST and odds[0, word] > 3 * odds[1:, word].std()
    return BranchPoint(odds.max(axis=1), word + 1, bool(seen))


def _words(sample: Sample) -> Words:
    return [*sample["completion"].split(maxsplit=_MOST_WORDS), _END][:_MOST_WORDS]


def _counted(answers: Sequence[tuple[Words, bool]]) -> Array:
    counts = np.zeros((5, _MOST_WORDS))
    for fold in range(_FOLDS):
        choosing = [one for at, one in enumerate(answers) if at % _FOLDS != fold]
        guides, rivals, longs, shorts = (
            [words for words, long in part if long == kind]
            for part in (choosing, answers[fold::_FOLDS])
            for kind in (True, False)
        )
        counts[[0, 2]] += np.array([[len(longs)], [len(shorts)]]) * bool(guides)
        for at in range(_MOST_WORDS):
            if (word := _commonest(one[at] for one in guides)) is None:
                break
            rival = _commonest(one[at] for one in rivals if one[at] != word)
            counts[4, at] += sum(one[at] == rival for one in shorts)
            guides, rivals, longs, shorts = (
                [one for one in part if one[at] == word] for part in (guides, rivals, longs, shorts)
            )
            counts[[1, 3], at] += len(longs), len(shorts)
            if word == _END or not (longs or shorts):
                break
    return counts


def _commonest(words: Iterable[str]) -> str | None:
    return next((word for word, _ in Counter(words).most_common(1)), None)
