"""Grading completions that were made elsewhere, with no model."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from phasetrace.analysis.truncation_warnings import truncation_sentence
from phasetrace.console import StatusLine, plural, time_left
from phasetrace.data.formats.text_files import ReadingMeter
from phasetrace.data.records import Record
from phasetrace.data.sources import name_of, names_to_find, of_one_split, source_files, source_records, with_columns
from phasetrace.errors import InputError, warn
from phasetrace.grading.reasoning import OPENING_TAG, opening_tag_at_end, reasoning_end
from phasetrace.grading.truncation import BY_CONTEXT, BY_LIMIT, UNKNOWN, Truncation
from phasetrace.ingest.regrade import regrade_run
from phasetrace.runs.records import COLUMNS, Row, Sample
from phasetrace.runs.run import Run
from phasetrace.runs.storage.manifest import is_run
from phasetrace.runs.storage.samples import SampleFile
from phasetrace.tasks.builtin.questions import Mathematics, MultipleChoice
from phasetrace.tasks.load_task import grader_class
from phasetrace.tasks.rows import cells
from phasetrace.tasks.rows.answer_tables import normalize_answers
from phasetrace.tasks.rows.choices import CHOICES_COLUMNS, ChoiceNumbering
from phasetrace.tasks.rows.completions import COMPLETION_COLUMNS, completions_of, finish_reasons, problem_of
from phasetrace.tasks.scores import score_samples
from phasetrace.tasks.task import Task

_ROWS_FOR_NUMBERING = 10_000
_PROBLEM_COLUMNS = ("problem_id", *cells.QUESTION_COLUMNS, "id")
# What samplers call an answer that did not end. `length` and its like are given for either limit.
_CUT_REASONS = {
    "length": UNKNOWN,
    "max_tokens": UNKNOWN,
    "max_output_tokens": UNKNOWN,
    "max_new_tokens": BY_LIMIT,
    "context": BY_CONTEXT,
    "model_length": BY_CONTEXT,
    "model_context_window_exceeded": BY_CONTEXT,
}


def grade(source: Any, task: str | Task | None = None, *, columns: Mapping[str, str] | None = None) -> list[Row]:
    """Grade completions that were generated elsewhere, or grade a run's stored samples again. No model is needed.

    Args:
        source: A file or a list of rows, each with a completion and its answer; or a run.
        task: The grader: `math-answer`, `short-answer` or `multiple-choice`, or for a run also a `Task`. By default it
            is `math-answer` for a file, and for a run the one that each task had.
        columns: The names of the file's columns, where they are not the usual ones: `{"completion": "text"}`.

    Returns:
        The scores, as rows with the same columns as a run's.
    """
    if isinstance(source, str | os.PathLike) and is_run(Path(source).expanduser()):
        return regrade_run(Run.open(source), task)
    return rows_of_file(Completions(source, task, columns).graded(), source)


class Completions:
    """A source of completions with their answers. Rows with the same problem are samples of it."""

    def __init__(self, source: Any, task: str | Task | None, columns: Mapping[str, str] | None) -> None:
        if isinstance(task, Task):
            raise InputError("A file is graded by name: math-answer, short-answer or multiple-choice.")
        self._source, self._grader, self._columns = source, grader_class(task or Mathematics.kind), columns
        self._wanted = names_to_find(
            [*COMPLETION_COLUMNS, *cells.ANSWER_COLUMNS, *_PROBLEM_COLUMNS, *CHOICES_COLUMNS], columns
        )
        self.files = source_files(source, self._wanted, "testing")
        self._source = list(source) if isinstance(source, Iterator) and self._grader is MultipleChoice else source
        self._has_finish_reasons, self._openings = False, Counter[str]()

    def graded(self) -> Sequence[Sample]:
        """Grade every completion, showing the progress, and return the samples."""
        meter, status, started = ReadingMeter([file.path for file in self.files]), StatusLine(5), time.monotonic()
        samples, shown = SampleFile(), started
        with meter.running():
            for sample in self._verdicts():
                samples.append(sample)
                if time.monotonic() - shown > 0.2:
                    share, shown = meter.share(), time.monotonic()
                    rest = f", {share:.0%} of the input{time_left(started, share)}" if share and share < 1 else ""
                    status.show(f"Graded {len(samples):,} completions{rest}")
        status.show("")
        if not samples:
            raise InputError(f"{name_of(self._source)} has no completions.")
        # A share of 0 cut off would claim more than the file says.
        omitted = [] if self._has_finish_reasons else ["finished", "cut_by"]
        if self._openings.keys() == {"none"}:
            omitted += ["characters", "reasoning_characters"]
        # Where reasoning is closed but never opened, the chat template opened it, and did so for every completion.
        closing, unclosed = self._openings["in prompt"], self._openings["none"]
        is_opened = closing > max(self._openings["in completion"], unclosed / 4)
        if is_opened and unclosed:
            warn(
                f"The prompts of {name_of(self._source)} seem to open the reasoning, since many completions only close "
                f"it. {plural(unclosed, 'completion')} never did, and so gave no answer."
            )
        corrected = map(_unless_still_reasoning, samples) if is_opened else samples
        return SampleFile({name: sample[name] for name in sample if name not in omitted} for sample in corrected)

    def _verdicts(self) -> Iterator[Sample]:
        # By hashes, since the texts of all problems together may be large.
        problems: dict[int, tuple[int, int, str]] = {}
        numbering = (
            ChoiceNumbering.of(islice(self._records(), _ROWS_FOR_NUMBERING))
            if self._grader is MultipleChoice
            else ChoiceNumbering()
        )
        for record in self._records():
            row, problem = cells.row_of(record), problem_of(record, self._grader, numbering)
            answer, completions = problem.answer, completions_of(record)
            opening = opening_tag_at_end(prompt) if isinstance(prompt := row.get("prompt"), str) else ""
            key = next((str(row[name]) for name in _PROBLEM_COLUMNS if row.get(name) not in (None, "")), None)
            if key is None and completions == [""] and any(name in row for name in _PROBLEM_COLUMNS):
                raise InputError(f"{record.where}: an answer with no problem and no completion. Is it a row of totals?")
            answer_hash = hash(str(answer))
            index, known, place = problems.setdefault(
                hash(key or record.where), (len(problems), answer_hash, record.place)
            )
            if known != answer_hash:
                raise InputError(f"{record.where}: the same problem as at {place}, but with another answer.")
            reasons = finish_reasons(row)
            self._has_finish_reasons |= reasons is not None
            reasons = reasons if isinstance(reasons, list) else [reasons] * len(completions)
            if len(reasons) != len(completions):
                raise InputError(
                    f"{record.where}: {len(completions)} completions, but {len(reasons)} of finish_reason."
                )
            for completion, reason in zip(completions, reasons, strict=True):
                cut_by = _CUT_REASONS.get(str(reason).strip().lower())
                completion = completion if OPENING_TAG.match(completion.lstrip()) else opening + completion
                verdict, end = self._grader.verdict(completion, problem, cut_by is None), reasoning_end(completion)
                self._openings[
                    "in completion" if OPENING_TAG.search(completion) else "in prompt" if end else "none"
                ] += 1
                yield {
                    "variant": "given",
                    "problem": index,
                    "place": record.place,
                    "answer": answer,
                    "completion": completion,
                    "finished": cut_by is None,
                    "cut_by": cut_by,
                    "correct": verdict.correct,
                    "given": verdict.answer,
                    "gave_up": verdict.gave_up,
                    **({} if verdict.exact is None else {"exact": verdict.exact}),
                    **({"choices": problem.choices} if problem.choices else {}),
                    "characters": len(completion),
                    "reasoning_characters": len(completion) if end is None else end,
                }

    def _records(self) -> Iterator[Record]:
        where = (self._source, self.files, self._wanted)
        records = with_columns(of_one_split(source_records(*where), *where, "testing"), self._columns)
        return normalize_answers(records, self._wanted, self._columns, completions=COMPLETION_COLUMNS)


def rows_of_file(samples: Sequence[Sample], source: Any) -> list[Row]:
    """Return the scores of a source's graded samples as rows, and warn of answers that were cut off."""
    result = score_samples(samples)
    for note in result.notes:
        warn(note)
    for variant, counts in result.details["truncations"].items():
        warn(f"{name_of(source)}: {truncation_sentence(variant, Truncation(**counts), None, None)}")
    return [dict.fromkeys(COLUMNS) | {"checkpoint": name_of(source), "measure": "grade", **row} for row in result.rows]


def _unless_still_reasoning(sample: Sample) -> Sample:
    """Return a sample whose prompt opened the reasoning: as it is if it closed that, and otherwise with no answer."""
    if sample["reasoning_characters"]:
        return sample
    exact = {"exact": False} if "exact" in sample else {}
    return sample | exact | {"correct": False, "given": None, "reasoning_characters": sample["characters"]}
