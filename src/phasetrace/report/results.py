"""Reads, once, all that a report is made from."""

from collections.abc import Sequence
from functools import cached_property

from phasetrace.analysis import warnings as checks
from phasetrace.analysis.behaviour_curves import largest_k
from phasetrace.analysis.correlations import Correlation, correlations_of, correlations_of_imported
from phasetrace.analysis.imported_scores import imported_in, leading_scores
from phasetrace.analysis.phases import phases_of_stage
from phasetrace.analysis.rollouts.run_warnings import named_signs, signs_by_training
from phasetrace.analysis.traces import Trace, read_behaviour, read_traces
from phasetrace.analysis.training.seed_groups import read_studies
from phasetrace.report.rollout_content import rollout_content
from phasetrace.runs.run import Run, outdated_warnings
from phasetrace.runs.storage.manifest import training_of
from phasetrace.runs.storage.rollouts import read_stored_rollouts


class Results:
    """The trainings, measures, imported scores and rollouts of some runs.

    Args:
        runs: The runs of one report.
        from_init: Whether their first stage starts near initialisation, if the user said so.

    Attributes:
        geometry: The geometries that get charts of their own, which those that a study sums up do not.
        behaviour: Likewise the other measures, but for `changes`, which are those of `Change`.
        scores: The imported scores to show. Among several runs, each one's stage names its run.
    """

    def __init__(self, runs: Sequence[Run], from_init: bool | None) -> None:
        self.runs, self.from_init = list(runs), from_init
        self.studies, self.all_geometry, self.all_behaviour = (
            read_studies(runs),
            read_traces(runs),
            read_behaviour(runs),
        )
        self.groups = [group for study in self.studies for group in study.groups]
        self.trainings = [member for group in self.groups for member in group.members]
        in_studies = [member.run for study in self.studies if not study.is_plain_geometry for member in study.trainings]
        # Among several runs, a study's charts stand for its built-in measures: those of each seed would bury the rest.
        summarised = in_studies if len(runs) > 1 else []
        self.geometry = [trace for trace in self.all_geometry if trace.run not in summarised]
        self.latest_geometry = list({trace.run: trace for trace in reversed(self.geometry)}.values())
        self.changes = [trace for trace in self.all_behaviour if trace.kind == "change"]
        self.behaviour = [
            trace
            for trace in self.all_behaviour
            if trace.kind != "change" and (trace.run not in summarised or trace.kind is None)
        ]
        self.phases = {
            stage: phases_of_stage(trace, stage, from_init=from_init)
            for trace in self.geometry
            for stage in trace.stages
        }
        self.imported = {run: imported_in(run) for run in runs}
        self.imported_signs = {run: signs_by_training(self.imported[run].current) for run in runs}
        self.scores = [
            row | {"stage": self.with_name(row["stage"], run)}
            for run in runs
            for row in leading_scores(self.imported[run].current)
        ]
        self.rollouts = {run: many for run in runs if (many := read_stored_rollouts(run))}
        self.of_rollouts = {run: rollout_content(run, many) for run, many in self.rollouts.items()}

    @cached_property
    def evaluated(self) -> list[Trace]:
        """The measures that get findings. A training's own findings already say how its accuracy and loss moved."""
        return [
            trace
            for trace in self.behaviour
            if not training_of(trace.run)
            or trace.kind not in ("accuracy", "loss")
            or "contamination" in trace.series.settings
        ]

    @cached_property
    def tabled(self) -> list[Trace]:
        """The measures that get tables."""
        return [trace for trace in self.behaviour if trace in self.evaluated or largest_k(trace)]

    @cached_property
    def correlations(self) -> dict[str, list[Correlation]]:
        """The correlations of behaviour with each run's geometry, or failing that with an imported one."""
        if not self.geometry and (found := correlations_of_imported(self.scores, None)):
            return {"imported": found}
        return {trace.label: correlations_of(trace, self.behaviour) for trace in self.latest_geometry}

    def with_name(self, text: str, run: Run) -> str:
        """Return a text after the name of the run that it is about, if there are several."""
        return f"{run.path.resolve().name}: {text}" if len(self.runs) > 1 else text

    def warnings(self) -> list[str]:
        """Return the warnings about the trainings, the checkpoints, the measures and the imported scores."""
        warnings = [text for study in self.studies for text in checks.study_warnings(study)]
        for run in self.runs:
            texts = [*checks.checkpoint_warnings(run), *outdated_warnings(run)]
            if run.status in ("running", "interrupted"):
                texts.append("The last command on this run has not finished, so checkpoints may be missing.")
            texts += self.imported[run].warnings
            texts += named_signs(self.imported_signs[run])
            warnings += [self.with_name(text, run) for text in texts]
        notes = ((trace.label, text) for trace in self.all_geometry for text in checks.geometry_warnings(trace))
        warnings += checks.merge_notes(notes, len(self.all_geometry)) + checks.overlay_warnings(self.geometry)
        return warnings + [text for trace in self.all_behaviour for text in checks.behaviour_warnings(trace)]
