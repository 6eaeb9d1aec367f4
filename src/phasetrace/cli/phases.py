from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from phasetrace.cli import options
from phasetrace.cli.output import print_json, print_sentences, print_table
from phasetrace.console import log


def phases(
    source: Annotated[
        Path, typer.Argument(metavar="RUN|TABLE", help="A table has step or tokens, rankme, and optionally alpha.")
    ],
    from_init: options.FromInit = None,
    axis: Annotated[str | None, typer.Option(metavar="NAME", help="step or tokens. Default: tokens if known.")] = None,
    json: options.Json = False,
) -> None:
    """Find warm-up, expansion and compression in a run or a table."""
    from phasetrace.analysis.phases import current_trace, phases_by_stage
    from phasetrace.report.sections.geometry_findings import findings, phase_sentences
    from phasetrace.report.sections.geometry_tables import phase_table
    from phasetrace.runs.run import Run

    phasings = phases_by_stage(source, from_init, axis)
    found = [phase for phasing in phasings for phase in phasing.phases]
    if source.is_dir():
        sentences = findings(current_trace(Run.open(source)), from_init, axis)
    else:
        sentences = [text for phasing in phasings for text in phase_sentences(phasing, named=len(phasings) > 1)]
    if json:
        print_json(map(asdict, found))
        for sentence in [] if found else sentences:
            log.info("%s", sentence)
    else:
        print_table(phase_table([((phase.stage or "") * (len(phasings) > 1), phase) for phase in found]))
        print_sentences(sentences)
