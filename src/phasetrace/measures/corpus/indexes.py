"""Open the index that a measure is given, and check a task's problems against it."""

import os
import re
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from phasetrace import keys
from phasetrace.errors import InputError
from phasetrace.ngram.index import NgramIndex
from phasetrace.ngram.text.contamination import find_overlaps
from phasetrace.ngram.text.overlap import Question
from phasetrace.runs.records import Measurement
from phasetrace.stats.mean_intervals import share_estimate
from phasetrace.tasks.problem import Problem


def open_index(index: Any) -> NgramIndex:
    """Return an index that is given as one or more folders, or is open already."""
    if isinstance(index, str | os.PathLike | Sequence):
        return NgramIndex.open(index)
    if not isinstance(index, NgramIndex):
        raise InputError(f"The index is a folder or an NgramIndex; not {index!r:.60}.")
    return index


def problems_in_corpus(index: NgramIndex, problems: Sequence[Problem]) -> list[dict[str, Any]]:
    """Return a record of each problem that the corpus holds: its number, its question, and the fields of `Overlap`."""
    questions = list(map(_question_of, problems))
    overlaps = enumerate(zip(questions, find_overlaps(index, questions), strict=True))
    return [
        {"problem": number, "question": question.text[:200], **asdict(overlap)}
        for number, (question, overlap) in overlaps
        if overlap
    ]


def add_scores_apart(result: Measurement, marked: Sequence[int]) -> None:
    """Add the accuracy on the problems that the corpus holds, and on the others, for each way of answering."""
    for variant in [name.removesuffix("/samples") for name in result.arrays if name.endswith("/samples")]:
        correct, samples = result.arrays[f"{variant}/correct"], result.arrays[f"{variant}/samples"]
        is_marked = np.isin(np.arange(len(samples)), marked)
        for metric, chosen in ((keys.ACCURACY_CLEAN, ~is_marked), (keys.ACCURACY_IN_CORPUS, is_marked)):
            if chosen.any():
                result.rows.append(
                    {"variant": variant, "metric": metric, **share_estimate(correct[chosen], samples[chosen])}
                )


def _question_of(problem: Problem) -> Question:
    prompt = problem.question or problem.prompt
    if not isinstance(prompt, str):
        # A later turn may say no more than "Are you sure?".
        prompt = max((str(message["content"]) for message in prompt if message["role"] == "user"), key=len, default="")
    given = problem.answer if isinstance(problem.answer, list) else [] if problem.answer is None else [problem.answer]
    return Question(prompt, _without_letters(given), choices=_without_letters(problem.choices or ()))


def _without_letters(answers: Sequence[Any]) -> list[str]:
    """Leave out what is only the letter of a choice, which says nothing, and may be the word "a"."""
    return [text for answer in answers if not re.fullmatch(r"\(?[A-Ja-j]\)?", text := str(answer).strip())]
