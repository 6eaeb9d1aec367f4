"""Read logs and results from files, folders and tables in memory, with the reader that each one needs."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from phasetrace.console import join_and, log, plural
from phasetrace.data.folder_files import natural_order
from phasetrace.data.formats.file_kinds import BY_EXTENSION, DELIMITED, JSON, TEXT
from phasetrace.data.formats.json_values import read_json_values
from phasetrace.data.formats.text_files import file_format
from phasetrace.data.logs import inspect_logs, lm_eval_results, tensorboard_events, wandb_export
from phasetrace.data.logs.score import NotALogError, ScoreFile
from phasetrace.data.logs.tables import KNOWN_COLUMNS, scores_in_table
from phasetrace.data.logs.trainer_state import read_trainer_state
from phasetrace.data.records import DataFile, Record, column_key, delimited_rows, records_in, with_column_keys
from phasetrace.data.rollouts.sources import ONLY_ROLLOUTS, are_rollouts, kind_of_rollouts
from phasetrace.data.seeded_random import seed_of
from phasetrace.data.size_limits import check_size
from phasetrace.errors import InputError, first_line
from phasetrace.folder_kinds import RUN_MANIFEST

# A file, a folder, a pandas DataFrame or a list of dicts; or a list of any of these.
ScoreSources = Any

MAX_ROWS = 2_000_000
# A tokenizer's vocabulary has a number for the word `step`, and so would pass for a log.
_NOT_LOGS = re.compile(r".*(vocab|tokenizer|tokens|config|\.index)[^/]*\.json|progress\.json", re.IGNORECASE)


def read_scores(
    sources: ScoreSources, *, geometry_only: bool = False, rollouts: list[Any] | None = None
) -> list[ScoreFile]:
    """Read all the sources, or raise an `InputError` that names the first that cannot be read.

    With `geometry_only`, a table's columns of other metrics than RankMe and alpha are ignored. The files and tables
    that hold rollouts are added to `rollouts`, for the caller to read. Without that list, they are refused.
    """
    files = []
    for source in as_sources(sources):
        if not isinstance(source, str | os.PathLike):
            files += _read_in_memory(source, geometry_only, rollouts)
        elif (path := Path(source).expanduser()).is_dir():
            files += _read_folder(path, rollouts)
        elif path.exists():
            files += _read_any(path, geometry_only, rollouts)
        else:
            raise InputError(f"There is no file or folder {source}.")
    return files


def as_sources(sources: ScoreSources) -> list[Any]:
    """Return a list of sources, given one or several. A list of dicts is one table."""
    if not isinstance(sources, Iterable | os.PathLike):
        raise InputError(f"Scores come from a file, a folder, a DataFrame or a list of dicts; not {sources!r:.60}.")
    if isinstance(sources, str | os.PathLike | Mapping) or hasattr(sources, "columns") or hasattr(sources, "to_frame"):
        return [sources]
    items = list(sources)
    return [items] if items and isinstance(items[0], Mapping) else items


def _read_folder(folder: Path, rollouts: list[Any] | None) -> list[ScoreFile]:
    files, skipped, count = [], [], 0
    for path in sorted(_candidates(folder), key=lambda path: natural_order(str(path))):
        try:
            if path.name.startswith("samples_") and any(path.parent.glob("results*.json")):
                # They are many, and lm-eval's results have their scores.
                raise NotALogError
            files += _read_any(path, False, rollouts)
            count += 1
        except NotALogError:
            skipped.append(str(path.relative_to(folder)))
    if skipped:
        log.info("%s: skipped as having no scores by step: %s.", folder, join_and(skipped, 8))
    if not count:
        raise InputError(
            f"{folder} holds no logs or results that phasetrace reads. docs/reference/files.md lists those."
        )
    log.info("%s: read %s.", folder, plural(count, "file"))
    return files


def _candidates(folder: Path) -> Iterator[Path]:
    """Yield the files in and below a folder that may be logs. Hidden files and phasetrace's own runs are not."""
    seen = set()
    for root, folders, names in os.walk(folder, followlinks=True):
        if RUN_MANIFEST in names or (real := os.path.realpath(root)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        for path in (Path(root, name) for name in names if not name.startswith((".", "~$"))):
            is_table = BY_EXTENSION.get(file_format(path), TEXT) != TEXT and not _NOT_LOGS.fullmatch(path.name)
            if is_table or path.suffix == ".eval" or tensorboard_events.is_event_file(path):
                yield path


def _read_any(path: Path, geometry_only: bool, rollouts: list[Any] | None) -> list[ScoreFile]:
    """Return a file's scores, and add it to `rollouts` if it has any. One of Inspect's logs has both."""
    kind = None if tensorboard_events.is_event_file(path) else kind_of_rollouts(DataFile(path, str(path)))
    if kind and rollouts is not None:
        rollouts.append(path)
    elif kind == ONLY_ROLLOUTS:
        raise NotALogError(f"{path} holds rollouts, and not scores. Add them to a run with `phasetrace import`.")
    return [] if kind == ONLY_ROLLOUTS else [_read_file(path, geometry_only)]


def _read_file(path: Path, geometry_only: bool) -> ScoreFile:
    if tensorboard_events.is_event_file(path):
        return tensorboard_events.read_event_file(path)
    file = DataFile(path, str(path))
    try:
        if path.suffix == ".eval":
            return inspect_logs.read_eval_archive(path)
        content = next((value for _, value in read_json_values(path)), None) if file.kind == JSON else None
        if "trainer_state" in path.name or (isinstance(content, dict) and "log_history" in content):
            return read_trainer_state(path, content)
        if isinstance(content, dict) and inspect_logs.is_inspect_log(content):
            return inspect_logs.read_inspect_log(path, content)
        if isinstance(content, dict) and lm_eval_results.is_lm_eval(content):
            return lm_eval_results.read_lm_eval(path, content)
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is damaged: it is not laid out as its tool writes it ({first_line(error)})."
        ) from None
    check_size([file], KNOWN_COLUMNS, MAX_ROWS, "Keep fewer steps.")
    if file.kind == DELIMITED and wandb_export.is_wandb_export(path):
        return wandb_export.read_wandb_export(path)
    if file.kind == DELIMITED:
        wandb_export.warn_of_lost_runs(path)
        names = Counter(filter(None, map(column_key, next(delimited_rows(path, KNOWN_COLUMNS), (0, []))[1])))
        if twice := [name for name, count in names.items() if count > 1]:
            raise InputError(f"{path} has two columns named {twice[0]!r}. Give each its own name, in one header row.")
    if isinstance(content, dict) and any(isinstance(content.get(name), dict) for name in KNOWN_COLUMNS):
        # As pandas' `to_json` writes a table: for each column, its cells by their row's label.
        rows = _rows_of_table(content)
        records = [file.record(f"row {number}", row) for number, row in enumerate(rows, 1)]
    else:
        records = _named_rows(records_in([file], KNOWN_COLUMNS))
    stem = path.name[: path.name.lower().rfind(file_format(path))] if file_format(path) else path.name
    scores = scores_in_table(records, str(path), str(path.resolve().parent / stem), geometry_only=geometry_only)
    return ScoreFile(str(path.resolve()), scores)


def _read_in_memory(table: Any, geometry_only: bool, rollouts: list[Any] | None) -> list[ScoreFile]:
    rows = _rows_of_table(table)
    if rows and are_rollouts(rows[0]):
        if rollouts is None:
            raise InputError("The table holds rollouts, and not scores. Add them to a run with `import_results`.")
        rollouts.append(rows)
        return []
    records = [Record("the table", f"row {number}", with_column_keys(row)) for number, row in enumerate(rows, 1)]
    # Named by its content, so that importing it again changes nothing.
    name = f"table-{seed_of(rows) % 16**6:06x}"
    return [ScoreFile(name, scores_in_table(records, "the table", name, geometry_only=geometry_only))]


def _rows_of_table(table: Any) -> list[dict[str, Any]]:
    import pandas

    try:
        frame = table.to_pandas() if hasattr(table, "to_pandas") else pandas.DataFrame(table)
    except (TypeError, ValueError) as error:
        raise InputError(f"A table is a DataFrame or a list of dicts, and this is not: {first_line(error)}") from None
    frame = frame.reset_index() if any(frame.index.names) else frame
    return list(frame.astype(object).where(frame.notna(), None).to_dict("records"))


def _named_rows(records: Iterator[Record]) -> list[Record]:
    rows = list(records)
    if bare := next((record for record in rows if not isinstance(record.value, dict)), None):
        raise NotALogError(f"{bare.where}: expected named columns. Use CSV, JSON, JSONL or Parquet.")
    return rows
