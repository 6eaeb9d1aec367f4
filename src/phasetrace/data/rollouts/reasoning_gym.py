"""Read the results of Reasoning Gym's evaluation scripts, which list problems by category and data set."""

from collections.abc import Iterator
from typing import Any


def matches(document: dict[str, Any]) -> bool:
    """Return whether a JSON document is such a file of results."""
    categories = document.get("categories")
    return isinstance(categories, list) and any(isinstance(item, dict) and "datasets" in item for item in categories)


def rows(document: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield a row for each problem. A generated question can come up twice, and then counts as two problems."""
    for dataset in (dataset for category in document["categories"] for dataset in category["datasets"]):
        for number, result in enumerate(dataset["results"], 1):
            place = f"{dataset['name']} {number}"
            row = {"problem_id": place, "dataset": dataset["name"], "question": result["question"]}
            yield place, row | {"answer": result["expected_answer"], "completions": result["completions"]}
