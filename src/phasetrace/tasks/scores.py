"""Every score of a task, from its graded samples alone."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from phasetrace.console import counted
from phasetrace.grading.truncation import count_truncations
from phasetrace.runs.records import Measurement, Row
from phasetrace.runs.records import Sample as Sample
from phasetrace.stats.means import mean_estimate, share_estimate
from phasetrace.stats.pass_at_k import pass_curves
from phasetrace.tasks.problem import FORMATS, Problem, graded

CHOICES = "choices"
# With their types as `array` spells them. Choices that tie share the credit, so being right is a fraction.
_COLUMNS = {"correct": "d", "correct_norm": "d", "trace_correct": "d", "passes": "d", "length": "i"}
_COLUMNS |= {"finished": "b", "gave_up": "b", "exact": "b", "reasoning_length": "i"}
_COLUMNS |= {"characters": "i", "reasoning_characters": "i"}
_OF_LONG_PROMPTS = {
    "shortened": "longer than the model's context, and read without the beginning.",
    "too_long": "longer than the model's context, and so not answered.",
}
# The one number that `hash` never gives.
_NO_ANSWER = -1


def variant_at(temperature: float) -> str:
    return "greedy" if temperature == 0 else "sampled" if temperature == 1 else f"sampled-{temperature:g}"


def asked(problem: Problem) -> Sample:
    """Without any few-shot examples, which every sample would repeat."""
    answer = problem.answer if isinstance(problem.answer, list) else str(problem.answer)
    return {"prompt": problem.question or problem.prompt, "answer": answer}


def with_grade(task: Any, problem: Problem, sample: Sample) -> Sample:
    grade = graded(task, problem, sample["completion"], sample["finished"])
    found = {name: value for name, value in asdict(grade).items() if name != "exact" or value is not None}
    return {name: value for name, value in sample.items() if name != "exact"} | found | {"passes": task._passes(grade)}


def choice_sample(problem: Problem, logprobs: Sequence[float]) -> Sample:
    """Choices that tie share the credit, so that the place of the right one earns nothing."""
    choices, scores = list(problem.choices or ()), np.array(logprobs)
    right = np.array([choice == problem.answer for choice in choices])

    def credit(values: Any) -> float:
        return float(right[np.isclose(values, values.max(), rtol=1e-6, atol=0)].mean())

    by_character = credit(scores / [len(choice) for choice in choices])
    found = {"completion": choices[int(scores.argmax())], "correct": credit(scores), "correct_norm": by_character}
    return asked(problem) | found | {"choices": choices, "logprobs": list(logprobs)}


def measurement_of(
    samples: Sequence[Sample], max_new_tokens: int | None = None, context: int | None = None
) -> Measurement:
    """Each sample has a `variant` and a `problem`. The arrays hold each problem's counts, for paired comparisons.

    `max_new_tokens` and the model's `context` are the limits that written answers were sampled under, where known.
    """
    result, by_variant = Measurement(samples=samples), defaultdict[str, _Grades](_Grades)

    marked = defaultdict[str, set[int]](set)

    def noted() -> Iterator[Sample]:
        for sample in samples:
            by_variant[sample["variant"]].add(sample)
            for mark in _OF_LONG_PROMPTS.keys() & sample.keys():
                marked[mark].add(sample["problem"])
            yield sample

    truncations = {variant: asdict(found) for variant, found in count_truncations(noted(), max_new_tokens).items()}
    for variant, grades in by_variant.items():
        scores = _Scores(grades)
        result.rows += [{**row, "variant": variant + row.get("variant", "")} for row in scores.rows()]
        result.arrays |= {f"{variant}/{name}": scores.totals(name) for name in ("correct", "passes")}
        result.arrays[f"{variant}/samples"] = scores.counts
        if gave_up := int(scores.totals("gave_up").sum()):
            result.notes.append(f"{counted(gave_up, 'answer')} too costly to compare with the reference, and so wrong.")
    result.notes += [f"{counted(len(own), 'prompt')} {_OF_LONG_PROMPTS[mark]}" for mark, own in marked.items()]
    result.details = {"max_new_tokens": max_new_tokens, "context": context, "truncations": truncations}
    return result


class _Grades:
    """What the scores need of one variant's samples, as columns of numbers. The first sample says which there are."""

    def __init__(self) -> None:
        self.columns: dict[str, array[Any]] = {}
        self.problems, self.formats, self.answers = array("i"), array("i"), array("q")
        self.format_numbers: dict[str, int] = {}

    def add(self, sample: Sample) -> None:
        self.columns = self.columns or {
            name: array(kind) for name, kind in _COLUMNS.items() if name.removeprefix("reasoning_") in sample
        }
        for name, column in self.columns.items():
            value = sample.get(name, 0)
            column.append(value if column.typecode == "d" else int(value))
        self.problems.append(sample["problem"])
        if "format" in sample:
            self.formats.append(self.format_numbers.setdefault(sample["format"], len(self.format_numbers)))
        given = sample.get("given")
        self.answers.append(_NO_ANSWER if given is None else hash(str(given)))


class _Scores:
    def __init__(self, grades: _Grades) -> None:
        self._grades, self._answers = grades, np.asarray(grades.answers)
        self._owners = np.unique(grades.problems, return_inverse=True)[1]
        self.counts = np.bincount(self._owners)

    def totals(self, name: str) -> Any:
        return np.bincount(self._owners, self._column("correct" if name == "passes" and not self._has(name) else name))

    def rows(self) -> list[Row]:
        correct, every = self._column("correct"), np.ones(len(self._owners))
        rows = [self._row("accuracy", correct, every)]
        if self._has("correct_norm"):
            return [*rows, self._row("accuracy_norm", self._column("correct_norm"), every)]
        if self._has("exact"):
            rows.append(self._row("exact_match", self._column("exact"), every))
        for unit, name in (("length", "reasoning_length"), ("characters", "reasoning_characters")):
            if (reasoning := self._column(name)).any():
                parts = {"reasoning": reasoning, "answer": self._column(unit) - reasoning}
                rows += [self._row(f"{unit}_{part}", values, every) for part, values in parts.items()]
        if self._has("trace_correct"):
            rows.append(self._row("trace_accuracy", self._column("trace_correct"), every))
        if self._has("length"):
            parts = {"length": every, "length_right": correct, "length_wrong": 1 - correct}
            rows += [self._row(name, self._column("length"), among) for name, among in parts.items() if among.any()]
        if self._has("finished"):
            cut = 1 - self._column("finished")
            rows += [self._row("truncated", cut, every), self._row("accuracy_at_most", np.maximum(correct, cut), every)]
        if not (unanswered := self._answers == _NO_ANSWER).all() or self._column("gave_up").any():
            rows += [self._row("unanswered", unanswered, every), self._row("gave_up", self._column("gave_up"), every)]
        return rows + self._format_rows(correct) + (self._many_sample_rows() if self.counts.min() > 1 else [])

    def _format_rows(self, correct: Any) -> list[Row]:
        formats, numbers, rows = np.asarray(self._grades.formats), self._grades.format_numbers, []
        for format in dict.fromkeys([*FORMATS, *sorted(numbers.keys() - {"truncated"})]) if numbers else ():
            is_own = formats == numbers.get(format, -1)
            own = [self._row("share", is_own, np.ones(len(formats)))]
            own += [self._row("accuracy", correct, is_own)] if format in numbers else []
            rows += [{**row, "variant": f":{format}"} for row in own]
        return rows

    def _many_sample_rows(self) -> list[Row]:
        most, problems = int(self.counts.min()), len(self.counts)
        rows = [{"metric": f"majority@{most}", **share_estimate(self._majorities(most), np.ones(problems))}]
        for k, chances in enumerate(pass_curves(self.counts, self.totals("passes"), most).T, 1):
            # A problem's n samples are worth n / k independent tries at most.
            tries = self.counts / k
            rows.append(
                {
                    "metric": f"pass@{k}",
                    **share_estimate(chances * tries, tries),
                    "value": float(chances.mean()),
                    "n": problems,
                }
            )
        return rows

    def _majorities(self, most: int) -> list[float]:
        """A sample with no answer does not vote, and answers that tie share the credit."""
        order, is_right, credits = np.argsort(self._owners, kind="stable"), self._column("correct") != 0, []
        for start in np.cumsum(self.counts) - self.counts:
            own = order[start : start + most]
            own = own[self._answers[own] != _NO_ANSWER]
            votes = Counter(zip(self._answers[own].tolist(), is_right[own].tolist(), strict=True))
            top = max(votes.values(), default=0)
            leading = [right for (_, right), count in votes.items() if count == top]
            credits.append(float(np.mean(leading)) if leading else 0.0)
        return credits

    def _row(self, metric: str, values: Any, among: Any) -> Row:
        estimate = mean_estimate if metric.startswith(("length", "characters")) else share_estimate
        return {
            "metric": metric,
            **estimate(np.bincount(self._owners, values * among), np.bincount(self._owners, among)),
        }

    def _has(self, name: str) -> bool:
        return name in self._grades.columns

    def _column(self, name: str) -> Any:
        return np.asarray(self._grades.columns[name], float) if self._has(name) else np.zeros(len(self._owners))
