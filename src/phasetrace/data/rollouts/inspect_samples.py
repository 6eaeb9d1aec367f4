"""Read the samples in a log of Inspect. Each epoch is another sample of the same problem."""

from collections.abc import Iterable, Iterator
from string import ascii_uppercase
from typing import Any

# How the place of each row begins.
PLACE = "sample "
# Inspect's marks for correct, incorrect, partly correct and no answer.
_MARKS = {"C": 1.0, "I": 0.0, "P": 0.5, "N": 0.0}


def rows(samples: Iterable[dict[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Yield a row for each sample, with the score of its first scorer. One that ended in an error has no completion."""
    for sample in samples:
        output, target = sample.get("output") or {}, sample.get("target")
        choice = next(iter(output.get("choices") or ()), None)
        # Each message has an id of its own, which differs from one evaluation to the next.
        question = given if isinstance(given := sample["input"], str) else str([turn["content"] for turn in given])
        row = {"problem_id": sample["id"], "question": question, "answer": target or None}
        row |= {"completions": [choice] if choice else None}
        row |= {"completion_tokens": (output.get("usage") or {}).get("output_tokens")}
        if (choices := sample.get("choices")) and target in [*ascii_uppercase[: len(choices)]]:
            row["choices"] = choices
        if scores := sample.get("scores") or ({"": sample["score"]} if sample.get("score") else {}):
            value = next(iter(scores.values()))["value"]
            row["score"] = _MARKS.get(value, value) if isinstance(value, str) else value
        yield f"{PLACE}{sample['id']}, epoch {sample.get('epoch', 1)}", row
