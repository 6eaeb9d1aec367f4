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
    """Score a task with the spectrum's head or tail rescaled, removed or noisy, beside controls of equal variance."""
    factors = parse_numbers(scales, "--scales", float)
    noise_shares = parse_numbers(noise, "--noise", float)
    settings = {"head": head, "scales": factors, "noise": noise_shares, **edits.settings()}
    sweep.run(models, out, lambda: [task.measure(phasetrace.Intervention, **settings)])
