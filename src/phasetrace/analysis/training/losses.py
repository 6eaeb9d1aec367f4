"""Reads and names losses, so that two sets of examples never share a curve and two tokenizers compare by the byte."""

import re
from collections.abc import Sequence

from phasetrace import keys
from phasetrace.analysis.training.series_to_chart import EARLIER, series_to_show
from phasetrace.runs.records import Row
from phasetrace.runs.run import Run, read_measurements
from phasetrace.runs.storage.manifest import training_of
from phasetrace.runs.storage.results import read_details

BY_BYTE = ", in bits a byte"
HELD_OUT_LOSS = "held-out loss"
# The loss of these objectives is zero by construction, or near it, and so is not shown.
POLICY_GRADIENTS = ("grpo", "reinforce")
_TRAINING_LOSS = re.compile(r"(train(ing)?[_/])?loss")
# A Trainer with several evaluation sets logs each as eval_<name>_loss.
EVALUATION_LOSS = re.compile(r"(eval|val|validation)[_/](.+[_/])?loss|held-out loss")


def loss_title(measure: str) -> str:
    """Return the title of the loss from a measure of this name: `held-out loss`, `loss-ood` or `wiki loss`."""
    if measure.endswith(EARLIER):
        return loss_title(measure.removesuffix(EARLIER)) + EARLIER
    if measure == "loss":
        return HELD_OUT_LOSS
    return measure if "loss" in measure else f"{measure} loss"


def is_loss(score: Row) -> bool:
    """Return whether a score is a loss in nats a token, which can share an axis with other such losses."""
    name = score["metric"]
    known = "series" in score or _TRAINING_LOSS.fullmatch(name) or EVALUATION_LOSS.fullmatch(name)
    return bool(known) and not name.endswith(BY_BYTE)


def training_losses(run: Run) -> list[Row]:
    """Return the losses that a training logged and measured, in the shape of imported scores.

    A measured loss also has its `series`, the digest of its `token_ids`, and its value in `bits` a byte.
    """
    training = training_of(run)
    if not training:
        return []
    steps = [] if (training.get("objective") or {}).get("name") in POLICY_GRADIENTS else run.steps()
    losses = [
        {"step": step["step"], "tokens": step.get("tokens"), "metric": name, "value": value}
        for step in steps
        for name, value in step.items()
        if name == "loss" or EVALUATION_LOSS.fullmatch(name)
    ]
    for measure, series in series_to_show(run).items():
        for entry, key, rows in read_measurements(run, series):
            values = {row["metric"]: row["value"] for row in rows if row["variant"] == keys.HELD_OUT}
            details = read_details(run, key)[0] if "loss" in values else {}
            if keys.builtin_kind(series.settings, details) and entry.checkpoint.source.startswith(training["home"]):
                loss = {"step": entry.checkpoint.step, "tokens": entry.checkpoint.tokens}
                loss |= {"token_ids": details.get("token_ids"), "bits": values.get("bits_per_byte")}
                losses.append({**loss, "series": series.id, "metric": loss_title(measure), "value": values["loss"]})
    return [{"stage": training["stage"], **loss} for loss in losses]


def rename_unlike_losses(scores: Sequence[tuple[str, Row]]) -> list[Row]:
    """Return the scores, each of which is given with its curve's name, so that no metric's name covers unlike losses.

    Held-out losses of one name on different examples get their curve's name added. Those on the same examples under
    different tokenizers are turned into bits a byte.
    """
    curves: dict[str, dict[str, str]] = {}
    token_ids: dict[str, set[str | None]] = {}
    for curve, row in scores:
        if examples := _examples_id(curve, row):
            curves.setdefault(row["metric"], {}).setdefault(examples, curve)
            token_ids.setdefault(examples, set()).add(row.get("token_ids"))
    renamed = []
    for curve, row in scores:
        if examples := _examples_id(curve, row):
            row = {**row, "series": examples}
            if len(curves[row["metric"]]) > 1:
                row["metric"] += f" of {curves[row['metric']][examples]}"
            if len(token_ids[examples]) > 1 and row.get("bits") is not None:
                row |= {"metric": row["metric"] + BY_BYTE, "value": row["bits"]}
        renamed.append(row)
    return renamed


def _examples_id(curve: str, score: Row) -> str | None:
    """Return what identifies the examples of a held-out loss, or None for any other score.

    One that does not name its series cannot be known to share its examples with another curve's.
    """
    return score.get("series") or (curve if score["metric"] == HELD_OUT_LOSS else None)
