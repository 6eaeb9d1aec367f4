"""Easy word problems in GSM8K's shape, which a model of 135M parameters can learn to work through."""

import random
from typing import Any

_NAMES = ("Mia", "Tom", "Ava", "Ben", "Sam", "Eve", "Max", "Amy")
_THINGS = ("pens", "cards", "apples", "coins", "books", "shells", "eggs", "stamps")


def word_problems(count: int, changes: int, *, worked: bool = True) -> list[dict[str, Any]]:
    """Always the same ones, each with a sum of its own, so that a test problem is no training problem renamed."""
    generator = random.Random(changes)
    found: dict[tuple[str, ...], dict[str, Any]] = {}
    for _ in range(50 * count):
        total = start = generator.randint(2, 19)
        events, steps = [], []
        for _ in range(changes):
            change = generator.choice([one for one in range(-9, 10) if abs(one) > 1 and total + one > 0])
            events.append(f"{'gets' if change > 0 else 'loses'} {abs(change)}")
            steps.append(f"{total}{change:+}={total + change}")
            total += change
        question = (
            f"{generator.choice(_NAMES)} has {start} {generator.choice(_THINGS)}, {', '.join(events)}. How many now?"
        )
        found[tuple(steps)] = {"question": question, "answer": f"{', '.join(steps)} #### {total}" if worked else total}
        if len(found) == count:
            break
    return list(found.values())
