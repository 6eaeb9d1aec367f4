"""One row of a benchmark, in any of the usual shapes, as a `Question`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from phasetrace.data.messages import Messages, messages_in, parsed_cell, spoken
from phasetrace.data.records import Record
from phasetrace.data.row_shapes import context_in, system_in
from phasetrace.errors import InputError
from phasetrace.grading.equivalence import reference_answer
from phasetrace.grading.final_answer import MARKER, has_box, solutions_answer
from phasetrace.tasks.rows.cells import ANSWERS, QUESTIONS, WHOLE_FLOAT, cell_of, row_of, scalar
from phasetrace.tasks.rows.choices import LISTS, Numbering, choices_of

_ASKING = (*QUESTIONS, "instruction", "query", "input", "messages")
COLUMNS = (*QUESTIONS, *ANSWERS, *LISTS, "context", "solution", "system")


@dataclass(frozen=True)
class Question:
    """`answer` is a text, a list of aliases, or the index of a choice. It is None where a solution gives none.

    `messages` are those of a row that is already a conversation, of which `text` is then the words.
    """

    text: str
    answer: Any = None
    solution: str | None = None
    choices: list[str] | None = None
    context: str | None = None
    row: Mapping[str, Any] = field(default_factory=dict)
    system: str = ""
    messages: Messages | None = None


def math_question(record: Record, _: Numbering | None = None) -> Question:
    row = row_of(record)
    solution = str(row.get("solution") or "") or None
    answer = math_reference(record)
    if MARKER in answer or has_box(answer):
        final = solutions_answer(answer)
    else:
        final = None if _answer_column(row) == "solution" else reference_answer(answer)
    return replace(_asked(record), answer=final, solution=solution or (answer if final != answer.strip() else None))


def math_reference(record: Record) -> str:
    """The answer, or else the worked solution that holds it."""
    name, given = cell_of(record, (_answer_column(row_of(record)),))
    return scalar(record, name, given[0] if isinstance(given, list) and len(given) == 1 else given)


def _answer_column(row: Mapping[str, Any]) -> str:
    solution = str(row.get("solution") or "")
    name = next((name for name in ANSWERS if name in row), "solution" if "solution" in row else ANSWERS[0])
    return "solution" if name == "label" and (MARKER in solution or has_box(solution)) else name


def short_question(record: Record, _: Numbering | None = None) -> Question:
    return replace(_asked(record), answer=aliases_of(record))


def aliases_of(record: Record) -> list[str]:
    name, given = cell_of(record, ANSWERS)
    given = parsed_cell(given) if str(given).lstrip().startswith(("[", "{")) else given
    if isinstance(given, Mapping):
        # TriviaQA's, SQuAD's, or verl's.
        parts = [given.get(key) or [] for key in ("value", "aliases", "normalized_aliases", "text", "target")]
        given = [alias for part in parts for alias in (part if isinstance(part, list) else [part]) if alias != ""]
    aliases = given if isinstance(given, list) else [given]
    texts = [scalar(record, name, alias) for alias in aliases or [None]]
    # pandas writes the year 1969 as 1969.0 if its column has a gap or a fraction.
    whole = [text.partition(".")[0] for text in texts[:1] if WHOLE_FLOAT.fullmatch(text.strip())]
    return list(dict.fromkeys([*whole, *texts]))


def choice_question(record: Record, numbering: Numbering | None = None) -> Question:
    row = row_of(record)
    if "distractor1" in row:
        names = ("distractor1", "distractor2", "distractor3", "correct_answer")
        choices = [scalar(record, name, row.get(name)) for name in names]
        return replace(_asked(record), answer=3, choices=choices, context=str(row.get("support") or ""))
    labels, choices = choices_of(record)
    right = (numbering or Numbering()).right_choice(record, labels, choices)
    return replace(_asked(record), answer=right, choices=choices)


def _asked(record: Record) -> Question:
    row, (name, given) = row_of(record), cell_of(record, _ASKING)
    if messages := messages_in(given, record.where, name):
        # What follows the last request is an answer to it.
        last = max((at for at, one in enumerate(messages) if one["role"] != "assistant"), default=0)
        system = "" if messages[0]["role"] == "system" else system_in(row)
        messages = [{"role": "system", "content": system}] * bool(system) + messages[: last + 1]
        return Question(spoken(messages).strip(), row=dict(row), messages=messages)
    text = scalar(record, name, given)
    own = _passages(record, row.get("context"))
    before, after = context_in(row, name, text)
    # lm-eval and the papers put the context before the question, even where the question repeats it.
    context = before if own.strip() in before else own
    return Question(
        f"{text}\n\n{after}" if after else text, context=context or None, row=dict(row), system=system_in(row)
    )


def _passages(record: Record, cell: Any) -> str:
    """A context may be several passages, as HotpotQA's and PubMedQA's are."""
    if isinstance(cell, Mapping):
        # Its other fields may give the answer away.
        if not (name := next((one for one in ("contexts", "sentences", "text") if one in cell), None)):
            raise InputError(
                f"{record.where}: context is an object. Name its text, as in --column context=context.text."
            )
        return _passages(record, cell[name])
    if isinstance(cell, list):
        return "\n".join(_passages(record, one).strip() for one in cell)
    return "" if cell is None else str(cell)
