"""Whether a model is ready for RL on a task, and what that will do."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from phasetrace.analysis.forecast.forecast import Filtering, add_forecast
from phasetrace.errors import InputError
from phasetrace.measures.behaviour.accuracy import Accuracy
from phasetrace.models.lm import LM
from phasetrace.runs.records import Measurement
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.settings import Count, Positive, Seed, ValidatedSettings, plain_values
from phasetrace.tasks.scores import Sample


@dataclass(eq=False)
class Forecast(ValidatedSettings):
    """Answers each test problem greedily and `samples` times, and forecasts `rounds` of STaR and GRPO's groups.

    `temperature`, `reward` and `round_samples` are those that the RL would use.
    """

    task: Any
    _: KW_ONLY
    samples: Annotated[int, Field(ge=4)] = 16
    temperature: Positive = 1.0
    reward: Literal["answer", "trace"] = Filtering.reward
    rounds: Count = Filtering.rounds
    round_samples: Count = Filtering.round_samples
    group_sizes: Sequence[Count] = Filtering.group_sizes
    limit: Count | None = None
    max_new_tokens: Count | None = None
    seed: Seed = 0
    name: str = "forecast"

    _splits = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._filtering = Filtering(
            reward=self.reward,
            rounds=self.rounds,
            round_samples=self.round_samples,
            group_sizes=sorted(set(self.group_sizes)),
        )
        if not self.group_sizes:
            raise InputError("A forecast needs at least one group size.")
        sampling = {name: getattr(self, name) for name in ("samples", "limit", "max_new_tokens", "seed", "name")}
        self._accuracy = Accuracy(self.task, temperatures=[0, self.temperature], **sampling)
        if not self._accuracy.temperatures:
            raise InputError("A forecast needs written answers, and this task is scored by its choices.")

    def prepare(self, inputs: Inputs) -> Mapping[str, Any]:
        settings = self._accuracy.prepare(inputs)
        self.task = self._accuracy.task
        return {**settings, "forecast": plain_values(self._filtering)}

    def builds_on(self, earlier: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
        return self._accuracy.builds_on(earlier, now)

    def __call__(self, lm: LM, stored: Iterable[tuple[int | None, Iterable[Sample]]] = ()) -> Measurement:
        return add_forecast(self._accuracy(lm, stored), self._filtering)
