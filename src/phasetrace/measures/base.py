"""What a sweep asks of a measure."""

from collections.abc import Mapping
from typing import Any, Protocol

from phasetrace.models.lm import LM
from phasetrace.runs.records import Measurement
from phasetrace.runs.storage.inputs import Inputs


class Measure(Protocol):
    """A function of a model that does not know who called it."""

    name: str

    def prepare(self, inputs: Inputs) -> Mapping[str, Any]:
        """Read what is needed, through the run's stored inputs, and return every setting that affects the result."""

    def __call__(self, lm: LM) -> Measurement: ...
