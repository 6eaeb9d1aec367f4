"""A training job: the checked arguments of one call of `train`, whether they come from Python or a settings file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.errors import InputError
from phasetrace.measures.base import Measure
from phasetrace.settings import build, refuse_unknown
from phasetrace.sweep.setup import parse_load_options
from phasetrace.sweep.step_schedule import scheduled_steps
from phasetrace.training.objectives.base import Objective
from phasetrace.training.objectives.training_data import TrainingData
from phasetrace.training.options import TrainingOptions

# `train` saves Hugging Face models, and so takes no loader.
_OF_A_LOADER = ("loader", "lm_head", "blocks")
SETTINGS = [field.name for field in (*fields(TrainingOptions), *fields(LoadOptions)) if field.name not in _OF_A_LOADER]
# What a settings file did to a measure whose examples it left to the defaults.
MeasureChoices = dict[str, Literal["default", "adjusted", "off"]]


@dataclass
class TrainingJob:
    """What to train and how. The first five fields are the arguments of `train`.

    Attributes:
        config: The content of the settings file, if there is one, for the run to keep.
        measure_choices: By name, the measures that this file left as they are by default, adjusted or turned off.
        options: The loop's part of `settings`. The defaults are filled in once the model and the data are known.
    """

    model: Any
    objective: Objective
    out: Path
    measures: Measure | Sequence[Measure]
    settings: Mapping[str, Any]
    config: Mapping[str, Any] | None = None
    measure_choices: MeasureChoices = field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.objective, type) or not isinstance(self.objective, Objective):
            raise InputError(f"Give an objective such as SFT(rows), or your own Objective; not {self.objective!r:.60}.")
        if not isinstance(getattr(self.objective, "data", None), TrainingData):
            raise InputError("An objective's `data` must be Examples(...), a Task, or a task's demonstrations.")
        refuse_unknown(self.settings, SETTINGS, "train")
        self.options = build(TrainingOptions, self._settings_of(TrainingOptions), "train")
        for name in ("save_at", "measure_at"):
            scheduled_steps(getattr(self.options, name) or [], 1, name)

    @cached_property
    def load_options(self) -> LoadOptions:
        """The loading part of `settings`. It is read late, since the device depends on the process group."""
        return parse_load_options(self._settings_of(LoadOptions))

    def _settings_of(self, options_class: Any) -> dict[str, Any]:
        return {name: self.settings[name] for name in options_class.__dataclass_fields__ if name in self.settings}
