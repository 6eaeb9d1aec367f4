"""A callback that measures the model in transformers' Trainer, and so in TRL's trainers."""

import os
import uuid
from collections.abc import Sequence
from typing import Any

from transformers import TrainerCallback

from phasetrace.data.logs.trainer_state import BOOKKEEPING
from phasetrace.errors import InputError, warn
from phasetrace.integrations.trainer_model import TrainerModel
from phasetrace.measures.base import Measure
from phasetrace.runs.run import Run, open_or_create
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.runs.storage.manifest import read_entries, training_of
from phasetrace.sweep.recorder import Recorder
from phasetrace.sweep.setup import dtype_in_training, existing_run, prepare_measures
from phasetrace.sweep.step_schedule import scheduled_steps


class MeasureCallback(TrainerCallback):  # type: ignore[misc]
    """Measures a trainer's model at step 0, at intervals and at the last step, and writes a run with its report.

    Args:
        measures: What to measure: one measure or several. A plain function of an `LM` will do.
        every: When to measure: every so many steps, `"linear:N"`, `"log:N"`, or a list of steps.
        out: The folder of the run to create or continue.
        tokenizer: The model's tokenizer. It is needed only if the trainer has none.
        stage: The label of the rows.
        forward_to: The trainer itself, if the rows should also go to its trackers.
    """

    def __init__(
        self,
        measures: Measure | Sequence[Measure],
        every: int | str | Sequence[int] = 100,
        *,
        out: str | os.PathLike[str],
        tokenizer: Any = None,
        stage: str = "training",
        forward_to: Any = None,
    ) -> None:
        # A mistake in the schedule should show now, and not once the trainer has started.
        scheduled_steps(every, 1, "every")
        if (run := existing_run(out)) and read_entries(run) and not training_of(run).get("callback"):
            raise InputError(f"{out} holds a run that no callback wrote. Name a new one.")
        self._measures, self._every, self._out = measures, every, out
        self._tokenizer, self._stage, self._trainer = tokenizer, stage, forward_to
        # Only the main process has one, and only while the trainer trains.
        self._recorder: Recorder | None = None
        self._last_measured_step: int | None = None
        self._is_forwarding = False

    @property
    def run(self) -> Run:
        """The run that this callback writes."""
        return Run.open(self._out)

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Open the run, and measure the model if its first step is due. The trainer calls this and the other events."""
        if (tokenizer := self._tokenizer or parts.get("processing_class")) is None:
            raise InputError("The trainer has no tokenizer. Give one as MeasureCallback(..., tokenizer=tokenizer).")
        # A multimodal processor holds its tokenizer.
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        self._model = TrainerModel(parts["model"], tokenizer, args.device, parts.get("optimizer"))
        self._measured_steps, self._last_measured_step = scheduled_steps(self._every, state.max_steps, "every"), None
        if state.is_world_process_zero:
            self._open_run(args, state)
        self.on_step_end(args, state, control)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Measure the model if this step is due."""
        if state.global_step in self._measured_steps:
            self._measure(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Measure the last step. By the end of training, the trainer may have loaded its best weights instead."""
        if control.should_training_stop:
            self._measure(args, state, control)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **_: Any) -> None:
        """Copy the trainer's logged numbers into the run, without its timings and its closing summary."""
        if not (self._recorder and logs) or self._is_forwarding or "train_runtime" in logs:
            return
        names = [name for name in logs if name == "learning_rate" or not name.endswith(BOOKKEEPING)]
        if numbers := {name: float(logs[name]) for name in names if isinstance(logs[name], int | float)}:
            numbers.pop("num_input_tokens_seen", None)
            self._recorder.log({**numbers, "step": state.global_step, "tokens": _tokens_seen(state)})
            self._recorder.flush()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Finish the run and write its report."""
        if self._recorder:
            self._recorder.end()
            self._recorder = None

    def _open_run(self, args: Any, state: Any) -> None:
        inputs = Inputs(earlier := existing_run(self._out))
        measures = prepare_measures(self._measures, inputs, dtype_in_training("auto", self._model, earlier))
        run = open_or_create(self._out)
        if state.global_step == 0 and any(entry.checkpoint.step for entry in read_entries(run)):
            warn(
                f"{self._out} holds an earlier training, and this one starts at step 0. The earlier curve and log are "
                "kept, and `export --all-series` gives them."
            )
        inputs.save(run)
        record = {
            "id": training_of(run).get("id") if state.global_step else uuid.uuid4().hex[:16],
            "stage": self._stage,
            "callback": True,
            "settings": {"seed": args.seed, "steps": state.max_steps, "learning_rate": args.learning_rate},
        }
        self._recorder = Recorder(run, measures)
        self._recorder.begin(record, None, state.global_step or None)

    def _measure(self, args: Any, state: Any, control: Any) -> None:
        """Measure the model once for this step. Every process calls this, since each may hold a shard of it."""
        if self._last_measured_step == (step := state.global_step):
            return
        self._last_measured_step = step
        with self._model.as_lm(needs_model=self._recorder is not None) as lm:
            if not (lm and self._recorder):
                return
            rows = self._recorder.measure(lm, self._recorder.enter(lm, step, None, _tokens_seen(state), saved=False))
        if self._trainer is not None and rows:
            logs = {f"{row['measure']}/{row['variant']}/{row['metric']}": row["value"] for row in rows}
            state.log_history.append({**logs, "step": step})
            self._is_forwarding = True
            try:
                # Not trainer.log, which would make the trainer skip its own log of this step.
                self._trainer.callback_handler.call_event("on_log", args, state, control, logs=logs)
            finally:
                self._is_forwarding = False


def _tokens_seen(state: Any) -> int | None:
    """Return how many tokens the trainer has read, or None if it has not been asked to count them."""
    return int(state.num_input_tokens_seen) or (None if state.global_step else 0)
