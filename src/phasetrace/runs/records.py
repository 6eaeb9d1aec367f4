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

from phasetrace.data.step_names import STATE_SUFFIXES, stage_and_step
from phasetrace.errors import InputError

COLUMNS = ("checkpoint", "stage", "step", "tokens", "measure", "variant", "metric", "value", "low", "high", "n")

# A measure whose method has been corrected adds this to its settings, so that earlier rows stay in their own series.
METHOD = {"method": 2}
# So does a measure on conversations, in which each turn has its own context and ends as the template says.
BY_TURN = {"by_turn": True}
# A measure adds this if it prompts chat models through their templates, and other models in plain text.
BY_MODEL = {"chat": "by model"}

# A measure adds this if it is given token ids, and so needs no tokenizer.
TOKEN_IDS = {"token_ids": True}

# The probe of a geometry whose features another program computed.
SAVED_FEATURES = "saved features"

# One value of one metric, under the keys in `COLUMNS`.
Row = dict[str, Any]
# One completion, with its prompt and its grade.
Sample = dict[str, Any]


def number_types(rows: Sequence[Row]) -> dict[str, str]:
    """Return Arrow's type for each column of numbers. Imported tokens may be fractions, as in a table of billions."""
    whole = [name for name in ("step", "tokens", "n") if not any(_is_fraction(row.get(name)) for row in rows)]
    return {name: "int64" if name in whole else "float64" for name in ("step", "tokens", "n", "value", "low", "high")}


def _is_fraction(value: Any) -> bool:
    return isinstance(value, float) and not value.is_integer()


def digest(value: Any) -> str:
    """Return a hash of a JSON value, in 16 hex digits. The order of a dictionary's keys does not affect it."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Checkpoint:
    """Where a model is found, and its place in training. Making one loads nothing.

    Attributes:
        source: A repository on the hub, or an absolute path.
        revision: The branch, tag or commit on the hub.
        stage: The name of the stage of training, such as `pretrain` or `sft`.
        step: The number of training steps up to it, if that is known.
        tokens: The number of tokens trained on up to it, if that is known.
    """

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
        """The string that identifies it in rows: `source`, or `source@revision`."""
        return f"{self.source}@{self.revision}" if self.revision else self.source

    @property
    def origin(self) -> str:
        """The name that one training's checkpoints share: their repository, or their path without its step."""
        if self.revision or self.step is None:
            return self.source
        # A file's name may count more than the step, as Lightning's `epoch=3-step=500-val_loss=2.41.ckpt` does.
        if self.source.endswith(STATE_SUFFIXES):
            path = Path(self.source)
            folder = path.parent.name if stage_and_step(path.parent.name)[1] != self.step else "step"
            return str(path.parent.parent / folder / re.sub(r"[\d.]+", "", path.name))
        return re.sub(r"\d+(?=\D*$)", "", self.source)

    def is_deleted(self) -> bool:
        """Return whether it is a local checkpoint whose path no longer exists."""
        return Path(self.source).is_absolute() and not Path(self.source).exists()


@dataclass(frozen=True)
class Weights:
    """The digests of a checkpoint's files, by which a change to them is noticed.

    Attributes:
        fingerprint: One digest of everything that is loaded: the weights, the config and the tokenizer.
        files: The digest of each weight file, by name.
        adapter: Whether the weights are an adapter on a base model.
        notes: Warnings about the files, for the user.
    """

    fingerprint: str
    files: dict[str, str]
    adapter: bool = False
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Entry:
    """A checkpoint as a run's manifest lists it.

    Attributes:
        checkpoint: Its address and its place in training.
        weights: The digests of its files when they were last seen, or None if they are unknown.
        error: Why the last attempt to measure it failed, if it did.
        sequences: The number of sequences trained on up to it, if that is known.
        saved: False for a step that was measured during training but never written to disk.
    """

    checkpoint: Checkpoint
    weights: Weights | None = None
    error: str | None = None
    sequences: int | None = None
    saved: bool = True

    def is_gone(self) -> bool:
        """Return whether the checkpoint was once on the local disk and has been deleted."""
        return self.saved and self.checkpoint.is_deleted()


@dataclass(frozen=True)
class Series:
    """One measure under one set of settings. Its measurements form curves, which never mix with another's.

    Attributes:
        measure: The measure's name in the run.
        settings: Everything that affects its results, as JSON values.
    """

    measure: str
    settings: Mapping[str, Any]

    @property
    def id(self) -> str:
        """The digest of the name and the settings, which identifies the series in a run."""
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
        """Return the digest under which this series' measurement of these weights is stored."""
        return digest([checkpoint.address, weights.fingerprint, self.id])


@dataclass
class Measurement:
    """What a measure returns for one model.

    Attributes:
        rows: The metrics. Each is a dictionary of `variant`, `metric` and `value`, and where they apply the 95% bounds
            `low` and `high` and the sample size `n`.
        arrays: NumPy arrays to store, by name. `Run.arrays` returns them.
        details: Anything else to store, as JSON values.
        notes: Warnings for the user, which the report shows.
        samples: Completions with their grades, as JSON values. `Run.samples` returns them.
    """

    rows: list[Row] = field(default_factory=list)
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    samples: Sequence[Sample] = field(default_factory=list)
