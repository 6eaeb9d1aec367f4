"""Finds the word at which long and short answers diverge, and from it the odds at which greedy decoding turns long.

Greedy decoding follows the long answers' path for as long as, at each word, more answers stay on it than leave it by
any one other word. That path and that word are chosen on some of a problem's samples and counted on the others, since
the commonest word of a few samples would always look commoner than it is.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from phasetrace.analysis.forecast.answer_formats import FEWEST_SAMPLES
from phasetrace.analysis.forecast.bootstrap import Array, ratio, resampled_sums
from phasetrace.runs.records import Sample

_MOST_WORDS = 48
_FOLDS = 4
_END = ""


@dataclass(frozen=True)
class BranchPoint:
    """The `word`, counted from 1, at which answers diverge, and the resampled `odds` that long ones need there."""

    word: int
    odds: Array


def find_branch_point(samples: Iterable[Sample], is_long: Array) -> BranchPoint | None:
    """Return the branch point, or None if answers are worded so variously that few follow one path as far as that.

    The samples of each problem must be next to one another.
    """
    problems = {
        problem: _count_paths([(_words(sample), bool(long)) for sample, long in group])
        for problem, group in groupby(zip(samples, is_long, strict=True), key=lambda pair: pair[0]["problem"])
    }
    counts = resampled_sums(np.array([problems[problem] for problem in sorted(problems)]))
    longs, long_staying, shorts, short_staying, short_leaving = np.moveaxis(counts, 1, 0)
    # Where long answers are rare, no problem has two to compare. They are then taken to agree.
    agreement = (long_staying + 1) / (longs + 1)
    odds = np.maximum(0, ratio(short_leaving - short_staying, shorts)) / agreement
    word = int(odds[0].argmax())
    is_clear = short_leaving[0, word] >= FEWEST_SAMPLES and odds[0, word] > 3 * odds[1:, word].std()
    return BranchPoint(word + 1, odds.max(axis=1)) if is_clear else None


def _words(sample: Sample) -> list[str]:
    return [*sample["completion"].split(maxsplit=_MOST_WORDS), _END][:_MOST_WORDS]


def _count_paths(answers: Sequence[tuple[list[str], bool]]) -> Array:
    """Return five counts for each word of one problem's answers, each given as its words and whether it is long.

    They are: long answers, those still on the path, short answers, those still on it, and those that leave it here by
    their commonest other word.
    """
    counts = np.zeros((5, _MOST_WORDS))
    for fold in range(_FOLDS):
        training = [answer for index, answer in enumerate(answers) if index % _FOLDS != fold]
        train_longs, train_shorts, longs, shorts = (
            [words for words, long in part if long == wanted]
            for part in (training, answers[fold::_FOLDS])
            for wanted in (True, False)
        )
        if train_longs:
            counts[[0, 2]] += [[len(longs)], [len(shorts)]]
        for index in range(_MOST_WORDS):
            if (word := _commonest(words[index] for words in train_longs)) is None:
                break
            rival = _commonest(words[index] for words in train_shorts if words[index] != word)
            counts[4, index] += sum(words[index] == rival for words in shorts)
            train_longs, train_shorts, longs, shorts = (
                [words for words in part if words[index] == word] for part in (train_longs, train_shorts, longs, shorts)
            )
            counts[[1, 3], index] += len(longs), len(shorts)
            if word == _END or not (longs or shorts):
                break
    return counts


def _commonest(words: Iterable[str]) -> str | None:
    return next((word for word, _ in Counter(words).most_common(1)), None)
