"""The public runs of RL in the data folder, and the forecast's errors on them when it is fitted to others."""

from dataclasses import dataclass

import numpy as np
from scipy import optimize

from phasetrace.analysis.forecast.public_runs import Chances, Effect
from phasetrace.ingest.rollouts.options import RolloutOptions
from phasetrace.ingest.rollouts.reader import read_rollouts
from phasetrace.stats.beta_binomial import Counts

METHODS = ("forecast", "no change", "the same gain for all", "shrunk counts")


@dataclass
class Result:
    """One training on one set of problems. `shared` indexes the problems from before that it has too."""

    training: str
    before: object
    shared: np.ndarray
    after: np.ndarray

    def __post_init__(self):
        self.chances, self.raw = Chances(self.before), (self.before.right / self.before.drawn)[self.shared]

    def effect(self, chosen=slice(None)):
        def errors(values):
            return (self.chances.after(*values)[self.shared] - self.after)[chosen]

        mended, log_factor = optimize.least_squares(errors, [0.5, 1], bounds=([0, -9], [1, 9])).x
        return Effect(mended if self.before.grader else None, log_factor, (self.after - self.raw)[chosen].mean())

    def predictions(self, effects):
        """Each problem's accuracy by each of `METHODS`."""
        known = effects if any(effect.mended is not None for effect in effects) else [effects[0]._replace(mended=0)]
        same_gain = np.clip(self.raw + np.mean([effect.gain for effect in effects]), 0, 1)
        shrunk = Counts.of(self.before.drawn, self.before.right).amplified()
        return np.array([self.chances.expected(known)[self.shared], self.raw, same_gain, shrunk[self.shared]])

    def errors_on_other_problems(self):
        even = np.arange(len(self.after)) % 2 == 0
        predicted = np.where(even, self.predictions([self.effect(~even)]), self.predictions([self.effect(even)]))
        return predicted - self.after


def read(path):
    return read_rollouts(path, RolloutOptions())


def public_results(runs):
    def paired(training, before, after):
        _, first, second = np.intersect1d(before.keys, after.keys, return_indices=True)
        return Result(training, before, first, (after.right / after.drawn)[second])

    folder, results = runs / "rl_before_after", {}
    before = {name: read(folder / f"original_to_{name}.json.gz")[0] for name in ("algebra", "geometry", "graphs")}
    for path in sorted(folder.glob("*_qwen_*")):
        training, problems = path.name.split("_")[0], path.name.split("_to_")[1].split(".")[0]
        results[f"{training} on {problems}"] = paired(training, before[problems], read(path)[0])
    first, *_, last = read(runs / "one_shot_rlvr" / "acc_step_500.json.gz")
    return results | {"one-shot on maths": paired("one-shot", first, last)}


def held_out(results):
    """For each result, the errors of each method and whether the range holds, with its whole training left out."""
    effects, found = {name: result.effect() for name, result in results.items()}, {}
    for name, result in results.items():
        others = [effects[other] for other in results if results[other].training != result.training]
        factors = [effect.log_factor for effect in others]
        low, high = (result.chances.after(*end)[result.shared].mean() for end in ((0, min(factors)), (1, max(factors))))
        found[name] = result.predictions(others) - result.after, (low, result.after.mean(), high)
    return effects, found


def rms(errors):
    return np.sqrt((errors**2).mean(axis=1))


def subsample(rollouts, count, rng):
    """Rows of counts, for a random `count` of each problem's samples."""
    right = rng.hypergeometric(rollouts.right, rollouts.drawn - rollouts.right, count)
    return [{"problem_id": index, "n": count, "correct": int(hits)} for index, hits in enumerate(right)]
