"""Runs a recipe, and stores its claims and figures in a run."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from phasetrace.console import log
from phasetrace.distributed import process_group
from phasetrace.errors import InputError, PhasetraceError
from phasetrace.recipes.framework.configuration import ConfiguredRecipe, configure_recipe, settings_as_json
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.report.page import write_report
from phasetrace.runs import manifest_updates
from phasetrace.runs.claims import Claim, Reproduction, read_reproductions, store_reproduction
from phasetrace.runs.run import Run, open_or_create


def reproduce(
    name: str,
    out: str | os.PathLike[str],
    *,
    scale: str = "laptop",
    seeds: Sequence[int] | None = None,
    data: Mapping[str, str | os.PathLike[str]] | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    workers: int = 1,
) -> list[Claim]:
    """Rerun one of the papers' experiments, judge its claims, and write them and its figures into a run's report.

    Called again, it resumes. docs/reproduction.md lists the recipes.

    Args:
        name: The recipe, such as "toy-phases" or "parity".
        out: The folder of the run to create, add to or resume.
        scale: "laptop" for sizes that suit two CPU cores, or "paper" for the paper's models and sizes.
        seeds: The random seeds to train with, in place of the recipe's. With fewer, the result is only an analogue
            of the paper's experiment, and every verdict is "not run".
        data: Files, folders or hub data sets to read in place of the defaults, by name, as in {"sciq": "mine.jsonl"}.
        settings: Values that override the recipe's settings. They too make the result an analogue.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        workers: How many small trainings to run at a time. Each gets a process, so a script that asks for more than
            one needs `if __name__ == "__main__":`.

    Returns:
        The recipe's claims, each with what the paper reports, what was measured, and the verdict.
    """
    return run_recipe(configure_recipe(name, scale, seeds, data or {}, settings or {}), out, device, workers).claims


def run_recipe(configured: ConfiguredRecipe, out: str | os.PathLike[str], device: str, workers: int) -> Reproduction:
    """Run or resume a recipe in the run at `out`, and return the claims and figures that it stored there."""
    if workers < 1:
        raise InputError(f"A recipe needs at least 1 worker, not {workers}.")
    run, started = open_or_create(out), time.monotonic()
    log.info("%s: %s", configured.label, " ".join(configured.describe()))
    command = {"recipe": configured.label, "seeds": configured.seeds, "data": configured.data}
    process_group().on_main_process("beginning", lambda: manifest_updates.begin_command(run, [], [], command))
    folder = run.path.resolve() / "runs" / configured.folder
    workspace = Workspace(folder, configured.seeds, configured.data, device, workers)
    try:
        results = configured.recipe.run(workspace, configured.settings)
    except BaseException:
        with suppress(PhasetraceError):
            manifest_updates.end_command(run, "interrupted")
        raise
    return process_group().on_main_process("the claims", lambda: _store_claims(configured, run, results, started))


def _store_claims(configured: ConfiguredRecipe, run: Run, results: Any, started: float) -> Reproduction:
    """Judge and draw a recipe's results, store both in the run, and refresh its report."""
    recipe, settings = configured.recipe, configured.settings
    claims = [configured.judge(evidence) for evidence in recipe.judge(results, settings)]
    # Resuming finished work takes no time, so the longest time so far is kept as the recipe's cost.
    earlier = [stored.seconds for stored in read_reproductions(run) if stored.label == configured.label]
    seconds = max([time.monotonic() - started, *earlier])
    identity = (configured.name, configured.label, configured.scale, list(configured.seeds), settings_as_json(settings))
    reproduction = Reproduction(*identity, configured.describe(), seconds, claims, recipe.draw(results, settings))
    store_reproduction(run, reproduction)
    manifest_updates.end_command(run, "finished")
    write_report(run)
    return reproduction
