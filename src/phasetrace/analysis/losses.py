"""Losses by name, so that two sets of examples never share a curve, and two tokenizers are compared by the byte."""

import re
from collections.abc import Sequence

from phasetrace.analysis.current_series import EARLIER, shown_series
from phasetrace.runs.records import Row
from phasetrace.runs.run import Run, measured, training_of
from phasetrace.runs.storage.results import read_details

BY_BYTE = ", in bits a byte"
_TRAINING_LOSS = re.compile(r"(train(ing)?[_/])?loss")
# A Trainer with several evaluation sets logs each as eval_<name>_loss.
EVALUATION_LOSS = re.compile(r"(eval|val|validation)[_/](.+[_/])?loss|held-out loss")


def loss_title(measure: str) -> str:
    if measure.endswith(EARLIER):
        return loss_title(measure.removesuffix(EARLIER)) + EARLIER
    if measure == "loss":
        return "held-out loss"
    return measure if "loss" in measure else f"{measure} loss"


def is_loss(score: Row) -> bool:
    """Whether a score is a loss in nats a token, which can share an axis with the others."""
    name = score["metric"]
    known = "series" in score or _TRAINING_LOSS.fullmatch(name) or EVALUATION_LOSS.fullmatch(name)
    return bool(known) and not name.endswith(BY_BYTE)


def training_losses(run: Run) -> list[Row]:
    """A training's own losses, in the shape of imported scores. The measured ones also name their series."""
    training = training_of(run)
    if not training:
        return []
    # A policy gradient's loss is zero by construction, or near it.
    steps = [] if (training.get("objective") or {}).get("name") in ("grpo", "reinforce") else run.steps()
    found = [
        {"step": step["step"], "tokens": step.get("tokens"), "metric": name, "value": value}
        for step in steps
        for name, value in step.items()
        if name == "loss" or EVALUATION_LOSS.fullmatch(name)
    ]
    for measure, series in shown_series(run):
        for entry, key, rows in measured(run, series):
            values = {row["metric"]: row["value"] for row in rows if row["variant"] == "held-out"}
            if "loss" in values and entry.checkpoint.source.startswith(training["home"]):
                place = {"step": entry.checkpoint.step, "tokens": entry.checkpoint.tokens}
                tokenised = {
                    "token_ids": read_details(run, key)[0].get("token_ids"),
                    "bits": values.get("bits_per_byte"),
                }
                title = loss_title(measure)
                found.append({**place, **tokenised, "series": series.id, "metric": title, "value": values["loss"]})
    return [{"stage": training["stage"], **row} for row in found]


def told_apart(scores: Sequence[tuple[str, Row]]) -> list[Row]:
    """The scores, each given with its curve's name, renamed where one name would cover unlike losses."""
    sets: dict[str, dict[str, str]] = {}
    token_ids: dict[str, set[str | None]] = {}
    held_out = [(_set_of(curve, row), curve, row) for curve, row in scores]
    for examples, curve, row in held_out:
        if examples:
            sets.setdefault(row["metric"], {}).setdefault(examples, curve)
            token_ids.setdefault(examples, set()).add(row.get("token_ids"))
    found = []
    for examples, _, row in held_out:
        name, value = row["metric"], row["value"]
        if examples and len(sets[name]) > 1:
            name = f"{name} of {sets[name][examples]}"
        if examples and len(token_ids[examples]) > 1 and row.get("bits") is not None:
            name, value = name + BY_BYTE, row["bits"]
        found.append({**row, "metric": name, "value": value, **({"series": examples} if examples else {})})
    return found


def _set_of(curve: str, score: Row) -> str | None:
    """A held-out loss that does not name its series cannot be known to share its examples with another curve's."""
    return score.get("series") or (curve if score["metric"] == "held-out loss" else None)
