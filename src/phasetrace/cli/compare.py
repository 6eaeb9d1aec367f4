"""`phasetrace compare`: two checkpoints, runs or files of rollouts, problem by problem."""

from dataclasses import asdict
from typing import Annotated

from phasetrace.cli.options import Json, argument, with_option_groups
from phasetrace.cli.output import print_json, print_lines
from phasetrace.cli.rollout_options import Grader, RolloutColumns, ScoringOptions, print_scoring
from phasetrace.console import join_and
from phasetrace.errors import InputError


@with_option_groups
def compare(
    *,
    source: Annotated[str, argument("RUN|FILE", "A run, or a file or folder of rollouts.")],
    others: Annotated[
        list[str] | None,
        argument(
            "[AFTER | FIRST SECOND]",
            "Another to compare it with; or two of its own checkpoints or stages. Default: each stage and the next.",
        ),
    ] = None,
    task: Grader = None,
    columns: RolloutColumns = None,
    scoring: ScoringOptions,
    json: Json = False,
) -> None:
    """Compare two checkpoints on the same problems: the paired change, where it came from, and where pass@k crosses."""
    from pathlib import Path

    from phasetrace.ingest.rollouts.compare import between, within
    from phasetrace.ingest.rollouts.forecast import SavedRollouts
    from phasetrace.report.sections.behaviour_findings import comparison_sentences

    others, options = others or [], scoring.parse(task, columns)
    if len(others) > 2 or (len(others) == 1 and not Path(others[0]).expanduser().exists()):
        raise InputError("Name two checkpoints to compare, or none; or one other run or file that exists.")
    sides = [SavedRollouts.read(name, options) for name in [source, *(others if len(others) == 1 else ())]]
    comparisons = between(*sides) if len(sides) == 2 else within(sides[0], *others or (None, None))
    print_scoring([rollouts for side in sides for rollouts in side.rollouts], json, examples=False)
    if json:
        print_json(asdict(comparison) for comparison, _ in comparisons)
        return
    for comparison, title in comparisons:
        print_lines(comparison_sentences(comparison, title))
        for name, problems in ((comparison.start, comparison.only_before), (comparison.end, comparison.only_after)):
            if problems and not comparison.split:
                print_lines([f"  Only {name}: {join_and([f'#{index}' for index in problems], 10)}"])
