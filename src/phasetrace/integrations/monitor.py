"""`Monitor` measures a model inside any PyTorch training loop, and keeps a run and its report up to date."""

import math
import os
import sys
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from numbers import Integral
from typing import Any, Self

import torch
from torch import distributed

from phasetrace.analysis.collapse import collapse_warnings
from phasetrace.analysis.rollouts.run_warnings import training_signs
from phasetrace.analysis.rollouts.warning_signs import is_watched
from phasetrace.analysis.traces import read_traces
from phasetrace.analysis.warnings import run_warnings
from phasetrace.console import duration
from phasetrace.errors import InputError, first_line, warn
from phasetrace.integrations.live_model import LiveModel
from phasetrace.integrations.pacing import Pacer
from phasetrace.integrations.resumption import UnplacedMeasurement, step_before
from phasetrace.machine import launch_rank
from phasetrace.measures.base import Measure, requested_features
from phasetrace.models.plain.adapter import Part
from phasetrace.models.weight_fingerprint import fingerprint_weights
from phasetrace.report.page import write_report
from phasetrace.runs.records import Row
from phasetrace.runs.run import Run, open_or_create
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.runs.storage.manifest import edit_manifest, read_entries, training_of
from phasetrace.sweep.recorder import Recorder
from phasetrace.sweep.setup import dtype_in_training, existing_run, prepare_measures
from phasetrace.sweep.step_schedule import scheduled_steps

# Steps are logged together where that would take too long for each: reading a value from a GPU waits for it, and a
# monitor that paces itself would use up its time on the log alone.
_SECONDS_BETWEEN_WRITES = 1.0
# With `every`, the report is drawn again once this many times as long has passed as drawing it took.
_REPORT_PATIENCE = 20
# Likewise for reading the whole log in search of a failing RL run.
_CHECK_PATIENCE = 200


class Monitor:
    """Measures a model as your own loop trains it, logs what you pass, and keeps a report up to date.

        with Monitor(model, Geometry(token_ids), out="runs/mine") as monitor:
            for step in range(1, steps + 1):
                ...
                monitor.step(step, loss=loss)

    Entering measures step 0, and leaving measures the last step. The training is left bit for bit as it would have
    been, and nothing that fails after entering ends it. docs/guides/own-loop.md is the guide.

    Args:
        model: Any module from token ids to logits. It may be compiled, in DDP, or sharded by FSDP 2.
        measures: What to measure: one measure or several.
        every: When to measure: every so many steps, a list of steps, or `"linear:N"` or `"log:N"` with `steps`. By
            default, as often as fits into 2% of the training's time.
        out: The folder of the run to create or continue.
        tokenizer: A Hugging Face tokenizer, for measures that take text and not token ids.
        head: The output head or its name, if it is not found by structure.
        blocks: The list of blocks or its name, likewise.
        start: The step that the model is at on entering. By default the steps that follow show it.
        steps: The length of the training. With no `every`, it lets the early steps be measured more often.
        optimizer: A schedule-free optimizer, whose averaged weights are then measured.
        stage: The label of the rows.
        settings: JSON values to record with the run, such as the seed.

    Attributes:
        first_rows: The rows that entering gave, in the main process.
    """

    def __init__(
        self,
        model: Any,
        measures: Measure | Sequence[Measure],
        every: int | str | Sequence[int] | None = None,
        *,
        out: str | os.PathLike[str],
        tokenizer: Any = None,
        head: Part = None,
        blocks: Part = None,
        start: int | None = None,
        steps: int | None = None,
        optimizer: Any = None,
        stage: str = "training",
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        check_monitor_options(every, out)
        if isinstance(every, str) and steps is None:
            raise InputError(f"every={every!r} needs the length of the training. Give it as steps=.")
        self._interval = int(every) if isinstance(every, Integral) else None
        self._listed = None if every is None or self._interval else scheduled_steps(every, steps or 2**62, "every")
        self._has_schedule = every is not None
        self._model = LiveModel(model, tokenizer, head, blocks, optimizer)
        self._measures, self._out, self._start, self._steps = measures, out, start, steps
        self._record = {
            "stage": stage,
            "callback": True,
            "settings": {"seed": None, "steps": steps, **(settings or {})},
        }
        self._warn_once = cache(warn)
        # Only the main process has one.
        self._recorder: Recorder | None = None
        self._pacer: Pacer | None = None
        self._final_share = 0.0

    @property
    def run(self) -> Run:
        """The run that it writes."""
        return Run.open(self._out)

    @property
    def share(self) -> float:
        """The share of the time since entering that the monitor has taken."""
        return self._final_share or (self._pacer.share if self._pacer else 0.0)

    def __enter__(self) -> Self:
        self._pacer, self._final_share = Pacer(self._steps), 0.0
        # The steps that the loop has reported: its first two, and its last.
        self._reported: list[int] = []
        self._measured_step: int | None = None
        self._tokens: int | None = None
        self._unplaced: UnplacedMeasurement | None = None
        self._unread: list[tuple[int, dict[str, Any]]] = []
        self._last_write = self._next_report = self._next_check = 0.0
        self._next_agreement, self._began_at = 0, self._start
        self.first_rows: list[Row] = []
        with self._pacer.timing():
            self._begin(self._pacer)
            self._weights_then = self._model.sample_weights()
            with self._pacer.finishing_measurement():
                self._after_measuring()
        return self

    def step(self, step: int, *, tokens: int | None = None, **values: Any) -> None:
        """Tell the monitor that the weights have had `step` updates. It logs the values, and measures if that is due.

        Args:
            step: The number of updates so far, counted through the whole training.
            tokens: The number of tokens trained on so far, which then becomes the charts' axis.
            **values: Numbers to log, such as `loss=loss`. A tensor with one element will do.
        """
        if self._pacer is None:
            raise InputError("Call step inside `with Monitor(...) as monitor:`.")
        step = int(step)
        with self._pacer.timing():
            if self._recorder and (self._start is None or self._reported):
                with self._never_failing("The monitor lost track of the steps"):
                    self._place(step)
            if self._reported and step < self._reported[-1]:
                self._measured_step, self._next_agreement = None, 0
            if step == 0 and not self._reported and self._recorder and self._has_been_updated():
                warn("Step 0 was reported after an update, so each step's weights have had one more. Count from 1.")
            if self._reported[-1:] != [step]:
                self._reported[2:] = []
                self._reported.append(step)
            self._weights_then = self._model.sample_weights()
            self._log(step, {**values, "tokens": tokens})
            self._measure(step, tokens, only_if_due=True)

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        """Log more values for a step, such as a validation loss, without measuring.

        Args:
            step: The step that they belong to.
            values: Numbers or tensors with one element, by name.
        """
        if self._pacer:
            with self._pacer.timing():
                self._log(step, values)

    def measure(self, step: int, tokens: int | None = None, *, only_if_due: bool = False) -> list[Row]:
        """Measure the model now, and return the rows. A step is measured once. Under FSDP, every process must call it.

        Args:
            step: The number of updates that the weights have had.
            tokens: The number of tokens trained on so far.
            only_if_due: Whether to leave it to `every`, or to the pace.
        """
        assert self._pacer
        with self._pacer.timing():
            return self._measure(step, tokens, only_if_due=only_if_due)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        assert self._pacer
        # After an error the weights may be amid an update, and the other processes may be gone.
        if error_type is None and self._reported and (last := self._reported[-1]) != self._measured_step:
            if not self._agreed(self._has_been_updated()):
                # The report is drawn below.
                self._next_report = math.inf
                self.measure(last, self._tokens)
            elif self._recorder:
                warn(f"The weights have changed since step {last:,} was reported, so the last step is not measured.")
        if self._unplaced:
            self._unplaced.discard()
        if recorder := self._recorder:
            with self._pacer.timing(), self._never_failing("The run was not finished"):
                self._write_log()
                with edit_manifest(recorder.run) as manifest:
                    manifest["training"]["monitor_share"] = self._pacer.share
                self._warn_of_failing_rl()
                recorder.abandon() if error_type else recorder.end()
                for message in () if error_type else run_warnings(recorder.run):
                    self._warn_once(message)
            taken = f"{self._pacer.share:.1%} of the time ({duration(self._pacer.spent)})"
            print(f"phasetrace took {taken}. Report: {recorder.run.path / 'report.html'}", file=sys.stderr)
        self._final_share, self._pacer, self._recorder = self._pacer.share, None, None

    @property
    def _is_main(self) -> bool:
        is_initialized = distributed.is_available() and distributed.is_initialized()
        return not (distributed.get_rank() if is_initialized else launch_rank())

    def _begin(self, pacer: Pacer) -> None:
        """Open the run and measure the model as it is. A wrong input is raised, since stopping now loses nothing."""
        start = self._start
        self._measured_step = None if start and not self._is_scheduled(start) else start
        with self._model.as_lm(self._is_main) as lm:
            if not (lm and self._is_main):
                return
            inputs = Inputs(earlier := existing_run(self._out))
            measures = prepare_measures(self._measures, inputs, dtype_in_training("auto", lm.model, earlier))
            inputs.save(run := open_or_create(self._out))
            recorder, entries = Recorder(run, measures, durable_log=False), read_entries(run)
            if start is None:
                fingerprint = fingerprint_weights(lm.model).fingerprint
                alike = (entry for entry in entries if entry.weights and entry.weights.fingerprint == fingerprint)
                self._began_at = next((entry.checkpoint.step for entry in alike), None) if entries else 0
            identity = training_of(run).get("id") if start != 0 else None
            # Without a given start, nothing is rewound until the loop's first step shows how far.
            recorder.begin({"id": identity or uuid.uuid4().hex[:16], **self._record}, None, start, rewind=False)
            if start is not None:
                self._rewind(recorder, start or None)
            if self._began_at is None:
                with pacer.measuring(0):
                    self._unplaced = UnplacedMeasurement(lm, measures)
            elif start is not None and self._measured_step is None:
                # Nothing is due, but a probe that does not suit the model should show now.
                for request in filter(None, (requested_features(measure) for _, measure in measures)):
                    request.token_ids(lm)
            else:
                known = {entry.checkpoint.step: entry.checkpoint.tokens for entry in read_entries(run)}
                tokens = known.get(self._began_at) if self._began_at else 0
                with pacer.measuring(self._began_at):
                    entry = recorder.enter(lm, self._began_at, None, tokens, saved=False)
                    self.first_rows = recorder.measure(lm, entry)
            self._recorder = recorder

    def _log(self, step: int, values: Mapping[str, Any]) -> None:
        if not self._recorder:
            return
        with self._never_failing("The log lacks some steps"):
            # Copied, since a loop may add to the same tensor at its next step.
            held = {name: value.detach().clone() if torch.is_tensor(value) else value for name, value in values.items()}
            self._unread.append((int(step), held))
            is_on_cpu = all(getattr(value, "is_cpu", True) for value in held.values())
            pause = 0 if is_on_cpu and self._has_schedule else _SECONDS_BETWEEN_WRITES
            if time.monotonic() >= self._last_write + pause:
                self._write_log()
                if time.monotonic() >= self._next_check and any(map(is_watched, held)):
                    self._warn_of_failing_rl()

    def _measure(self, step: int, tokens: int | None, *, only_if_due: bool) -> list[Row]:
        assert self._pacer
        self._tokens, rows = self._count(tokens), list[Row]()
        if step == self._measured_step or (only_if_due and not self._is_due(step)):
            return rows
        self._measured_step = step
        with self._pacer.measuring(step):
            with self._never_failing(f"Step {step:,} was not measured"), self._model.as_lm(self._is_main) as lm:
                if lm and self._recorder:
                    entry = self._recorder.enter(lm, step, None, self._tokens, saved=False)
                    rows = self._recorder.measure(lm, entry)
            self._after_measuring()
        return rows

    def _place(self, step: int) -> None:
        """Bring the run into line with a step that the loop reports: where it began, or where it has gone back to."""
        assert self._recorder
        recorder, reported = self._recorder, self._reported
        if not reported and self._began_at is not None and (step > self._began_at or step == 0 == self._began_at):
            self._rewind(recorder, self._began_at)
        elif not reported or step < reported[-1]:
            self._write_log()
            before = step_before(recorder.run, step)
            self._rewind(recorder, before or None)
            self._began_at = before if self._unplaced else None
            if self._unplaced and (before == 0 or self._is_scheduled(before)):
                logged = (row.get("tokens") for row in reversed(recorder.run.steps()) if row["step"] == before)
                self._unplaced.place(recorder, before, next(logged, None) if before else 0)
        elif len(reported) == 1 and self._start is None and self._began_at == 0 < step - reported[0] < reported[0]:
            recorder.forget(0)
            warn(
                f"The first step was {reported[0]:,}, so the model was not at step 0 when the monitor began, and that "
                "measurement is set aside. Give Monitor the step that a training resumes from, as start=."
            )
        if self._unplaced:
            self._unplaced.discard()
            self._unplaced = None

    def _rewind(self, recorder: Recorder, step: int | None) -> None:
        if not step and any(entry.checkpoint.step for entry in read_entries(recorder.run)):
            warn(
                f"{self._out} holds an earlier training, and this one starts at step 0. The earlier curve and log are "
                "kept, and `export --all-series` gives them."
            )
        recorder.rewind(step)

    def _is_scheduled(self, step: int) -> bool:
        return step % self._interval == 0 if self._interval else step in (self._listed or ())

    def _is_due(self, step: int) -> bool:
        assert self._pacer
        # A loop that counts from 0 reports that step after its first update, and step 0 has been measured before it.
        if self._has_schedule:
            return step > 0 and self._is_scheduled(step)
        if not self._model.is_sharded:
            return self._recorder is not None and self._pacer.is_due(step)
        # Every process must gather the weights at the same step, so now and then the main one's clock speaks for all.
        if step < self._next_agreement:
            return False
        self._next_agreement = step + 1 + step // 100
        return self._agreed(self._pacer.is_due(step))

    def _write_log(self) -> None:
        assert self._recorder
        unread, self._unread, self._last_write = self._unread, [], time.monotonic()
        for step, values in unread:
            tokens = values.pop("tokens", None)
            numbers = {name: self._number(name, value) for name, value in values.items() if value is not None}
            numbers = {name: value for name, value in numbers.items() if value is not None}
            self._recorder.log({**numbers, "step": step, "tokens": self._count(tokens)})
        self._recorder.flush()

    def _count(self, tokens: Any) -> int | None:
        count = None if tokens is None else self._number("tokens", tokens)
        return round(count) if count is not None and 0 <= count < math.inf else None

    def _has_been_updated(self) -> bool:
        return not all(map(torch.equal, self._weights_then, self._model.sample_weights()))

    def _agreed(self, decision: bool) -> bool:
        """Return the main process's decision, if all must gather the weights together, and else this one's own."""
        decisions = [decision]
        if self._model.is_sharded:
            distributed.broadcast_object_list(decisions, 0, device=self._model.device)
        return decisions[0]

    def _number(self, name: str, value: Any) -> float | None:
        try:
            return float(value.to_local() if hasattr(value, "to_local") else value)
        except (TypeError, ValueError, RuntimeError):
            self._warn_once(f"{name} is not one number, so it is not logged.")
            return None

    def _after_measuring(self) -> None:
        """Warn of a collapse, and draw the report unless that was done just now."""
        if not self._recorder:
            return
        with self._never_failing("The report is out of date"):
            self._write_log()
            for trace in read_traces([self._recorder.run]):
                for message in () if trace.superseded else collapse_warnings(trace):
                    self._warn_once(message)
            self._warn_of_failing_rl()
            if (began := time.monotonic()) >= self._next_report:
                write_report(self._recorder.run)
                if self._has_schedule:
                    self._next_report = time.monotonic() + _REPORT_PATIENCE * min(time.monotonic() - began, 3.0)

    def _warn_of_failing_rl(self) -> None:
        assert self._recorder
        began = time.monotonic()
        for message in training_signs(self._recorder.run):
            self._warn_once(message)
        self._next_check = time.monotonic() + _CHECK_PATIENCE * min(time.monotonic() - began, 0.3)

    @contextmanager
    def _never_failing(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn_once(f"{consequence}: {type(error).__name__}: {first_line(error)}")


def check_monitor_options(every: int | str | Sequence[int] | None, out: str | os.PathLike[str]) -> None:
    """Refuse a wrong schedule, or a folder that holds another kind of run, before a training starts."""
    if every is not None:
        scheduled_steps(every, 1, "every")
    if (run := existing_run(out)) and read_entries(run) and not training_of(run).get("callback"):
        raise InputError(f"{out} holds a run that no Monitor or callback wrote. Name a new one.")
