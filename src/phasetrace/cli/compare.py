"""`phasetrace compare`: two checkpoints, runs, groups of seeds or files of rollouts."""

from dataclasses import asdict
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

from phasetrace.cli.options import Json, argument, with_option_groups
from phasetrace.cli.output import print_json, print_lines, print_table
from phasetrace.cli.rollout_options import Grader, RolloutColumns, ScoringOptions, print_scoring
from phasetrace.console import join_and, log
from phasetrace.errors import InputError

if TYPE_CHECKING:
    from phasetrace.ingest.compare import Compared


@with_option_groups
def compare(
    *,
    source: Annotated[str, argument("RUN|FILE", "A run, a folder of runs, or a file or folder of rollouts.")],
    others: Annotated[
        list[str] | None,
        argument(
            "[AFTER... | FIRST SECOND]",
            "Another to compare it with, or more runs to group by seed; or two of its own checkpoints or stages. "
            "Default: each stage and the next.",
        ),
    ] = None,
    task: Grader = None,
    columns: RolloutColumns = None,
    scoring: ScoringOptions,
    json: Json = False,
) -> None:
    """Give the change between two checkpoints, runs or sets of rollouts.

    Rollouts are a model's sampled answers with their scores. Each change has a paired 95% interval, which compares the
    two on the same texts or problems. A gain in accuracy is split into amplifying what the model could already do, and
    finding something new.

    Examples:
        phasetrace compare rollouts/0.jsonl rollouts/50.jsonl
        phasetrace compare runs/mine checkpoint-50 checkpoint-500
    """
    from pathlib import Path

    from phasetrace.ingest.compare import as_groups, between, between_groups, within
    from phasetrace.ingest.rollouts.forecast import SavedRollouts

    others, options = others or [], scoring.parse(task, columns)
    if groups := as_groups([source, *others]):
        compared = between_groups(groups)
    elif len(others) > 2 or (len(others) == 1 and not Path(others[0]).expanduser().exists()):
        raise InputError("Name two checkpoints to compare, or none; or other runs, or one other file, that exist.")
    else:
        sides = [SavedRollouts.read(name, options) for name in [source, *(others if len(others) == 1 else ())]]
        compared = between(*sides) if len(sides) == 2 else within(sides[0], *others or (None, None))
        print_scoring([rollouts for side in sides for rollouts in side.rollouts], json, examples=False)
        if len(sides) == 2 and all(side.run for side in sides):
            log.info(
                "The intervals cover the texts or problems, and not the seed. For that, name several runs of each."
            )
    if json:
        print_json(map(asdict, compared.comparisons()))
    else:
        _print(compared)


def _print(compared: "Compared") -> None:
    from phasetrace.report.change.explanations import layer_table, span_sentences
    from phasetrace.report.sections.behaviour_findings import comparison_sentences
    from phasetrace.report.seed_content import seed_table

    if any(comparison.seeds for comparison, _ in compared.titled):
        print_table(seed_table(compared.titled))
        return
    for measure, group in groupby(compared.spans, lambda span: span.trace.series.measure):
        spans = list(group)
        print_lines([f"{measure}:"] if len(spans) < len(compared.spans) else [])
        print_table(layer_table(spans))
        print_lines(" ".join(sentences) for sentences in map(span_sentences, spans) if sentences)
    for comparison, title in compared.titled:
        print_lines(comparison_sentences(comparison, title))
        for name, problems in ((comparison.start, comparison.only_before), (comparison.end, comparison.only_after)):
            if problems and not comparison.split:
                print_lines([f"  Only {name}: {join_and([f'#{index}' for index in problems], 10)}"])
