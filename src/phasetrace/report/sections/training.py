"""The findings and tables about training runs: how their figures moved, each measured step, and their settings."""

import json
from pathlib import PurePath
from typing import Any

from phasetrace.analysis.paired_change import PairedChange
from phasetrace.analysis.training.answer_length_checks import hidden_skill, nothing_to_amplify
from phasetrace.analysis.training.headlines import headlines_in
from phasetrace.analysis.training.losses import HELD_OUT_LOSS
from phasetrace.analysis.training.seed_curves import change_over_steps, measured_curve
from phasetrace.analysis.training.seed_groups import SeedGroup, Study, TrainingRun
from phasetrace.console import Table, amount, join_and, number, plural, upper_first
from phasetrace.report.formatting import describe_change, supported, without_empty_columns
from phasetrace.runs.records import Row

OBJECTIVE_NAMES = {name.lower(): name for name in ("NTP", "SFT", "DPO", "STaR", "REINFORCE", "GRPO")}
_LEADING_KINDS = ("greedy accuracy", "sampled accuracy", "preference margin", HELD_OUT_LOSS, "RankMe")


def training_findings(group: SeedGroup) -> list[str]:
    """Return sentences on what a group of seeds was trained with, and on how its leading figures moved."""
    first, steps = group.first, group.common_steps()
    method = OBJECTIVE_NAMES.get(first.objective or "", first.objective or "training")
    last = min(run.steps[-1]["step"] if run.steps else max(run.measured_steps, default=0) for run in group.members)
    sentences = [f"{group.name}: {plural(last, 'step')} of {method}{_starting_point(group)}."]
    changes: list[str] = []
    for headline in (
        headline for kind in _LEADING_KINDS for headline in headlines_in(first.rows) if headline.kind == kind
    ):
        curve = measured_curve(group, headline.row)
        # Every loss is given, since one may rise while another falls.
        if len(curve) > 1 and (len(changes) < 2 or headline.kind == HELD_OUT_LOSS):
            ends = curve[0]["step"], curve[-1]["step"]
            span = "" if ends == (min(steps), max(steps)) else f" over steps {ends[0]:,} to {ends[1]:,}"
            change = change_over_steps(group, headline, *ends) or PairedChange(curve[0]["value"], curve[-1]["value"])
            seed_range = _seed_range(group, curve[-1])
            changes.append(
                describe_change(headline.title + span, change) + (seed_range and f" ({seed_range} over the seeds)")
            )
    if changes:
        when = "" if max(steps) == last else f"By step {max(steps):,}, "
        sentences[0] += f" {upper_first(when + '; '.join(changes))}."
    if steps and (skill := hidden_skill(steps[max(steps)][0].rows)):
        sentences.append(f"At the end of {first.name}, {skill}")
    if steps and first.is_rl and (reason := nothing_to_amplify(steps[min(steps)][0].rows)):
        sentences.append(f"At the start{f' in {first.name}' if len(group.members) > 1 else ''}, {reason}")
    return sentences


def summary_table(study: Study) -> Table:
    """Return each figure's first and last value, with a column for each group of seeds."""

    def cell(group: SeedGroup, curve: list[Row]) -> str:
        if len(curve) < 2:
            return ""
        seed_range = _seed_range(group, curve[-1])
        return f"{' → '.join(_end_values(curve))}\n{seed_range and f'({seed_range})'}"

    rows = [
        [upper_first(headline.title), *(cell(group, measured_curve(group, headline.row)) for group in study.groups)]
        for headline in study.headlines
    ]
    footnote = "Means over seeds, with the last step's range." if study.has_several_seeds else ""
    return Table(["", *(group.name for group in study.groups)], [row for row in rows if any(row[1:])], footnote)


def training_table(training: TrainingRun) -> Table:
    """Return one training's figures at each step that was measured."""
    headlines, rows = headlines_in(training.rows), []
    for step in training.measured_steps.values():
        counts = ["" if step.counts[axis] is None else amount(step.counts[axis]) for axis in ("sequences", "tokens")]
        values = [supported(headline.row(step.rows)) for headline in headlines]
        rows.append([f"{step.counts['step']:,}", *counts, *values, "yes" if step.entry.saved else ""])
    titles = [upper_first(headline.title) for headline in headlines]
    return without_empty_columns(["Step", "Sequences", "Tokens", *titles, "Saved"], rows)


def settings_table(group: SeedGroup) -> Table:
    """Return the settings of a group's model, objective, loop and measures."""
    record, seeds = group.first.record, [member.seeds[0] for member in group.members]
    parts = {
        "Model": record.get("model"),
        "Objective": record.get("objective"),
        "Loop": record["settings"] | {"seed": seeds},
    }
    parts |= {f"Measure: {series.measure}": series.settings for series in group.first.series}
    return Table(["Part", "Settings"], [[name, _as_text(settings)] for name, settings in parts.items() if settings])


def _as_text(settings: Any) -> str:
    return ", ".join(
        f"{name} ({_as_text(value)})" if isinstance(value, dict) else f"{name} {json.dumps(value, ensure_ascii=False)}"
        for name, value in settings.items()
        if value not in (None, {}, [])
    )


def _starting_point(group: SeedGroup) -> str:
    if not group.first.start.get("run"):
        return " from scratch" if group.first.record.get("from_scratch") else ""
    names = [member.parent.name if member.parent else PurePath(member.start["run"]).name for member in group.members]
    return f" from step {group.first.start['step']:,} of {join_and(list(dict.fromkeys(names)), 2)}"


def _end_values(curve: list[Row]) -> tuple[str, str]:
    return supported(curve[0]), supported(curve[-1])


def _seed_range(group: SeedGroup, row: Row) -> str:
    """Return a figure's range over the seeds, or an empty text if there is one seed or they all agree."""
    if len(group.members) == 1 or number(row["low"]) == number(row["high"]):
        return ""
    return f"{number(row['low'])} to {number(row['high'])}"
