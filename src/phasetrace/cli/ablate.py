"""`phasetrace ablate`: a task's score with principal directions of the hidden states kept or removed."""

import re
from typing import Annotated

import phasetrace
from phasetrace.cli.edit_options import EditOptions, edit_option
from phasetrace.cli.options import Models, Out, with_option_groups
from phasetrace.cli.sweep_options import SweepOptions
from phasetrace.cli.task_options import SingleTaskOptions
from phasetrace.errors import InputError


@with_option_groups
def ablate(
    *,
    models: Models,
    out: Out,
    task: SingleTaskOptions,
    top: Annotated[str | None, edit_option("--top LIST", "Each k for the top k directions. Default: 10,50.")] = None,
    bands: Annotated[str | None, edit_option("--bands LIST", "Ranges of directions, such as 11-50,51-100.")] = None,
    edits: EditOptions,
    sweep: SweepOptions,
) -> None:
    """Score a task with only the largest directions, and without them.

    The directions are the principal components of the hidden states of some texts, called the probe. Each edit has a
    control, which makes the same edit in as many random directions.

    Examples:
        phasetrace ablate out/my-training --task sciq --top 10 --texts held-out.jsonl --out runs/mine
    """
    top_counts = [k for (k,) in _parse_ranks(top or ("" if bands else "10,50"), 1)]
    settings = {"top": top_counts, "bands": _parse_ranks(bands or "", 2), **edits.settings()}
    sweep.run(models, out, lambda: [task.measure(phasetrace.Ablation, **settings)])


def _parse_ranks(text: str, ranks_per_item: int) -> list[list[int]]:
    """Parse a list such as "10,50", with one rank in each item, or "11-50,51-100", with two."""
    items = [item.strip().split("-") for item in text.split(",") if item.strip()]
    if not all(len(item) == ranks_per_item and all(re.fullmatch(r"\d{1,6}", rank) for rank in item) for item in items):
        raise InputError(f"--top takes numbers such as 10,50, and --bands ranges such as 11-50; not {text!r:.40}.")
    return [list(map(int, item)) for item in items]
