"""Read a source of rollouts in one pass, into the arrays of each checkpoint that it holds."""

import time
from array import array
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phasetrace.console import StatusLine, join_and, plural, time_left
from phasetrace.data.chat_messages import parsed_cell
from phasetrace.data.formats.text_files import ReadingMeter
from phasetrace.data.records import Record
from phasetrace.data.rollouts.batches import RolloutBatch
from phasetrace.data.rollouts.sources import peeking
from phasetrace.errors import InputError, warn
from phasetrace.grading.truncation import cause_of
from phasetrace.ingest.rollouts.by_checkpoint import by_checkpoint
from phasetrace.ingest.rollouts.options import RolloutOptions
from phasetrace.ingest.rollouts.problem_index import ProblemIndex
from phasetrace.ingest.rollouts.source import RolloutSource
from phasetrace.ingest.rollouts.stored_scores import least_right_score
from phasetrace.ingest.rollouts.text_sample import TextSample
from phasetrace.ingest.rollouts.verdicts import REFERENCE_COLUMNS, RolloutGrader, has_reference, unless_still_reasoning
from phasetrace.runs.records import Sample
from phasetrace.runs.storage.rollouts import RIGHT, RIGHT_IF_LENIENT, UNKNOWN, Rollouts
from phasetrace.tasks.problem import Problem

# What is kept of every rollout, with its `array` type code.
_ARRAYS = {"problem": "i", "score": "f", "reward": "f", "graded": "b", "finished": "b", "length": "i"}
_TOTALS = "as a row of totals, or with no rollout"
# It is called with each graded sample, its problem's number, and a function that returns the user's own cells.
OnSample = Callable[[Sample, int, Callable[[], dict[str, Any]]], None]


def read_rollouts(source: Any, options: RolloutOptions, *, keeps_names: bool = False) -> list[Rollouts]:
    """Return the rollouts of each checkpoint in a source, by its own scores if it has any, and else by a grader."""
    return RolloutReader(source, options, keeps_names=keeps_names).read()


class RolloutReader:
    """Reads one source. If its own scores decide, the grader checks only a sample of the problems.

    Args:
        source: What `RolloutSource` takes.
        options: How to read and score it.
        prefers_grader: Whether the grader decides where both could, and the options do not say.
        keeps_names: Whether to keep each problem's id or question.
    """

    def __init__(
        self, source: Any, options: RolloutOptions, *, prefers_grader: bool = False, keeps_names: bool = False
    ) -> None:
        self.source, self._options = RolloutSource(source, options), options
        with peeking():
            start = list(islice(self.source.batches(), 3))
        if not start:
            raise InputError(f"{self.source.name} has no completions.")
        first = start[0]
        self._can_grade = "completion" in first.cells and bool(first.layout.among(REFERENCE_COLUMNS))
        self._score_field = "correct" if any("correct" in batch.cells for batch in start) else "reward"
        column = str(first.layout.fields.get(self._score_field, "score"))
        self._score_column, self._has_scores = (options.columns or {}).get(column, column), False
        try:
            self._has_scores = not all(np.isnan(batch.numbers(self._score_field)).all() for batch in start)
        except InputError as error:
            if not self._can_grade or options.score_by == "file":
                raise
            # Beside reference answers, a column that is not of numbers may be some other thing of that name.
            if not (prefers_grader or options.score_by):
                warn(f"{error} So the grader decides, and not that column.")
        self.uses_grader = self._choose_grader(first, prefers_grader)
        self._unit = "tokens" if "completion_tokens" in first.cells else "characters"
        self.problems, self._texts = ProblemIndex(keeps_names=keeps_names), TextSample()
        self._arrays: dict[str, array[Any]] = {name: array(code) for name, code in _ARRAYS.items()}
        self._left_out = defaultdict[str, list[str]](list)
        # By hashes, since the answers of all problems together may be large.
        self._references: dict[int, tuple[int, str]] = {}
        self._untagged = array("q")

    @cached_property
    def grader(self) -> RolloutGrader:
        """The grader that decides or checks."""
        with peeking():
            return RolloutGrader(self.source, self._options.task, self._options.columns)

    def read(self, on_sample: OnSample | None = None) -> list[Rollouts]:
        """Read the source, showing the progress. Where the grader decides, `on_sample` gets each verdict."""
        if self.uses_grader:
            _ = self.grader
        meter, status = ReadingMeter([file.path for file in self.source.files]), StatusLine(5)
        started = shown = time.monotonic()
        with meter.running():
            for batch in self.source.batches():
                self._add(batch, on_sample)
                if time.monotonic() - shown > 0.2:
                    share, shown = meter.share(), time.monotonic()
                    rest = f", {share:.0%} of the input{time_left(started, share)}" if share and share < 1 else ""
                    verb = "Graded" if self.uses_grader else "Read"
                    status.show(f"{verb} {len(self._arrays['problem']):,} completions{rest}")
        status.show("")
        self._left_out[_TOTALS] += self.source.skipped
        reasons = [
            f"{plural(len(places), 'rollout') if why != _TOTALS else plural(len(set(places)), 'row')} left out {why}: "
            f"{join_and(list(dict.fromkeys(places)), 3)}."
            for why, places in self._left_out.items()
            if places
        ]
        if not self._arrays["problem"]:
            raise InputError(" ".join([f"{self.source.name} has no completions to score.", *reasons]))
        for reason in reasons:
            warn(f"{self.source.name}: {reason}")
        return self._finish()

    def _choose_grader(self, first: RolloutBatch, prefers_grader: bool) -> bool:
        score_by = self._options.score_by or ("file" if self._options.right_from is not None else None)
        if score_by == "grader" and not self._can_grade:
            raise InputError(f"{self.source.name} lacks completions or reference answers, so no grader can score it.")
        if score_by == "file" and not self._has_scores:
            raise InputError(f"{self.source.name} has no reward or score. Name its column, as in --column reward=NAME.")
        if score_by or not (self._can_grade and self._has_scores):
            return score_by == "grader" or (not score_by and self._can_grade)
        if prefers_grader:
            # verl's references may be anything that its reward function understands.
            references = [first.record(0).value.get(name) for name in ("gts", "ground_truth")]
            return not any(
                "{" in str(cell)[:2] and isinstance(parsed_cell(cell), dict | list) for cell in references
            ) and (has_reference(first.record(0)) or "gts" not in first.layout.spelling)
        return False

    def _add(self, batch: RolloutBatch, on_sample: OnSample | None) -> None:
        names, count = batch.first_filled(batch.layout.problem_columns), len(batch.owners)
        completions = batch.cells.get("completion")
        reasons = batch.cells.get("finish_reason") or [None] * count
        values = {"problem": self.problems.number_rows(batch, names)[batch.owners], **self._numbers(batch)}
        states = {reason: UNKNOWN if reason in (None, "") else cause_of(reason) is None for reason in set(reasons)}
        values |= {
            "finished": np.fromiter(map(states.__getitem__, reasons), np.int8),
            "graded": np.full(count, UNKNOWN),
        }
        kept = np.ones(count, bool)

        def leave_out(chosen: NDArray[np.bool_], why: str) -> None:
            self._left_out[why] += [batch.record(row).place for row in batch.owners[chosen & kept]]
            kept[chosen] = False

        leave_out(batch.totals_rows(names)[batch.owners], _TOTALS)
        if "samples" in batch.layout.fields:
            # With no label, a row of totals still has as many samples as all the rows above it.
            sizes = np.bincount(batch.owners, minlength=len(batch.rows))
            above = len(self._arrays["problem"]) + np.cumsum(sizes) - sizes
            leave_out(
                ((sizes == above) & (values["problem"][np.cumsum(sizes) - 1] > 2))[batch.owners] if count else kept,
                _TOTALS,
            )
        is_null = np.array([text is None for text in completions]) if completions else np.ones(count, bool)
        if self._has_scores and not self.uses_grader:
            leave_out(np.isnan(values["score"]), f"with no {self._score_column}")
        else:
            leave_out(is_null, "with a null completion")
        if self.uses_grader:
            has_answer = np.array([has_reference(batch.record(row)) for row in range(len(batch.rows))])
            leave_out(~has_answer[batch.owners], "with no reference answer")
        if completions and (self._can_grade or self.uses_grader):
            keys = np.frombuffer(self.problems.keys, np.uint64)[values["problem"]]
            positions = len(self._arrays["problem"]) + np.cumsum(kept) - 1
            chosen = np.flatnonzero(kept if self.uses_grader else kept & (keys < self._texts.limit))
            row, record, problem = -1, Record("", "", None), Problem("")
            for index in chosen.tolist():
                if batch.owners[index] != row:
                    record = batch.record(row := batch.owners[index])
                    problem = self._checked_problem(record, values["problem"][index]) if self.uses_grader else problem
                text, cause, position = completions[index] or "", cause_of(reasons[index]), int(positions[index])
                held: Any = (record, text, cause)
                if self.uses_grader:
                    held, values["graded"][index] = self._grade(record, problem, text, cause, position)
                    if on_sample:
                        on_sample(held, int(values["problem"][index]), lambda: batch.users_cells(index))  # noqa: B023
                self._texts.add(int(keys[index]), len(text), (position, names[row], held))
        for name, stored in self._arrays.items():
            stored.frombytes(values[name][kept].astype(stored.typecode).tobytes())

    def _numbers(self, batch: RolloutBatch) -> dict[str, NDArray[Any]]:
        """Return each rollout's score, reward and length. Only a score that decides must be a number."""
        count = len(batch.owners)
        values = {name: np.full(count, np.nan) for name in ("score", "reward", "length")}
        for name, field in (("score", self._score_field), ("reward", "reward"), ("length", "completion_tokens")):
            decides = name == "score" and not self.uses_grader
            with suppress(*([] if decides else [InputError])):
                values[name] = batch.numbers(field) if field in batch.cells else values[name]
        if self._unit == "characters" and "completion" in batch.cells:
            values["length"] = np.array([len(text or "") for text in batch.cells["completion"]], float)
        return values | {"length": np.nan_to_num(values["length"], nan=UNKNOWN).clip(UNKNOWN, 2**30)}

    def references_of(self, origin: int) -> list[int]:
        """Return the hashes of a checkpoint's reference answers, if the grader decided."""
        return sorted(
            answer for number, (answer, _) in self._references.items() if self.problems.origin_of[number] == origin
        )

    def _checked_problem(self, record: Record, number: int) -> Problem:
        problem = self.grader.problem_of(record)
        answer, place = self._references.setdefault(number, (hash(str(problem.answer)), record.place))
        if answer != hash(str(problem.answer)):
            raise InputError(f"{record.where}: the same problem as at {place}, but with another answer.")
        return problem

    def _grade(
        self, record: Record, problem: Problem, text: str, cause: str | None, position: int
    ) -> tuple[Sample, int]:
        sample, graded = self.grader.grade(problem, text, cause)
        if graded == RIGHT and not sample["reasoning_characters"]:
            self._untagged.append(position)
        return {"place": record.place, **sample}, graded

    def _samples(self) -> dict[int, Sample]:
        """Return the samples whose texts were kept, by their position, and grade them if that is still to do."""
        samples = {}
        for position, name, held in sorted(self._texts.items(), key=lambda item: item[0]):
            # A reference that the grader cannot read does not matter to the stored scores.
            with suppress(InputError):
                if not self.uses_grader:
                    record, text, cause = held
                    problem = self.grader.problem_of(record)
                    held, self._arrays["graded"][position] = self._grade(record, problem, text, cause, position)
                    name = problem.question or name
                samples[position] = {"prompt": name or "", **held}
        if samples and (unclosed := self.grader.never_closed):
            for position in self._untagged:
                self._arrays["graded"][position] = RIGHT_IF_LENIENT
            if self.uses_grader:
                warn(
                    f"The prompts of {self.source.name} seem to open the reasoning, since many completions only close "
                    f"it. {plural(unclosed, 'completion')} never did, and so gave no answer."
                )
            return {position: unless_still_reasoning(sample) for position, sample in samples.items()}
        return samples

    def _finish(self) -> list[Rollouts]:
        samples, arrays = self._samples(), {name: np.asarray(values) for name, values in self._arrays.items()}
        stored, scored_by, least = self._stored_verdicts(arrays.pop("score"))
        kind = self.grader.kind if (arrays["graded"] != UNKNOWN).any() else None
        arrays["correct"] = (arrays["graded"] == RIGHT).astype(np.int8) if self.uses_grader else stored
        arrays["stored"] = stored
        shared = {
            "stored_score": scored_by,
            "grader": kind,
            "is_by_grader": self.uses_grader,
            "length_unit": self._unit,
            "least_right": least if self._score_field == "reward" and not self.uses_grader else None,
        }
        return list(by_checkpoint(arrays, self.problems, samples, shared))

    def _stored_verdicts(self, scores: NDArray[Any]) -> tuple[NDArray[np.int8], str | None, float | None]:
        """Return what the source's own scores say of each rollout, words for the rule, and its threshold."""
        verdicts, known = np.full(len(scores), UNKNOWN, np.int8), ~np.isnan(scores)
        if not known.any():
            return verdicts, None, None
        try:
            least = self._options.right_from
            least = least_right_score(scores[known], self.source.name, self._score_column) if least is None else least
        except InputError:
            if self.uses_grader:
                return verdicts, None, None
            raise
        verdicts[known] = scores[known] >= np.float32(least)
        rule = "" if np.isin(scores[known], (0, 1)).all() and 0 < least <= 1 else f" of {least:.4g} or more"
        return verdicts, f"the file's {self._score_column!r}{rule}", least
