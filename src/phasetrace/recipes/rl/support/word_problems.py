"""Easy word problems in GSM8K's format, which a model of 135M parameters can learn to work through."""

import random
from typing import Any

_NAMES = ("Mia", "Tom", "Ava", "Ben", "Sam", "Eve", "Max", "Amy")
_THINGS = ("pens", "cards", "apples", "coins", "books", "shells", "eggs", "stamps")


def word_problems(count: int, changes: int) -> list[dict[str, Any]]:
    """Return up to `count` rows with a question and an answer, in which someone gains or loses things `changes` times.

    An answer shows each step before the result. The problems are always the same. No two have the same
    arithmetic, so that no test problem is a training problem with other names.
    """
    rng = random.Random(changes)
    rows: dict[tuple[str, ...], dict[str, Any]] = {}
    for _ in range(50 * count):
        total = start = rng.randint(2, 19)
        events, steps = [], []
        for _ in range(changes):
            change = rng.choice([amount for amount in range(-9, 10) if abs(amount) > 1 and total + amount > 0])
            events.append(f"{'gets' if change > 0 else 'loses'} {abs(change)}")
            steps.append(f"{total}{change:+}={total + change}")
            total += change
        question = f"{rng.choice(_NAMES)} has {start} {rng.choice(_THINGS)}, {', '.join(events)}. How many now?"
        rows[tuple(steps)] = {"question": question, "answer": f"{', '.join(steps)} #### {total}"}
        if len(rows) == count:
            break
    return list(rows.values())
