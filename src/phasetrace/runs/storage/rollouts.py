"""One checkpoint's scored rollouts as arrays, and how a run stores those that were imported."""

import hashlib
import json
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from phasetrace.errors import InputError
from phasetrace.runs.records import Sample, digest
from phasetrace.runs.storage.atomic_files import read_json, write_file
from phasetrace.runs.storage.manifest import RunFolder

UNKNOWN = -1
# What phasetrace's grader makes of a rollout. The second is right only if tags of reasoning left open are ignored.
WRONG, RIGHT_IF_LENIENT, RIGHT = 0, 1, 2


@dataclass(eq=False)
class Rollouts:
    """The rollouts of one checkpoint on one set of problems. All arrays but `keys` have an entry for each rollout.

    Attributes:
        source: The name that the checkpoints of its training share, usually a path.
        stored_score: Words for the source's own verdicts, such as "the file's score", or None if it has none.
        grader: The name of phasetrace's grader, if it read any of them.
        is_by_grader: Whether that grader decides what is right, and not the source.
        length_unit: `tokens` or `characters`.
        chance: The accuracy that its answers would have if they were dealt to the problems at random, if known.
        keys: For each problem, a digest of its question, by which another checkpoint's is found.
        problem: The index of each rollout's problem.
        correct: 1 or 0; or `UNKNOWN` throughout, if there are neither scores nor reference answers.
        stored: The source's own verdict, likewise.
        reward: The stored reward, or NaN.
        graded: `WRONG`, `RIGHT_IF_LENIENT` or `RIGHT`; or `UNKNOWN` if the grader did not read it.
        finished: 1, 0 if it was cut off, or `UNKNOWN`.
        length: Its length, or `UNKNOWN`.
        samples: The texts of a random sample of the problems, with the grader's verdicts. Each names its `rollout`.
        files: The paths that it was read from.
        least_right: The least `reward` that counts as right, if the reward decides that.
        names: Each problem's id or question, if they were asked for. They are not stored.
    """

    source: str
    step: int | None
    stored_score: str | None
    grader: str | None
    is_by_grader: bool
    length_unit: str
    chance: float | None
    keys: NDArray[np.uint64]
    problem: NDArray[np.int32]
    correct: NDArray[np.int8]
    stored: NDArray[np.int8]
    reward: NDArray[np.float32]
    graded: NDArray[np.int8]
    finished: NDArray[np.int8]
    length: NDArray[np.int32]
    samples: list[Sample] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    least_right: float | None = None
    names: list[str] | None = None

    @property
    def scored_by(self) -> str | None:
        """Words for what decides which are right, or None if nothing does."""
        return f"the {self.grader} grader" if self.is_by_grader else self.stored_score

    @cached_property
    def drawn(self) -> NDArray[np.int64]:
        """The number of each problem's rollouts."""
        return np.bincount(self.problem, minlength=len(self.keys))

    @cached_property
    def right(self) -> NDArray[np.int64]:
        """The number of each problem's rollouts that count as right."""
        return self.count(self.correct == 1)

    @property
    def wrong_form(self) -> NDArray[np.bool_]:
        """Which rollouts finished with the right answer, and still count as wrong."""
        return np.asarray((self.correct == 0) & (self.graded > WRONG) & (self.finished != 0))

    @cached_property
    def is_checked(self) -> NDArray[np.bool_]:
        """For each problem, whether the grader read all its rollouts."""
        return np.asarray(self.count(self.graded == UNKNOWN) == 0)

    def count(self, chosen: NDArray[np.bool_]) -> NDArray[np.int64]:
        """Return how many of each problem's rollouts are among the chosen."""
        return np.bincount(self.problem[chosen], minlength=len(self.keys))


def store_rollouts(run: RunFolder, rollouts: Rollouts) -> None:
    """Store rollouts in a run, in place of any of the same source and step."""
    values = {item.name: getattr(rollouts, item.name) for item in fields(rollouts) if item.name != "names"}
    arrays = {name: values.pop(name) for name in list(values) if isinstance(values[name], np.ndarray)}
    path, content = _path_of(run, rollouts), safetensors.numpy.save(arrays)
    # The arrays have a name of their own, so that a kill between the two writes leaves the earlier pair whole.
    values["arrays"] = f"{path.stem}-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"
    for target, encoded in ((path.with_name(values["arrays"]), content), (path, json.dumps(values).encode())):
        if not target.is_file() or target.read_bytes() != encoded:
            write_file(target, encoded)
    for old in path.parent.glob(f"{path.stem}-*.safetensors"):
        if old.name != values["arrays"]:
            old.unlink()


def refuse_to_drop_shards(run: RunFolder, rollouts: Rollouts) -> None:
    """Raise an `InputError` if storing these would replace the rollouts of other files that still exist."""
    earlier = read_json(path)["files"] if (path := _path_of(run, rollouts)).is_file() else []
    if missing := [name for name in earlier if name not in rollouts.files and Path(name).exists()]:
        raise InputError(
            f"{missing[0]} is another part of these rollouts, and is imported already. Import them together."
        )


def _path_of(run: RunFolder, rollouts: Rollouts) -> Path:
    return Path(run) / "rollouts" / f"{digest([rollouts.source, rollouts.step])}.json"


def read_stored_rollouts(run: RunFolder) -> list[Rollouts]:
    """Return the rollouts that a run has imported, by source and then by step."""
    found = []
    for path in (Path(run) / "rollouts").glob("*.json"):
        values: dict[str, Any] = read_json(path)
        try:
            values |= safetensors.numpy.load(path.with_name(values.pop("arrays")).read_bytes())
            found.append(Rollouts(**values))
        except (OSError, KeyError, TypeError, safetensors.SafetensorError) as error:
            raise InputError(f"{path} or its arrays are damaged: {error}. Import the rollouts again.") from None
    return sorted(found, key=lambda rollouts: (rollouts.source, rollouts.step or 0))
