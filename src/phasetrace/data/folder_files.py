"""Choose which files of a folder to read as data, skipping documentation, tools' files and other splits."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from phasetrace.console import join_and, log, plural
from phasetrace.data.dataset_splits import Use, split_of, splits_to_read, without_split
from phasetrace.data.formats.file_kinds import BY_EXTENSION, TEXT, kind_of, output_kind
from phasetrace.data.formats.text_files import file_format
from phasetrace.errors import InputError, warn
from phasetrace.folder_kinds import folder_kind

_MAX_NAMED, _MAX_INSPECTED = 20, 100
_MIN_CODE_BYTES = 2**16
_TOOL_FILE = re.compile(
    r"\..*|~\$.*|__MACOSX|__pycache__|_SUCCESS|_(common_)?metadata|_(committed|started)_\d+|Thumbs\.db|desktop\.ini"
    r"|dataset_(info|infos|dict)\.json|state\.json|cache-[0-9a-f]{16}.*\.arrow"
)
_DOCUMENTATION = re.compile(
    r"(?i:(data_)?licen[cs]e(\..*)?|(readme|notice|copying|changelog|contributing|citation)(\.[\w-]{1,5}){0,2})"
    r"|(\w+[_-])?(LICEN[CS]E|README)([_.-].*)?"
)
_BACKUP = re.compile(r".*(~|\.(bak|orig|tmp|swp|part|incomplete|crdownload))", re.IGNORECASE)
_SCRIPT_OR_SETTINGS = re.compile(
    r".*\.(py|pyc|ipynb|sh|bat|r|ya?ml|toml|cfg|ini|lock|log|md5|sha\d+|dvc)|makefile|dockerfile|(md5|sha\d*)sums(\.txt)?"
    r"|(config|meta|metadata|manifest)\.json|requirements\.txt",
    re.IGNORECASE,
)
# The reasons for skipping a file.
_NOT_TEXT, _BROKEN_LINK, _NO_COLUMNS = "not text or a table", "a broken link", "plain text among tables"
_NO_SPLIT, _OUR_OUTPUT, _SCRIPT = "of no split", "written by phasetrace", "a script or settings"
# Skipping a file for one of these is worth a warning.
_MAY_BE_DATA = (_NOT_TEXT, _BROKEN_LINK, _NO_COLUMNS, _NO_SPLIT)


def natural_order(name: str) -> list[Any]:
    """Return a sort key that puts `part2` before `part10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name.casefold()))]


def data_files(folder: Path, use: Use, *, needs_columns: bool = False) -> list[Path]:
    """Return a folder's data files in natural order, and log what is read and what is skipped, with the reason.

    `use` chooses among splits. With `needs_columns`, plain text files are skipped if there are tables too.
    """
    reasons = dict(_walk(folder, set()))
    # The name itself settles `A` against `a`, which would otherwise follow the order of the disk's listing.
    reasons = dict(sorted(reasons.items(), key=lambda item: (natural_order(item[0].as_posix()), item[0])))

    def skipped_as(reason: str | None) -> list[Path]:
        return [path for path, why in reasons.items() if why == reason]

    reasons |= _our_outputs(skipped_as(None), use)
    # In a corpus of source code, the scripts are the data.
    code = [path for path in skipped_as(_SCRIPT) if path.suffix.lower() in (".py", ".sh", ".r")]
    if use != "testing" and _size(code) > (max(_size(skipped_as(None)), _MIN_CODE_BYTES) if skipped_as(None) else 0):
        reasons |= {path: _unreadable(path) for path in code}
    if not skipped_as(None):
        reasons |= {path: None for path in skipped_as(_OUR_OUTPUT) if output_kind(path) == "verdicts"}
    if needs_columns and any(kind_of(path) != TEXT for path in skipped_as(None)):
        reasons |= {path: _NO_COLUMNS for path in skipped_as(None) if kind_of(path) == TEXT}
    reasons |= (other_splits := _other_splits(folder, skipped_as(None), use))

    def named(paths: Sequence[Path]) -> str:
        return join_and([path.relative_to(folder).as_posix() for path in paths], _MAX_NAMED)

    skips = {why: f"{named(skipped_as(why))} ({why})" for why in dict.fromkeys(reasons.values()) if why}
    if not (files := skipped_as(None)):
        raise InputError(f"{folder} holds no text, JSON, CSV, Parquet or Arrow file.{_skip_note(skips)}")
    may_be_data = {*_MAY_BE_DATA, *(other_splits.values() if use == "corpus" else ())}
    doubtful = [skips.pop(why) for why in list(skips) if why in may_be_data]
    log.info("Reading %s of %s: %s.%s", plural(len(files), "file"), folder, named(files), _skip_note(skips))
    if doubtful:
        warn(f"Not read in {folder}: {'; '.join(doubtful)}.")
    return files


def _skip_note(skips: dict[str, str]) -> str:
    return f" Skipped: {'; '.join(skips.values())}." if skips else ""


def _walk(folder: Path, seen: set[Path]) -> Iterator[tuple[Path, str | None]]:
    """Yield each file, and each folder that is not entered, with the reason to skip it or else None."""
    seen.add(folder.resolve())
    try:
        # Links come last, so that a file is read under its own name.
        children = sorted(folder.iterdir(), key=lambda child: (child.is_symlink(), child.name))
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}.") from None
    for child in children:
        if _TOOL_FILE.fullmatch(child.name):
            yield child, "hidden, or a tool's own"
        elif not os.path.exists(child):  # noqa: PTH110 - it does not raise on a loop of links
            yield child, _BROKEN_LINK
        elif (real := child.resolve()) in seen or (child.is_dir() and folder.resolve().is_relative_to(real)):
            yield child, "a link to what is read already"
        elif not child.is_dir():
            seen.add(real)
            yield child, _reason_to_skip(child)
        elif kind := folder_kind(child):
            yield child, f"{'an' if kind == 'index' else 'a'} {kind}"
        else:
            yield from _walk(child, seen)


def _reason_to_skip(file: Path) -> str | None:
    if _DOCUMENTATION.fullmatch(file.name) and BY_EXTENSION.get(file_format(file), TEXT) == TEXT:
        return "documentation"
    if _BACKUP.fullmatch(file.name):
        return "a backup or unfinished"
    if _SCRIPT_OR_SETTINGS.fullmatch(file.name):
        return _SCRIPT
    if file_format(file) in (".svg", ".pdf"):
        return _NOT_TEXT
    return _unreadable(file)


def _our_outputs(files: Sequence[Path], use: Use) -> dict[Path, str]:
    """Find the files that phasetrace wrote. Only a few files of a corpus are opened, since it may be huge."""
    if use == "corpus":
        files = [file for file in files if file.suffix in (".html", ".htm", ".csv", ".json", ".jsonl")]
        files = files if len(files) <= _MAX_INSPECTED else [file for file in files if "report" in file.name]
    return {file: _OUR_OUTPUT for file in files if output_kind(file)}


def _unreadable(file: Path) -> str | None:
    return None if file.is_file() and kind_of(file) else _NOT_TEXT


def _size(files: Sequence[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _other_splits(folder: Path, files: Sequence[Path], use: Use) -> dict[Path, str]:
    """Return the files to skip so that one split is left, each with the reason."""
    splits = {file: split_of(file.relative_to(folder)) for file in files}
    if not files or (use == "corpus" and not _has_splits(folder, splits)):
        return {}
    kept = splits_to_read(set(splits.values()), use)
    return {file: f"the {name} split" if name else _NO_SPLIT for file, name in splits.items() if name not in kept}


def _has_splits(folder: Path, splits: dict[Path, str | None]) -> bool:
    """Return whether a corpus has a training file with a counterpart in another split.

    Without this test, a book called the_acid_test.txt would count as a test split.
    """
    training, others = set[object](), set[object]()
    for file in filter(splits.get, splits):
        name = file.relative_to(folder)
        parts = filter(split_of, (name, *name.parents[:-1]))
        (training if splits[file] == "train" else others).update(map(without_split, parts))
    return not training.isdisjoint(others)
