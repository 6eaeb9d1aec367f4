"""Run a prepared training: resume from the last save, take the steps, and write the report."""

from dataclasses import dataclass
from typing import Any

from phasetrace.analysis.rollouts.run_warnings import training_signs
from phasetrace.console import log
from phasetrace.data.seeded_random import seed_of
from phasetrace.distributed import process_group
from phasetrace.errors import warn
from phasetrace.runs.lineage import counts_at_branch, parent_record, series_in_training
from phasetrace.runs.records import BY_TURN, METHOD
from phasetrace.runs.run import Run, open_or_create
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.runs.storage.manifest import read_entries, training_of
from phasetrace.sweep.recorder import Recorder
from phasetrace.sweep.setup import command_lock, save_inputs
from phasetrace.sweep.step_schedule import scheduled_steps
from phasetrace.training import resume_state
from phasetrace.training.checkpoint_files import remove_unfinished_writes
from phasetrace.training.job import TrainingJob
from phasetrace.training.logging import TrainingLogger
from phasetrace.training.loop import Loop
from phasetrace.training.objectives.base import BatchSource, TrainingContext
from phasetrace.training.optimizer import TrainingOptimizer
from phasetrace.training.setup.inheritance import PreparedMeasures
from phasetrace.training.setup.initial_model import InitialModel, remember_trained_in_place
from phasetrace.training.setup.lora import save_base_model
from phasetrace.training.setup.resume_check import require_same_training, training_id


@dataclass
class TrainingRunner:
    """Takes a job whose model and data are ready to a finished run. `record` is what the run stores about the job."""

    job: TrainingJob
    initial: InitialModel
    context: TrainingContext
    batches: BatchSource
    record: dict[str, Any]

    def run(self, inputs: Inputs, measures: PreparedMeasures) -> Run:
        """Start or resume the training, and return its run. If it is asked to stop, raise `KeyboardInterrupt`."""
        processes, context, options, out = process_group(), self.context, self.job.options, self.job.out
        context.steps, context.micro_batch_size = options.steps or 0, options.micro_batch_size
        context.measured_steps = scheduled_steps(options.measure_at or [], context.steps, "measure_at")
        saved_steps = scheduled_steps(options.save_at, context.steps, "save_at")
        optimizer, run = TrainingOptimizer(context, options), open_or_create(out)
        with command_lock(run, "training"):
            processes.on_main_process("clearing", lambda: remove_unfinished_writes(run.path))
            self.record["model"] = self.record["model"] or training_of(run).get("model")
            self.record["id"] = training_id(self.record)
            if processes.on_main_process("whether it is finished", lambda: self._is_finished_without_state(run)):
                log.info("%s is finished, and its resume state has been deleted, so it is left as it is.", out)
                return run
            position = processes.on_every_process("resuming", lambda: self._restore(run, optimizer))[0]
            step = position.step if position else None
            if position is None:
                processes.on_main_process("a new start", lambda: resume_state.discard_first_attempt(run.path))
            elif step == context.steps and processes.on_main_process("methods", lambda: _is_outdated(run, measures)):
                log.info(
                    "%s is finished, and an earlier release measured it, so it is left as it is. To measure its saved "
                    "steps by today's methods, give it to `trace` or `evaluate` with a new --out.",
                    out,
                )
                return run
            processes.on_every_process("saving the inputs", lambda: save_inputs(inputs, run))
            recorder = Recorder(run, measures)
            parent = parent_record(self.initial.parent, out) if self.initial.parent else None
            processes.on_main_process("beginning", lambda: recorder.begin(self.record, parent, step))
            # With its parent's seed, a branch would begin on the very examples that the parent began on.
            if earlier_steps := counts_at_branch(run)["step"]:
                context.seed = seed_of("branch", options.seed, earlier_steps)
            logger = TrainingLogger(context, self.job.objective)
            logger.log_start(self.record["settings"], optimizer.strategy.name, step)
            remember_trained_in_place(context.lm, out)
            loop = Loop(context, self.batches, optimizer, recorder, logger, self.record["settings"], saved_steps)
            should_stop = self._run_loop(loop, position)
        if context.lm is self.job.model:
            remember_trained_in_place(context.lm, out, run.checkpoints()[-1])
        if should_stop:
            raise KeyboardInterrupt
        if (steps := run.steps()) and all("note" in logged for logged in steps):
            warn(f"No step had anything to learn from: {steps[-1]['note']}")
        for message in training_signs(run):
            warn(message)
        return run

    def _run_loop(self, loop: Loop, position: resume_state.Position | None) -> bool:
        """Run the loop and write the report, also after a failure. The model's modules get their modes back."""
        processes, lm = process_group(), self.initial.lm
        modes = {module: module.training for module in lm.model.modules()}
        try:
            if self.initial.base_is_unsaved:
                processes.on_main_process("the base model", lambda: save_base_model(lm, loop.recorder.run.path))
            lm.model.train(self.job.objective.defaults.dropout)
            should_stop = loop.run(position)
        except BaseException:
            if processes.is_main:
                loop.recorder.abandon()
            raise
        finally:
            for module, mode in modes.items():
                module.training = mode
        processes.on_main_process("the report", loop.recorder.end)
        return should_stop

    def _is_finished_without_state(self, run: Run) -> bool:
        last_saved = max((entry.checkpoint.step or 0 for entry in read_entries(run) if entry.saved), default=0)
        if not last_saved or (run.path / resume_state.STATE_FILE).exists():
            return False
        require_same_training(training_of(run), self.record, last_saved, run.path)
        return last_saved == self.context.steps

    def _restore(self, run: Run, optimizer: TrainingOptimizer) -> resume_state.Position | None:
        """Load the saved weights and optimizer, and return where the training stood, or None for a new start."""
        stored, has_checkpoints = training_of(run), any(entry.checkpoint.step for entry in read_entries(run))
        if not (has_checkpoints or (run.path / resume_state.STATE_FILE).exists()):
            return None
        position = resume_state.read_position(run.path)
        # A run that never got past step 0 may start again with any settings.
        resumes = has_checkpoints or position.step or stored.get("id") == self.record["id"]
        if resumes:
            require_same_training(stored, self.record, position.step, run.path)
            self.record["stage"] = self.record["settings"]["stage"] = stored["stage"]
        # A model in memory that this run has already changed needs its first weights back, even for a new start.
        if resumes or self.initial.identity is None:
            resume_state.restore(run.path, optimizer)
        return position if resumes else None


def _is_outdated(run: Run, measures: PreparedMeasures) -> bool:
    """Return whether the run was measured by a method that has since been corrected.

    Measuring its last step alone by the new method would put one point in the place of each curve.
    """
    methods = {series.measure: series.settings.keys() & {*METHOD, *BY_TURN} for series, _ in measures}
    return any(methods.get(series.measure, set()) - series.settings.keys() for series in series_in_training(run))
