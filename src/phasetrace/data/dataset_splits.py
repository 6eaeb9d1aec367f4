"""Tell which split (train, validation, dev or test) a file or row is in, and which splits to read for each use."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Literal

# What the data is read for, which decides between the splits of a data set.
Use = Literal["training", "testing", "corpus"]

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("validation", "valid", "val", "eval"), "validation"),
    "dev": "dev",
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def split_named(name: str) -> str | None:
    """Return the split that a word of `name` gives, as in `wiki.test.raw`, `gsm8kTest` or `trainset`, or None."""
    named = set(filter(None, map(_split_of_word, _WORD.findall(name))))
    # `eval` as often says what a file is for.
    named = named & {"train", "test"} or named
    return named.pop() if len(named) == 1 else None


def split_of(path: Path) -> str | None:
    """Return the split that a file's name gives, or else the nearest folder's, or None."""
    named = list(filter(None, map(split_named, reversed(path.parts))))
    return next((split for split in named if split in ("train", "test")), named[0] if named else None)


def without_split(path: Path) -> tuple[str, ...]:
    """Return the words of a path but those that name a split. They are equal for the same file of two splits."""
    return tuple(word.lower() for word in _WORD.findall(path.as_posix()) if not _split_of_word(word))


def splits_to_read(present: Collection[str | None], use: Use) -> set[str | None]:
    """Choose among the splits that are `present`, where None stands for data of no split."""
    if use == "testing":
        best = next((split for split in ("test", "validation", "dev", None) if split in present), "train")
        return {best, None} if len({*present} - {None}) == 1 else {best}
    return {"train", None} & {*present} or {next(split for split in ("dev", "validation", "test") if split in present)}


def _split_of_word(word: str) -> str | None:
    return _SPLITS.get(re.sub(r"(set|data|split)$", "", word.lower()))
