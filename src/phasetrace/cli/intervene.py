"""`phasetrace intervene`: a task's score with the head or the tail of the spectrum rescaled or made noisy."""

from typing import Annotated

import phasetrace
from phasetrace.cli.edit_options import EditOptions, edit_option
from phasetrace.cli.options import Models, Out, parse_numbers, with_option_groups
from phasetrace.cli.sweep_options import SweepOptions
from phasetrace.cli.task_options import SingleTaskOptions


@with_option_groups
def intervene(
    *,
    models: Models,
    out: Out,
    task: SingleTaskOptions,
    head: Annotated[int, edit_option("--head K", "The head is the top K directions, and the tail all others.")] = 10,
    scales: Annotated[str, edit_option("--scales LIST", "Factors to scale head or tail by. 0 removes it.")] = "0,0.5,2",
    noise: Annotated[str, edit_option("--noise LIST", "Noise to add to either, as shares of all variance.")] = "0.25",
    edits: EditOptions,
    sweep: SweepOptions,
) -> None:
    """Score a task with the large or the small directions rescaled or noisy.

    The directions are the principal components of the hidden states of some texts, called the probe. The largest are
    the head, and the rest are the tail. Each edit has a control, which moves every state as far in random directions.

    Examples:
        phasetrace intervene out/my-training --task sciq --texts held-out.jsonl --out runs/mine
    """
    factors = parse_numbers(scales, "--scales", float)
    noise_shares = parse_numbers(noise, "--noise", float)
    settings = {"head": head, "scales": factors, "noise": noise_shares, **edits.settings()}
    sweep.run(models, out, lambda: [task.measure(phasetrace.Intervention, **settings)])
