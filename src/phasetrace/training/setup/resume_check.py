"""Whether a call goes on with the training that a run holds, or would mix another one into it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from phasetrace.console import listed
from phasetrace.credentials import without_credentials
from phasetrace.errors import InputError, warn
from phasetrace.runs.records import digest
from phasetrace.tasks.code_fingerprint import has_changed
from phasetrace.training.lr_schedules import rate_at
from phasetrace.training.options import INCIDENTAL

_GRADERS = ("objective.task.grader", "objective.other_task.grader")
# A file may move and a function may be mended: their content, and their name, are compared.
_LABELS = ("objective.source", "objective.code", *_GRADERS, "objective.task.stop_given")


def training_id(training: Mapping[str, Any]) -> str:
    return digest(_decisive(training))


def check_same(stored: Mapping[str, Any], now: Mapping[str, Any], done: int, run: Path) -> None:
    before, after = _decisive(stored), _decisive(now)
    mend = "Name a new run, or branch from this one."
    if changed := [name for name in {**before, **after} if before.get(name) != after.get(name)]:
        changes = listed([_change(name, before.get(name), after.get(name)) for name in changed])
        raise InputError(f"{run} holds a training with other settings: {changes}. {mend}")
    steps, planned = now["settings"]["steps"], stored["settings"]["steps"]
    if steps < done:
        raise InputError(f"{run} has already taken {done:,} steps, more than the {steps:,} asked for. {mend}")
    if done and rate_at(done - 1, stored["settings"]) != rate_at(done - 1, now["settings"]):
        raise InputError(f"{run} has begun to lower its learning rate towards step {planned:,}, not {steps:,}. {mend}")
    graders = [(one["objective"].get("task") or {}).get("grader") for one in (stored, now)]
    if graders[0] != graders[1] and 0 < done < steps and "reward" in now["objective"]:
        warn(f"The grader has been corrected since this training began. Steps up to {done:,} keep the earlier rewards.")
    if has_changed(stored["objective"].get("code"), now["objective"].get("code")):
        if done == steps:
            raise InputError(f"{run} was trained with other code for its reward or task. {mend}")
        if done:
            warn(f"The code of the reward or the task has changed. Steps up to {done:,} keep the old code's result.")


def _decisive(training: Mapping[str, Any]) -> dict[str, Any]:
    settings = {name: value for name, value in training["settings"].items() if name not in INCIDENTAL}
    flat = _flat({"model": training["model"], "objective": without_credentials(training["objective"]), **settings})
    return {name: value for name, value in flat.items() if name not in _LABELS}


def _flat(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in table.items():
        if isinstance(value, Mapping):
            found |= _flat(value, f"{prefix}{name}.")
        else:
            found[prefix + name] = int(value) if isinstance(value, float) and value.is_integer() else value
    return found


def _change(name: str, before: Any, after: Any) -> str:
    digests = all(isinstance(value, str) and len(value) == 16 for value in (before, after))
    return f"{name} differs" if digests else f"{name} was {before} and is now {after}"
