"""What the commands that measure a series of checkpoints print: a dry run's plan, and tables of results."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

from phasetrace.cli.output import print_json, print_lines, print_table
from phasetrace.console import Table, byte_size, log

if TYPE_CHECKING:
    from phasetrace.runs.run import Run
    from phasetrace.sweep.plan import Plan


def print_behaviour(run: "Run", addresses: set[str], measures: Sequence[str], json: bool) -> None:
    """Print the scores that the measures with these names have at the checkpoints with these addresses."""
    from phasetrace.analysis.traces import read_behaviour
    from phasetrace.report.sections.behaviour_findings import behaviour_findings
    from phasetrace.report.sections.behaviour_tables import behaviour_tables

    if json:
        print_json(row for row in run.rows() if row["measure"] in measures and row["checkpoint"] in addresses)
        return
    traces = [trace for trace in read_behaviour([run]) if trace.series.measure in measures]
    for trace in traces:
        if points := [point for point in trace.measured if point.checkpoint.address in addresses]:
            for table in behaviour_tables(replace(trace, measured=points)):
                print_table(table)
    print_lines(sentence for trace in traces for sentence in behaviour_findings(trace, levels=False))


def print_geometry(run: "Run", addresses: set[str], measures: Sequence[str], json: bool) -> None:
    """Print RankMe and alpha at the checkpoints with these addresses, any change, and the series' findings."""
    from phasetrace.analysis.robustness import robustness_variations
    from phasetrace.analysis.traces import read_behaviour, read_traces
    from phasetrace.report.change.content import change_sentences
    from phasetrace.report.change.movement import movement_table
    from phasetrace.report.sections.geometry_findings import findings
    from phasetrace.report.sections.geometry_tables import checkpoint_table, robustness_table

    traces = [trace for trace in read_traces([run]) if trace.series.measure in measures and not trace.superseded]
    points = [point for trace in traces for point in trace.measured if point.checkpoint.address in addresses]
    points = [point for point in points if point.continues not in points]
    changes = [trace for trace in read_behaviour([run]) if trace.series.measure in measures]
    moved = [[point for point in trace.measured if point.checkpoint.address in addresses] for trace in changes]
    if json:
        print_json(row for point in chain(points, *moved) for row in point.rows.values())
    elif points:
        robustness = robustness_variations(traces[0])
        print_table(checkpoint_table(points, every_layer=not robustness, brief=True))
        print_table(robustness_table(robustness))
        for trace, listed in zip(changes, moved, strict=True):
            print_table(movement_table(trace, listed))
        print_lines([*findings(traces[0]), *(change_sentences(traces[0], changes) if changes else ())])


def print_plan(plan: "Plan", json: bool) -> None:
    """Print each checkpoint of a dry run, with its download and whether it still has to be measured."""
    rows = [
        {
            "checkpoint": item.checkpoint.address,
            **{name: getattr(item.checkpoint, name) for name in ("stage", "step", "tokens")},
            "state": "done" if item.done else "unusable" if item.error else "to measure",
            "download_bytes": sum(item.downloads().values()),
            **{name: getattr(plan, name) for name in ("memory_bytes", "gpu_bytes", "scratch_bytes")},
            "notes": [item.error] if item.error else item.files.notes if item.files else [],
        }
        for item in plan.items
    ]
    if json:
        log.info("%s", plan)
        print_json(rows)
        return
    cells = []
    for row in rows:
        position = ["" if row[name] is None else f"{row[name]:,}" for name in ("step", "tokens")]
        cells.append([row["checkpoint"], row["stage"] or "", *position, byte_size(row["download_bytes"]), row["state"]])
    print_table(Table(["Checkpoint", "Stage", "Step", "Tokens", "Download", "State"], cells))
    print_lines([*plan.list_warnings(), str(plan)])


def print_previews(previews: Sequence[Any], *, to_stderr: bool = False) -> None:
    """Print prompts as the model would get them. `to_stderr` keeps standard output free for JSON."""
    from phasetrace.sweep.prompt_preview import LEGEND

    if previews:
        with redirect_stdout(sys.stderr) if to_stderr else nullcontext():
            print_lines(["", *(line for preview in previews for line in preview.lines()), LEGEND])
