"""Reading reference answers from tables that people and spreadsheets have saved.

It checks that it is clear which column holds them, and undoes what a spreadsheet has done to their numbers.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from phasetrace.data.chat_messages import parsed_cell
from phasetrace.data.formats.file_kinds import DELIMITED, output_table_kind
from phasetrace.data.formats.number_parsing import possible_marks, without_spaces
from phasetrace.data.records import ABSENT, DataFile, Record, cell_at, column_key, delimited_rows, delimiter_in
from phasetrace.errors import InputError
from phasetrace.tasks.rows.cells import ANSWER_COLUMNS, RIGHT_ANSWER_COLUMNS
from phasetrace.tasks.rows.choices import has_choices

# A sign or a currency, the digits, and a unit.
_AMOUNT = re.compile(
    r"([-+−]?(?:[$€£] ?)?[-+−]?)(\d(?:[\d.,'’ \u00a0\u202f\u2009]*\d)?)((?:[eE][-+]?\d+)?[^\d,.;\\]{0,12})"
)
_NUMBERS_APART = re.compile(r"-?[\d.]+( +-?[\d.]+)+")
_LIST_OR_FORMULA = re.compile(r"\\|\d, ?-?\d")
_KEPT_AS_TEXT = re.compile(r"""="([^"]*)"|'([-+]?[\d.,]+)""")
# Cells that a spreadsheet has damaged beyond repair, and what to call each kind.
_SPOILED = {
    r"#(NAME\?|VALUE!|REF!|DIV/0!|N/A|NUM!|WERT!)": "a spreadsheet's error",
    r"(?i)\d\d?(-|\. ?)(jan|feb|m[aä]r|mrz|apr|ma[yi]|jun|jul|aug|sep|o[ck]t|nov|de[cz])": "a fraction made a date",
    r"-?\d[.,]\d{4,5}E\+[1-9]\d": "a long number that a spreadsheet has rounded",
}
_SPOILED_AMONG_NUMBERS = {
    r"(?i)nan|n/a|null": "a missing value",
    r"\d\d?[/.]\d\d?[/.]\d{2,4}|\d{4}-\d\d-\d\d( 00:00:00)?|[A-Z][a-z]{2}-\d\d": "a fraction made a date",
    r"\(\d[\d.,]*\)|\d[\d.,]*-": "an accountant's negative number",
}
_GROUPED_IN_INDIA = re.compile(r"[1-9]\d?(,\d\d)+,\d{3}(\.\d+)?")


def normalize_answers(
    records: Iterable[Record],
    wanted: Sequence[str],
    columns: Mapping[str, str] | None,
    *,
    names: Sequence[str] = ANSWER_COLUMNS,
    completions: Sequence[str] = (),
) -> Iterator[Record]:
    """Yield the records, with each answer in a CSV as it would be written in JSON. What is ambiguous is an error.

    The answer is under the first of `names` that a row has. A bare number in one of the columns of `completions` has
    been through the same spreadsheet, and is read alike. `wanted` and `columns` are those that the records were read
    with.
    """
    renamed = {column_key(ours): column_key(theirs) for ours, theirs in (columns or {}).items()}
    notations: dict[DataFile, _NumberNotation | None] = {}
    for record in records:
        record = _flatten(record, names)
        row, file = record.value, record.file
        name = next((name for name in names if name in row), None) if isinstance(row, Mapping) else None
        if name and name not in renamed and len(names) > 1:
            _require_one_answer(record, name)
        # Choices, and answers inside an object, have not been through a spreadsheet's formats for numbers.
        in_csv = file is not None and file.kind == DELIMITED
        if name and file and in_csv and not (has_choices(row) or "reward_model" in row or "." in renamed.get(name, "")):
            if file not in notations:
                notations[file] = _NumberNotation.infer(file, [*wanted, *renamed.values()], renamed.get(name, name))
            if notation := notations[file]:
                record = replace(record, value=notation.normalize_row(record, name, completions))
        yield record


def _flatten(record: Record, names: Sequence[str]) -> Record:
    """Move up the answer that verl keeps in `reward_model`, and the choices that ARC's files keep in the question."""
    row = record.value if isinstance(record.value, dict) else {}
    if isinstance(question := row.get("question"), dict) and "stem" in question:
        row = row | question | {"question": question["stem"]}
    if "reward_model" in row and not any(name in row for name in names):
        answer = cell_at(row | {"reward_model": parsed_cell(row["reward_model"])}, "reward_model.ground_truth")
        row = row if answer is ABSENT else row | {"answer": answer}
    return record if not row or row is record.value else replace(record, value=row)


def _require_one_answer(record: Record, name: str) -> None:
    """Refuse a row in which another column could be the right answer, and differs from the column `name`.

    Beside a column of right answers, `answer` may well be the model's, and `label` a topic or a verdict.
    """
    row = record.value
    is_worked = any(mark in str(row.get("solution")) for mark in ("####", "\\boxed"))
    for other in (*RIGHT_ANSWER_COLUMNS, "solution") if name == "label" and not is_worked else RIGHT_ANSWER_COLUMNS:
        first, second = ("" if row.get(column) is None else str(row[column]).strip() for column in (name, other))
        if has_choices(row) and not any(re.fullmatch(pattern, first + second) for pattern in ("[A-Za-z]{2}", r"\d\d")):
            # A letter, an index and a text may all name one choice.
            continue
        if other != name and first and second and not (_includes(first, second) or _includes(second, first)):
            raise InputError(
                f"{record.where}: both {name} and {other} could be the right answer, and they differ. "
                f"Name the one that is, as in --column answer={other}."
            )


def _includes(text: str, answer: str) -> bool:
    """Whether a text holds an answer as a solution holds its result, or a list an alias; but not as 120 holds 12."""
    return bool(re.search(rf"(?<![\w.-]){re.escape(answer)}(?!\w|[.,](?!0+\b)\d)", text, re.IGNORECASE))


@dataclass
class _NumberNotation:
    """How the numbers in one column of a CSV are written, as far as all of its cells together show.

    Attributes:
        has_semicolons: Whether semicolons part the table's cells, as is usual with decimal commas.
        has_points: Whether some number can only be read with a decimal point.
        has_commas: Whether some number can only be read with a decimal comma.
        has_lists: Whether some cell is a list or a formula, in which a comma parts items.
        has_numbers_apart: Whether some cell is several numbers with spaces between them.
        are_all_whole: Whether every cell is a whole number written like `1969.0`.
        numbers_over_others: How many more cells are numbers than are not.
    """

    has_semicolons: bool
    has_points: bool = False
    has_commas: bool = False
    has_lists: bool = False
    has_numbers_apart: bool = False
    are_all_whole: bool = True
    numbers_over_others: int = 0

    @classmethod
    def infer(cls, file: DataFile, wanted: Sequence[str], column: str) -> "_NumberNotation | None":
        """Read a whole column to find its notation. Returns None for a table that phasetrace wrote, which is exact."""
        rows, delimiter = delimited_rows(file.path, wanted), delimiter_in(file.path, wanted)
        names = next(rows)[1]
        if output_table_kind(names) and delimiter == ",":
            return None
        notation, index = cls(delimiter == ";"), list(map(column_key, names)).index(column)
        for _, cells in rows:
            if index < len(cells) and cells != names and (cell := _unwrap(cells[index])):
                notation._observe(cell)
        return notation

    def _observe(self, cell: str) -> None:
        marks = possible_marks(amount[2]) if (amount := _AMOUNT.fullmatch(cell)) else ""
        self.numbers_over_others += 1 if marks else -1
        self.has_points |= marks == "."
        self.has_commas |= marks == ","
        may_be_list = not marks and len(cell) < 200 and not _GROUPED_IN_INDIA.fullmatch(cell)
        self.has_lists |= may_be_list and bool(_LIST_OR_FORMULA.search(cell))
        self.has_numbers_apart |= not marks and bool(_NUMBERS_APART.fullmatch(cell))
        self.are_all_whole &= bool(re.fullmatch(r"-?\d+[.,]0", cell))

    @property
    def _has_decimal_commas(self) -> bool:
        return self.has_semicolons and self.has_commas and not (self.has_points or self.has_lists)

    def normalize_row(self, record: Record, name: str, completions: Sequence[str]) -> dict[str, Any]:
        """Return a record's cells, with its answer under `name`, and completions that are bare numbers, made plain."""
        row = dict(record.value)
        try:
            row[name] = self._normalize_cell(row[name])
        except ValueError as error:
            raise InputError(f"{record.where}: the {name} {row[name]!r:.40} {error}.") from None
        for other in (column for column in completions if column in row and _AMOUNT.fullmatch(_unwrap(row[column]))):
            # A model's own 1.125 or 2,000 is left as it wrote it.
            has_comma = self._has_decimal_commas and possible_marks(_unwrap(row[other])) == ","
            if has_comma or row[other] == record.value[name]:
                row[other] = self._normalize_cell(row[other])
        return row

    def _normalize_cell(self, given: str) -> str:
        """Rewrite a cell's number as JSON would have it. Raises `ValueError` with the reason if that is not certain."""
        cell = _unwrap(given)
        spoiled = _SPOILED | (_SPOILED_AMONG_NUMBERS if self.numbers_over_others >= 0 else {})
        for pattern, what in spoiled.items() if len(cell) < 20 else ():
            if re.fullmatch(pattern, cell):
                raise ValueError(f"looks like {what}. Format the column as text, and enter it again")
        if _GROUPED_IN_INDIA.fullmatch(cell) and not self.has_lists:
            return cell.replace(",", "")
        if not ((amount := _AMOUNT.fullmatch(cell)) and (marks := possible_marks(amount[2]))):
            return given if cell == given.strip() else cell
        before, digits, after = amount.groups()
        digits = digits if self.has_numbers_apart else without_spaces(digits)
        if self.are_all_whole:
            return before + digits[:-2]
        if self._has_decimal_commas and "," in marks:
            digits = digits.replace(".", "").replace(",", ".")
        elif marks == "," and (self.has_semicolons or not self.has_lists):
            raise ValueError(
                "could have a decimal comma, or be a list. Write a decimal point, or a space after a list's commas"
            )
        elif marks == ".," and self.has_semicolons and not self.has_points and re.search("[.,]", digits):
            if re.fullmatch(" [A-Z][a-z]+", after):
                # A name, such as 10,000 Maniacs.
                return cell
            whole, fraction = re.sub("[.,]", "", digits), digits.replace(",", ".")
            raise ValueError(
                f"could be {whole} or {fraction}, in a table with semicolons. Write {whole} or {fraction}0"
            )
        return before + digits + after


def _unwrap(cell: str) -> str:
    """Return a cell without the `="007"` or the apostrophe that keeps a number as text in a spreadsheet."""
    kept = _KEPT_AS_TEXT.fullmatch(cell := cell.strip())
    return (kept[1] or kept[2] or "") if kept else cell
