"""Read the samples that lm-eval writes with `--log_samples`."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from phasetrace.console import join_and, log

_IS_VERDICT = re.compile("acc|match|pass|verify|^em$")


def matches(row: dict[str, Any]) -> bool:
    """Return whether a row is one of lm-eval's samples."""
    return "filtered_resps" in row and "resps" in row


def rows(values: Iterable[tuple[str, Any]], source: str) -> Iterator[tuple[str, Any]]:
    """Yield a row for each document. The file repeats every document for each filter, so only the first is read."""
    filters: dict[Any, None] = {}
    for place, row in values:
        filters.setdefault(row.get("filter"))
        if row.get("filter") == next(iter(filters)):
            yield place, _flatten(row)
    if len(filters) > 1:
        first, *others = map(str, filters)
        log.info("%s: the scores are those of the filter %s, and not of %s.", source, first, join_and(others))


def _flatten(row: dict[str, Any]) -> dict[str, Any]:
    # A task that is scored by likelihoods has numbers here, and no completion.
    texts = [text for text in row["resps"][0] if isinstance(text, str)]
    document = row.get("doc") or {}
    question = next((document[name] for name in ("question", "problem", "query") if name in document), None)
    flat = {"problem_id": row["doc_id"], "question": question or row.get("doc_hash") or row["doc_id"]}
    flat |= {"completions": texts, "answer": row["target"]} if texts else {}
    names = filter(_IS_VERDICT.search, row.get("metrics") or ("exact_match", "acc"))
    metrics = [name for name in names if isinstance(row.get(name), int | float)]
    # With repeats, the score is that of a vote or of the first, and belongs to no one completion.
    return flat | ({"score": row[metrics[0]]} if metrics and len(texts) < 2 else {})
