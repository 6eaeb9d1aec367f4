"""Decide which of a source's own scores mean a right answer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from phasetrace.console import join_and
from phasetrace.errors import InputError

_MOST_LEVELS = 5


def least_right_score(scores: NDArray[Any], source: str, column: str) -> float:
    """Return the least score that means a right answer, or raise an `InputError` if the scores leave that open.

    Rewards often add a little for the form of an answer, or take a little off for its length. Right and wrong then
    still lie apart, on either side of a gap that is most of their range.
    """
    values = np.unique(scores).astype(float)
    # No answer is right, and some may be paid for their form. Many different low scores are a reward model's.
    if values[-1] <= 0.5 and len(values) <= _MOST_LEVELS:
        return 1.0
    gaps = np.diff(values)
    if not gaps.size:
        return float(values[0])
    upper = float(values[gaps.argmax() + 1])
    if gaps.max() > 0.7 * (values[-1] - values[0]) and upper > 0.5:
        return upper
    # Partial credit, up to full marks.
    if values[0] >= 0 and values[-1] == 1 and np.mean((scores > 0.5) & (scores < 1)) < np.mean(scores == 1):
        return 1.0
    examples = [f"{values[round(index)]:.3g}" for index in np.linspace(0, len(values) - 1, min(len(values), 5))]
    raise InputError(
        f"{source}: its {column} has values such as {join_and(examples, 5)}, which do not show what is right. Give the "
        "least that is as --right-from X, name a column of verdicts with --column correct=NAME, or use "
        "--score-by grader."
    )
