"""Find out how each stage of a run began, from the trainings that saved its checkpoints."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass

from phasetrace.runs.lineage import parent_of, training_that_saved
from phasetrace.runs.records import Checkpoint
from phasetrace.runs.run import Run
from phasetrace.runs.storage.manifest import edit_manifest, read_entries, read_manifest, training_of


@dataclass(frozen=True)
class StageStart:
    """How a stage of training began.

    Attributes:
        from_init: Whether it began untrained, or None if the training was handed a model in memory.
        parent: The address of the checkpoint that it began from, if any.
    """

    from_init: bool | None
    parent: str | None


def stage_starts_of(checkpoints: Iterable[Checkpoint]) -> dict[str, StageStart]:
    """Return the stages' starts by `Checkpoint.origin`, for checkpoints that are still inside their training's run."""
    by_origin = {checkpoint.origin: checkpoint for checkpoint in checkpoints}
    trainings = {origin: training_that_saved(checkpoint) for origin, checkpoint in by_origin.items()}
    return {origin: _start_of(training) for origin, training in trainings.items() if training}


def record_stage_starts(run: Run, checkpoints: Iterable[Checkpoint]) -> None:
    """Save the stages' starts in the run, so that its report outlasts moving or deleting the trainings."""
    if starts := {origin: asdict(start) for origin, start in stage_starts_of(checkpoints).items()}:
        with edit_manifest(run) as manifest:
            manifest["stages"] = manifest.get("stages", {}) | starts


def read_stage_starts(run: Run) -> dict[str, StageStart]:
    """Return by `Checkpoint.origin` the starts of the run's stages that phasetrace trained or watched."""
    starts = {origin: StageStart(**stored) for origin, stored in read_manifest(run).get("stages", {}).items()}
    if home := training_of(run).get("home"):
        starts[Checkpoint(f"{home}/checkpoints/step-0", step=0).origin] = _start_of(run)
    unknown = [entry.checkpoint for entry in read_entries(run) if entry.checkpoint.origin not in starts]
    return stage_starts_of(unknown) | starts


def _start_of(training: Run) -> StageStart:
    branch = read_manifest(training).get("parent")
    if not branch:
        return StageStart(training_of(training).get("from_scratch") or None, None)
    if (parent := parent_of(training, [])) is None:
        return StageStart(False, branch["checkpoint"])
    untrained = branch["step"] == 0 and _start_of(parent).from_init
    return StageStart(bool(untrained), f"{parent.path.resolve()}/checkpoints/step-{branch['step']}")
