"""The unbiased estimate of pass@k, the chance that any of k samples is correct (Chen et al., arXiv:2107.03374)."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from phasetrace.errors import InputError
from phasetrace.stats.mean_intervals import share_estimate

# A few failed requests should not take pass@k from all the other problems.
_SHARE_OF_PROBLEMS = 0.9


def pass_at_k(n: int, c: int, k: int) -> float:
    """Estimate without bias the chance that at least one of `k` samples solves a problem.

    Args:
        n: The number of samples that were drawn for the problem.
        c: How many of them were correct.
        k: The number of attempts, from 1 to `n`.

    Returns:
        1 - C(n - c, k) / C(n, k).
    """
    if not (0 <= c <= n and 1 <= k <= n) or any(value != int(value) for value in (n, c, k)):
        raise InputError(f"pass@k needs whole numbers with 1 <= k <= n and 0 <= c <= n; not n={n}, c={c}, k={k}.")
    return float(pass_curves([int(n)], [int(c)], int(k))[0, -1])


def pass_curves(samples: ArrayLike, correct: ArrayLike, max_k: int) -> NDArray[np.float64]:
    """Return pass@k for k from 1 to `max_k`, of shape (problems, max_k), from each problem's two counts."""
    undrawn = np.asarray(samples, float)[:, None] - np.arange(max_k)
    misses = np.cumprod(np.maximum(undrawn - np.asarray(correct)[:, None], 0) / undrawn, axis=1)
    return np.asarray(1 - misses)


def largest_k_of(samples: ArrayLike) -> int:
    """Return the largest k for which nine problems in ten have that many samples."""
    return int(np.quantile(np.asarray(samples), 1 - _SHARE_OF_PROBLEMS + 1e-9, method="inverted_cdf"))


def pass_estimates(samples: NDArray[Any], correct: NDArray[Any]) -> dict[int, dict[str, Any]]:
    """Return pass@k with its interval for each k up to `largest_k_of`, over the problems that have k samples."""
    estimates, misses = {}, np.ones(len(samples))
    for k in range(1, largest_k_of(samples) + 1):
        if not (enough := samples >= k).all():
            samples, correct, misses = samples[enough], correct[enough], misses[enough]
        misses = misses * (np.maximum(samples - k + 1 - correct, 0) / (samples - k + 1))
        # A problem's n samples are worth n / k independent tries at most.
        chances, tries = 1 - misses, samples / k
        estimates[k] = {**share_estimate(chances * tries, tries), "value": float(chances.mean()), "n": len(samples)}
    return estimates


def chance_of_agreement(answers: Iterable[tuple[Hashable, Hashable]]) -> float | None:
    """Return how often samples of two different problems give the same answer, or None if that is unknown.

    It is about what guessing would score: 1/2 for a bit, 1/4 for four choices, and nearly 0 for mathematics.
    `answers` are pairs of a problem and an answer, which is None where there is none.
    """
    pairs = Counter(pair for pair in answers if pair[1] is not None)
    by_problem, by_answer = Counter[Hashable](), Counter[Hashable]()
    for (problem, answer), count in pairs.items():
        by_problem[problem] += count
        by_answer[answer] += count
    same_answer, same_problem, both = (sum(n * n for n in each.values()) for each in (by_answer, by_problem, pairs))
    return (same_answer - both) / (pairs.total() ** 2 - same_problem) if len(by_problem) >= 10 else None
