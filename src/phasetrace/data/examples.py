"""`Examples`: a set of training rows, held in memory."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any

from phasetrace.console import plural
from phasetrace.data.dataset_splits import Use
from phasetrace.data.records import TEXT_COLUMNS
from phasetrace.data.seeded_random import sample_of, seed_of
from phasetrace.data.sources import name_of, records_of
from phasetrace.data.training_rows import COLUMNS, Example, as_conversation, example_of
from phasetrace.data.unused_columns import ColumnUse
from phasetrace.errors import InputError, warn
from phasetrace.settings import Count

MAX_CHARACTERS = 2_000_000_000
_WANTED = [*COLUMNS, *TEXT_COLUMNS, "system", "context"]


class Examples:
    """Training data in memory: texts, conversations, prompts with completions, preference pairs or Alpaca's rows.

    Args:
        source: A file, a folder, a hub data set, `builtin`, the rows themselves, or other `Examples`.
        limit: Read only the first so many rows.
        columns: Maps the names that phasetrace reads to those that the rows have, as in `{"prompt": "question"}`.
    """

    rows: list[Example]
    source: str
    unused_columns: list[str]

    def __init__(self, source: Any, *, limit: Count | None = None, columns: Mapping[str, str] | None = None) -> None:
        if isinstance(source, Examples):
            self.rows, self.source, self.unused_columns = source.rows[:limit], source.source, source.unused_columns
        else:
            self.rows, self.source, self.unused_columns = _read_examples(source, limit, columns, "training")

    @classmethod
    def from_rows(cls, rows: list[Example], source: str, unused_columns: Sequence[str] = ()) -> "Examples":
        """Wrap rows that are parsed already.

        Args:
            rows: The parsed rows.
            source: How messages and runs name their source.
            unused_columns: The source's columns that were not read.
        """
        examples = cls.__new__(cls)
        examples.rows, examples.source, examples.unused_columns = rows, source, list(unused_columns)
        return examples

    def __len__(self) -> int:
        return len(self.rows)

    def split(self, held_out: int) -> tuple["Examples", "Examples"]:
        """Return rows to train on, and rows to hold out. The choice depends only on the prompts.

        Args:
            held_out: How many rows to hold out. Rows with the same prompt stay together, so there may be a few more.
        """
        keys = [seed_of(row.prompt or row.completion) for row in self.rows]
        if not 0 < held_out < len(keys) or (last := sorted(keys)[held_out - 1]) == max(keys):
            raise InputError(
                f"{held_out} of the {plural(len(keys), 'row')} of {self.source} cannot be held out: "
                "both parts need rows with prompts of their own."
            )
        return self._subset(key > last for key in keys), self._subset(key <= last for key in keys)

    def without(self, held_out: "Examples") -> "Examples":
        """Return the rows whose prompts are not held out, with a warning if any are.

        Args:
            held_out: The rows to measure on.
        """
        taken = {repr(row.prompt or row.completion) for row in held_out.rows}
        return self.without_matching(lambda row: repr(row.prompt or row.completion) in taken, held_out.source)

    def without_matching(self, is_held_out: Callable[[Example], bool], where: str) -> "Examples":
        """Return the rows that are not held out, with a warning if any are.

        Args:
            is_held_out: Returns whether to leave a row out.
            where: How messages name the held-out set.
        """
        if not (rest := self._subset(not is_held_out(row) for row in self.rows)):
            raise InputError(f"Every row of {self.source} is also in {where}, so none is left to train on.")
        if shared := len(self) - len(rest):
            warn(f"{plural(shared, 'row')} of {self.source} also in {where}, and left out of training.")
        return rest

    def recorded_settings(self) -> dict[str, Any]:
        """Return what a run stores to identify these rows: their digest, their number and their source."""
        return {"data": digest_of(self.rows), "rows": len(self), "source": self.source}

    def texts(self) -> list[str]:
        """Return each row as plain text with no chat template, to serve as a probe for `Geometry`."""
        return [row.text(indented=True) for row in self.rows]

    def _subset(self, is_kept: Iterable[bool]) -> "Examples":
        return self.from_rows(list(compress(self.rows, is_kept)), self.source, self.unused_columns)


def _read_examples(
    source: Any, limit: int | None, columns: Mapping[str, str] | None, use: Use
) -> tuple[list[Example], str, list[str]]:
    """Return a source's non-empty rows, its name, and its columns that were not read."""
    name, rows, characters, empty = name_of(source), list[Example](), 0, 0
    usage = ColumnUse(name, columns)
    records = records_of(source, _WANTED, limit, columns, use, sample=use == "testing", usage=usage)
    for record in map(usage.tracked, records):
        usage.check(record, vars(example := example_of(record)))
        if (text := example.text()) or any("tool_calls" in turn for turn in example.completion):
            rows.append(example)
        else:
            empty += 1
        if (characters := characters + len(text)) > MAX_CHARACTERS:
            raise InputError(f"{name} has over {MAX_CHARACTERS:,} characters, too many to hold. Set a limit.")
    if any(row.plain_prompt for row in rows):
        # A system message in some rows makes turns of those, and one source keeps one format.
        rows = list(map(as_conversation, rows))
    usage.tell()
    if not rows:
        raise InputError(f"{name} has no rows with any text.")
    if silent := sum(row.completion == "" and row.rejected is None for row in rows):
        warn(f"{plural(silent, 'row')} in {name} with an empty completion, which teaches only to stop.")
    if empty:
        warn(f"{plural(empty, 'empty row')} in {name} left out.")
    return rows, name, usage.unused


def held_out_examples(data: Any, limit: int | None = None, columns: Mapping[str, str] | None = None) -> Examples:
    """Return rows to measure on: the test split if there are several, and with `limit` a seeded sample."""
    if isinstance(data, Examples):
        return data if limit is None else Examples.from_rows(sample_of(data.rows, limit), data.source)
    return Examples.from_rows(*_read_examples(data, limit, columns, "testing"))


def digest_of(rows: Iterable[Any]) -> str:
    """Return a hash of examples or problems, which are dataclasses with JSON values."""
    hasher = hashlib.sha256()
    for row in rows:
        # A problem's chat form follows from the rest, and options that a row lacks must not change its identity.
        ignored = ("chat_prompt",) if vars(row).get("template_kwargs") else ("chat_prompt", "template_kwargs")
        fields = {name: value for name, value in vars(row).items() if name not in ignored}
        hasher.update(json.dumps(fields, sort_keys=True, default=str).encode())
    return hasher.hexdigest()[:16]
