"""Reading a multiple-choice row: its choices, and which of them its answer names."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from string import ascii_lowercase
from typing import Any

from phasetrace.data.chat_messages import parsed_cell
from phasetrace.data.records import Record
from phasetrace.errors import InputError, warn
from phasetrace.tasks.rows.cells import ANSWER_COLUMNS, WHOLE_FLOAT, cell_text, find_cell, find_text, row_of

CHOICES_COLUMNS = ("choices", "options", "endings")
# The name of a column that holds one choice, such as `option_a` or `choice1`.
_CHOICE_COLUMN = re.compile(r"(?:(?:option|choice|answer|op)_?)([a-j]|\d)")
# Among this many rows, it is suspicious if the right choice is never the first or the last.
_ENOUGH_ROWS = 12


def has_choices(row: Mapping[str, Any]) -> bool:
    """Whether a row has choices, as a list or in a column each."""
    return any(name in row for name in (*CHOICES_COLUMNS, "distractor1")) or len(_choice_columns(row)) > 1


@dataclass(frozen=True)
class ChoiceNumbering:
    """How the answers of a data set refer to their choices, which no single row can show.

    Attributes:
        first: The number of the first choice, 0 or 1.
        by_label: Whether every answer is a choice's label, so that one which is also a choice's text is still a label.
    """

    first: int = 0
    by_label: bool = False

    @classmethod
    def of(cls, records: Iterable[Record]) -> "ChoiceNumbering":
        """Infer the numbering from a data set's rows."""
        numbers, place, are_labels, are_texts, source = list[int](), None, True, True, ""
        for record in records:
            # A row that is faulty is named when it is read, if it is.
            with suppress(InputError):
                labels, choices = choices_of(record)
                (text, label), source = _answer(record), record.source
                are_labels &= label in labels
                are_texts &= text in map(str.strip, choices)
                if label not in labels and label.isdecimal() and len(label) < 4:
                    numbers.append(int(label))
                    # Only an answer that counts from 1 can equal the number of choices.
                    place = record.place if int(label) == len(choices) else place
        if are_texts or not numbers:
            return cls(0, are_labels and not are_texts)
        if place and 0 in numbers:
            raise InputError(f"{source}, {place}: its answer counts from 1, and others count from 0. Give letters.")
        if not place and 0 not in numbers and len(numbers) >= _ENOUGH_ROWS:
            warn(f"No answer in {source} is the first choice or the last. They are read as counted from 0.")
        return cls(int(bool(place)))

    def right_choice(self, record: Record, labels: list[str], choices: list[str]) -> int:
        """Return the index of the choice that a row's answer names by label, number or text. Ambiguity is an error."""
        (name, given), (text, label) = find_cell(record, ANSWER_COLUMNS), _answer(record)
        if label in labels and (self.by_label or name == "answerkey" or labels[0].isdecimal()):
            return labels.index(label)
        by_position = {labels.index(label)} if label in labels else set()
        if not by_position and label.isdecimal() and len(label) < 4 and 0 <= int(label) - self.first < len(choices):
            by_position = {int(label) - self.first}
        stripped = [choice.strip() for choice in choices]
        # An integer beside choices that are strings is an index, as in MMLU. Beside bare numbers it could be either.
        row = row_of(record)
        listed = next((parsed_cell(row[column]) for column in CHOICES_COLUMNS if column in row), None)
        are_strings = isinstance(listed, list) and all(isinstance(choice, str) for choice in listed)
        is_index = isinstance(given, int) and are_strings
        by_text = {stripped.index(text)} if not is_index and text in stripped else set()
        if len(by_position | by_text) != 1:
            fault = "is both one choice's text and another's label" if by_position else "is none of the choices"
            raise InputError(f"{record.where}: the answer {text!r:.40} {fault}. Give a letter, or an index from 0.")
        return (by_position | by_text).pop()


def choices_of(record: Record) -> tuple[list[str], list[str]]:
    """Return the labels of a row's choices, in lower case, and their texts."""
    row = row_of(record)
    if len(columns := _choice_columns(row)) > 1 and not any(name in row for name in CHOICES_COLUMNS):
        filled = {label: name for label, name in columns.items() if row[name] not in (None, "")}
        return list(filled), [cell_text(record, name, row[name]) for name in filled.values()]
    name, given = find_cell(record, CHOICES_COLUMNS)
    given, labels = parsed_cell(given), list(ascii_lowercase)
    if isinstance(given, list) and given and all(isinstance(item, Mapping) and "text" in item for item in given):
        # ARC's own files have a label beside each text.
        labels, given = [item.get("label", index) for index, item in enumerate(given)], [item["text"] for item in given]
    elif isinstance(given, Mapping) and "text" in given:
        # ARC's two lists on the hub.
        labels, given = given.get("label", labels), given["text"]
    elif isinstance(given, Mapping):
        labels, given = list(given), list(given.values())
    if not isinstance(given, list) or len(given) < 2:
        raise InputError(f"{record.where}: {name} should be a list of at least two choices.")
    return [str(label).lower() for label in labels[: len(given)]], [cell_text(record, name, item) for item in given]


def _choice_columns(row: Mapping[str, Any]) -> dict[str, str]:
    """Return the columns that hold one choice each, by label. Numbers in their names give only their order."""
    if "a" in row and "b" in row:
        return {letter: letter for letter in ascii_lowercase[:10] if letter in row}
    columns = sorted((match[1], name) for name in row if (match := _CHOICE_COLUMN.fullmatch(name)))
    return {ascii_lowercase[index]: name for index, (_, name) in enumerate(columns)}


def _answer(record: Record) -> tuple[str, str]:
    """Return a row's answer as it is written, and as a label: `(B)` becomes `b`, and `1.0` becomes `1`."""
    text = find_text(record, ANSWER_COLUMNS).strip()
    return text, text.partition(".")[0] if WHOLE_FLOAT.fullmatch(text) else text.strip("().").lower()
