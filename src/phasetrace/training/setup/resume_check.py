"""Check that a call resumes the training which a run holds, and would not mix another training into it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from phasetrace.console import join_and
from phasetrace.credentials import without_credentials
from phasetrace.errors import InputError, warn
from phasetrace.runs.records import digest
from phasetrace.training.lr_schedules import learning_rate_at
from phasetrace.user_code.fingerprint import has_changed

# These say how long to train, how the work is divided and what is kept of it, so they may differ on resuming.
_COMPUTE_SETTINGS = ("micro_batch_size", "activation_checkpointing", "distributed")
_CHANGEABLE_SETTINGS = ("steps", "epochs", *_COMPUTE_SETTINGS, "save_at", "measure_at", "stage", "inherit")
# A file may move and a function may be mended. A file's content and a function's name are compared instead.
_GRADER_KEYS = ("objective.task.grader", "objective.other_task.grader")
_IGNORED_KEYS = ("objective.source", "objective.code", *_GRADER_KEYS, "objective.task.stop_given")


def training_id(record: Mapping[str, Any]) -> str:
    """Return a digest of all in a training's record that must stay the same for it to resume."""
    return digest(_fixed_settings(record))


def require_same_training(stored: Mapping[str, Any], now: Mapping[str, Any], step: int, run: Path) -> None:
    """Raise an error unless the training that `stored` records, which has taken `step` steps, can go on as `now`."""
    before, after = _fixed_settings(stored), _fixed_settings(now)
    remedy = "Name a new run, or branch from this one."
    if changed := [name for name in {**before, **after} if before.get(name) != after.get(name)]:
        changes = join_and([_describe_change(name, before.get(name), after.get(name)) for name in changed])
        raise InputError(f"{run} holds a training with other settings: {changes}. {remedy}")
    steps, planned = now["settings"]["steps"], stored["settings"]["steps"]
    if steps < step:
        raise InputError(f"{run} has already taken {step:,} steps, more than the {steps:,} asked for. {remedy}")
    if step and learning_rate_at(step - 1, stored["settings"]) != learning_rate_at(step - 1, now["settings"]):
        raise InputError(
            f"{run} has begun to lower its learning rate towards step {planned:,}, not {steps:,}. {remedy}"
        )
    graders = [(record["objective"].get("task") or {}).get("grader") for record in (stored, now)]
    if graders[0] != graders[1] and 0 < step < steps and "reward" in now["objective"]:
        warn(f"The grader has been corrected since this training began. Steps up to {step:,} keep the earlier rewards.")
    if has_changed(stored["objective"].get("code"), now["objective"].get("code")):
        if step == steps:
            raise InputError(f"{run} was trained with other code for its reward, task or objective. {remedy}")
        if step:
            warn(f"The code of your reward, task or objective has changed. Steps up to {step:,} used the old code.")


def _fixed_settings(record: Mapping[str, Any]) -> dict[str, Any]:
    settings = {name: value for name, value in record["settings"].items() if name not in _CHANGEABLE_SETTINGS}
    flat = _flatten({"model": record["model"], "objective": without_credentials(record["objective"]), **settings})
    return {name: value for name, value in flat.items() if name not in _IGNORED_KEYS}


def _flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested tables as one with dotted keys. A whole float becomes an int, so that 1.0 and 1 have one digest."""
    flat: dict[str, Any] = {}
    for name, value in table.items():
        if isinstance(value, Mapping):
            flat |= _flatten(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = int(value) if isinstance(value, float) and value.is_integer() else value
    return flat


def _describe_change(name: str, before: Any, after: Any) -> str:
    are_digests = all(isinstance(value, str) and len(value) == 16 for value in (before, after))
    return f"{name} differs" if are_digests else f"{name} was {before} and is now {after}"
