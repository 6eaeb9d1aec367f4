"""The `Measure` protocol, and the optional abilities that a measure can have. docs/guides/extending.md is the guide."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, SupportsFloat, runtime_checkable

from numpy.typing import NDArray

from phasetrace.checkpoints.series import ModelSource
from phasetrace.measures.feature_request import FeatureRequest
from phasetrace.models.lm import LM
from phasetrace.runs.records import Checkpoint, Measurement
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.tasks.task import Task

Result = Measurement | Mapping[str, SupportsFloat] | SupportsFloat
# Each layer's matrix by the layer's name, such as `last` or `layer-3`.
Features = Mapping[str, NDArray[Any]]


class Measure(Protocol):
    """A measurement of one checkpoint: a function of an `LM`, or an object that is called with one.

        def mean_norm(lm):
            return np.linalg.norm(lm.features(texts), axis=1).mean()

        trace("out/my-training", mean_norm, out="runs/norms")

    Everything else is optional, and the built-in measures use the same attributes and methods as anyone's.

    Attributes:
        name: See `HasName`.
        prepare: See `HasSettings`.
        feature_request: See `UsesFeatures`.
        reference_checkpoint: See `UsesReference`.
        save_reference: See `SavesReference`.
        task: See `HasTask`.
        can_reuse_samples: See `ReusesSamples`.
        estimate_memory: See `EstimatesMemory`.
        runs_on_every_process: Under torchrun, the main process alone calls a measure. If its class sets this to
            True, every process calls it, and they divide the work of the `LM`'s methods. All must then make the same
            calls in the same order, and only the main process may read the matrices in `features`. A subclass may
            break that promise, so it does not inherit the setting.
    """

    def __call__(self, lm: LM, /, *args: Any, **kwargs: Any) -> Result:
        """Measure the model.

        Args:
            lm: The checkpoint's model with its tokenizer.
            *args: Nothing else is passed by position.
            **kwargs: `features`, `reference` and `stored`, each only if the measure has the matching ability and a
                parameter of that name.

        Returns:
            A number, a mapping from metric names to numbers, or a `Measurement`.
        """


@runtime_checkable
class HasName(Protocol):
    """A measure that says what its rows are called in a run. Any other goes by the name of its function or class."""

    name: str


@runtime_checkable
class HasSettings(Protocol):
    """A measure that says what its result depends on. For one that does not, the values that it holds count."""

    def prepare(self, inputs: Inputs) -> Mapping[str, Any]:
        """Read the measure's data, once, before any model is measured.

        Args:
            inputs: The run's store for copies of what its measures read.

        Returns:
            Every setting that affects the result, as JSON values. Other settings start a new series.
        """


@runtime_checkable
class UsesFeatures(Protocol):
    """A measure that declares the hidden states it needs, so that it can share a forward pass with other measures.

    It is called with `features`, which maps each layer's name, such as `last` or `layer-3`, to a matrix.
    """

    feature_request: FeatureRequest | None


@runtime_checkable
class UsesReference(Protocol):
    """A measure that compares each checkpoint of a sweep with the `"first"` one, the `"previous"` one, or a model.

    It is called with `reference`, a `ReferenceCheckpoint`.
    """

    reference_checkpoint: ModelSource | None


@runtime_checkable
class SavesReference(Protocol):
    """A measure with a `reference_checkpoint` that keeps only a part of that model, on disk.

    Its `reference` is then a `SavedReference`, and it also works while a model is trained or followed.
    """

    def save_reference(self, lm: LM, folder: Path, features: Features) -> None:
        """Write what later comparisons need of a reference.

        Args:
            lm: The reference's model.
            folder: An empty folder.
            features: The model's features for the measure's `feature_request`. Empty if there is no request.
        """


@runtime_checkable
class HasTask(Protocol):
    """A measure on the test problems of a task. Trainings that branch from its run keep those problems held out."""

    task: Task


@runtime_checkable
class ReusesSamples(Protocol):
    """A measure that can start from the completions that a run has stored for the same weights under other settings.

    It is called with `stored`, which yields pairs of a `max_new_tokens` and the samples drawn under that limit.
    """

    def can_reuse_samples(self, earlier: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
        """Return whether samples that were drawn under the `earlier` settings are valid under those of `now`."""


@runtime_checkable
class EstimatesMemory(Protocol):
    """A measure that tells a dry run how much memory it takes. Any other measure is assumed to need a KV cache."""

    def estimate_memory(self, width: int, blocks: int, spare_bytes: int, forward_bytes: int) -> tuple[int, int]:
        """Return the bytes of main memory and of scratch disk that measuring one model takes.

        Args:
            width: The model's hidden size.
            blocks: Its number of transformer blocks.
            spare_bytes: The main memory that is free beside its weights.
            forward_bytes: How much of that its forward passes take.
        """


@dataclass(frozen=True)
class ReferenceCheckpoint:
    """The model that a measure compares a checkpoint with.

    Attributes:
        checkpoint: Its address, stage and step.
        lm: The loaded model.
        features: Its features for the measure's `feature_request`, by layer name. Empty if there is no request.
    """

    checkpoint: Checkpoint
    lm: LM
    features: Features


@dataclass(frozen=True)
class SavedReference:
    """The reference of a measure that has `save_reference`.

    Attributes:
        checkpoint: Its address, stage and step.
        folder: What that method wrote for it.
    """

    checkpoint: Checkpoint
    folder: Path


def measured_task(measure: Measure) -> Task | None:
    """Return the task on whose `test_problems` a measure is taken, or None if it has no task."""
    return measure.task if isinstance(measure, HasTask) and isinstance(measure.task, Task) else None


def requested_features(measure: Measure) -> FeatureRequest | None:
    """Return the features that a measure has declared and can be called with, if any."""
    return measure.feature_request if isinstance(measure, UsesFeatures) and accepts(measure, "features") else None


def requested_reference(measure: Measure) -> ModelSource | None:
    """Return `"first"`, `"previous"` or the model that a measure compares checkpoints with, if any."""
    return measure.reference_checkpoint if isinstance(measure, UsesReference) else None


def runs_on_every_process(measure: Measure) -> bool:
    """Return whether a measure's own class, and not just a base class, sets `runs_on_every_process`."""
    return vars(type(measure)).get("runs_on_every_process") is True


def accepts(measure: Measure, keyword: str) -> bool:
    """Return whether a measure has a parameter of this name. A subclass may have left out one that its base has."""
    return keyword in inspect.signature(measure).parameters
