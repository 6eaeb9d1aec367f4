"""Which files of a folder are its data."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from phasetrace.console import counted, listed, log
from phasetrace.data.formats.detection import BY_EXTENSION, TEXT, kind_of, own_output
from phasetrace.data.formats.text_files import file_format
from phasetrace.data.split_names import Use, split_of, splits_to_read, without_split
from phasetrace.errors import InputError, warn
from phasetrace.folder_kinds import store_kind

_MOST_NAMED, _MOST_LOOKED_INTO = 20, 100
_FEW_SCRIPTS = 2**16
_OF_A_TOOL = re.compile(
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
# These may be data, so skipping one is worth a warning.
_NOT_TEXT, _BROKEN_LINK, _NO_COLUMNS = "not text or a table", "a broken link", "plain text among tables"
_NO_SPLIT = "of no split"
_OWN, _SCRIPT = "written by phasetrace", "a script or settings"


def natural_order(name: str) -> list[Any]:
    """A sort key that puts `part2` before `part10`."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", name.casefold()))]


def data_files(folder: Path, use: Use, *, needs_columns: bool = False) -> list[Path]:
    """In natural order. It says which files are read, and which are skipped and why."""
    reasons = dict(_walk(folder, set()))
    # The name itself settles `A` against `a`, which would otherwise follow the order of the disk's listing.
    reasons = {path: reasons[path] for path in sorted(reasons, key=lambda one: (natural_order(one.as_posix()), one))}

    def skipped_as(reason: str | None) -> list[Path]:
        return [path for path, why in reasons.items() if why == reason]

    reasons |= _own_outputs(skipped_as(None), use)
    # In a corpus of source code, the scripts are the data.
    code = [path for path in skipped_as(_SCRIPT) if path.suffix.lower() in (".py", ".sh", ".r")]
    if use != "testing" and _size(code) > max(_size(skipped_as(None)), _FEW_SCRIPTS * bool(skipped_as(None))):
        reasons |= {path: _unreadable(path) for path in code}
    if not skipped_as(None):
        reasons |= {path: None for path in skipped_as(_OWN) if own_output(path) == "verdicts"}
    if needs_columns and any(kind_of(path) != TEXT for path in skipped_as(None)):
        reasons |= {path: _NO_COLUMNS for path in skipped_as(None) if kind_of(path) == TEXT}
    reasons |= (other_splits := _of_other_splits(folder, skipped_as(None), use))

    def named(paths: Sequence[Path]) -> str:
        return listed([path.relative_to(folder).as_posix() for path in paths], _MOST_NAMED)

    skips = {why: f"{named(skipped_as(why))} ({why})" for why in dict.fromkeys(reasons.values()) if why}
    if not (files := skipped_as(None)):
        said = f" Skipped: {'; '.join(skips.values())}." * bool(skips)
        raise InputError(f"{folder} holds no text, JSON, CSV, Parquet or Arrow file.{said}")
    may_be_wanted = {
        _NOT_TEXT,
        _BROKEN_LINK,
        _NO_COLUMNS,
        _NO_SPLIT,
        *(other_splits.values() if use == "corpus" else ()),
    }
    doubtful = [skips.pop(why) for why in list(skips) if why in may_be_wanted]
    said = f" Skipped: {'; '.join(skips.values())}." * bool(skips)
    log.info("Reading %s of %s: %s.%s", counted(len(files), "file"), folder, named(files), said)
    if doubtful:
        warn(f"Not read in {folder}: {'; '.join(doubtful)}.")
    return files


def _walk(folder: Path, seen: set[Path]) -> Iterator[tuple[Path, str | None]]:
    """Each file, and each folder that is not entered, with the reason for skipping it if there is one."""
    seen.add(folder.resolve())
    try:
        # Links come last, so that a file is read under its own name.
        children = sorted(folder.iterdir(), key=lambda child: (child.is_symlink(), child.name))
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}.") from None
    for child in children:
        if _OF_A_TOOL.fullmatch(child.name):
            yield child, "hidden, or a tool's own"
        elif not os.path.exists(child):  # noqa: PTH110 - it does not raise on a loop of links
            yield child, _BROKEN_LINK
        elif (real := child.resolve()) in seen or (child.is_dir() and folder.resolve().is_relative_to(real)):
            yield child, "a link to what is read already"
        elif not child.is_dir():
            seen.add(real)
            yield child, _reason_to_skip(child)
        elif kind := store_kind(child):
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


def _own_outputs(files: Sequence[Path], use: Use) -> dict[Path, str]:
    """A corpus may be huge, and one of our tables in it is an error anyway, so few of its files are looked into."""
    if use == "corpus":
        files = [file for file in files if file.suffix in (".html", ".htm", ".csv", ".json", ".jsonl")]
        files = files if len(files) <= _MOST_LOOKED_INTO else [file for file in files if "report" in file.name]
    return {file: _OWN for file in files if own_output(file)}


def _unreadable(file: Path) -> str | None:
    return None if file.is_file() and kind_of(file) else _NOT_TEXT


def _size(files: Sequence[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _of_other_splits(folder: Path, files: Sequence[Path], use: Use) -> dict[Path, str]:
    """The files to skip so that one split is left, each with the reason."""
    splits = {file: split_of(file.relative_to(folder)) for file in files}
    if not files or (use == "corpus" and not _has_splits(folder, splits)):
        return {}
    kept = splits_to_read(set(splits.values()), use)
    return {file: f"the {one} split" if one else _NO_SPLIT for file, one in splits.items() if one not in kept}


def _has_splits(folder: Path, splits: dict[Path, str | None]) -> bool:
    """In a corpus, the_acid_test.txt is of no split. It takes a training file that is named as one of them is."""
    training, others = set[object](), set[object]()
    for file, split in splits.items():
        if split:
            name = file.relative_to(folder)
            for part in (name, *name.parents[:-1]):
                (training if split == "train" else others).update([without_split(part)] * bool(split_of(part)))
    return not training.isdisjoint(others)
