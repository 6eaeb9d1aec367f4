"""Easy word problems in GSM8K's format, which a model of 135M parameters can learn to work through."""

import random
from typing import Any

_NAMES = ("Mia", "Tom", "Ava", "Ben", "Sam", "Eve", "Max", "Amy")
_THINGS = ("pens", "cards", "apples", "coins", "books", "shells", "eggs", "stamps")
# The model knows sums of one digit from pretraining, so what it lacks without the steps is only the room to work.
_MOST = 9


def word_problems(count: int, changes: int) -> list[dict[str, Any]]:
    """Return up to `count` rows with a question and an answer, in which someone gains or loses things `changes` times.

    An answer shows each step before the result. The problems are always the same. No two have the same
    arithmetic, so that no test problem is a training problem with other names.
    """
    rng = random.Random(changes)
    rows: dict[tuple[str, ...], dict[str, Any]] = {}
    for _ in range(50 * count):
        total = start = rng.randint(1, _MOST)
        events, steps = [], []
        for _ in range(changes):
            change = rng.choice([after - total for after in range(1, _MOST + 1) if after != total])
            events.append(f"{'gets' if change > 0 else 'loses'} {abs(change)}")
            steps.append(f"{total}{change:+}={total + change}")
            total += change
        question = f"{rng.choice(_NAMES)} has {start} {rng.choice(_THINGS)}, {', '.join(events)}. How many now?"
        rows[tuple(steps)] = {"question": question, "answer": f"{', '.join(steps)} #### {total}"}
        if len(rows) == count:
            break
    return list(rows.values())
