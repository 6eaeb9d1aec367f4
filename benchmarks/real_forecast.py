"""The forecast beside its baselines on public runs of RL, and the warnings on simulated runs.

python benchmarks/real_forecast.py DATA
"""

import sys
from collections import Counter
from itertools import chain
from pathlib import Path

import numpy as np

from phasetrace import forecast_rollouts
from phasetrace.analysis.rollouts.gain import split_gain
from phasetrace.analysis.rollouts.warning_signs import warning_signs

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import real_rl
from support.simulated_rl import FAULTS, simulated_counts, simulated_run, steady_run


def per_problem(runs):
    results = real_rl.public_results(runs)
    effects, found = real_rl.held_out(results)
    print(f"Root mean squared error of a problem's accuracy, for: {', '.join(real_rl.METHODS)}")
    by_runs = np.array([real_rl.rms(errors) for errors, _ in found.values()])
    by_problems = np.array([real_rl.rms(result.errors_on_other_problems()) for result in results.values()])
    for name, across, within in zip(results, by_runs, by_problems, strict=True):
        print(f"{name}: other runs {across.round(3)}, other problems {within.round(3)}")
        print(f"  The range, with the result in it: {np.round(found[name][1], 3)}")
        print(f"  {effects[name]}")
    print("Means: other runs", by_runs.mean(axis=0).round(3), "other problems", by_problems.mean(axis=0).round(3))
    print(
        "Error of the mean accuracy:", np.mean([abs(errors.mean(axis=1)) for errors, _ in found.values()], 0).round(3)
    )


def beyond_the_samples(runs):
    rng = np.random.default_rng(0)
    for rollouts in real_rl.read(runs / "rl_50_samples"):
        whole = forecast_rollouts(real_rl.subsample(rollouts, 50, rng))[0]
        parts = [forecast_rollouts(real_rl.subsample(rollouts, 10, rng))[0] for _ in range(200)]
        for truth, forecast, baseline in (
            (("pass@50", "given"), ("pass@50", "forecast:extrapolated"), ("pass@10", "given")),
            (("signal", "group:32"), ("signal", "group:32"), ("signal_if_alike", "group:32")),
        ):
            true, rows = whole.row(*truth)["value"], [part.row(*forecast) for part in parts]
            errors = np.abs(
                [[row["value"], part.row(*baseline)["value"]] for row, part in zip(rows, parts, strict=True)]
                - np.array(true)
            )
            covered = np.mean([row["low"] <= true <= row["high"] for row in rows])
            width = np.mean([row["high"] - row["low"] for row in rows])
            print(
                f"Step {rollouts.step}, {truth[0]} {true:.3f}: errors {errors.mean(axis=0).round(3)}, closer in "
                f"{np.mean(errors[:, 0] < errors[:, 1]):.0%}, covered in {covered:.0%}, width {width:.2f}"
            )


def simulated():
    # The thresholds were set on seeds under 2,000.
    print(
        "Healthy runs flagged:",
        sum(bool(warning_signs(simulated_run(seed)[0])) for seed in range(5000, 5500)),
        "of 500",
    )
    for length in (3000, 30_000):
        steady = sum(bool(warning_signs(steady_run(seed, length))) for seed in range(5000, 5050))
        logs = (simulated_run(seed, None, length)[0] for seed in range(5000, 5050))
        kinds = [{sign.kind for sign in warning_signs(curves)} for curves in logs]
        print(f"Of 50 runs of {length:,} steps: {steady} steady and {sum(map(bool, kinds))} healthy ones are flagged.")
        print(" ", dict(Counter(chain(*kinds))))
    for fault in FAULTS:
        runs = [simulated_run(seed, fault) for seed in range(6000, 6050)]
        signs = [{sign.kind for sign in warning_signs(curves) if sign.step > onset} for curves, onset in runs]
        print(f"{fault}: named in {sum(fault in kinds for kinds in signs)} of 50, flagged in {sum(map(bool, signs))}")
    for name, change in {
        "no change": (0, 0),
        "odds times 4": (1.4, 0),
        "a fifth learned": (0, 0.2),
        "both": (1, 0.2),
    }.items():
        verdicts = [split_gain(*simulated_counts(seed, *change)).verdict for seed in range(30)]
        print(f"{name}:", {verdict: verdicts.count(verdict) for verdict in dict.fromkeys(verdicts)})


if __name__ == "__main__":
    per_problem(Path(sys.argv[1]) / "runs")
    beyond_the_samples(Path(sys.argv[1]) / "runs")
    simulated()
