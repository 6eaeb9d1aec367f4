"""Reading one row of a benchmark, in any of the usual shapes, as a `Question`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from phasetrace.data.chat_messages import Messages, messages_in, parsed_cell, plain_text
from phasetrace.data.records import Record
from phasetrace.data.training_rows import context_in, system_in
from phasetrace.errors import InputError
from phasetrace.grading.equivalence import reference_answer
from phasetrace.grading.final_answer import ANSWER_MARKER, answer_of_solution, has_box
from phasetrace.tasks.rows.cells import ANSWER_COLUMNS, QUESTION_COLUMNS, WHOLE_FLOAT, cell_text, find_cell, row_of
from phasetrace.tasks.rows.choices import CHOICES_COLUMNS, ChoiceNumbering, choices_of

_PROMPT_COLUMNS = (*QUESTION_COLUMNS, "instruction", "query", "input", "messages")
# The columns that a reader of questions asks a data set for.
COLUMNS = (*QUESTION_COLUMNS, *ANSWER_COLUMNS, *CHOICES_COLUMNS, "context", "solution", "system")


@dataclass(frozen=True)
class Question:
    """One row of a benchmark, before it is put into a prompt.

    Attributes:
        text: The question's words.
        answer: A text, a list of aliases, or the index of a choice. It is None where a solution gives no answer.
        solution: The worked solution, if there is one.
        choices: The texts of the choices, if it has any.
        context: A passage that goes before the question.
        row: All of the row's cells.
        system: The system message, or "".
        messages: The messages of a row that is a conversation already.
    """

    text: str
    answer: Any = None
    solution: str | None = None
    choices: list[str] | None = None
    context: str | None = None
    row: Mapping[str, Any] = field(default_factory=dict)
    system: str = ""
    messages: Messages | None = None


def math_question(record: Record, _: ChoiceNumbering | None = None) -> Question:
    """Read a mathematical question, with its bare answer and any worked solution."""
    row = row_of(record)
    solution = str(row.get("solution") or "") or None
    answer = math_reference(record)
    if ANSWER_MARKER in answer or has_box(answer):
        final = answer_of_solution(answer)
    else:
        final = None if answer_column(row) == "solution" else reference_answer(answer)
    solution = solution or (answer if final != answer.strip() else None)
    return replace(_read_question(record), answer=final, solution=solution)


def math_reference(record: Record) -> str:
    """Return a row's answer, or else the worked solution that holds it."""
    name, given = find_cell(record, (answer_column(row_of(record)),))
    return cell_text(record, name, given[0] if isinstance(given, list) and len(given) == 1 else given)


def answer_column(row: Mapping[str, Any]) -> str:
    """Return the name of the column with a row's answer. A worked `solution` is preferred to a `label`."""
    solution = str(row.get("solution") or "")
    name = next((name for name in (*ANSWER_COLUMNS, "solution") if name in row), ANSWER_COLUMNS[0])
    return "solution" if name == "label" and (ANSWER_MARKER in solution or has_box(solution)) else name


def short_question(record: Record, _: ChoiceNumbering | None = None) -> Question:
    """Read a question whose answer is a list of aliases."""
    return replace(_read_question(record), answer=aliases_of(record))


def aliases_of(record: Record) -> list[str]:
    """Return the distinct ways in which a row allows its answer to be written."""
    name, given = find_cell(record, ANSWER_COLUMNS)
    given = parsed_cell(given) if str(given).lstrip().startswith(("[", "{")) else given
    if isinstance(given, Mapping):
        # TriviaQA's, SQuAD's, or verl's.
        parts = [given.get(key) or [] for key in ("value", "aliases", "normalized_aliases", "text", "target")]
        given = [alias for part in parts for alias in (part if isinstance(part, list) else [part]) if alias != ""]
    aliases = given if isinstance(given, list) else [given]
    texts = [cell_text(record, name, alias) for alias in aliases or [None]]
    # pandas writes the year 1969 as 1969.0 if its column has a gap or a fraction.
    whole = [text.partition(".")[0] for text in texts[:1] if WHOLE_FLOAT.fullmatch(text.strip())]
    return list(dict.fromkeys([*whole, *texts]))


def choice_question(record: Record, numbering: ChoiceNumbering | None = None) -> Question:
    """Read a multiple-choice question, in SciQ's columns or any of the usual ones."""
    row = row_of(record)
    if "distractor1" in row:
        names = ("distractor1", "distractor2", "distractor3", "correct_answer")
        choices = [cell_text(record, name, row.get(name)) for name in names]
        return replace(_read_question(record), answer=3, choices=choices, context=str(row.get("support") or ""))
    labels, choices = choices_of(record)
    right = (numbering or ChoiceNumbering()).right_choice(record, labels, choices)
    return replace(_read_question(record), answer=right, choices=choices)


def _read_question(record: Record) -> Question:
    """Read all of a row's question but its answer and choices."""
    row, (name, given) = row_of(record), find_cell(record, _PROMPT_COLUMNS)
    if messages := messages_in(given, record.where, name):
        # What follows the last request is an answer to it.
        last = max((index for index, message in enumerate(messages) if message["role"] != "assistant"), default=0)
        system = "" if messages[0]["role"] == "system" else system_in(row)
        messages = ([{"role": "system", "content": system}] if system else []) + messages[: last + 1]
        return Question(plain_text(messages).strip(), row=dict(row), messages=messages)
    text = cell_text(record, name, given)
    passages = _passages(record, row.get("context"))
    before, after = context_in(row, name, text)
    # lm-eval and the papers put the context before the question, even where the question repeats it.
    context = before if passages.strip() in before else passages
    text = f"{text}\n\n{after}" if after else text
    return Question(text, context=context or None, row=dict(row), system=system_in(row))


def _passages(record: Record, cell: Any) -> str:
    """Return a context as one text. It may be several passages, as HotpotQA's and PubMedQA's are."""
    if isinstance(cell, Mapping):
        # Its other fields may give the answer away.
        if not (name := next((key for key in ("contexts", "sentences", "text") if key in cell), None)):
            raise InputError(
                f"{record.where}: context is an object. Name its text, as in --column context=context.text."
            )
        return _passages(record, cell[name])
    if isinstance(cell, list):
        return "\n".join(_passages(record, passage).strip() for passage in cell)
    return "" if cell is None else str(cell)
