"""Computing a task's scores, such as accuracy, pass@k and lengths, from its graded samples alone."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from phasetrace import keys
from phasetrace.console import plural
from phasetrace.grading.truncation import count_truncations
from phasetrace.runs.records import Measurement, Row, Sample
from phasetrace.stats.mean_intervals import mean_estimate, share_estimate
from phasetrace.stats.pass_at_k import pass_estimates
from phasetrace.tasks.problem import FORMATS, Problem, grade_completion

# The numbers in a sample, with their `array` type codes. Choices that tie share the credit, so `correct` is a float.
_COLUMNS = {"correct": "d", "correct_norm": "d", "trace_correct": "d", "passes": "d", "length": "i"}
_COLUMNS |= {"finished": "b", "gave_up": "b", "exact": "b", "reasoning_length": "i"}
_COLUMNS |= {"characters": "i", "reasoning_characters": "i"}
# The marks of a sample whose prompt did not fit the model, and how each is reported.
_LONG_PROMPT_NOTES = {
    "shortened": "longer than the model's context, and read without the beginning.",
    "too_long": "longer than the model's context, and so not answered.",
}
# The one number that `hash` never gives.
_NO_ANSWER = -1


def prompt_and_answer(problem: Problem) -> Sample:
    """Return a sample's `prompt` and `answer`. Few-shot examples are left out, since every sample would repeat them."""
    answer = problem.answer if isinstance(problem.answer, list) else str(problem.answer)
    return {"prompt": problem.question or problem.prompt, "answer": answer}


def grade_sample(task: Any, problem: Problem, sample: Sample) -> Sample:
    """Return a sample with the task's grade of its completion, in place of any earlier grade."""
    grade = grade_completion(task, problem, sample["completion"], sample["finished"])
    grade_fields = {name: value for name, value in asdict(grade).items() if name != "exact" or value is not None}
    ungraded = {name: value for name, value in sample.items() if name != "exact"}
    return ungraded | grade_fields | {"passes": task.counts_for_pass_at_k(grade)}


def choice_sample(problem: Problem, logprobs: Sequence[float]) -> Sample:
    """Return the graded sample for a multiple-choice problem, given the log-probability of each choice.

    Choices that tie share the credit, so that the place of the right one earns nothing. `correct_norm` goes by the
    log-probability per character.
    """
    choices, scores = list(problem.choices or ()), np.array(logprobs)
    right = np.array([choice == problem.answer for choice in choices])

    def credit(values: Any) -> float:
        return float(right[np.isclose(values, values.max(), rtol=1e-6, atol=0)].mean())

    by_character = credit(scores / [len(choice) for choice in choices])
    result = {"completion": choices[int(scores.argmax())], "correct": credit(scores), "correct_norm": by_character}
    return prompt_and_answer(problem) | result | {"choices": choices, "logprobs": list(logprobs)}


def score_samples(
    samples: Sequence[Sample], max_new_tokens: int | None = None, context: int | None = None
) -> Measurement:
    """Compute every score from graded samples, each of which names its `variant` and its `problem`.

    `max_new_tokens` and the model's `context` are the limits that written answers were sampled under, where known. The
    measurement's arrays hold each problem's counts, for paired comparisons.
    """
    result, by_variant = Measurement(samples=samples), defaultdict[str, _SampleColumns](_SampleColumns)
    marked = defaultdict[str, set[int]](set)

    def collect() -> Iterator[Sample]:
        # The samples may be on disk, so everything is gathered in the one pass that counts the truncations.
        for sample in samples:
            by_variant[sample["variant"]].add(sample)
            for mark in _LONG_PROMPT_NOTES.keys() & sample.keys():
                marked[mark].add(sample["problem"])
            yield sample

    truncations = {variant: asdict(counts) for variant, counts in count_truncations(collect(), max_new_tokens).items()}
    for variant, columns in by_variant.items():
        scores = _VariantScores(variant, columns)
        result.rows += scores.rows()
        result.arrays |= {f"{variant}/{name}": scores.totals(name) for name in ("correct", "passes")}
        result.arrays[f"{variant}/samples"] = scores.counts
        if gave_up := int(scores.totals("gave_up").sum()):
            result.notes.append(f"{plural(gave_up, 'answer')} too costly to compare with the reference, and so wrong.")
    for mark, prompts in marked.items():
        result.notes.append(f"{plural(len(prompts), 'prompt')} {_LONG_PROMPT_NOTES[mark]}")
    result.details = {"max_new_tokens": max_new_tokens, "context": context, "truncations": truncations}
    return result


class _SampleColumns:
    """The numbers in one variant's samples, in compact arrays. The first sample decides which columns there are."""

    def __init__(self) -> None:
        self.columns: dict[str, array[Any]] = {}
        self.problems, self.formats, self.answers = array("i"), array("i"), array("q")
        self.format_numbers: dict[str, int] = {}

    def add(self, sample: Sample) -> None:
        """Append one sample's numbers. Its answer is kept only as a hash, which is enough to vote by."""
        self.columns = self.columns or {
            name: array(code) for name, code in _COLUMNS.items() if name.removeprefix("reasoning_") in sample
        }
        for name, column in self.columns.items():
            value = sample.get(name, 0)
            column.append(value if column.typecode == "d" else int(value))
        self.problems.append(sample["problem"])
        if "format" in sample:
            self.formats.append(self.format_numbers.setdefault(sample["format"], len(self.format_numbers)))
        given = sample.get("given")
        self.answers.append(_NO_ANSWER if given is None else hash(str(given)))


class _VariantScores:
    """Computes one variant's rows, with intervals over the choice of problems. `counts` has each problem's samples."""

    def __init__(self, variant: str, samples: _SampleColumns) -> None:
        self._variant, self._samples, self._answers = variant, samples, np.asarray(samples.answers)
        self._problems = np.unique(samples.problems, return_inverse=True)[1]
        self.counts = np.bincount(self._problems)

    def totals(self, name: str) -> Any:
        """Return the sum of a column over each problem's samples."""
        name = "correct" if name == "passes" and not self._has(name) else name
        return np.bincount(self._problems, self._column(name))

    def rows(self) -> list[Row]:
        """Return a row for each metric that the samples' columns allow."""
        correct = self._column("correct")
        rows = [self._row("accuracy", correct)]
        if self._has("correct_norm"):
            return [*rows, self._row("accuracy_norm", self._column("correct_norm"))]
        if self._has("exact"):
            rows.append(self._row("exact_match", self._column("exact")))
        for unit, name in (("length", "reasoning_length"), ("characters", "reasoning_characters")):
            if (reasoning := self._column(name)).any():
                parts = {"reasoning": reasoning, "answer": self._column(unit) - reasoning}
                rows += [self._row(f"{unit}_{part}", values) for part, values in parts.items()]
        if self._has("trace_correct"):
            rows.append(self._row("trace_accuracy", self._column("trace_correct")))
        if self._has("length"):
            parts = {"length": np.ones(len(correct)), "length_right": correct, "length_wrong": 1 - correct}
            rows += [self._row(name, self._column("length"), among) for name, among in parts.items() if among.any()]
        if self._has("finished"):
            cut = 1 - self._column("finished")
            rows += [self._row("truncated", cut), self._row("accuracy_at_most", np.maximum(correct, cut))]
        if not (unanswered := self._answers == _NO_ANSWER).all() or self._column("gave_up").any():
            rows += [self._row("unanswered", unanswered), self._row("gave_up", self._column("gave_up"))]
        return rows + self._format_rows(correct) + self._many_sample_rows()

    def _format_rows(self, correct: Any) -> list[Row]:
        """Return the share of the answers in each format, and the accuracy among those."""
        formats, numbers, rows = np.asarray(self._samples.formats), self._samples.format_numbers, []
        for format in dict.fromkeys([*FORMATS, *sorted(numbers.keys() - {"truncated"})]) if numbers else ():
            has_format, variant = formats == numbers.get(format, -1), keys.format_variant(self._variant, format)
            rows.append(self._row("share", has_format) | {"variant": variant})
            if format in numbers:
                rows.append(self._row("accuracy", correct, has_format) | {"variant": variant})
        return rows

    def _many_sample_rows(self) -> list[Row]:
        """Return the rows of the majority vote and of pass@k, if the problems have several samples."""
        passes = pass_estimates(self.counts, self.totals("passes"))
        if (max_k := max(passes)) == 1:
            return []
        voters = int(self.counts.min()) if self.counts.min() > 1 else max_k
        credits = self._majorities(voters)
        estimates = {keys.majority_at(voters): share_estimate(credits, np.ones(len(credits)))}
        estimates |= {keys.pass_at(k): estimate for k, estimate in passes.items()}
        return [{"metric": metric, **estimate, "variant": self._variant} for metric, estimate in estimates.items()]

    def _majorities(self, k: int) -> list[float]:
        """Return each problem's credit for a majority vote among its first k samples, if it has that many.

        A sample with no answer does not vote, and answers that tie share the credit.
        """
        order, is_right, credits = np.argsort(self._problems, kind="stable"), self._column("correct") != 0, []
        for start in (np.cumsum(self.counts) - self.counts)[self.counts >= k]:
            voters = order[start : start + k]
            voters = voters[self._answers[voters] != _NO_ANSWER]
            votes = Counter(zip(self._answers[voters].tolist(), is_right[voters].tolist(), strict=True))
            top = max(votes.values(), default=0)
            leading = [right for (_, right), count in votes.items() if count == top]
            credits.append(float(np.mean(leading)) if leading else 0.0)
        return credits

    def _row(self, metric: str, values: Any, among: Any = None) -> Row:
        """Return the row for the mean of a value over all samples, or over those whose weight in `among` is 1."""
        estimate = mean_estimate if metric.startswith(("length", "characters")) else share_estimate
        among = np.ones(len(values)) if among is None else among
        totals, counts = np.bincount(self._problems, values * among), np.bincount(self._problems, among)
        return {"metric": metric, **estimate(totals, counts), "variant": self._variant}

    def _has(self, name: str) -> bool:
        return name in self._samples.columns

    def _column(self, name: str) -> Any:
        return np.asarray(self._samples.columns[name], float) if self._has(name) else np.zeros(len(self._problems))
