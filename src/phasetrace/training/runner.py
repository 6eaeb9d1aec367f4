"""Taking a prepared training through its run: from where it stood, by the loop, to its report."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from phasetrace.console import amount, counted, log
from phasetrace.data.seeding import seed_of
from phasetrace.distributed import process_group
from phasetrace.errors import warn
from phasetrace.measures.base import Measure
from phasetrace.models.lm import LM
from phasetrace.runs.lineage import before_start, parent_record, series_in_training
from phasetrace.runs.records import BY_TURN, METHOD, Series
from phasetrace.runs.run import Run, open_or_create, read_entries, training_of
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.sweep.recorder import Recorder
from phasetrace.sweep.setup import command_lock, save_inputs
from phasetrace.sweep.step_schedule import scheduled_steps
from phasetrace.training import resume_state
from phasetrace.training.checkpoint_files import clear_unfinished
from phasetrace.training.data_parallel import OneProcess, Sharded
from phasetrace.training.loop import Loop
from phasetrace.training.objectives.base import BatchSource, TrainingContext
from phasetrace.training.objectives.reference_model import trainable
from phasetrace.training.optimizer import Updater
from phasetrace.training.options import Options
from phasetrace.training.resume_state import Position
from phasetrace.training.setup.initial_model import Start, note_trained
from phasetrace.training.setup.lora import keep_base
from phasetrace.training.setup.resume_check import check_same, training_id


@dataclasses.dataclass
class TrainingRunner:
    start: Start
    options: Options
    session: TrainingContext
    feed: BatchSource
    record: dict[str, Any]

    def run(
        self, out: Path, inputs: Inputs, watched: list[tuple[Series, Measure]], *, dropout: bool, in_place: bool
    ) -> Run:
        """`in_place` says that the model is the caller's own, which a later training may branch from."""
        processes, session, lm = process_group(), self.session, self.start.lm
        session.steps, session.micro_batch_size = self.options.steps or 0, self.options.micro_batch_size
        session.measured = scheduled_steps(self.options.measure_at or [], session.steps, "measure_at")
        saved, updater = scheduled_steps(self.options.save_at, session.steps, "save_at"), Updater(lm, self.options)
        session.whole, session.reference.may_stay = updater.parallel.whole, not isinstance(updater.parallel, Sharded)
        run = open_or_create(out)
        with command_lock(run, "training"):
            processes.on_main_process("clearing", lambda: clear_unfinished(run.path))
            _identify(run, self.record)
            if processes.on_main_process(
                "whether it is finished", lambda: _is_finished_without_state(run, self.record)
            ):
                log.info("%s is finished, and its resume state has been deleted, so it is left as it is.", out)
                return run
            position = _resumed(run, self.record, updater, trained_in_place=self.start.identity is None)
            is_finished = position and position.step == session.steps
            if is_finished and processes.on_main_process("its methods", lambda: _has_earlier_methods(run, watched)):
                log.info(
                    "%s is finished, and an earlier release measured it, so it is left as it is. To measure its saved "
                    "steps by today's methods, give it to `trace` or `evaluate` with a new --out.",
                    out,
                )
                return run
            processes.on_every_process("keeping the inputs", lambda: save_inputs(inputs, run))
            recorder = Recorder(run, watched)
            parent = parent_record(self.start.parent, out) if self.start.parent else None
            processes.on_main_process(
                "beginning", lambda: recorder.begin(self.record, parent, position.step if position else None)
            )
            # With its parent's stream, a branch would begin on the very examples that the parent began on.
            if earlier := before_start(run)["step"]:
                session.seed = seed_of("branch", self.options.seed, earlier)
            _announce(lm, self.record, position, updater.parallel)
            note_trained(lm, out)
            loop = Loop(session, self.feed, updater, recorder, self.record["settings"], saved, position or Position())
            stopped = self._looped(loop, dropout, resumed=position is not None)
        if in_place:
            note_trained(lm, out, run.checkpoints()[-1])
        if stopped:
            raise KeyboardInterrupt
        if (steps := run.steps()) and all("note" in step for step in steps):
            warn(f"No step had anything to learn from: {steps[-1]['note']}")
        return run

    def _looped(self, loop: Loop, dropout: bool, *, resumed: bool) -> bool:
        processes, lm = process_group(), self.start.lm
        modes = {module: module.training for module in lm.model.modules()}
        try:
            if self.start.needs_base:
                processes.on_main_process("the base model", lambda: keep_base(lm, loop.recorder.run.path))
            lm.model.train(dropout)
            stopped = loop.run(resumed=resumed)
        except BaseException:
            if processes.is_main:
                loop.recorder.abandon()
            raise
        finally:
            for module, mode in modes.items():
                module.training = mode
        processes.on_main_process("the report", loop.recorder.end)
        return stopped


def _identify(run: Run, training: dict[str, Any]) -> None:
    training["model"] = training["model"] or training_of(run).get("model")
    training["id"] = training_id(training)


def _is_finished_without_state(run: Run, training: dict[str, Any]) -> bool:
    done = max((entry.checkpoint.step or 0 for entry in read_entries(run) if entry.saved), default=0)
    if not done or (run.path / resume_state.STATE_FILE).exists():
        return False
    check_same(training_of(run), training, done, run.path)
    return bool(done == training["settings"]["steps"])


def _has_earlier_methods(run: Run, watched: list[tuple[Series, Measure]]) -> bool:
    """Measuring the last step alone by a corrected method would put one point in the place of each curve."""
    marks = {series.measure: series.settings.keys() & {*METHOD, *BY_TURN} for series, _ in watched}
    return any(marks.get(series.measure, set()) - series.settings.keys() for series in series_in_training(run))


def _resumed(run: Run, training: dict[str, Any], updater: Updater, *, trained_in_place: bool) -> Position | None:
    """None for a new start. A run with nothing saved or measured after step 0 may start anew, with any settings."""
    processes = process_group()
    stored, last = training_of(run), max((entry.checkpoint.step or 0 for entry in read_entries(run)), default=0)

    def read() -> Position | None:
        position = (
            resume_state.read_position(run.path) if last or (run.path / resume_state.STATE_FILE).exists() else None
        )
        anew = position is None or (not (last or position.step) and stored.get("id") != training["id"])
        if position and not anew:
            check_same(stored, training, position.step, run.path)
            training["stage"] = training["settings"]["stage"] = stored["stage"]
        if position and (trained_in_place or not anew):
            resume_state.restore(run.path, updater)
        return None if anew else position

    if (position := processes.on_every_process("resuming", read)[0]) is None:
        processes.on_main_process("a new start", lambda: resume_state.forget_start(run.path))
    return position


def _announce(lm: LM, training: Mapping[str, Any], position: Position | None, parallel: OneProcess) -> None:
    settings = training["settings"]
    weights = sum(weight.numel() for weight in trainable(lm.model).values())
    log.info(
        "%s: %s of %s weights at a rate of %g, in %s on %s.%s",
        training["stage"],
        counted(settings["steps"], "step"),
        amount(weights),
        settings["learning_rate"],
        settings["precision"],
        f"{parallel.team.world_size} processes ({lm.model.device.type}), under {parallel.name}"
        if parallel.name
        else lm.model.device,
        f" Resuming from step {position.step:,}." if position else "",
    )
