"""A forecast put to the test: it is made, and then STaR is run from the same checkpoint."""

import math
from dataclasses import dataclass

from phasetrace.analysis.forecast.verdict import NOTHING, RAREST, READY, SATURATED, TOO_EARLY
from phasetrace.measures.behaviour.accuracy import Accuracy
from phasetrace.measures.behaviour.forecast import Forecast
from phasetrace.recipes.framework.curves import Results
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.report.sections.forecasts import Readiness, readiness
from phasetrace.runs.records import Checkpoint
from phasetrace.settings import Count, ValidatedSettings
from phasetrace.sweep.trace import trace
from phasetrace.tasks.task import Task
from phasetrace.training.objectives.star import STaR
from phasetrace.training.train import train

GAIN = 0.1


@dataclass(kw_only=True)
class TrialSizes(ValidatedSettings):
    problems: Count = 256
    samples: Count = 32
    rounds: Count = 7
    round_samples: Count = 3200
    round_steps: Count = 30


@dataclass(frozen=True)
class Trial:
    """`greedy` and `greedy_short` are after each number of rounds; the rest are of the last round's samples."""

    forecast: Readiness
    expected: float
    greedy: list[float]
    greedy_short: list[float]
    sampled: float
    kept_long: float
    sampled_gain: float = 0.0

    @property
    def outcome(self) -> str:
        """The verdict that STaR bore out."""
        if self.greedy[-1] >= self.greedy[0] + GAIN:
            return READY
        if self.greedy[0] > 1 - GAIN:
            return READY if self.sampled_gain >= GAIN / 2 else SATURATED
        return NOTHING if self.kept_long < RAREST else TOO_EARLY

    @property
    def switch_round(self) -> int | None:
        return next((at for at, share in enumerate(self.greedy_short) if share < 0.5), None)


def trial(lab: Workspace, s: TrialSizes, task: Task, start: Checkpoint, name: str, seed: int) -> Trial:
    measure = Forecast(task, samples=s.samples, limit=s.problems, rounds=s.rounds, round_samples=s.round_samples)
    told = trace(start, measure, lab.out(name, "forecast"), device=lab.device)
    star = train(
        start,
        STaR(task, prompts=s.round_samples, round_steps=s.round_steps, track_kl=False),
        measures=Accuracy(task, temperatures=[0], limit=s.problems),
        steps=s.rounds * s.round_steps,
        save_at=[],
        measure_at=[at * s.round_steps for at in range(s.rounds + 1)],
        seed=seed,
        device=lab.device,
        out=lab.out(name, "star"),
    )
    forecast, results = Results.of(told), Results.of(star)
    expected = forecast.last(f"round:{s.rounds - 1}", measure="forecast")
    rounds = [step for step in star.steps() if "kept" in step]
    return Trial(
        readiness(told)[0],
        forecast.last("sampled", measure="forecast") if math.isnan(expected) else expected,
        results.curve("greedy"),
        results.curve("greedy:short", "share"),
        rounds[-1]["accuracy"],
        rounds[-1]["kept_long"],
        rounds[-1]["accuracy"] - rounds[0]["accuracy"],
    )
