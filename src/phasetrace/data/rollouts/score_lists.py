"""Read a JSON object with a list of numbers for each problem: its samples' scores, or its accuracy at each visit."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from phasetrace.console import log
from phasetrace.data.records import column_key
from phasetrace.data.rollouts.columns import ALL
from phasetrace.errors import InputError

_FEWEST_PROBLEMS, _MOST_SAMPLES = 10, 128


def matches(document: dict[str, Any]) -> bool:
    """Return whether a JSON document is such an object, and not a table that holds its columns as lists."""
    return (
        len(document) >= _FEWEST_PROBLEMS
        and not any(column_key(name) in ALL for name in document)
        and all(isinstance(scores, list) and scores for scores in document.values())
        and all(isinstance(score, int | float) and 0 <= score <= 1 for scores in document.values() for score in scores)
    )


def rows(document: dict[str, list[float]], source: str) -> Iterator[tuple[str, Any]]:
    """Yield each problem's scores if all are 0 or 1, and otherwise its counts at each visit.

    All the lists span one training, so a longer one is thinned evenly to the length of the shortest.
    """
    values = np.unique([score for scores in document.values() for score in scores])
    if np.isin(values, (0, 1)).all():
        yield from ((f"problem {name}", {"problem_id": name, "correct": scores}) for name, scores in document.items())
        return
    fitting = (n for n in range(2, _MOST_SAMPLES + 1) if np.allclose(values * n, np.round(values * n), 0, 2e-3))
    if (samples := next(fitting, None)) is None:
        raise InputError(
            f"{source} has fractions for each problem, but not of how many samples. Give `n` and `correct`."
        )
    visits = min(map(len, document.values()))
    log.info(
        "%s: read as each problem's accuracy in %d samples. Its %d visits count as steps.", source, samples, visits
    )
    for visit in range(visits):
        for name, scores in document.items():
            right = round(scores[round(visit * (len(scores) - 1) / max(1, visits - 1))] * samples)
            yield f"problem {name}", {"problem_id": name, "step": visit, "n": samples, "correct": right}
