"""Track which columns of a source are read, and warn if one that seems to belong in the prompt is left out."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phasetrace.console import join_and, plural
from phasetrace.data.records import Record, column_key
from phasetrace.errors import warn

_PROMPT_COLUMNS = frozenset(
    {"system", "system_prompt", "instruction", "prompt", "question", "query", "problem", "input", "history", "hint"}
    | {"context", "passage", "paragraph", "article", "story", "background", "documents", "table", "starter_code"}
    | {"choices", "options", "tools", "image", "images"}
)

# Any other column of prose may belong there too, unless its name says that it holds an answer or a remark.
_NOT_IN_PROMPT = re.compile(
    "solution|expla|rational|reason|answer|response|output|completion|generat|chosen|rejected|cot|think|thought|trace"
    "|source|licen[cs]e|meta|comment|note|feedback|critique|review|title|summary|text|long|short|partial|message|equation"
)
_PROSE_WORDS = 8


class _TrackedRow(dict[str, Any]):
    """A row that notes in `read` which of its columns are looked up."""

    def __init__(self, row: Mapping[str, Any]) -> None:
        super().__init__(row)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)


class ColumnUse:
    """Tracks the columns of one source. `columns` are those that the user has named, as `with_columns` takes them.

    Each record goes through `register` as it is read, then `tracked`, and after parsing `check`. Call `tell` at the
    end.
    """

    def __init__(self, source: str, columns: Mapping[str, str] | None) -> None:
        self._source, self._not_shown = source, Counter[str]()
        named = list(map(column_key, (columns or {}).values()))
        self._named = {*named, *(name.split(".")[0] for name in named)}
        self._found, self._read, self._row = dict[str, None](), set[str](), dict[str, Any]()

    @property
    def unused(self) -> list[str]:
        """The columns that were never read, in the order in which they first appear."""
        return [name for name in self._found if name not in self._read and name not in self._named]

    def register(self, record: Record) -> Record:
        """Note the columns of a record as the source has it, before any are renamed, and return it."""
        self._row = record.value if isinstance(record.value, dict) else {}
        self._found |= dict.fromkeys(self._row)
        return record

    def tracked(self, record: Record) -> Record:
        """Return a copy of the record that notes which columns are read from it."""
        return replace(record, value=_TrackedRow(record.value)) if isinstance(record.value, dict) else record

    def check(self, tracked: Record, parsed: Any) -> None:
        """Count a tracked record's unread columns that may belong in a prompt, unless `parsed` has their text."""
        read = tracked.value.read if isinstance(tracked.value, _TrackedRow) else set[str]()
        self._read |= read
        for name in self._row.keys() - read - self._named:
            cell = self._row[name]
            is_prose = isinstance(cell, str) and cell.count(" ") >= _PROSE_WORDS and not _NOT_IN_PROMPT.search(name)
            if (is_prose or (name in _PROMPT_COLUMNS and cell)) and not _contains(parsed, cell):
                self._not_shown[name] += 1

    def tell(self) -> None:
        """Warn of the columns that `check` has counted."""
        if self._not_shown:
            names = join_and([f"{name} ({plural(count, 'row')})" for name, count in sorted(self._not_shown.items())])
            warn(
                f"{self._source}: the model is not shown {names}. If that belongs in the prompt, join it to the "
                "prompt, or name it with `columns` or --column."
            )


def _contains(parsed: Any, cell: Any) -> bool:
    """Return whether all the text of a cell appears somewhere in a parsed row."""
    if isinstance(cell, Mapping):
        return _contains(parsed, cell.get("content", cell.get("text", list(cell.values()))))
    if isinstance(cell, list):
        return all(_contains(parsed, item) for item in cell)
    if isinstance(parsed, str):
        return str(cell).strip() in parsed
    parts = parsed.values() if isinstance(parsed, Mapping) else parsed if isinstance(parsed, list | tuple) else ()
    return any(_contains(part, cell) for part in parts)
