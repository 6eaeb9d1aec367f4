"""A study in words and tables: its findings, cautions, checkpoints, samples and settings."""

import json
from collections import Counter
from pathlib import PurePath
from statistics import median
from typing import Any

from phasetrace.analysis.headlines import LOSS, Headline, headline_of, headlines_in, hidden_skill, nothing_to_amplify
from phasetrace.analysis.training_runs import Moment, SeedGroup, Study, TrainingRun
from phasetrace.console import Table, amount, capitalised, counted, listed, number, printable
from phasetrace.report.sections.geometry_tables import without_empty_columns
from phasetrace.report.sections.truncation import training_truncation_warnings
from phasetrace.runs.storage.results import read_samples

_TITLES = {"star": "STaR"}
_LEADING = ("greedy accuracy", "sampled accuracy", "preference margin", LOSS, "RankMe")
_SAMPLES_A_STEP = 4
_EXCERPT = 400


def family_findings(family: SeedGroup) -> list[str]:
    first, moments = family.first, family.common_moments()
    last = min(one.steps[-1]["step"] if one.steps else max(one.moments, default=0) for one in family.members)
    method = _TITLES.get(first.objective or "", (first.objective or "").upper()) or "training"
    opening = f"{family.name}: {counted(last, 'step')} of {method}{_origin(family)}."
    headlines = [one for kind in _LEADING for one in headlines_in(first.rows) if one.kind == kind]
    ends = {one: found for one in headlines if (found := _ends(family, one))}
    # Every loss is told, since one may rise while another falls.
    told = [one for at, one in enumerate(ends) if at < 2 or one.kind == LOSS]
    if changes := [_change(one.title + _steps_of(family, one), *ends[one]) for one in told]:
        span = "" if moments[-1][0].counts["step"] == last else f"By step {moments[-1][0].counts['step']:,}, "
        opening += f" {capitalised(span + listed(changes, len(changes)))}."
    sentences = [opening]
    whose = f" in {first.name}" * (len(family.members) > 1)
    if moments and (skill := hidden_skill(moments[-1][0].rows)):
        sentences.append(f"At the end of {first.name}, {skill}")
    if moments and first.objective in ("star", "reinforce", "grpo") and (why := nothing_to_amplify(moments[0][0].rows)):
        sentences.append(f"At the start{whose}, {why}")
    return sentences


def study_warnings(study: Study) -> list[str]:
    cautions = []
    for one in study.trainings:
        if notes := Counter(step["note"] for step in one.steps if "note" in step):
            reason = notes.most_common(1)[0][0]
            counts = f"{notes.total():,} of {counted(len(one.steps), 'step')}"
            cautions.append(f"{one.name}: {counts} had nothing to learn from, most often because {reason}")
        cautions += training_truncation_warnings(one.name, one.steps)
        if one.origin.get("run") and one.parent is None:
            cautions.append(f"{one.name}: its parent {one.origin['run']} is gone or replaced. Name it to draw it too.")
    for family in study.families:
        if len({tuple(one.moments) for one in family.members}) > 1:
            cautions.append(f"{family.name}: only the steps that every seed has measured are drawn.")
    settings = set(
        {series.curve: (series.measure, series.curve) for one in study.trainings for series in one.series}.values()
    )
    if differing := [name for name, count in Counter(name for name, _ in settings).items() if count > 1]:
        names = listed(sorted(differing))
        cautions.append(f"{study.subject}: the runs differ in their settings for {names}, so each has its own panel.")
    return cautions


def summary_table(study: Study) -> Table:
    families = study.families

    def cell(family: SeedGroup, headline: Headline) -> str:
        ends = _ends(family, headline)
        return f"{number(median(ends[0]))} → {number(median(ends[1]))}\n{_range(ends[1]).strip()}" if ends else ""

    rows = [[capitalised(one.title), *(cell(family, one) for family in families)] for one in study.headlines]
    footnote = "Medians over seeds, with the last step's range." * any(len(one.members) > 1 for one in families)
    return Table(["", *(family.name for family in families)], [row for row in rows if any(row[1:])], footnote)


def training_table(training: TrainingRun) -> Table:
    headlines = headlines_in(training.rows)

    def shown(moment: Moment, headline: Headline) -> str:
        return number(row["value"]) if (row := headline.row(moment.rows)) else ""

    rows = [
        [
            f"{moment.counts['step']:,}",
            *("" if moment.counts[axis] is None else amount(moment.counts[axis]) for axis in ("sequences", "tokens")),
            *(shown(moment, one) for one in headlines),
            "yes" * moment.entry.saved,
        ]
        for moment in training.moments.values()
    ]
    titles = [capitalised(one.title) for one in headlines]
    return without_empty_columns(["Step", "Sequences", "Tokens", *titles, "Saved"], rows)


def sample_table(training: TrainingRun) -> Table:
    """At the first and last steps: the first greedy answer, and the first of each commonest kind of sampled one."""
    moments, rows = list(training.moments.values()), []
    # A branch's first step is its parent's, which has a table of its own.
    for moment in [*moments[: training.parent is None], *moments[1:][-1:]]:
        lead = headline_of(moment.rows, "greedy accuracy") or headline_of(moment.rows, "sampled accuracy")
        counts, first = Counter[Any](), dict[Any, Any]()
        for one in read_samples(training.run, moment.keys[lead["measure"]]) if lead else ():
            kind = "greedy" if one["variant"] == "greedy" else (one["format"], one["correct"])
            first.setdefault(kind, one)
            counts[kind] += 1
        kinds = ["greedy"] * bool(counts.pop("greedy", 0)) + [
            kind for kind, _ in counts.most_common(_SAMPLES_A_STEP - 1)
        ]
        chosen = [first[kind] for kind in kinds]
        rows += [
            [
                f"{moment.counts['step']:,}",
                f"{one['variant']}, {one['format']}",
                *(_excerpt(one[part]) for part in ("prompt", "completion", "answer")),
                "right" if one["correct"] else "wrong",
            ]
            for one in chosen
        ]
    return Table(["Step", "Kind", "Prompt", "Completion", "Answer", "Grade"], rows)


def settings_table(family: SeedGroup) -> Table:
    about = family.first.about
    parts = {"Model": about.get("model"), "Objective": about.get("objective"), "Loop": about["settings"]}
    parts["Loop"] = {**parts["Loop"], "seed": [one.about["settings"]["seed"] for one in family.members]}
    parts |= {f"Measure: {series.measure}": series.settings for series in family.first.series}
    return Table(["Part", "Settings"], [[name, _spelled(values)] for name, values in parts.items() if values])


def _spelled(values: Any) -> str:
    return ", ".join(
        f"{name} ({_spelled(value)})" if isinstance(value, dict) else f"{name} {json.dumps(value, ensure_ascii=False)}"
        for name, value in values.items()
        if value not in (None, {}, [])
    )


def _origin(family: SeedGroup) -> str:
    first = family.first
    if not first.origin.get("run"):
        return " from scratch" if first.about.get("from_scratch") else ""
    names = [one.parent.name if one.parent else PurePath(one.origin["run"]).name for one in family.members]
    return f" from step {first.origin['step']:,} of {listed(list(dict.fromkeys(names)), 2)}"


def _ends(family: SeedGroup, headline: Headline) -> tuple[list[float], list[float]] | None:
    """Each seed's value at the first and at the last step that all of them have it for."""
    sides = [[headline.row(moment.rows) or {} for moment in side] for side in family.common_moments()]
    values = [[row["value"] for row in side] for side in sides if all(side)]
    return (values[0], values[-1]) if len(values) > 1 else None


def _steps_of(family: SeedGroup, headline: Headline) -> str:
    """Words for a series that covers only a part of the measured steps, as after a change of settings."""
    every = [side[0] for side in family.common_moments()]
    own = [moment for moment in every if headline.row(moment.rows)]
    if own[0] is every[0] and own[-1] is every[-1]:
        return ""
    return f" over steps {own[0].counts['step']:,} to {own[-1].counts['step']:,}"


def _change(title: str, before: list[float], after: list[float]) -> str:
    start, end = number(median(before)), number(median(after))
    move = f"stays at {end}" if start == end else f"goes from {start} to {end}"
    return f"{title} {move}{_range(after, ' over the seeds')}"


def _range(values: list[float], words: str = "") -> str:
    low, high = number(min(values)), number(max(values))
    return f" ({low} to {high}{words})" * (low != high)


def _excerpt(value: Any) -> str:
    parts = [value] if isinstance(value, str) else value
    text = " | ".join(one if isinstance(one, str) else f"{one['role']}: {one['content']}" for one in parts)
    # The end is kept, since that is where the answer is.
    return printable(text if len(text) <= _EXCERPT else f"{text[: _EXCERPT // 2]} … {text[-_EXCERPT // 2 :]}")
