"""A callback for transformers' Trainer, and so for TRL's trainers."""

import os
import uuid
from collections.abc import Sequence
from typing import Any

from transformers import TrainerCallback

from phasetrace.data.formats.score_tables import BOOKKEEPING
from phasetrace.errors import InputError, warn
from phasetrace.integrations.subject import Subject
from phasetrace.measures.base import Measure
from phasetrace.runs.run import Run, open_or_create, read_entries, training_of
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.sweep.recorder import Recorder
from phasetrace.sweep.setup import dtype_in_training, existing_run, prepare_measures
from phasetrace.sweep.step_schedule import scheduled_steps


class MeasureCallback(TrainerCallback):  # type: ignore[misc]
    """Measures the model at step 0, then `every` so many steps, and at the last, and writes a run at `out`.

    `every` may also be `"linear:N"`, `"log:N"` or a list of steps. `tokenizer` is needed if the trainer has none.
    Give the trainer as `forward_to`, and the rows go to its trackers too.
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
        scheduled_steps(every, 1, "every")
        if (run := existing_run(out)) and read_entries(run) and not training_of(run).get("callback"):
            raise InputError(f"{out} holds a run that no callback wrote. Name a new one.")
        self._measures, self._every, self._out = measures, every, out
        self._tokenizer, self._stage, self._trainer = tokenizer, stage, forward_to
        self._recorder: Recorder | None = None
        self._measured_last: int | None = None
        self._forwarding = False

    @property
    def run(self) -> Run:
        return Run.open(self._out)

    def on_train_begin(self, args: Any, state: Any, control: Any, **held: Any) -> None:
        tokenizer = self._tokenizer or held.get("processing_class")
        if tokenizer is None:
            raise InputError("The trainer has no tokenizer. Give one as MeasureCallback(..., tokenizer=tokenizer).")
        self._subject = Subject(
            held["model"], getattr(tokenizer, "tokenizer", tokenizer), args.device, held.get("optimizer")
        )
        self._due, self._measured_last = scheduled_steps(self._every, state.max_steps, "every"), None
        if state.is_world_process_zero:
            self._begin(args, state)
        if state.global_step in self._due:
            self._measure(args, state, control)

    def _begin(self, args: Any, state: Any) -> None:
        inputs = Inputs(earlier := existing_run(self._out))
        watched = prepare_measures(self._measures, inputs, dtype_in_training("auto", self._subject, earlier))
        run = open_or_create(self._out)
        if state.global_step == 0 and any(entry.checkpoint.step for entry in read_entries(run)):
            warn(
                f"{self._out} holds an earlier training, and this one starts at step 0. The earlier curve and log are "
                "kept, and `export --all-series` gives them."
            )
        inputs.save(run)
        training = {
            "id": training_of(run).get("id") if state.global_step else uuid.uuid4().hex[:16],
            "stage": self._stage,
            "callback": True,
            "settings": {"seed": args.seed, "steps": state.max_steps, "learning_rate": args.learning_rate},
        }
        self._recorder = Recorder(run, watched)
        self._recorder.begin(training, None, state.global_step or None)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step in self._due:
            self._measure(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Here and not at the end of training, by when the trainer may have loaded its best weights instead.
        if control.should_training_stop:
            self._measure(args, state, control)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **_: Any) -> None:
        numbers = {
            name: float(value)
            for name, value in (logs or {}).items()
            if isinstance(value, int | float) and (name == "learning_rate" or not name.endswith(BOOKKEEPING))
        }
        if self._recorder and numbers and not self._forwarding and "train_runtime" not in (logs or {}):
            numbers.pop("num_input_tokens_seen", None)
            self._recorder.log({**numbers, "step": state.global_step, "tokens": _tokens(state)})
            self._recorder.flush()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._recorder:
            self._recorder.end()
            self._recorder = None

    def _measure(self, args: Any, state: Any, control: Any) -> None:
        """In every process, since all of them hold a part of a sharded model."""
        if self._measured_last == state.global_step:
            return
        self._measured_last = state.global_step
        with self._subject.as_it_is(wanted=self._recorder is not None) as lm:
            if not (lm and self._recorder):
                return
            rows = self._recorder.measure(
                lm, self._recorder.enter(lm, state.global_step, None, _tokens(state), saved=False)
            )
        if self._trainer is not None and rows:
            logs = {"/".join(row[part] for part in ("measure", "variant", "metric")): row["value"] for row in rows}
            state.log_history.append({**logs, "step": state.global_step})
            self._forwarding = True
            try:
                # Not trainer.log, which would make the trainer skip its own log of this step.
                self._trainer.callback_handler.call_event("on_log", args, state, control, logs=logs)
            finally:
                self._forwarding = False


def _tokens(state: Any) -> int | None:
    """A trainer counts tokens only when asked to."""
    return int(state.num_input_tokens_seen) or (None if state.global_step else 0)
