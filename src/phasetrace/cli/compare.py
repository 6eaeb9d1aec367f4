from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from phasetrace.cli import options
from phasetrace.cli.output import print_json, print_sentences
from phasetrace.console import listed
from phasetrace.errors import InputError


def compare(
    run: Annotated[Path, typer.Argument(metavar="RUN")],
    checkpoints: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FIRST SECOND]", help="Names or stages. Default: each stage and the next."),
    ] = None,
    json: options.Json = False,
) -> None:
    """Two checkpoints on the same problems: the paired change, where pass@k crosses, and what only one solves."""
    from phasetrace.report.sections.comparisons import comparison_sentences, comparisons_in
    from phasetrace.runs.run import Run

    if checkpoints and len(checkpoints) != 2:
        raise InputError("Name two checkpoints to compare, or none.")
    found = comparisons_in(Run.open(run), *checkpoints or ())
    if json:
        print_json(asdict(one) for one, _ in found)
        return
    for one, curve in found:
        sides = [(name, places) for name, places in ((one.start, one.only_before), (one.end, one.only_after)) if places]
        solved = [f"  Only {name}: {listed([f'#{at}' for at in places], 10)}" for name, places in sides]
        print_sentences([*comparison_sentences(one, curve.title), *solved])
