"""Grade the rollouts that another tool sampled, with the grader that suits their reference answers."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from phasetrace.data.chat_messages import parsed_cell
from phasetrace.data.formats.text_files import replace_surrogates
from phasetrace.data.records import Record
from phasetrace.data.rollouts.columns import COMPLETION
from phasetrace.errors import InputError
from phasetrace.grading.reasoning import OPENING_TAG, opening_tag_at_end, reasoning_end
from phasetrace.ingest.rollouts.source import RolloutSource
from phasetrace.runs.records import Sample
from phasetrace.runs.storage.rollouts import RIGHT, RIGHT_IF_LENIENT, WRONG
from phasetrace.tasks.builtin.questions import Mathematics, MultipleChoice, Questions, ShortAnswer
from phasetrace.tasks.load_task import grader_class
from phasetrace.tasks.problem import Problem
from phasetrace.tasks.rows import cells, questions
from phasetrace.tasks.rows.answer_tables import normalize_answers
from phasetrace.tasks.rows.choices import ChoiceNumbering, choices_of, has_choices

REFERENCE_COLUMNS = (*cells.ANSWER_COLUMNS, "solution", "reward_model")

_ROWS_FOR_NUMBERING, _ROWS_FOR_GRADER = 10_000, 200
_WORDS = re.compile(r"[^\W\d_]{3}[^\d\\^=]*")


class RolloutGrader:
    """Grades a source's rollouts one by one.

    Attributes:
        kind: The grader's name, such as `math-answer`.
    """

    def __init__(self, source: RolloutSource, task: str | None, columns: Any) -> None:
        self._source, self._columns, self._openings = source, columns, Counter[str]()
        self._grader = grader_class(task) if task else _suitable_grader(list(self._first_records(_ROWS_FOR_GRADER)))
        self.kind, self._numbering = self._grader.kind, ChoiceNumbering()
        if self._grader is MultipleChoice:
            records = filter(has_reference, self._first_records(_ROWS_FOR_NUMBERING))
            self._numbering = ChoiceNumbering.of(map(self._flattened, records))

    def problem_of(self, record: Record) -> Problem:
        """Return what the grader needs of a row: its answer, its question or choices, and the end of its prompt."""
        record = self._flattened(record)
        row = cells.row_of(record)
        question = next((row[name] for name in cells.QUESTION_COLUMNS if isinstance(row.get(name), str)), None)
        prompt = next((row[name] for name in ("prompt", "input") if isinstance(row.get(name), str)), "")
        if self._grader is not MultipleChoice:
            read = questions.math_reference if self._grader is Mathematics else questions.aliases_of
            return Problem(prompt, read(record), question=question)
        if has_choices(row):
            labels, choices = choices_of(record)
            answer = choices[self._numbering.right_choice(record, labels, choices)]
            return Problem(prompt, answer, choices=choices, question=question)
        letter = cells.find_text(record, cells.ANSWER_COLUMNS).strip(" ().").upper()
        if not re.fullmatch("[A-Z]", letter):
            raise InputError(
                f"{record.where}: the answer {letter!r:.40} is no letter, and there is no column of choices."
            )
        return Problem(prompt, letter, question=question)

    def grade(self, problem: Problem, completion: str, cut_by: str | None) -> tuple[Sample, int]:
        """Return a completion's sample, and its verdict as `Rollouts.graded` holds it."""
        completion = replace_surrogates(completion)
        if not OPENING_TAG.match(completion.lstrip()):
            completion = opening_tag_at_end(str(problem.prompt)) + completion
        verdict, end = self._grader.verdict(completion, problem, cut_by is None), reasoning_end(completion)
        self._openings["in completion" if OPENING_TAG.search(completion) else "in prompt" if end else "none"] += 1
        graded = RIGHT if verdict.correct else WRONG
        if (
            end is None
            and cut_by is None
            and self._grader.verdict(OPENING_TAG.sub("", completion), problem, True).correct
        ):
            graded = RIGHT_IF_LENIENT
        sample = {"answer": problem.answer, "completion": completion, "finished": cut_by is None, "cut_by": cut_by}
        sample |= {"correct": verdict.correct, "given": verdict.answer, "gave_up": verdict.gave_up}
        sample |= {} if verdict.exact is None else {"exact": verdict.exact}
        sample |= {"choices": problem.choices} if problem.choices else {}
        return sample | {
            "characters": len(completion),
            "reasoning_characters": len(completion) if end is None else end,
        }, graded

    @property
    def has_seen_reasoning(self) -> bool:
        """Whether any completion so far had tags of reasoning."""
        return bool(self._openings.keys() - {"none"})

    @property
    def never_closed(self) -> int:
        """How many completions had no tags, if the prompts seem to open the reasoning, and otherwise 0.

        Where reasoning is closed but never opened, the chat template opened it, and did so for every completion.
        """
        closing, untagged = self._openings["in prompt"], self._openings["none"]
        return untagged if closing > max(self._openings["in completion"], untagged / 4) else 0

    def _first_records(self, count: int) -> Iterable[Record]:
        return islice((batch.record(row) for batch in self._source.batches() for row in range(len(batch.rows))), count)

    def _flattened(self, record: Record) -> Record:
        row = record.value
        # In a file that `grade` wrote, `answer` is what the user's own columns were read as.
        if {"variant", "place", "answer"} <= row.keys():
            row = {name: cell for name, cell in row.items() if name not in cells.ANSWER_COLUMNS[1:]}
        # Without its file, since a CSV's numbers have been mended already.
        return next(normalize_answers([Record(record.source, record.place, row)], self._source.wanted, self._columns))


def has_reference(record: Record) -> bool:
    """Return whether a row has a reference answer that is neither null nor empty."""
    answer = next((record.value[name] for name in REFERENCE_COLUMNS if name in record.value), None)
    return answer is not None and answer == answer and answer != [] and bool(str(answer).strip())


def unless_still_reasoning(sample: Sample) -> Sample:
    """Return a sample whose prompt opened the reasoning: as it is if it closed that, and otherwise with no answer."""
    if sample["reasoning_characters"]:
        return sample
    exact = {"exact": False} if "exact" in sample else {}
    return sample | exact | {"correct": False, "given": None, "reasoning_characters": sample["characters"]}


def _suitable_grader(records: Sequence[Record]) -> type[Questions]:
    rows = [record.value for record in records if has_reference(record)]
    if rows and all(has_choices(row) and any(row.get(name) for name in ("choices", "options")) for row in rows):
        return MultipleChoice
    answers = [parsed_cell(row.get(questions.answer_column(row))) for row in rows]
    texts = [str(answer[0] if isinstance(answer, list) and answer else answer).strip() for answer in answers if answer]
    is_words = sum(bool(_WORDS.fullmatch(text)) for text in texts) > 0.6 * len(rows)
    is_boxed = any("\\boxed" in str(row.get(name)) for row in rows for name in COMPLETION)
    return ShortAnswer if is_words and not is_boxed else Mathematics
