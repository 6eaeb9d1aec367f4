"""Number the problems in a stream of rollouts, apart for each checkpoint, without holding their texts."""

import hashlib
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from phasetrace.data.formats.number_parsing import looks_numeric, parse_number
from phasetrace.data.records import DataFile, column_key
from phasetrace.data.rollouts import columns
from phasetrace.data.rollouts.batches import RolloutBatch
from phasetrace.data.rollouts.sources import training_and_step
from phasetrace.data.step_names import model_and_step
from phasetrace.errors import warn
from phasetrace.tasks.rows.cells import ANSWER_COLUMNS


class Origin(NamedTuple):
    """The checkpoint that some rollouts come from: its training's name, and its step if that is known."""

    source: str
    step: int | None


class ProblemIndex:
    """The problems seen so far.

    Attributes:
        origins: The number of each checkpoint, in the order in which they were met.
        origin_of: For each problem, the number of its checkpoint.
        keys: For each problem, the digest of its question.
        files: For each checkpoint, the paths that it was read from.
        names: Each problem's id or question, if they are kept.
    """

    def __init__(self, *, keeps_names: bool) -> None:
        self.origins: dict[Origin, int] = {}
        self.origin_of, self.keys = array("i"), array("Q")
        self.files = defaultdict[int, dict[str, None]](dict)
        self.names: list[str] | None = [] if keeps_names else None
        self._numbers: dict[int, int] = {}
        self._repeats, self._first_repeat = Counter[int](), dict[tuple[object, ...], str]()
        self._origin = cache(self._find_origin)

    def number_rows(self, batch: RolloutBatch, names: Sequence[str | None]) -> NDArray[np.int32]:
        """Return the problem of each row. `names` tell the problems apart, and a row with none is one of its own."""
        spelling, column = batch.layout.spelling, column_key(str(batch.layout.fields.get("problem_id")))
        labels = [name for name in columns.POLICY if name in spelling]
        labels += [name for name in (*columns.STEP, "epoch") if name in spelling][:1]
        cells = list(zip(*(batch.first_filled([name]) for name in labels), strict=True)) or [()] * len(names)
        by_cells = {row: self._origin(batch.file, batch.source, tuple(labels), row) for row in dict.fromkeys(cells)}
        origins = list(map(by_cells.__getitem__, cells))
        names = names if all(names) else [name or batch.record(row).where for row, name in enumerate(names)]
        within = [batch.first_filled([name]) for name in columns.WITHIN if name in spelling and name != column]
        # verl's `input` leaves out images, so that problems which differ may share one.
        within += [batch.first_filled(ANSWER_COLUMNS)] if column in ("input", "query") else []
        hashes = list(map(hash, zip(origins, names, *within, strict=True)))
        new = {code: row for row, code in enumerate(hashes) if code not in self._numbers}
        questions = batch.first_filled(columns.QUESTION) if new and column not in columns.QUESTION else names
        for code, row in new.items():
            self._numbers[code] = len(self.keys)
            self.origin_of.append(origins[row])
            is_unique = column in ("question", "prompt") and not within
            self.keys.append(self._key(origins[row], questions[row] or names[row] or "", is_unique))
            if self.names is not None:
                self.names.append(names[row] or "")
        return np.fromiter(map(self._numbers.__getitem__, hashes), np.int32, len(hashes))

    def _key(self, origin: int, question: str, is_unique: bool) -> int:
        """Return a question's digest. A second problem with the same question gets the next number."""
        key = question_digest(question)
        if is_unique:
            return key
        self._repeats[key + origin] += 1
        return key + self._repeats[key + origin] - 1

    def _find_origin(
        self, file: DataFile | None, source: str, labels: tuple[str, ...], cells: tuple[str | None, ...]
    ) -> int:
        name, step = training_and_step(file.path) if file else (source, None)
        parts: list[str] = []
        for label, cell in ((label, cell) for label, cell in zip(labels, cells, strict=True) if cell is not None):
            if label in columns.STEP:
                with suppress(ValueError, OverflowError):
                    step = round(parse_number(cell, None, count=True))
                    # As in verl's `50.jsonl` and TRL's `completions_00050.parquet`.
                    name = re.sub(rf"[-_/]0*{step}$", "", name)
                    continue
            if label in columns.REPEATS and looks_numeric(cell):
                if self._first_repeat.setdefault((file, label), cell) != cell:
                    warn(
                        f"{source}: rows that differ in {label} are pooled as samples of one model. If they are not, "
                        f"give --column step={label}."
                    )
                continue
            model, found = (f"temperature {cell}", None) if label == "temperature" else model_and_step(cell)
            parts, step = [*parts, model], step if found is None else found
        number = self.origins.setdefault(Origin("/".join(filter(None, [name, *parts])), step), len(self.origins))
        self.files[number] |= dict.fromkeys([str(file.path.resolve())] if file else [])
        return number


def question_digest(question: str) -> int:
    """Return a number under 2**62 that is the same for the same question, in any process."""
    return int.from_bytes(hashlib.blake2b(question.strip().encode(errors="replace"), digest_size=8).digest()) >> 2
