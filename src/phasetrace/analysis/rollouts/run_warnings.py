"""Looks for the signs of a failing RL run in what a run holds: its own log, and imported logs and rollouts."""

from collections import defaultdict
from collections.abc import Sequence

from phasetrace import keys
from phasetrace.analysis.imported_scores import ImportedCurve, score_title
from phasetrace.analysis.rollouts.warning_signs import (
    ROLES,
    curves_of_log,
    is_held_out,
    is_of_rl,
    is_watched,
    role_of,
    warning_signs,
)
from phasetrace.runs.records import Row
from phasetrace.runs.run import Run, latest_series, read_measurements


def training_signs(run: Run) -> list[str]:
    """Return the warnings about a training's log, with the accuracies that it measured as the held-out ones."""
    curves = curves_of_log(run.steps())
    if not any(map(is_watched, curves)):
        return []
    for series in (series for series in latest_series(run) if series.is_builtin and "temperatures" in series.settings):
        for entry, _, rows in read_measurements(run, series):
            for row in (row for row in rows if row["metric"] == "accuracy" and not keys.is_breakdown(row["variant"])):
                name = " ".join(
                    dict.fromkeys(["held-out", series.measure.removesuffix("accuracy"), row["variant"], "accuracy"])
                )
                curves.setdefault(" ".join(name.split()), {})[entry.checkpoint.step or 0] = row["value"]
    return [sign.message for sign in warning_signs(curves)]


def named_signs(by_training: dict[str, list[str]]) -> list[str]:
    """Return the warnings from `signs_by_training` as one list, each after its training's name."""
    return [f"{name}: {sign}" for name, signs in by_training.items() for sign in signs]


def signs_by_training(rows: Sequence[Row]) -> dict[str, list[str]]:
    """Return the warnings about each imported training of RL, which for a healthy one are none."""
    by_training, tasks = defaultdict[str, dict[str, dict[float, float]]](dict), defaultdict[str, set[str]](set)
    for row in rows:
        tasks[row["run"]].add(row["variant"])
    for row in (row for row in rows if row["step"] is not None):
        # The task of rollouts is their file's name, which says nothing unless it marks them as held out.
        is_named = len(tasks[row["run"]]) > 1 or is_held_out(row["variant"])
        name = score_title(row) if is_named and row["metric"] not in ("length", "characters") else row["metric"]
        by_training[row["run"]].setdefault(name, {})[row["step"]] = row["value"]
    folders = {row["run"]: row["source"].rpartition("/")[0] for row in rows}
    for name in (name for name in by_training if all(map(is_held_out, tasks[name]))):
        # verl saves a training's own rollouts beside those of its validation.
        beside = [curves for other, curves in by_training.items() if other != name and folders[other] == folders[name]]
        if len(beside) == 1 and (reward := beside[0].get("reward") or beside[0].get("accuracy")):
            by_training[name].setdefault("reward", reward)
    of_rl = {name: curves for name, curves in by_training.items() if is_of_rl(curves)}
    return {name: [sign.message for sign in warning_signs(curves)] for name, curves in of_rl.items()}


def in_order_of_interest(curves: Sequence[ImportedCurve]) -> list[ImportedCurve]:
    """Return imported curves with RankMe first, then those that sum up RL, or outside RL the losses.

    Among scores of one kind, such as a harness's many tasks, those that moved furthest beyond their interval lead.
    """
    is_rl = any(role_of(curve.metric) in ("reward", "equal groups", "length") for curve in curves)

    def rank(curve: ImportedCurve) -> tuple[bool, bool, int, bool, float]:
        role, is_loss, (first, last) = role_of(curve.metric), "loss" in curve.metric, (curve.rows[0], curve.rows[-1])
        width = 0 if last.get("low") is None else last["high"] - last["low"]
        moved = abs(last["value"] - first["value"]) / width if width and role else 0
        return not curve.is_metric("rankme"), is_rl or not is_loss, (*ROLES, None).index(role), not is_loss, -moved

    return sorted(curves, key=rank)
