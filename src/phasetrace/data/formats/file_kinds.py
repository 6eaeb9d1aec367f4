"""Tell what kind of data a file holds, and whether it is one of phasetrace's own outputs."""

import codecs
import re
from pathlib import Path

from phasetrace.data.formats.text_files import encoding_of, file_format, start_of

TEXT, JSON, DELIMITED, COLUMNAR = "text", "JSON", "delimited", "columnar"
PARQUET_MAGIC, ARROW_MAGIC = b"PAR1", b"ARROW1"
BY_EXTENSION = {
    **dict.fromkeys((".txt", ".text", ".md"), TEXT),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), JSON),
    **dict.fromkeys((".csv", ".tsv"), DELIMITED),
    **dict.fromkeys((".parquet", ".arrow", ".feather"), COLUMNAR),
}
_FIRST_COLUMNS = {
    "verdicts": ["variant", "problem", "place", "answer", "completion"],
    "rows": ["checkpoint", "stage", "step", "tokens", "measure"],
}
VERDICT_COLUMNS = {
    *_FIRST_COLUMNS["verdicts"],
    *("finished", "cut_by", "correct", "given", "gave_up", "exact", "choices", "characters", "reasoning_characters"),
}
_ALL_COLUMNS = {*VERDICT_COLUMNS, *_FIRST_COLUMNS["rows"], "metric", "value", "low", "high", "n", "series", "stale"}
# Verdicts keep their input's columns. Any but these could be notes that were added since.
_ALL_COLUMNS |= {"question", "prompt", "problem_in_file", "problem_id", "id", "completions"}
_JSON_OBJECT = re.compile(r'\ufeff?\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_JSON_KEY = re.compile(r'"(\w+)":\s*(?:"(?:[^"\\]|\\.)*"|\[(?:"(?:[^"\\]|\\.)*"|[^"\]])*\])?')


def kind_of(path: Path) -> str | None:
    """Return `TEXT`, `JSON`, `DELIMITED` or `COLUMNAR`, by a file's extension or else its content, or None."""
    if kind := BY_EXTENSION.get(file_format(path)):
        return kind
    start = start_of(path)
    if start.startswith((PARQUET_MAGIC, ARROW_MAGIC)):
        return COLUMNAR
    if (encoding := encoding_of(start)) is None or "\x00" in (text := start.decode(encoding, "replace")):
        return None
    return JSON if _JSON_OBJECT.match(text) else TEXT


def output_table_kind(names: list[str]) -> str | None:
    """Return `verdicts` or `rows` if these are the columns of a table that `grade` or `export` writes, else None."""
    return next((kind for kind, first in _FIRST_COLUMNS.items() if names[: len(first)] == first), None)


def output_kind(path: Path, *, unchanged: bool = False) -> str | None:
    """Return `verdicts`, `rows` or `page` if the file starts like one that phasetrace writes, else None.

    It may have been saved again with more columns, unless `unchanged` is set.
    """
    start = start_of(path, 2**13)
    if start.startswith(PARQUET_MAGIC):
        import pyarrow.parquet

        try:
            names = pyarrow.parquet.read_schema(path).names
        except (pyarrow.ArrowException, OSError):
            return None
    else:
        is_wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = start.decode("utf-16" if is_wide else "utf-8-sig", "replace").lstrip()
        if text.startswith("<!doctype html>"):
            return "page" if " · phasetrace</title>" in text else None
        is_json = text.startswith(("{", "["))
        names = _JSON_KEY.findall(text) if is_json else re.split(r'"?[,;\t]"?', text.partition("\n")[0].strip('"\r'))
    if unchanged:
        return output_table_kind(names) if set(names) <= _ALL_COLUMNS else None
    return output_table_kind(names) or output_table_kind(names[1:])
