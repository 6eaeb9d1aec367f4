"""Reads training runs, groups those that differ only in their seeds, and joins related groups into studies."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from phasetrace import keys
from phasetrace.analysis.rollouts.run_warnings import training_signs
from phasetrace.analysis.traces import Trace, read_traces, run_names
from phasetrace.analysis.training.headlines import Headline, headlines_in
from phasetrace.analysis.training.losses import POLICY_GRADIENTS
from phasetrace.analysis.training.series_to_chart import series_to_show
from phasetrace.runs.lineage import counts_at_branch, parent_of
from phasetrace.runs.records import Entry, Row, Series, digest
from phasetrace.runs.run import Run, read_measurements
from phasetrace.runs.storage.manifest import read_manifest, training_of
from phasetrace.runs.storage.results import read_details

_NOT_COMPARED = ("seed", "micro_batch_size", "activation_checkpointing", "save_at", "measure_at", "stage", "inherit")


@dataclass
class MeasuredStep:
    """A step of training at which the model was measured.

    `rows` are those of the built-in measures, and `keys` gives by measure the key that its samples are stored under.
    """

    entry: Entry
    rows: list[Row] = field(default_factory=list)
    keys: dict[str, str] = field(default_factory=dict)

    @property
    def counts(self) -> dict[str, Any]:
        """How far the training had come, in `step`, `sequences` and `tokens`. One that was not counted is None."""
        checkpoint = self.entry.checkpoint
        return {"step": checkpoint.step, "sequences": self.entry.sequences, "tokens": checkpoint.tokens}


class TrainingRun:
    """A run in which a model was trained, read for its report.

    Attributes:
        record: What the run's manifest says of the training: its model, objective, settings and stage.
        objective: The objective's name, or None if another library did the training.
        start: The run, step and weights that it started from; empty if it has no parent.
        counts_before: The steps, sequences and tokens that its ancestors had trained for.
        parent: The training that it started from, if that run can be found.
        steps: What each step logged.
        series: The series that its charts show, each under the name that they give it.
        token_ids: For each built-in measure, the digest of the token ids that it was taken on, if it stores one.
        measured_steps: The steps at which it was measured, by their number and in order.
    """

    def __init__(self, run: Run, name: str) -> None:
        self.run, self.name, self.record, self.steps = run, name, training_of(run), run.steps()
        self.objective: str | None = (self.record.get("objective") or {}).get("name")
        self.counts_before, self.start = counts_at_branch(run), read_manifest(run).get("parent") or {}
        self.parent: TrainingRun | None = None
        self.token_ids: dict[str, str | None] = {}
        shown, by_step = series_to_show(run), dict[int, MeasuredStep]()
        self.series = [Series(measure, series.settings) for measure, series in shown.items()]
        for measure, series in shown.items():
            for entry, key, rows in read_measurements(run, series):
                if entry.checkpoint.source.startswith(self.record["home"]):
                    step = by_step.setdefault(entry.checkpoint.step or 0, MeasuredStep(entry))
                    if keys.builtin_kind(series.settings, details := read_details(run, key)[0]):
                        step.rows += [{**row, "measure": measure, "series": series.curve} for row in rows]
                        step.keys[measure] = key
                        self.token_ids.setdefault(measure, details.get("token_ids"))
        self.measured_steps = dict(sorted(by_step.items()))

    @property
    def rows(self) -> list[Row]:
        """The rows of the built-in measures at every measured step."""
        return [row for step in self.measured_steps.values() for row in step.rows]

    @cached_property
    def signs(self) -> list[str]:
        """The signs that it is an RL run that goes wrong, each as a sentence after the training's name."""
        return [f"{self.name}: {sign}" for sign in training_signs(self.run)]

    @cached_property
    def geometry(self) -> list[Trace]:
        """The traces of its geometries."""
        return read_traces([self.run])

    @cached_property
    def behaviour(self) -> list[Trace]:
        """The traces of its other measures."""
        return read_traces([self.run], geometry=False)

    @property
    def is_rl(self) -> bool:
        """Whether the model learned from its own samples, by STaR, REINFORCE or GRPO."""
        return self.objective in ("star", *POLICY_GRADIENTS)

    @property
    def seeds(self) -> list[int]:
        """Its seed, and then those of its ancestors."""
        return [self.record["settings"]["seed"], *(self.parent.seeds if self.parent else [])]

    @cached_property
    def setup_id(self) -> str:
        """A digest that is equal for trainings that differ in nothing but their seeds, and those of their parents."""
        settings = {name: value for name, value in self.record["settings"].items() if name not in _NOT_COMPARED}
        if self.objective is None:
            # Another library's training records only a few of its settings, so its name must agree too.
            return digest([without_seed(self.run, self.seeds[0]), settings, sorted(each.id for each in self.series)])
        start = [self.parent.setup_id, self.start["step"]] if self.parent else self.record["model"]
        objective = {**self.record["objective"], "source": None}
        return digest([settings, objective, start, sorted(series.id for series in self.series)])


@dataclass(eq=False)
class SeedGroup:
    """Trainings that differ only in their seeds. They are drawn as one curve."""

    name: str
    members: list[TrainingRun]

    @property
    def first(self) -> TrainingRun:
        """The first member, whose settings and samples stand for the whole group."""
        return self.members[0]

    def common_steps(self) -> dict[int, list[MeasuredStep]]:
        """Return each member's measurements, by step, for the steps that every member has measured."""
        numbers = set.intersection(*(set(member.measured_steps) for member in self.members))
        return {number: [member.measured_steps[number] for member in self.members] for number in sorted(numbers)}


@dataclass(eq=False)
class Study:
    """Groups of trainings that share a chart, because they branch from one another or are measured alike."""

    groups: list[SeedGroup]

    @property
    def trainings(self) -> list[TrainingRun]:
        """The members of all its groups."""
        return [member for group in self.groups for member in group.members]

    @property
    def has_several_seeds(self) -> bool:
        """Whether any of its groups has more than one member."""
        return len(self.trainings) > len(self.groups)

    @cached_property
    def headlines(self) -> list[Headline]:
        """The figures that its charts and tables show. A loss that was tokenised in several ways is by the byte."""
        owners: dict[str, str] = {}
        token_ids: dict[str, set[str | None]] = {}
        for group in self.groups:
            for series in group.first.series:
                owners.setdefault(series.curve, group.name)
                token_ids.setdefault(series.curve, set()).add(group.first.token_ids.get(series.measure))
        by_byte = [series for series, ids in token_ids.items() if len(ids - {None}) > 1]
        return headlines_in([row for group in self.groups for row in group.first.rows], owners, by_byte)

    @property
    def subject(self) -> str:
        """A name for its charts: that of the first task that it is measured on, or else that of its first group."""
        for training in self.trainings:
            for series in training.series:
                if series.measure in training.token_ids and "task" in series.settings:
                    return str(series.settings["task"]["name"])
        return self.groups[0].name

    @property
    def is_plain_geometry(self) -> bool:
        """Whether it is one training with only geometry and loss, which the usual trajectory chart shows in full."""
        metrics = {row["metric"] for training in self.trainings for row in training.rows}
        return len(self.trainings) == 1 and "rankme" in metrics and not metrics & {"accuracy", "margin", "win_rate"}


def read_studies(runs: Sequence[Run]) -> list[Study]:
    """Return the studies that the training runs among `runs` form, together with the runs that they branched from."""
    known = [run for run in runs if training_of(run)]
    parents: dict[Run, Run] = {}
    for run in known:
        if parent := parent_of(run, known):
            parents[run] = parent
            if parent not in known:
                known.append(parent)
    trainings = {run: TrainingRun(run, name) for run, name in run_names(known).items()}
    for run, parent in parents.items():
        trainings[run].parent = trainings[parent]
    by_setup: dict[tuple[str, int], list[TrainingRun]] = {}
    repeats: Counter[tuple[Any, ...]] = Counter()
    for training in sorted(trainings.values(), key=lambda training: len(training.seeds)):
        # Two runs with the same seeds too differ in something that was not recorded, or are copies.
        seeds = training.seeds if training.objective else [training.run.path]
        repeats[key := (training.setup_id, *seeds)] += 1
        by_setup.setdefault((training.setup_id, repeats[key]), []).append(training)
    return _join_into_studies(_name_groups(list(by_setup.values())))


def without_seed(run: Run, seed: object) -> str:
    """Return a run's path with a mark in place of its seed: as in `seed3`, or a closing number that equals `seed`."""
    path = re.sub(r"(?<![a-z])seed[-_=]?\d+", "seed*", run.path.resolve().as_posix(), flags=re.IGNORECASE)
    return re.sub(rf"(?<=[-_/])(s|run)?{seed}$", "*", path) if isinstance(seed, int) else path


def _name_groups(member_lists: list[list[TrainingRun]]) -> list[SeedGroup]:
    groups, uses = [], Counter[str]()
    for members in member_lists:
        name, seeds = members[0].name, ""
        if len(members) > 1:
            name = _common_name([member.name for member in members]) or members[0].record["stage"]
            seeds = f" ({len(members)} seeds)"
        uses[name] += 1
        groups.append(SeedGroup(f"{name} {uses[name]}{seeds}" if uses[name] > 1 else name + seeds, members))
    return groups


def _common_name(names: list[str]) -> str:
    """Return the parts that the names share: `grpo` for `grpo-seed0` and `grpo-seed1`."""
    columns = zip(*(re.split(r"[-_/\\]", name) for name in names), strict=False)
    return "-".join(parts[0] for parts in columns if len(set(parts)) == 1 and parts[0] != "seed")


def _join_into_studies(groups: list[SeedGroup]) -> list[Study]:
    """Put two groups in one study if one branches from the other or they share a series, directly or by others."""
    studies: list[tuple[set[str], list[SeedGroup]]] = []
    for group in groups:
        first = group.first
        links = {first.setup_id, (first.parent or first).setup_id, *(series.id for series in first.series)}
        if not any(study_links & links for study_links, _ in studies):
            studies.append((set(links), []))
        (study_links, members), *others = (study for study in studies if study[0] & links)
        for other in others:
            studies.remove(other)
            study_links |= other[0]
            members += other[1]
        study_links |= links
        members.append(group)
    return [Study(members) for _, members in studies]
