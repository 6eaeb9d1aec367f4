"""Logs of simulated RL runs: healthy ones of many kinds, and ones with a fault that begins at a known step."""

import numpy as np
from scipy.special import expit, logit

FAULTS = (
    "groups no longer teach",
    "entropy collapses",
    "entropy explodes",
    "length collapses",
    "length hits the limit",
    "reward rises while accuracy falls",
    "accuracy falls",
)


def simulated_run(seed, fault=None, length=None):
    """Curves by name, and the step at which the fault begins. `length` replaces the 250 to 1,000 steps."""
    rng = np.random.default_rng(seed)
    total, groups = int(rng.choice([250, 500, 1000])), int(rng.choice([1, 4, 16, 64, 256]))
    total = length or total
    steps, onset = np.arange(1, total + 1), int(total * rng.uniform(0.3, 0.6))
    learned = 1 - np.exp(-steps / (total * rng.uniform(0.05, 0.6)))
    broken = {name: np.clip((steps - onset) / (0.15 * total), 0, 1) * (name == fault) for name in FAULTS}

    def wander(size):
        noise = np.convolve(rng.normal(size=total + 29), np.ones(30) / 30**0.5, "valid")
        return size * noise

    first = rng.uniform(0.02, 0.5)
    skill = expit(logit(first) + (logit(rng.uniform(first + 0.05, 0.75)) - logit(first)) * learned + wander(0.06))
    failing = 0.85 * (broken["length collapses"] + broken["accuracy falls"])
    hacked = broken["reward rises while accuracy falls"]
    mean = skill * (1 - failing) + (0.9 - skill) * hacked
    spread = rng.uniform(0.7, 3)
    chances = rng.beta(mean * spread, (1 - mean) * spread, (groups, total))
    chances = np.where(rng.random((groups, total)) < 0.97 * broken["groups no longer teach"], chances.round(), chances)
    right = rng.binomial(8, chances)
    jitter = np.exp(rng.normal(0, 0.05 + 0.5 / groups**0.5, (2, total)))
    entropy = rng.uniform(0.2, 1.5) * (1 + (rng.uniform(0.15, 1.5) - 1) * learned) * np.exp(wander(0.1))
    entropy = entropy * 0.02 ** broken["entropy collapses"] + 8 * broken["entropy explodes"] ** 2
    # Some healthy runs learn to stop, and others to reason for longer.
    length = (
        rng.uniform(200, 600)
        * np.exp(rng.uniform(-2.5, 1) * learned + wander(0.05))
        * 0.05 ** broken["length collapses"]
    )
    cut = rng.uniform(0, 0.4) * (1 - 0.7 * learned)
    cut += (0.95 - cut) * broken["length hits the limit"]
    logged = {
        "reward": right.mean(axis=0) / 8,
        "frac_reward_zero_std": (right % 8 == 0).mean(axis=0),
        "entropy": entropy * jitter[0],
        "completions/mean_length": length * jitter[1],
        "completions/clipped_ratio": rng.binomial(2 * groups, cut) / (2 * groups),
    }
    every, tests = int(rng.choice([1, 5, 10])), int(rng.choice([30, 100, 500, 1319]))
    curves = {
        name: dict(zip(steps[every - 1 :: every], values.reshape(-1, every).mean(axis=1), strict=True))
        for name, values in logged.items()
    }
    held_out, scale = rng.binomial(tests, skill * (1 - failing) * (1 - 0.6 * hacked)) / tests, rng.choice([1, 100])
    between = int(rng.choice([10, 25, 50]))
    return curves | {"eval_accuracy": dict(zip(steps[::between], scale * held_out[::between], strict=True))}, onset


def steady_run(seed, length):
    """A healthy run that logs only its noisy accuracy, which is also its reward, at every step."""
    rng = np.random.default_rng(seed)
    samples, first = rng.choice([16, 64, 512]), rng.uniform(0.05, 0.5)
    curve = dict(enumerate(rng.binomial(samples, np.linspace(first, first + rng.uniform(0, 0.4), length)) / samples))
    return {"accuracy": curve, "reward": curve}


def simulated_counts(seed, log_factor, learned, problems=400, samples=16):
    """Counts before and after a training that multiplies all odds, and teaches some hopeless problems."""
    rng = np.random.default_rng(seed)
    is_hopeless = np.arange(problems) < 0.35 * problems
    before = np.where(is_hopeless, -20, rng.normal(-0.5, 1.7, problems))
    after = np.where(np.arange(problems) < learned * problems, 1.5, before + log_factor)
    return np.full((2, problems), samples), rng.binomial(samples, expit([before, after]))
