"""A multiple-choice row's choices, and which of them its answer names."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from string import ascii_lowercase
from typing import Any

from phasetrace.data.messages import parsed_cell
from phasetrace.data.records import Record
from phasetrace.errors import InputError, warn
from phasetrace.tasks.rows.cells import ANSWERS, WHOLE_FLOAT, cell_of, row_of, scalar

LISTS = ("choices", "options", "endings")
_ONE_EACH = re.compile(r"(?:(?:option|choice|answer|op)_?)([a-j]|\d)")
# Among this many rows, a right choice that is never the first is no chance.
_ENOUGH_ROWS = 12


def has_choices(row: Mapping[str, Any]) -> bool:
    return any(name in row for name in (*LISTS, "distractor1")) or len(_columns(row)) > 1


@dataclass(frozen=True)
class Numbering:
    """What all of a source's answers show: the number of the first choice, and whether they are labels throughout."""

    first: int = 0
    by_label: bool = False

    @classmethod
    def of(cls, records: Iterable[Record]) -> "Numbering":
        numbers, last, are_labels, are_texts, source = list[int](), None, True, True, ""
        for record in records:
            # A row that is faulty is named when it is read, if it is.
            with suppress(InputError):
                labels, choices = choices_of(record)
                (text, label), source = _answer(record), record.source
                are_labels &= label in labels
                are_texts &= text in map(str.strip, choices)
                if label not in labels and label.isdecimal() and len(label) < 4:
                    numbers.append(int(label))
                    last = record.place if int(label) == len(choices) else last
        if are_texts or not numbers:
            return cls(0, are_labels and not are_texts)
        if last and 0 in numbers:
            raise InputError(f"{source}, {last}: its answer counts from 1, and others count from 0. Give letters.")
        if not last and 0 not in numbers and len(numbers) >= _ENOUGH_ROWS:
            warn(f"No answer in {source} is the first choice or the last. They are read as counted from 0.")
        return cls(int(bool(last)))

    def right_choice(self, record: Record, labels: list[str], choices: list[str]) -> int:
        (name, given), (text, label) = cell_of(record, ANSWERS), _answer(record)
        if label in labels and (self.by_label or name == "answerkey" or labels[0].isdecimal()):
            return labels.index(label)
        by_place = {labels.index(label)} if label in labels else set()
        if not by_place and label.isdecimal() and len(label) < 4 and 0 <= int(label) - self.first < len(choices):
            by_place = {int(label) - self.first}
        stripped = [choice.strip() for choice in choices]
        # An integer beside choices that are strings is an index, as in MMLU. Beside bare numbers it could be either.
        in_a_list = next((parsed_cell(row_of(record)[one]) for one in LISTS if one in row_of(record)), None)
        is_index = (
            isinstance(given, int) and isinstance(in_a_list, list) and all(isinstance(one, str) for one in in_a_list)
        )
        by_text = {stripped.index(text)} if not is_index and text in stripped else set()
        if len(by_place | by_text) != 1:
            fault = "is both one choice's text and another's label" if by_place else "is none of the choices"
            raise InputError(f"{record.where}: the answer {text!r:.40} {fault}. Give a letter, or an index from 0.")
        return (by_place | by_text).pop()


def choices_of(record: Record) -> tuple[list[str], list[str]]:
    """Their labels, in lower case, and their texts."""
    row = row_of(record)
    if len(columns := _columns(row)) > 1 and not any(name in row for name in LISTS):
        filled = {label: name for label, name in columns.items() if row[name] not in (None, "")}
        return list(filled), [scalar(record, name, row[name]) for name in filled.values()]
    name, given = cell_of(record, LISTS)
    given, labels = parsed_cell(given), list(ascii_lowercase)
    if isinstance(given, list) and given and all(isinstance(one, Mapping) and "text" in one for one in given):
        # ARC's own files have a label beside each text.
        given = {
            "text": [one["text"] for one in given],
            "label": [one.get("label", at) for at, one in enumerate(given)],
        }
    if isinstance(given, Mapping):
        # ARC's two lists on the hub, or a choice under each letter.
        labels, given = (
            (given.get("label", labels), given["text"]) if "text" in given else (list(given), list(given.values()))
        )
    if not isinstance(given, list) or len(given) < 2:
        raise InputError(f"{record.where}: {name} should be a list of at least two choices.")
    return [str(label).lower() for label in labels[: len(given)]], [scalar(record, name, one) for one in given]


def _columns(row: Mapping[str, Any]) -> dict[str, str]:
    """By label, the columns that hold a choice each. Numbers in their names are only their order."""
    if "a" in row and "b" in row:
        return {letter: letter for letter in ascii_lowercase[:10] if letter in row}
    found = sorted((one[1], name) for name in row if (one := _ONE_EACH.fullmatch(name)))
    return {ascii_lowercase[at]: name for at, (_, name) in enumerate(found)}


def _answer(record: Record) -> tuple[str, str]:
    """As a text, and as a label."""
    text = scalar(record, *cell_of(record, ANSWERS)).strip()
    return text, text.partition(".")[0] if WHOLE_FLOAT.fullmatch(text) else text.strip("().").lower()
