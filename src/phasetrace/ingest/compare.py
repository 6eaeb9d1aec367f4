"""`compare_runs` compares two runs, two groups of seeds or two files of rollouts, with paired tests."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from phasetrace.analysis.comparisons import (
    Comparison,
    comparisons_between,
    comparisons_in,
    comparisons_of,
    geometry_between,
    geometry_in,
)
from phasetrace.analysis.geometry_changes import Span
from phasetrace.analysis.rollouts.comparison import compare_rollouts, first_and_last
from phasetrace.analysis.rollouts.scores import by_training, names_of
from phasetrace.analysis.training.seed_comparisons import RunGroup, compare_groups, group_by_seed
from phasetrace.console import join_and
from phasetrace.errors import InputError, warn
from phasetrace.ingest.rollouts.forecast import SavedRollouts
from phasetrace.ingest.rollouts.options import RolloutOptions
from phasetrace.runs.checkpoint_labels import short_names
from phasetrace.runs.run import Run
from phasetrace.runs.storage.manifest import is_run, read_entries
from phasetrace.runs.storage.rollouts import Rollouts

# Comparisons, each with the title of its curve.
Titled = list[tuple[Comparison, str]]


@dataclass
class Compared:
    """What two sides have in common: the comparisons of `titled`, and `spans` of geometry, each with its layers."""

    titled: Titled
    spans: list[Span]

    def comparisons(self) -> list[Comparison]:
        """Return all of it as records, with geometry last."""
        return [*(each for each, _ in self.titled), *(each for span in self.spans for each in comparisons_of(span))]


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
    """Compare the last checkpoints of two runs, two groups of seeds or two sources of rollouts, on what they share.

    Args:
        before: A run or its folder; a list or a folder of runs that differ only in their seed; or a file or folder of
            rollouts, a DataFrame or a list of rows.
        after: Another, such as a branch or the model after RL.
        task: The grader for rollouts. This and the other options are those of `forecast_rollouts`.
        columns: The names of the files' columns.
        score_by: `"grader"` to grade every rollout.
        right_from: The least stored score that counts as right.
        answers: A file of reference answers.

    Returns:
        A record for each leading metric, and for each layer of a geometry. That of sampled accuracy has the `split` of
        its change. Between groups, the interval also covers the choice of seeds.
    """
    if groups := as_groups([before, after]):
        return between_groups(groups).comparisons()
    given: dict[str, Any] = {"score_by": score_by, "right_from": right_from, "answers": answers}
    options = RolloutOptions(task=task, columns=columns, **given)
    return between(*(SavedRollouts.read(side, options) for side in (before, after))).comparisons()


def as_groups(sources: list[Any]) -> list[RunGroup]:
    """Return the groups of seeds that some sources name, or an empty list if they are not more than two runs.

    Two sources are a group each, as a list or a folder of runs. The runs of any other number are grouped by seed.
    """
    members = list(map(_runs_in, sources))
    runs = [run for each in members for run in each]
    if not all(members) or len(runs) <= 2:
        return []
    if len({run.path.resolve() for run in runs}) < len(runs):
        raise InputError("A run is named twice, and would count as two seeds.")
    if len(sources) != 2:
        return group_by_seed(runs)
    for parts in (parts for parts in map(group_by_seed, members) if len(parts) > 1):
        names = join_and([part.name for part in parts])
        warn(f"{names} count as seeds of one setup, though their names or settings differ in more than a seed.")
    given = [os.fspath(source) if isinstance(source, str | os.PathLike) else "" for source in sources]
    defaults = ("the first", "the second")
    return [RunGroup(name or default, each) for name, default, each in zip(given, defaults, members, strict=False)]


def between_groups(groups: list[RunGroup]) -> Compared:
    """Compare the first group with each of the others."""
    if len(groups) < 2 or all(len(group.runs) == 1 for group in groups):
        raise InputError(
            f"These runs are not two or more groups of seeds, but {join_and([group.name for group in groups], 6)}. Put "
            "each group's runs in a folder, and name two such folders."
        )
    if not (titled := [each for other in groups[1:] for each in compare_groups(groups[0], other)]):
        raise InputError("These runs share no measure with the same settings.")
    return Compared(titled, [])


def _runs_in(source: Any) -> list[Run]:
    """Return the runs of a run, of a list of them, or of a folder that holds them. Anything else has none."""
    paths = source if isinstance(source, list | tuple) else [source]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        return []
    paths = [Path(path).expanduser() for path in paths]
    if len(paths) == 1 and paths[0].is_dir() and not is_run(paths[0]):
        paths = sorted(filter(is_run, paths[0].iterdir()))
    return list(map(Run.open, paths)) if all(map(is_run, paths)) else []


def between(before: SavedRollouts, after: SavedRollouts) -> Compared:
    """Compare the last checkpoint of one source with that of another."""
    titled = comparisons_between(before.run, after.run) if before.run and after.run else []
    spans = geometry_between(before.run, after.run) if before.run and after.run else []
    if before.rollouts and after.rollouts:
        first, second = _last_of(before), _last_of(after)
        names = names_of([first, second])
        titled += _titled(
            first,
            second,
            (names[first], names[second]) if names[first] != names[second] else ("the first", "the second"),
        )
    if not (titled or spans):
        raise InputError(
            f"{before.name} and {after.name} share no measure with the same settings, and are not both rollouts."
        )
    return Compared(titled, spans)


def within(saved: SavedRollouts, first: str | None, second: str | None) -> Compared:
    """Compare two checkpoints of one source: those that are named, or else the first and last of each training."""
    titled: Titled = []
    spans = geometry_in(saved.run, first, second) if saved.run else []
    if saved.run:
        titled = [(comparison, curve.title) for comparison, curve in comparisons_in(saved.run, first, second)]
    names, pairs = names_of(saved.rollouts), first_and_last(saved.rollouts)
    if first is not None:
        found = [
            [each for each, name in names.items() if wanted in (name, str(each.step), f"step{each.step}")]
            for wanted in (first, second)
        ]
        pairs = [(found[0][0], found[1][0])] if all(len(matches) == 1 for matches in found) else []
    titled += [item for start, end in pairs for item in _titled(start, end, (names[start], names[end]))]
    if not (titled or spans):
        measured = short_names([entry.checkpoint for entry in read_entries(saved.run)]) if saved.run else {}
        known = join_and([*measured.values(), *names.values()], 8) or "none"
        raise InputError(f"Name two checkpoints of {saved.name} that share a measure. It has {known}.")
    return Compared(titled, spans)


def _last_of(saved: SavedRollouts) -> Rollouts:
    if len(trainings := by_training(saved.rollouts)) > 1:
        raise InputError(f"{saved.name} has the rollouts of {join_and(list(trainings))}. Name the files of one.")
    return saved.rollouts[-1]


def _titled(before: Rollouts, after: Rollouts, names: tuple[str, str]) -> Titled:
    return [(comparison, comparison.metric) for comparison in compare_rollouts(before, after, names)]
