"""Tests a forecast of RL: it makes the forecast for a checkpoint, and then runs STaR from that checkpoint."""

import math
from dataclasses import dataclass

from phasetrace import Accuracy, Checkpoint, Forecast, STaR, Task, readiness, trace, train
from phasetrace.analysis.forecast.readiness import Readiness
from phasetrace.analysis.forecast.verdict import NOTHING, RAREST, READY, SATURATED, TOO_EARLY
from phasetrace.keys import GREEDY, SAMPLED, format_variant, round_variant
from phasetrace.recipes.framework.curves import read_curves
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.settings import Count, ValidatedSettings

# The least gain in greedy accuracy by which STaR counts as having helped.
MIN_GAIN = 0.1


@dataclass(kw_only=True)
class TrialSettings(ValidatedSettings):
    """How many problems and samples a forecast is made from, and the number and size of the rounds of STaR."""

    problems: Count = 256
    samples: Count = 32
    rounds: Count = 7
    round_samples: Count = 3200
    round_steps: Count = 30


@dataclass(frozen=True)
class ForecastTrial:
    """A forecast for one checkpoint, beside what STaR then did from it.

    Attributes:
        forecast: The forecast's verdict.
        expected: The sampled accuracy that it predicted for the last round.
        greedy: Greedy accuracy after 0, 1, 2, ... rounds.
        greedy_short: The share of greedy answers that were short, after each of those.
        sampled: The accuracy of the last round's samples.
        kept_long: The share of long answers among the samples that the last round kept.
        sampled_gain: How much more accurate the last round's samples were than the first round's.
    """

    forecast: Readiness
    expected: float
    greedy: list[float]
    greedy_short: list[float]
    sampled: float
    kept_long: float
    sampled_gain: float = 0.0

    @property
    def outcome(self) -> str:
        """The verdict that the forecast should have given, going by what STaR did."""
        if self.greedy[-1] >= self.greedy[0] + MIN_GAIN:
            return READY
        if self.greedy[0] > 1 - MIN_GAIN:
            return READY if self.sampled_gain >= MIN_GAIN / 2 else SATURATED
        return NOTHING if self.kept_long < RAREST else TOO_EARLY

    @property
    def switch_round(self) -> int | None:
        """The number of rounds after which most greedy answers were no longer short, or None if they stayed short."""
        return next((rounds for rounds, share in enumerate(self.greedy_short) if share < 0.5), None)


def run_trial(
    workspace: Workspace, settings: TrialSettings, task: Task, start: Checkpoint, name: str, seed: int
) -> ForecastTrial:
    """Forecast STaR from the checkpoint `start` and then run it, in two runs whose names begin with `name`."""
    problems, rounds, round_samples = settings.problems, settings.rounds, settings.round_samples
    measure = Forecast(task, samples=settings.samples, limit=problems, rounds=rounds, round_samples=round_samples)
    forecast_run = trace(start, measure, **workspace.trace_options(name, "forecast"))
    star_run = train(
        start,
        STaR(task, prompts=round_samples, round_steps=settings.round_steps, track_kl=False),
        measures=Accuracy(task, temperatures=[0], limit=problems),
        steps=rounds * settings.round_steps,
        save_at=[],
        measure_at=[index * settings.round_steps for index in range(rounds + 1)],
        seed=seed,
        **workspace.trace_options(name, "star"),
    )
    forecast, star = read_curves(forecast_run), read_curves(star_run)
    expected = forecast.final(round_variant(rounds - 1), measure="forecast")
    round_logs = [step for step in star_run.steps() if "kept" in step]
    return ForecastTrial(
        forecast=readiness(forecast_run)[0],
        expected=forecast.final(SAMPLED, measure="forecast") if math.isnan(expected) else expected,
        greedy=star.curve(GREEDY),
        greedy_short=star.curve(format_variant(GREEDY, "short"), "share"),
        sampled=round_logs[-1]["accuracy"],
        kept_long=round_logs[-1]["kept_long"],
        sampled_gain=round_logs[-1]["accuracy"] - round_logs[0]["accuracy"],
    )
