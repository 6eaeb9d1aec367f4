"""`phasetrace compare`: two checkpoints of a run, problem by problem."""

from dataclasses import asdict
from typing import Annotated

from phasetrace.cli.options import Json, RunFolder, argument
from phasetrace.cli.output import print_json, print_lines
from phasetrace.console import join_and
from phasetrace.errors import InputError


def compare(
    run: RunFolder,
    checkpoints: Annotated[
        list[str] | None, argument("[FIRST SECOND]", "Two checkpoints or stages. Default: each stage and the next.")
    ] = None,
    json: Json = False,
) -> None:
    """Compare two checkpoints on the same problems: the paired change, where pass@k crosses, what only one solves."""
    from phasetrace.analysis.comparisons import comparisons_in
    from phasetrace.report.sections.behaviour_findings import comparison_sentences
    from phasetrace.runs.run import Run

    if checkpoints and len(checkpoints) != 2:
        raise InputError("Name two checkpoints to compare, or none.")
    comparisons = comparisons_in(Run.open(run), *checkpoints or ())
    if json:
        print_json(asdict(comparison) for comparison, _ in comparisons)
        return
    for comparison, curve in comparisons:
        print_lines(comparison_sentences(comparison, curve.title))
        for name, problems in ((comparison.start, comparison.only_before), (comparison.end, comparison.only_after)):
            if problems:
                print_lines([f"  Only {name}: {join_and([f'#{index}' for index in problems], 10)}"])
