"""`Forecast`: whether a model is ready for RL on a task, and what RL would do, from samples alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from phasetrace.analysis.forecast.rows import ForecastSettings, add_forecast
from phasetrace.errors import InputError
from phasetrace.measures.behaviour.accuracy import Accuracy, StoredSamples
from phasetrace.models.lm import LM
from phasetrace.runs.records import Measurement
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.settings import Count, Positive, plain_values


@dataclass(eq=False, kw_only=True)
class Forecast(Accuracy):
    """Measures `Accuracy` greedily and by sampling, and forecasts from those samples what STaR and GRPO would do.

    docs/methods/rl.md explains the method and its rows.

    Args:
        task: A `Task` whose answers are written, not chosen.
        samples: The number of sampled answers to each test problem, at least 4.
        temperature: The temperature at which the RL would sample.
        reward: Whether the RL would reward a right `"answer"`, or only a right `"trace"`.
        rounds: The number of rounds of STaR to forecast.
        round_samples: The number of samples that STaR would draw in a round.
        group_sizes: The sizes of GRPO's groups to forecast.
        pass_at: Values of k to extrapolate pass@k to, beside the usual ones up to 16 times `samples`.
        limit: Ask only this many of the first test problems.
        max_new_tokens: The most tokens of an answer. By default the task decides.
        seed: The seed of the sampling.
        name: What its rows are called in a run.
    """

    temperatures: Sequence[float] = field(default=(0, 1), init=False)
    index: Any = field(default=None, init=False)
    samples: Annotated[int, Field(ge=4)] = 16
    temperature: Positive = 1.0
    reward: Literal["answer", "trace"] = ForecastSettings.reward
    rounds: Count = ForecastSettings.rounds
    round_samples: Count = ForecastSettings.round_samples
    group_sizes: Sequence[Count] = ForecastSettings.group_sizes
    pass_at: Sequence[Count] = ()
    name: str = "forecast"

    runs_on_every_process = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.problems[0].choices:
            raise InputError("A forecast needs written answers, and this task is scored by its choices.")
        if not (sizes := sorted(set(self.group_sizes))):
            raise InputError("A forecast needs at least one group size.")
        self.temperatures = [0.0, float(self.temperature)]
        self._filtering = ForecastSettings(
            reward=self.reward,
            rounds=self.rounds,
            round_samples=self.round_samples,
            group_sizes=sizes,
            pass_at=sorted(set(self.pass_at)),
        )

    def prepare(self, inputs: Inputs) -> Mapping[str, Any]:
        """Return the settings of the series. `inputs` says which problems the checkpoints were trained on."""
        return {**super().prepare(inputs), "forecast": plain_values(self._filtering)}

    def __call__(self, lm: LM, stored: StoredSamples = ()) -> Measurement:
        """Measure a model, starting from any `stored` samples as `Accuracy` does."""
        return add_forecast(super().__call__(lm, stored), self._filtering)
