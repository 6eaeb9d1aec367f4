"""`compare_runs` compares two runs or two files of rollouts, with paired tests."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from phasetrace.analysis.comparisons import Comparison, comparisons_between, comparisons_in
from phasetrace.analysis.rollouts.comparison import compare_rollouts, first_and_last
from phasetrace.analysis.rollouts.scores import by_training, names_of
from phasetrace.console import join_and
from phasetrace.errors import InputError
from phasetrace.ingest.rollouts.forecast import SavedRollouts
from phasetrace.ingest.rollouts.options import RolloutOptions
from phasetrace.runs.storage.rollouts import Rollouts

# Comparisons, each with the title of its curve.
Titled = list[tuple[Comparison, str]]


def compare_runs(
    before: Any,
    after: Any,
    task: str | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    score_by: str | None = None,
    right_from: float | None = None,
    answers: Any = None,
) -> list[Comparison]:
    """Compare the last checkpoints of two runs, or two sources of rollouts, on what they share.

    Args:
        before: A run or its folder; or a file or folder of rollouts, a DataFrame or a list of rows.
        after: Another, such as a branch or the model after RL.
        task: The grader for rollouts. This and the other options are those of `forecast_rollouts`.
        columns: The names of the files' columns.
        score_by: `"grader"` to grade every rollout.
        right_from: The least stored score that counts as right.
        answers: A file of reference answers.

    Returns:
        A record for each leading metric. That of sampled accuracy has the `split` of its change.
    """
    given: dict[str, Any] = {"score_by": score_by, "right_from": right_from, "answers": answers}
    options = RolloutOptions(task=task, columns=columns, **given)
    return [comparison for comparison, _ in between(*(SavedRollouts.read(side, options) for side in (before, after)))]


def between(before: SavedRollouts, after: SavedRollouts) -> Titled:
    """Compare the last checkpoint of one source with that of another."""
    titled = comparisons_between(before.run, after.run) if before.run and after.run else []
    if before.rollouts and after.rollouts:
        first, second = _last_of(before), _last_of(after)
        names = names_of([first, second])
        titled += _titled(
            first,
            second,
            (names[first], names[second]) if names[first] != names[second] else ("the first", "the second"),
        )
    if not titled:
        raise InputError(
            f"{before.name} and {after.name} share no measure with the same settings, and are not both rollouts."
        )
    return titled


def within(saved: SavedRollouts, first: str | None, second: str | None) -> Titled:
    """Compare two checkpoints of one source: those that are named, or else the first and last of each training."""
    titled: Titled = []
    if saved.run:
        with suppress(*([InputError] if saved.rollouts else [])):
            titled = [(comparison, curve.title) for comparison, curve in comparisons_in(saved.run, first, second)]
    names, pairs = names_of(saved.rollouts), first_and_last(saved.rollouts)
    if first is not None:
        found = [
            [each for each, name in names.items() if wanted in (name, str(each.step), f"step{each.step}")]
            for wanted in (first, second)
        ]
        pairs = [(found[0][0], found[1][0])] if all(len(matches) == 1 for matches in found) else []
    titled += [item for start, end in pairs for item in _titled(start, end, (names[start], names[end]))]
    if not titled:
        raise InputError(f"Name two checkpoints of {saved.name} to compare. It has {join_and([*names.values()], 8)}.")
    return titled


def _last_of(saved: SavedRollouts) -> Rollouts:
    if len(trainings := by_training(saved.rollouts)) > 1:
        raise InputError(f"{saved.name} has the rollouts of {join_and(list(trainings))}. Name the files of one.")
    return saved.rollouts[-1]


def _titled(before: Rollouts, after: Rollouts, names: tuple[str, str]) -> Titled:
    return [(comparison, comparison.metric) for comparison in compare_rollouts(before, after, names)]
