"""Signs that an RL run is going wrong, in its logged curves. docs/methods/rl.md states the rules.

Each rule looks at means over the latest values, and sets them against earlier ones and against the noise seen so far.
It uses nothing from a later step, so a warning is the same live as afterwards.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from phasetrace.console import three_digits

if TYPE_CHECKING:
    from pandas import Series

# A logged curve: its values by step.
LoggedCurve = Mapping[float, float]

_HELD_OUT = r"(?:.*[/_ ])?(?:eval|val|valid|validation|test|held.out)(?:[-/_ ].*)?"
# What each curve is, by its name in TRL, verl, OpenRLHF, phasetrace and people's own scripts. The first match counts.
_NAMES = {
    "held-out accuracy": (
        rf"{_HELD_OUT}[/_ ](?:(?:acc|accuracy|accuracy_reward|exact_match|pass@1)(?:/mean(?:@\d+)?)?"
        r"|test_score/[\w/-]*)",
        r"(?:eval|val|test)[/_]score|val-core/.*/score/mean@\d+",
        rf"{_HELD_OUT}[/_ ]rewards?(?:/mean(?:@\d+)?)?",
    ),
    "accuracy": (r"(?:\w+/)?(?:train_)?(?:acc|accuracy)", r"(?:\w+/)?rewards/(?:accuracy|correctness)\w*(?:/mean)?"),
    "reward": (r"(?:\w+/)?(?:train_|avg_|mean_)?rewards?(?:[_/](?:avg|mean))?", r"critic/score/mean|objective/scores"),
    "entropy": (r"(?:\w+/)?(?:avg_|mean_|token_|policy_)?entropy(?:[_/](?:avg|mean|loss))?",),
    "length": (
        r"(?:\w+/)?(?:avg_|mean_)?(?:response|completion|gen)s?[_/](?:mean_)?len(?:gth)?(?:[_/](?:avg|mean))?",
        r"length|characters",
    ),
    "truncated": (r"(?:\w+/)?(?:truncated|truncate_rate|completions/clipped_ratio|response_length/clip_ratio)",),
    "equal groups": (r"(?:\w+/)?(?:groups_equal|frac_reward_zero_std)",),
    "spread": (r"(?:\w+/)?(?:reward|adv|advantage)s?_std",),
}
ROLES = tuple(_NAMES)
_WINDOWS = (1, 3, 5, 10, 20, 50)
_FEWEST_POINTS = 5
# Standard errors, up to so many values. Every step is another chance of a false warning, so two or three would not do.
_Z, _SHORT_LOG = 4, 30


@dataclass(frozen=True)
class WarningSign:
    """One sign, with the first step at which it showed and a sentence about it."""

    kind: str
    step: float
    message: str


@cache
def role_of(name: str) -> str | None:
    """Return what a logged value of this name is, as one of `ROLES`, or None if it could show no sign."""
    return next((role for role in ROLES if any(re.fullmatch(pattern, name.lower()) for pattern in _NAMES[role])), None)


def is_watched(name: str) -> bool:
    """Return whether a logged value of this name could show a sign."""
    return role_of(name) is not None


def is_held_out(name: str) -> bool:
    """Return whether a name marks its values as those of an evaluation, as `eval_reward` and `val-core/acc` do."""
    return bool(re.fullmatch(_HELD_OUT, name.lower()))


def curves_of_log(steps: Iterable[Mapping[str, Any]]) -> dict[str, dict[float, float]]:
    """Return the curves in a training's log, which has a dictionary for each step."""
    curves: dict[str, dict[float, float]] = {}
    for step in steps:
        for name, value in step.items():
            if isinstance(value, int | float):
                curves.setdefault(name, {})[step["step"]] = value
    return curves


def is_of_rl(curves: Collection[str]) -> bool:
    """Return whether curves of these names are those of RL, and so can show its signs."""
    names = {role: _names_for(role, curves) for role in _NAMES}
    is_scored = names["accuracy"] or names["held-out accuracy"]
    return bool(names["reward"] or names["equal groups"] or (names["length"] and (names["entropy"] or is_scored)))


def warning_signs(curves: Mapping[str, LoggedCurve]) -> list[WarningSign]:
    """Return the signs in one training's curves, by step. Curves that are not those of RL have none."""
    if not is_of_rl(curves):
        return []
    names = {role: _names_for(role, curves) for role in _NAMES}
    is_scored = names["accuracy"] or names["held-out accuracy"]
    import pandas

    def read(name: str) -> "Series[float]":
        return pandas.Series(curves[name], dtype=float).sort_index().replace([np.inf, -np.inf], np.nan).dropna()

    found = {role: read(chosen[0]) for role, chosen in names.items() if chosen}
    if "equal groups" not in found and "spread" in found:
        found["equal groups"] = (found["spread"].abs() < 1e-6).astype(float)
    scores = [found[role] for role in ("held-out accuracy", "accuracy", "reward") if role in found]
    signs = [*_equal_groups(found.get("equal groups")), *_entropy(found.get("entropy"))]
    signs += [
        *_length_collapse(found.get("length"), scores),
        *_at_the_limit(found.get("truncated"), found.get("length")),
    ]
    for name in names["held-out accuracy"] or names["accuracy"][:1]:
        signs += _falling_accuracy(name, read(name), found.get("reward"))
    if not is_scored and "reward" in found:
        signs += _falling_reward(names["reward"][0], found["reward"])
    return sorted(signs, key=lambda sign: sign.step)


def _names_for(role: str, names: Iterable[str]) -> list[str]:
    wanted = [name for name in names if role.startswith("held") or not is_held_out(name)]
    matches = ([name for name in wanted if re.fullmatch(pattern, name.lower())] for pattern in _NAMES[role])
    return next(filter(None, matches), [])


def _equal_groups(shares: "Series[float] | None") -> Iterator[WarningSign]:
    if shares is None:
        return
    # With one group a step, a few equal ones in a row mean nothing.
    is_binary = shares.isin((0, 1)).astype(float).cummin() > 0
    margin = _Z * _noise(shares).mask(is_binary, 0.4)
    if first := _first({w: (mean >= 0.9) & (mean - margin / w**0.5 >= 0.7) for w, mean in _means(shares, 5)}):
        step, width = first
        yield WarningSign(
            "groups no longer teach",
            step,
            f"At step {step:,.0f}, groups no longer teach: {_mean_at(shares, step, width):.0%} of the latest have "
            "equal rewards, and so give no gradient. The problems are too easy or too hard, or the answers all alike.",
        )


def _entropy(entropy: "Series[float] | None") -> Iterator[WarningSign]:
    if entropy is None:
        return
    # As a loss, it is logged with its sign turned.
    entropy = entropy.abs()
    recent, start = entropy.rolling(_FEWEST_POINTS).median(), entropy.iloc[:_FEWEST_POINTS].median()
    usual = entropy.expanding(_FEWEST_POINTS).median().shift(_FEWEST_POINTS)
    highest = entropy.rolling(2 * _FEWEST_POINTS).quantile(0.8)
    if first := _first({1: (highest < 0.1 * start) & (highest < 0.05)}):
        yield WarningSign(
            "entropy collapses",
            first[0],
            f"At step {first[0]:,.0f}, entropy has collapsed: from {three_digits(start)} to "
            f"{three_digits(recent[first[0]])}. Samples are nearly all alike, so RL can find little that is new.",
        )
    if first := _first({1: (recent > 3 * usual) & (recent > 2 * start) & (recent > 1.5)}):
        yield WarningSign(
            "entropy explodes",
            first[0],
            f"At step {first[0]:,.0f}, entropy has exploded: from {three_digits(usual[first[0]])} to "
            f"{three_digits(recent[first[0]])}. Read some rollouts, which may be gibberish, and try a lower "
            "learning rate.",
        )


def _length_collapse(length: "Series[float] | None", scores: "list[Series[float]]") -> Iterator[WarningSign]:
    """Answers that get shorter while a score rises are no fault, unless the first score falls."""
    if length is None:
        return
    peak = length.rolling(_FEWEST_POINTS).median().cummax()
    is_short = length.rolling(_FEWEST_POINTS).max() < 0.25 * peak

    def so_far(test: "Series[bool]") -> "Series[bool]":
        return test.astype(float).reindex(length.index, method="ffill") > 0

    if scores:
        are_flat = [so_far(_is_no_higher(score)) for score in scores]
        is_short &= so_far(_falls(scores[0], _noise(scores[0]).fillna(0), 0.75, 0) > 0) | np.all(are_flat, axis=0)
    if first := _first({1: is_short}):
        step, no_gain = first[0], "" if not scores else ", and the score is no better for it"
        yield WarningSign(
            "length collapses",
            step,
            f"At step {step:,.0f}, length has collapsed: from {peak[step]:,.0f} to "
            f"{_mean_at(length, step, _FEWEST_POINTS):,.0f}{no_gain}. The model may have stopped reasoning.",
        )


def _is_no_higher(values: "Series[float]") -> "Series[bool]":
    """Return at each step whether the latest tenth of the values, or three, has no higher a mean than the first."""
    sums, ends = np.r_[0, values.cumsum()], np.arange(1, len(values) + 1)
    counts = np.minimum(ends, np.maximum(3, ends // 10))
    gain = values.cumsum() - sums[ends - counts] - sums[counts]
    # The sums round differently, even of a constant.
    return gain <= 1e-9 * values.abs().cumsum()


def _at_the_limit(truncated: "Series[float] | None", length: "Series[float] | None") -> Iterator[WarningSign]:
    if truncated is not None:
        noise, tests = _noise(truncated), {}
        for width, mean in _means(truncated, _FEWEST_POINTS):
            margin, rise = _sure(truncated) * noise / width**0.5, mean - mean.cummin()
            tests[width] = ((mean >= 0.5) & (rise >= np.maximum(0.2, 1.5 * margin))) | (
                (mean - margin >= 0.9) & (width > 10)
            )
        first = _first(tests)
        evidence = f"{_mean_at(truncated, *first):.0%} of the latest rollouts were cut off" if first else ""
    elif length is not None:
        # Only a limit gives the very same mean again and again.
        is_longest = (
            (length >= 0.995 * length.cummax())
            & (length.diff().abs() <= 0.003 * length)
            & (length >= 1.25 * length.expanding().median())
        )
        first = _first({1: is_longest.astype(float).rolling(2 * _FEWEST_POINTS).sum() >= 6})
        evidence = f"the mean stays at {length.cummax()[first[0]]:,.0f}" if first else ""
    else:
        return
    if first:
        yield WarningSign(
            "length hits the limit",
            first[0],
            f"At step {first[0]:,.0f}, length has hit its limit: {evidence}. Look for loops, or raise the limit.",
        )


def _falling_accuracy(name: str, accuracy: "Series[float]", reward: "Series[float] | None") -> Iterator[WarningSign]:
    scale = np.where(accuracy.cummax() > 1.5, 100.0, 1.0) if "reward" not in name.lower() else 1.0
    # A score of -1 or 1 is a share on another scale.
    shares = (accuracy / scale).mask(accuracy.cummin() < 0, (accuracy + 1) / 2)
    best = shares.cummax().clip(0.05, 0.5)
    noise = np.fmax(np.sqrt(best * (1 - best) / _problems_behind(shares)), _noise(shares))
    widths = _falls(shares, noise, 0.75, 0.05)
    if reward is not None:
        # A smaller fall counts while reward rises, from the first half of the steps so far to the latest quarter.
        sums, ends = np.r_[0, reward.cumsum()], np.searchsorted(reward.index, accuracy.index, "right")
        half, last = np.maximum(1, ends // 2), np.maximum(1, ends // 4)
        rise = (sums[ends] - sums[np.maximum(0, ends - last)]) / last - sums[np.minimum(half, ends)] / half
        is_rising = rise > 2 * np.r_[np.nan, _noise(reward)][ends] * np.sqrt(1 / half + 1 / last)
        widths = widths.mask(widths == 0, _falls(shares, noise, 0.9, 0.03).where(is_rising, 0))
    if first := _first({1: widths > 0}):
        step, width = first[0], int(widths[first[0]])
        earlier = accuracy.loc[:step].rolling(width).mean()
        is_hacked = reward is not None and _has_risen(reward.loc[:step], earlier.idxmax(), earlier.index[-width])
        advice = (
            " Reward has risen meanwhile, so it may pay for something other than right answers." if is_hacked else ""
        )
        yield WarningSign(
            "reward rises while accuracy falls" if is_hacked else "accuracy falls",
            step,
            f"At step {step:,.0f}, {name} has fallen to {three_digits(earlier[step])}, from "
            f"{three_digits(earlier.max())} at step {earlier.idxmax():,.0f}"
            f"{f', as means of {width} values' if width > 1 else ''}.{advice}",
        )


def _falling_reward(name: str, reward: "Series[float]") -> Iterator[WarningSign]:
    widths = _falls(reward, _noise(reward), 0.5, 0.1)
    if first := _first({1: widths >= _FEWEST_POINTS}):
        means = reward.loc[: first[0]].rolling(int(widths[first[0]])).mean()
        now, best = three_digits(means.iloc[-1]), three_digits(means.max())
        message = f"At step {first[0]:,.0f}, {name} has fallen to {now}, from {best}."
        yield WarningSign("reward falls", first[0], message)


def _has_risen(values: "Series[float]", since: Any, fall: Any) -> bool:
    """Return whether the latest tenth of the values is above as many up to `since`, with no drop from `fall` on."""
    if values.empty:
        return False
    count, noise, latest = max(3, len(values) // 10), _noise(values).iloc[-1], values.loc[fall:]
    then = values.iloc[: max(count, len(values.loc[:since]))].iloc[-count:].mean()
    has_dropped = latest.mean() < then - 2 * noise / max(1, len(latest)) ** 0.5
    return bool(values.iloc[-count:].mean() > then + noise * (2 / count) ** 0.5 and not has_dropped)


def _falls(values: "Series[float]", noise: Any, share: float, least: float) -> "Series[int]":
    """Return at each step a window whose mean has surely fallen by `least`, to `share` of its best; or else 0."""
    widths, margin = (values * 0).astype(int), _sure(values) * noise
    for width, mean in _means(values, 1):
        best = mean.cummax().shift(width)
        fall = best - mean
        widths = widths.mask(
            (fall >= (1 - share) * best.abs()) & (fall > np.maximum(least, margin * (2 / width) ** 0.5)), width
        )
    return widths


def _sure(values: "Series[float]") -> Any:
    """Return at each step by how many standard errors a value must differ from the best, or the least, so far."""
    # Among n values, n² / 2 pairs could be so far apart by chance, and a normal tail shrinks as exp(-z² / 2).
    return np.sqrt(_Z**2 + 4 * np.log(np.maximum(1, np.arange(1, len(values) + 1) / _SHORT_LOG)))


def _problems_behind(shares: "Series[float]") -> Any:
    """Return at each step the size of a test set, up to 500, of which all the shares so far could be counts."""
    sizes = np.arange(10, 501)
    counts = shares.to_numpy()[:200, None] * sizes
    fits = np.logical_and.accumulate(np.abs(counts - np.round(counts)) <= 6e-4 * np.minimum(sizes, 100), axis=0)
    found = np.where(fits.any(axis=1), sizes[fits.argmax(axis=1)], sizes[-1])
    return found[np.minimum(np.arange(len(shares)), len(found) - 1)]


def _noise(values: "Series[float]") -> "Series[float]":
    """Return at each step the deviation of one value, from the changes between the neighbours so far."""
    # For normal noise, four changes in five are under 1.81 deviations. A trend's few large ones do not count.
    return values.diff().abs().expanding(_FEWEST_POINTS - 1).quantile(0.8, interpolation="lower") / 1.81


def _means(values: "Series[float]", narrowest: int) -> Iterator[tuple[int, "Series[float]"]]:
    return ((width, values.rolling(width).mean()) for width in _WINDOWS if width >= narrowest)


def _mean_at(values: "Series[float]", step: float, width: int) -> float:
    return float(values.loc[:step].iloc[-width:].mean())


def _first(tests: Mapping[int, "Series[bool]"]) -> tuple[float, int] | None:
    """Return the earliest step at which the test of some window holds, and that window."""
    return min(((float(test.idxmax()), width) for width, test in tests.items() if test.any()), default=None)
