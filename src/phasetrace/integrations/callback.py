"""A callback that measures the model in transformers' Trainer, and so in TRL's trainers."""

import os
from collections.abc import Sequence
from typing import Any

from transformers import TrainerCallback

from phasetrace.data.logs.trainer_state import BOOKKEEPING
from phasetrace.integrations.monitor import Monitor, check_monitor_options
from phasetrace.measures.base import Measure
from phasetrace.runs.records import Row
from phasetrace.runs.run import Run


class MeasureCallback(TrainerCallback):  # type: ignore[misc]
    """Measures a trainer's model at step 0, at intervals and at the last step, and writes a run with its report.

    Args:
        measures: What to measure: one measure or several. A plain function of an `LM` will do.
        every: When to measure: every so many steps, `"linear:N"`, `"log:N"`, or a list of steps. With None, as
            often as fits into 2% of the time.
        out: The folder of the run to create or continue.
        tokenizer: The model's tokenizer. It is needed only if the trainer has none.
        stage: The label of the rows.
        forward_to: The trainer itself, if the rows should also go to its trackers.
    """

    def __init__(
        self,
        measures: Measure | Sequence[Measure],
        every: int | str | Sequence[int] | None = 100,
        *,
        out: str | os.PathLike[str],
        tokenizer: Any = None,
        stage: str = "training",
        forward_to: Any = None,
    ) -> None:
        check_monitor_options(every, out)
        self._measures, self._every, self._out = measures, every, out
        self._tokenizer, self._stage, self._trainer = tokenizer, stage, forward_to
        # There is one only while the trainer trains.
        self._monitor: Monitor | None = None
        self._is_forwarding = False

    @property
    def run(self) -> Run:
        """The run that this callback writes."""
        return Run.open(self._out)

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Open the run, and measure the model if its first step is due. The trainer calls this and the other events."""
        tokenizer = self._tokenizer or parts.get("processing_class")
        self._monitor = Monitor(
            parts["model"],
            self._measures,
            self._every,
            out=self._out,
            # A multimodal processor holds its tokenizer.
            tokenizer=getattr(tokenizer, "tokenizer", tokenizer),
            start=state.global_step,
            steps=state.max_steps,
            optimizer=parts.get("optimizer"),
            stage=self._stage,
            settings={"seed": args.seed, "learning_rate": args.learning_rate},
        ).__enter__()
        self._forward(self._monitor.first_rows, args, state, control)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Measure the model if this step is due."""
        self._measure(args, state, control, only_if_due=state.global_step != state.max_steps)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Measure the last step. By the end of training, the trainer may have loaded its best weights instead."""
        if control.should_training_stop:
            self._measure(args, state, control, only_if_due=False)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **_: Any) -> None:
        """Copy the trainer's logged numbers into the run, without its timings and its closing summary."""
        if not (self._monitor and logs) or self._is_forwarding or "train_runtime" in logs:
            return
        names = [name for name in logs if name == "learning_rate" or not name.endswith(BOOKKEEPING)]
        if numbers := {name: logs[name] for name in names if isinstance(logs[name], int | float)}:
            numbers.pop("num_input_tokens_seen", None)
            self._monitor.log(state.global_step, {**numbers, "tokens": _tokens_seen(state)})

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Finish the run and write its report."""
        if self._monitor:
            self._monitor.__exit__(None)
            self._monitor = None

    def _measure(self, args: Any, state: Any, control: Any, *, only_if_due: bool) -> None:
        if self._monitor:
            rows = self._monitor.measure(state.global_step, _tokens_seen(state), only_if_due=only_if_due)
            self._forward(rows, args, state, control)

    def _forward(self, rows: list[Row], args: Any, state: Any, control: Any) -> None:
        if self._trainer is not None and rows:
            logs = {f"{row['measure']}/{row['variant']}/{row['metric']}": row["value"] for row in rows}
            state.log_history.append({**logs, "step": state.global_step})
            self._is_forwarding = True
            try:
                # Not trainer.log, which would make the trainer skip its own log of this step.
                self._trainer.callback_handler.call_event("on_log", args, state, control, logs=logs)
            finally:
                self._is_forwarding = False


def _tokens_seen(state: Any) -> int | None:
    """Return how many tokens the trainer has read, or None if it has not been asked to count them."""
    return int(state.num_input_tokens_seen) or None
