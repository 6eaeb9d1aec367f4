"""Training runs, read into families of seeds, and those into studies that share a chart."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from phasetrace.analysis.current_series import shown_series
from phasetrace.analysis.headlines import Headline, headlines_in
from phasetrace.runs.checkpoint_labels import short_names
from phasetrace.runs.lineage import before_start, parent_of
from phasetrace.runs.records import Checkpoint, Entry, Row, Series, digest
from phasetrace.runs.run import Run, measured, read_manifest, training_of
from phasetrace.runs.storage.results import read_details
from phasetrace.runs.storage.step_log import Step

_NOT_COMPARED = ("seed", "micro_batch_size", "activation_checkpointing", "save_at", "measure_at", "stage", "inherit")


@dataclass
class Moment:
    """One measured step. `keys` are its measurements', by measure."""

    entry: Entry
    rows: list[Row] = field(default_factory=list)
    keys: dict[str, str] = field(default_factory=dict)

    @property
    def counts(self) -> dict[str, Any]:
        checkpoint = self.entry.checkpoint
        return {"step": checkpoint.step, "sequences": self.entry.sequences, "tokens": checkpoint.tokens}


class TrainingRun:
    def __init__(self, run: Run, name: str) -> None:
        self.run, self.name, self.about = run, name, training_of(run)
        self.before, self.origin = before_start(run), read_manifest(run).get("parent") or {}
        self.parent: TrainingRun | None = None
        shown = shown_series(run)
        self.series = [Series(name, series.settings) for name, series in shown]
        moments: dict[int, Moment] = {}
        for name, series in shown:
            for entry, key, rows in measured(run, series):
                if entry.checkpoint.source.startswith(self.about["home"]):
                    moment = moments.setdefault(entry.checkpoint.step or 0, Moment(entry))
                    moment.rows += [{**row, "measure": name, "series": series.curve} for row in rows]
                    moment.keys[name] = key
        self.moments = dict(sorted(moments.items()))

    @cached_property
    def steps(self) -> list[Step]:
        return self.run.steps()

    @property
    def rows(self) -> list[Row]:
        return [row for moment in self.moments.values() for row in moment.rows]

    def token_ids(self, measure: str) -> str | None:
        """The digest of the ids that a measure was taken on."""
        keys = [moment.keys[measure] for moment in self.moments.values() if measure in moment.keys]
        return read_details(self.run, keys[0])[0].get("token_ids") if keys else None

    @property
    def objective(self) -> str | None:
        return (self.about.get("objective") or {}).get("name")

    @cached_property
    def recipe(self) -> str:
        """Equal for trainings that differ in nothing but their seeds, and those of their parents."""
        if self.objective is None:
            return str(self.run.path)
        settings = {name: value for name, value in self.about["settings"].items() if name not in _NOT_COMPARED}
        start = [self.parent.recipe, self.origin["step"]] if self.parent else self.about["model"]
        objective = {**self.about["objective"], "source": None}
        return digest([settings, objective, start, sorted(series.id for series in self.series)])


@dataclass(eq=False)
class SeedGroup:
    name: str
    members: list[TrainingRun]

    @property
    def first(self) -> TrainingRun:
        return self.members[0]

    def common_moments(self) -> list[list[Moment]]:
        """For each step that every member has measured, their moments."""
        shared = [step for step in self.first.moments if all(step in one.moments for one in self.members)]
        return [[one.moments[step] for one in self.members] for step in shared]


@dataclass(eq=False)
class Study:
    """Families that branch from one another, or are measured alike."""

    families: list[SeedGroup]

    @property
    def trainings(self) -> list[TrainingRun]:
        return [member for family in self.families for member in family.members]

    @cached_property
    def headlines(self) -> list[Headline]:
        owners: dict[str, str] = {}
        token_ids: dict[str, set[str | None]] = {}
        for family in self.families:
            for series in family.first.series:
                owners.setdefault(series.curve, family.name)
                token_ids.setdefault(series.curve, set()).add(family.first.token_ids(series.measure))
        by_byte = [series for series, ids in token_ids.items() if len(ids - {None}) > 1]
        return headlines_in([row for family in self.families for row in family.first.rows], owners, by_byte)

    @property
    def subject(self) -> str:
        tasks = [
            series.settings["task"] for one in self.trainings for series in one.series if "task" in series.settings
        ]
        return tasks[0]["name"] if tasks else self.families[0].name

    @property
    def is_plain_geometry(self) -> bool:
        """A lone training whose geometry and loss the usual trajectory chart shows in full."""
        metrics = {row["metric"] for one in self.trainings for row in one.rows}
        return len(self.trainings) == 1 and "rankme" in metrics and not metrics & {"accuracy", "margin", "win_rate"}


def read_studies(runs: Sequence[Run]) -> list[Study]:
    """Of the training runs among `runs`, and their ancestors."""
    known = [run for run in runs if training_of(run)]
    parents: dict[Run, Run | None] = {}
    for run in known:
        parents[run] = parent_of(run, known)
        known += [found for found in [parents[run]] if found and found not in known]
    names = short_names([Checkpoint(str(run.path.resolve())) for run in known])
    trainings = {run: TrainingRun(run, names[str(run.path.resolve())]) for run in known}
    for run, parent in parents.items():
        trainings[run].parent = trainings[parent] if parent else None
    recipes: dict[tuple[str, int], list[TrainingRun]] = {}
    repeats: Counter[tuple[Any, ...]] = Counter()
    for training in sorted(trainings.values(), key=lambda one: len(_seeds(one))):
        # Two runs with the same seeds too differ in something that was not recorded, or are copies.
        repeats[key := (training.recipe, *_seeds(training))] += 1
        recipes.setdefault((training.recipe, repeats[key]), []).append(training)
    return _joined(_named(list(recipes.values())))


def _seeds(training: TrainingRun) -> list[int]:
    return [training.about["settings"]["seed"], *(_seeds(training.parent) if training.parent else [])]


def _named(groups: list[list[TrainingRun]]) -> list[SeedGroup]:
    families, uses = [], Counter[str]()
    for members in groups:
        name = members[0].name
        if len(members) > 1:
            name = _common_name([one.name for one in members]) or members[0].about["stage"]
        uses[name] += 1
        repeat = f" {uses[name]}" * (uses[name] > 1)
        families.append(SeedGroup(name + repeat + f" ({len(members)} seeds)" * (len(members) > 1), members))
    return families


def _common_name(names: list[str]) -> str:
    """`grpo-seed0` and `grpo-seed1` are `grpo`."""
    first, *others = (re.split(r"[-_/\\]", name) for name in names)
    shared = [part for at, part in enumerate(first) if all(other[at : at + 1] == [part] for other in others)]
    return "-".join(part for part in shared if part != "seed")


def _joined(families: list[SeedGroup]) -> list[Study]:
    studies: list[tuple[set[str], list[SeedGroup]]] = []
    for family in families:
        first = family.first
        ties = {first.recipe, *(series.id for series in first.series), *([first.parent.recipe] if first.parent else [])}
        touching = [study for study in studies if study[0] & ties]
        if not touching:
            studies.append((ties, [family]))
            continue
        for other in touching[1:]:
            studies.remove(other)
        touching[0][0].update(ties, *(other[0] for other in touching[1:]))
        touching[0][1].extend([*(one for other in touching[1:] for one in other[1]), family])
    return [Study(members) for _, members in studies]
