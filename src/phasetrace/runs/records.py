"""The plain records that a run stores."""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from phasetrace.errors import InputError

COLUMNS = ("checkpoint", "stage", "step", "tokens", "measure", "variant", "metric", "value", "low", "high", "n")

# Among the settings of a measure whose method has been corrected, so that its earlier rows stay in their own series.
METHOD = {"method": 2}
# Likewise for a measure on conversations, where each turn has its own context and ends as the template says.
BY_TURN = {"by_turn": True}
# Among the settings of a measure that asks chat models in their templates, and others in plain text.
BY_MODEL = {"chat": "by model"}

Row = dict[str, Any]
Sample = dict[str, Any]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Checkpoint:
    """The address of a model, and its place in training. `source` is a hub name or an absolute path."""

    source: str
    revision: str | None = None
    stage: str | None = None
    step: int | None = None
    tokens: int | None = None

    def __post_init__(self) -> None:
        # Paths and NumPy's integers are natural to pass, and are not JSON.
        object.__setattr__(self, "source", os.fspath(self.source))
        for name in ("step", "tokens"):
            if (value := getattr(self, name)) is not None:
                if not value >= 0:
                    raise InputError(f"A checkpoint's {name} cannot be {value}.")
                object.__setattr__(self, name, round(float(value)))

    @property
    def address(self) -> str:
        return f"{self.source}@{self.revision}" if self.revision else self.source

    @property
    def origin(self) -> str:
        """What the checkpoints of one training have in common: their repository, or their path without its step."""
        return self.source if self.revision or self.step is None else re.sub(r"\d+(?=\D*$)", "", self.source)

    def is_deleted(self) -> bool:
        return Path(self.source).is_absolute() and not Path(self.source).exists()


@dataclass(frozen=True)
class Weights:
    """What a checkpoint's files were. `fingerprint` covers all that loads; `files` digests the weight files alone."""

    fingerprint: str
    files: dict[str, str]
    adapter: bool = False
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Entry:
    """A checkpoint in a run: its weights when last seen, and why its last attempt failed, if it did.

    A step that was measured during training need not have been `saved`.
    """

    checkpoint: Checkpoint
    weights: Weights | None = None
    error: str | None = None
    sequences: int | None = None
    saved: bool = True

    def is_gone(self) -> bool:
        return self.saved and self.checkpoint.is_deleted()


@dataclass(frozen=True)
class Series:
    """One measure under one set of settings. Its measurements form curves, which never mix with another's."""

    measure: str
    settings: Mapping[str, Any]

    @property
    def id(self) -> str:
        return digest([self.measure, self.settings])

    @property
    def is_builtin(self) -> bool:
        """Whether the measure is one of phasetrace's. A user's has the fingerprint of its code among its settings."""
        return "code" not in self.settings

    @property
    def is_geometry(self) -> bool:
        """Whether the measure is phasetrace's `Geometry`, whatever it is named."""
        return self.is_builtin and self.settings.keys() >= {"probe", "pooling", "convention"}

    @property
    def curve(self) -> str:
        """A digest that is equal for the series that may be drawn as one curve.

        A built-in measure whose settings name its probe, task or data measures the same thing under any name. The
        settings of any other measure need not say what it measures, so its name counts too.
        """
        names_its_examples = self.is_builtin and self.settings.keys() & {"probe", "task", "data"}
        return digest(self.settings) if names_its_examples else self.id

    def key(self, checkpoint: Checkpoint, weights: Weights) -> str:
        return digest([checkpoint.address, weights.fingerprint, self.id])


@dataclass
class Measurement:
    """What a measure returns for one model.

    Each row has `variant`, `metric`, `value`, `low`, `high` and `n`. `samples` are completions with their grades, and
    `details` anything else, both as JSON values.
    """

    rows: list[Row] = field(default_factory=list)
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    samples: Sequence[Sample] = field(default_factory=list)
