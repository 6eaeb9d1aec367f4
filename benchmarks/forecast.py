"""How often the forecast is right: verdicts and switching rounds beside what STaR then does, and beside pass@k.

It also asks whether geometry predicts the gain from STaR beyond what samples do.

    python benchmarks/forecast.py RUN [SEED]

RUN keeps the trainings, so the command resumes. The multiplication checkpoints are those of `phasetrace reproduce
multiplication --out RUN`, which is run first if need be.
"""

import sys
from pathlib import Path

import numpy as np

from phasetrace import NTP, Geometry, Multiplication, Parity, Run, Scratch, reproduce, trace, train
from phasetrace.analysis.forecast.verdict import NOTHING, READY, TOO_EARLY
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.rl.support.forecast_trials import TrialSettings, run_trial

SHARES = (0.17, 0.085, 0.045, 0.022, 0.012)
# Step 0 of a training is only noise, and would be an easy case.
EARLY_STEPS = (30, 60, 90)


def parity_cases(workspace, seed):
    """One pretraining, its early checkpoints, and continuations at which long answers are rarer, or absent."""
    task, model = Parity(14 + seed % 2 * 6, test_size=256), Scratch("gpt2", init_std=0.1)
    parent = train(
        model,
        NTP(task.demonstrations(p_long=0.25)),
        steps=700,
        warmup_steps=50,
        save_at=EARLY_STEPS,
        seed=seed,
        out=workspace.out("parity", seed),
    )
    cases = {f"step {checkpoint.step}": checkpoint for checkpoint in parent.checkpoints()[1:]}
    for share in (*SHARES[seed % 2 :: 2], SHARES[-1], 0):
        start, settings = (parent, {"steps": 250, "learning_rate": 5e-4}) if share else (model, {"steps": 200})
        objective, out = NTP(task.demonstrations(p_long=share)), workspace.out("parity", seed, share)
        cases[f"p_long {share}"] = train(start, objective, **settings, save_at=[], seed=seed, out=out).checkpoints()[-1]
    return [(f"parity:{task.bits}, seed {seed}, {name}", task, start) for name, start in cases.items()]


def multiplication_cases(out):
    reproduce("multiplication", out, workers=2)
    for seed, places in ((0, (1, 4)), (1, (1, 2)), (2, (1, 3))):
        saved = Run.open(out / "runs" / "multiplication" / f"learnable-pretrain-seed-{seed}").checkpoints()
        for place in places:
            yield (
                f"multiplication:3, seed {seed}, step {saved[place].step}",
                Multiplication(3, test_size=500),
                saved[place],
            )
        last = Run.open(out / "runs" / "multiplication" / f"too-hard-pretrain-seed-{seed}").checkpoints()[-1]
        yield f"multiplication:5, seed {seed}, step {last.step}", Multiplication(5, test_size=500), last


def tried(workspace, name, task, start):
    label = "".join(letter if letter.isalnum() else "-" for letter in name)
    found = run_trial(workspace, TrialSettings(), task, start, label, workspace.seeds[0])
    forecast_run = Run.open(workspace.out(label, "forecast"))
    arrays = forecast_run.arrays(forecast_run.checkpoints()[0], "forecast")
    # For parity only a right long trace passes, since guesses alone would reach 1.
    passing, drawn = arrays["sampled/passes"], arrays["sampled/samples"]
    rows = trace(start, Geometry(task.probe()), out=workspace.out(label, "geometry")).rows()
    geometry = [next(row["value"] for row in rows if row["metric"] == metric) for metric in ("rankme", "alpha")]
    return found, by_pass_at_k(np.mean(passing / drawn), np.mean(passing > 0)), geometry


def by_pass_at_k(first, last):
    """The usual reading: RL can turn what some sample gets right into what most do."""
    return READY if last - first >= 0.1 else NOTHING if last < 0.1 else TOO_EARLY


def print_predictors(trials, geometry, tasks):
    """Linear fits of the gain in greedy accuracy, each tested on the checkpoint that it leaves out."""
    gains = np.array([trial.greedy[-1] - trial.greedy[0] for trial in trials])
    samples = np.array([[trial.expected - trial.greedy[0]] for trial in trials])
    # Each task has its own level, since their models differ in width.
    levels = np.array([[task == name for name in dict.fromkeys(tasks)] for task in tasks], float)

    def errors(*parts):
        inputs = np.hstack([levels, *parts])
        hat = inputs @ np.linalg.pinv(inputs)
        return (gains - hat @ gains) / (1 - np.diag(hat))

    fits = {"the task alone": (), "geometry": (geometry,), "samples": (samples,), "both": (samples, geometry)}
    for name, parts in fits.items():
        print(f"Root mean squared error of the gain, from {name}: {np.sqrt(np.mean(errors(*parts) ** 2)):.3f}")
    better = errors(samples) ** 2 - errors(samples, geometry) ** 2
    print(f"Geometry brings {np.sum(better > 0)} of {len(gains)} closer than samples alone do.")


def main(out, seed=20):
    workspace = Workspace(Path(out).resolve() / "runs" / "forecast-benchmark", (int(seed),), {}, workers=2)
    cases = list(multiplication_cases(Path(out)))
    parity = workspace.map_jobs(parity_cases, [(workspace.seeds[0] + offset,) for offset in range(2)])
    cases += [case for seed_cases in parity for case in seed_cases]
    trials, baselines, geometry = zip(*workspace.map_jobs(tried, cases), strict=True)
    print("| Checkpoint | Forecast | pass@k alone | STaR | Greedy accuracy | Switch: forecast | seen |")
    for (name, *_), result, baseline in zip(cases, trials, baselines, strict=True):
        cells = [
            name,
            result.forecast.verdict,
            baseline,
            result.outcome,
            f"{result.greedy[0]:.2f} to {result.greedy[-1]:.2f}",
        ]
        print("|", " | ".join(map(str, [*cells, result.forecast.switch_round, result.switch_round])), "|")
    outcomes = np.array([result.outcome for result in trials])
    for name, verdicts in (("Forecast", [result.forecast.verdict for result in trials]), ("pass@k", baselines)):
        whether = np.sum((np.array(verdicts) == READY) == (outcomes == READY))
        print(f"{name}: {np.sum(outcomes == verdicts)} of {len(trials)} verdicts; {whether} as to ready or not.")
    switching = [result for result in trials if result.switch_round]
    near = sum(abs((result.forecast.switch_round or 99) - result.switch_round) <= 1 for result in switching)
    print(f"The round is within one in {near} of the {len(switching)} that switch.")
    print_predictors(trials, np.log(geometry), [name.split(",")[0].split(":")[0] for name, *_ in cases])


if __name__ == "__main__":
    main(*sys.argv[1:])
