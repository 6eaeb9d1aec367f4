"""Read the log in the trainer_state.json of transformers' Trainer, and so of TRL's trainers."""

from pathlib import Path
from typing import Any

from phasetrace.data.formats.json_values import read_json_values
from phasetrace.data.logs.score import Score, ScoreFile, is_finite
from phasetrace.data.logs.tables import TOKEN_COLUMNS
from phasetrace.data.step_names import model_and_step
from phasetrace.errors import InputError

TRAINER_STATE = "trainer_state.json"
# The endings of the names of timings and totals. `train_loss` is the mean over the whole training.
BOOKKEEPING = ("epoch", "learning_rate", "runtime", "per_second", "total_flos", "train_loss", "_time")


def read_trainer_state(path: Path, state: Any = None) -> ScoreFile:
    """Read a Trainer's losses and scores, without its timings and schedule. `state` is the file, if it is parsed."""
    state = state or next((value for _, value in read_json_values(path)), None)
    history = state.get("log_history") if isinstance(state, dict) else None
    if not isinstance(history, list):
        raise InputError(f"{path} has no log_history, so it is not a Trainer's state.")
    entries = [entry for entry in history if isinstance(entry, dict) and is_finite(entry.get("step"))]
    if history and not entries:
        raise InputError(f"{path}: no entry of its log_history has a number for its step.")
    # Each checkpoint's folder has a copy of the same training's log.
    run, scores = model_and_step(str(path.resolve().parent))[0], []
    if path.name != TRAINER_STATE:
        run += f"/{path.name.partition('.json')[0]}"
    for entry in entries:
        values = {name: float(value) for name, value in entry.items() if is_finite(value)}
        step, counts = values.pop("step"), [values.pop(name) for name in TOKEN_COLUMNS if name in values]
        tokens = next(filter(None, counts), None)
        scores += [Score(run, name, values[name], step, tokens) for name in values if not name.endswith(BOOKKEEPING)]
    return ScoreFile(str(path.resolve()), scores)
