"""Graded samples from policies whose truth is known."""

import numpy as np

from phasetrace.analysis.forecast.rows import ForecastSettings, add_forecast
from phasetrace.tasks.scores import score_samples


def drawn(policy, problems=400, samples=16, seed=0):
    """`policy(problem, rng)` gives words, whether they are right, and their format. Greedy answers get no rng."""
    rng, found = np.random.default_rng(seed), []
    for problem in range(problems):
        for draw in range(-1, samples):
            words, correct, format = policy(problem, rng if draw >= 0 else None)
            found.append(
                {"variant": "sampled" if draw >= 0 else "greedy", "problem": problem, "draw": max(0, draw)}
                | {"completion": " ".join(map(str, words)), "length": len(words), "format": format}
                | {"given": words[-1] if format != "truncated" else None}
                | {"finished": format != "truncated", "correct": bool(correct), "trace_correct": bool(correct)}
            )
    return found


def forecast(policy, *sizes, seed=0, **filtering):
    result = add_forecast(score_samples(drawn(policy, *sizes, seed=seed)), ForecastSettings(**filtering))
    return result.details | {f"{row['variant']} {row['metric']}": row for row in result.rows}


def parity(p_long, long_accuracy=1.0):
    """The long way starts with the first bit, and the short one guesses."""

    def policy(problem, rng):
        first, answer = problem % 2, problem // 2 % 2
        if rng is None:
            long = [first] * 8 + [answer], problem % 20 < 20 * long_accuracy, "long"
            return long if p_long > 1 / 3 else ([first], first == answer, "short")
        if rng.random() < p_long:
            return [first] * 8 + [answer], rng.random() < long_accuracy, "long"
        return [guess := rng.integers(2)], guess == answer, "short"

    return policy


def marked(p_long, long_accuracy, short_accuracy, openings=1, names=("long", "short")):
    """The first word gives the format away. Short answers begin in any of `openings` ways."""

    def policy(problem, rng):
        if rng is None:
            return ["#", 0], False, names[1]
        if rng.random() < p_long:
            return ["so"] * 20, rng.random() < long_accuracy, names[0]
        return [f"#{rng.integers(openings)}", 0], rng.random() < short_accuracy, names[1]

    return policy
