"""Reading a row of completions that another tool sampled: its problem, its completions, and how they ended."""

import re
from collections.abc import Mapping
from typing import Any

from phasetrace.data.chat_messages import parsed_cell
from phasetrace.data.records import Record
from phasetrace.errors import InputError
from phasetrace.grading.truncation import BY_CONTEXT, BY_LIMIT
from phasetrace.tasks.builtin.questions import Mathematics, MultipleChoice, Questions
from phasetrace.tasks.problem import Problem
from phasetrace.tasks.rows import cells, questions
from phasetrace.tasks.rows.choices import ChoiceNumbering, choices_of, has_choices

COMPLETION_COLUMNS = (
    "completion",
    "completions",
    "output",
    "outputs",
    "response",
    "responses",
    "generation",
    "prediction",
    "generated_text",
    "model_output",
    "model_response",
)


def problem_of(record: Record, grader: type[Questions], numbering: ChoiceNumbering) -> Problem:
    """Return what this grader needs of a row's problem: its answer, and its question or its choices."""
    row = cells.row_of(record)
    question = next((row[name] for name in cells.QUESTION_COLUMNS if isinstance(row.get(name), str)), None)
    if grader is not MultipleChoice:
        read = questions.math_reference if grader is Mathematics else questions.aliases_of
        return Problem("", read(record), question=question)
    if has_choices(row):
        labels, choices = choices_of(record)
        return Problem("", choices[numbering.right_choice(record, labels, choices)], choices=choices)
    letter = cells.find_text(record, cells.ANSWER_COLUMNS).strip(" ().").upper()
    if not re.fullmatch("[A-Z]", letter):
        raise InputError(f"{record.where}: the answer {letter!r:.40} is no letter, and there is no column of choices.")
    return Problem("", letter)


def completions_of(record: Record) -> list[str]:
    """Return the texts of a row's completions, which may be one text, a list of them, or messages."""
    name, given = cells.find_cell(record, COMPLETION_COLUMNS)
    given = parsed_cell(given) if name.endswith("s") and str(given).startswith("[") else given
    if isinstance(given, list) and given and isinstance(given[-1], Mapping):
        # A conversation has other roles than the assistant's. Without them, each item is a sample.
        are_samples = all(isinstance(item, Mapping) and item.get("role", "assistant") == "assistant" for item in given)
        given = [_with_reasoning(message) for message in (given if are_samples else given[-1:])]
    texts = given if isinstance(given, list) else [given]
    return [text if isinstance(text, str) else cells.cell_text(record, name, text) for text in texts]


def _with_reasoning(message: Mapping[str, Any]) -> Any:
    """Return a message's text, after its reasoning in `<think>` tags.

    An API gives the reasoning in a field of its own, and no content if it was cut off there.
    """
    words = message.get("content", message.get("text"))
    if not (reasoning := message.get("reasoning_content") or message.get("reasoning") or message.get("thinking")):
        return words
    return f"<think>{reasoning}" + (f"</think>{words}" if words else "")


def finish_reasons(row: Mapping[str, Any]) -> Any:
    """Return why a row's completions ended: one reason, a list with one for each, or None if the row does not say."""
    for name in ("finish_reason", "finish_reasons", "stop_reason"):
        if (given := row.get(name)) not in (None, ""):
            return _one_or_many(given)
    # The files that we write say it in these two columns.
    if (finished := row.get("finished")) in (None, ""):
        return None
    cause = row["cut_by"] if row.get("cut_by") in (BY_LIMIT, BY_CONTEXT) else "length"

    def reason(flag: Any) -> Any:
        return cause if str(flag).strip().lower() in ("false", "no", "0", "0.0") else "stop"

    return list(map(reason, flags)) if isinstance(flags := _one_or_many(finished), list) else reason(flags)


def _one_or_many(cell: Any) -> Any:
    """Return a cell as it is, or as a list if it is one that a CSV holds as text."""
    return parsed_cell(cell) if str(cell).startswith("[") else cell
