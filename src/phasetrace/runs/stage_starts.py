"""What is known of how each stage of a run began, from the trainings that saved its checkpoints."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass

from phasetrace.runs.lineage import owner_of, parent_of
from phasetrace.runs.records import Checkpoint
from phasetrace.runs.run import Run, edit_manifest, read_entries, read_manifest, training_of


@dataclass(frozen=True)
class StageStart:
    """`from_init` is None where the training was handed a model in memory. `parent` is a checkpoint's address."""

    from_init: bool | None
    parent: str | None


def stage_starts_of(checkpoints: Iterable[Checkpoint]) -> dict[str, StageStart]:
    """By origin, for the checkpoints that still lie in their training's run."""
    by_origin = {checkpoint.origin: checkpoint for checkpoint in checkpoints}
    return {origin: _beginning(owner) for origin, one in by_origin.items() if (owner := owner_of(one))}


def record_stage_starts(run: Run, checkpoints: Iterable[Checkpoint]) -> None:
    """Keep them in the run, so that its report stays the same when the trainings are moved or deleted."""
    if found := {origin: asdict(beginning) for origin, beginning in stage_starts_of(checkpoints).items()}:
        with edit_manifest(run) as content:
            content["stages"] = content.get("stages", {}) | found


def read_stage_starts(run: Run) -> dict[str, StageStart]:
    """By origin, for the stages that phasetrace trained or watched."""
    found = {origin: StageStart(**stored) for origin, stored in read_manifest(run).get("stages", {}).items()}
    if home := training_of(run).get("home"):
        found[Checkpoint(f"{home}/checkpoints/step-0", step=0).origin] = _beginning(run)
    return (
        stage_starts_of(entry.checkpoint for entry in read_entries(run) if entry.checkpoint.origin not in found) | found
    )


def _beginning(training: Run) -> StageStart:
    branch = read_manifest(training).get("parent")
    if not branch:
        return StageStart(training_of(training).get("from_scratch") or None, None)
    if (parent := parent_of(training, [])) is None:
        return StageStart(False, branch["checkpoint"])
    untrained = branch["step"] == 0 and _beginning(parent).from_init
    return StageStart(bool(untrained), f"{parent.path.resolve()}/checkpoints/step-{branch['step']}")
