"""`phasetrace phases`: the phases of a RankMe curve."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from phasetrace.cli.options import FromInit, Json, argument, option
from phasetrace.cli.output import print_json, print_lines, print_table
from phasetrace.console import log
from phasetrace.errors import warn


def phases(
    source: Annotated[
        Path, argument("RUN|FILE", "A run; or a table or log with rankme, and optionally alpha, by step.")
    ],
    from_init: FromInit = None,
    axis: Annotated[str | None, option("--axis NAME", "The x axis: step or tokens. Default: tokens if known.")] = None,
    json: Json = False,
) -> None:
    """Find where RankMe falls and rises over training.

    RankMe is the effective number of directions that the hidden states use. The phases are warm-up (it falls at the
    very start), expansion (it rises) and compression (it falls again). Alpha, how steeply the variance falls from one
    direction to the next, should move the other way.

    Examples:
        phasetrace phases runs/mine
        phasetrace phases curve.csv
    """
    from phasetrace.analysis.collapse import collapse_warnings
    from phasetrace.analysis.imported_scores import runs_and_others
    from phasetrace.analysis.phases import phases_by_stage
    from phasetrace.analysis.traces import read_traces
    from phasetrace.report.sections.geometry_findings import findings, phase_sentences
    from phasetrace.report.sections.geometry_tables import phase_table

    stages = phases_by_stage(source, from_init, axis)
    all_phases, name_stages = [phase for stage in stages for phase in stage.phases], len(stages) > 1
    if traces := read_traces(runs_and_others(source)[0]):
        sentences = findings(traces[0], from_init, axis)
        for message in collapse_warnings(traces[0]):
            warn(message)
    else:
        sentences = [sentence for stage in stages for sentence in phase_sentences(stage, named=name_stages)]
    if json:
        print_json(map(asdict, all_phases))
        # An empty list does not say why there is no phase.
        for sentence in [] if all_phases else sentences:
            log.info("%s", sentence)
    else:
        print_table(phase_table([((stage.stage or "") if name_stages else "", stage) for stage in stages]))
        print_lines(sentences)
