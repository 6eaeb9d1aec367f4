"""`phasetrace reproduce`: the papers' experiments."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from phasetrace.cli.options import Device, Json, argument, option, parse_pairs
from phasetrace.cli.output import print_json
from phasetrace.cli.recipe_output import print_catalogue, print_claims, print_plans
from phasetrace.console import log
from phasetrace.errors import InputError
from phasetrace.machine import cores

_MAX_DEFAULT_WORKERS = 4


def reproduce(
    name: Annotated[str | None, argument("[NAME]", "The recipe to run, or all. Leave it out to list them.")] = None,
    out: Annotated[Path | None, option("--out RUN", "The run to create, add to or resume.")] = None,
    scale: Annotated[str, option("--scale laptop|paper", "Sizes for two CPU cores, or the paper's sizes.")] = "laptop",
    data: Annotated[
        list[str] | None, option("--data NAME=SOURCE", "Use your data in place of a hub data set. May be repeated.")
    ] = None,
    seeds: Annotated[str | None, option("--seeds LIST", "Random seeds, such as 0,1,2. Default: the recipe's.")] = None,
    overrides: Annotated[
        list[str] | None, option("--set KEY=VALUE", "Override a setting. The result then counts only as an analogue.")
    ] = None,
    device: Device = "auto",
    workers: Annotated[int | None, option("--workers N", "Trainings at a time. Default: the cores, up to 4.")] = None,
    dry_run: Annotated[bool, option("--dry-run", "Only show the plan, the settings and the downloads.")] = False,
    json: Json = False,
) -> None:
    """Rerun an experiment of the two papers, and judge its claims.

    The papers are Li et al., arXiv:2509.23024, on geometry, and Tsilivis et al., arXiv:2510.11495, on RL. A recipe is
    one experiment. With other settings than its own it is an analogue, which agrees or disagrees with a claim but
    reproduces none.

    Examples:
        phasetrace reproduce linear-parity --out runs/papers
        phasetrace reproduce
    """
    if name is None:
        print_catalogue(json)
        return
    if out is None and not dry_run:
        raise InputError("Name the run that is to hold the results, with --out.")
    if seeds is not None and not re.fullmatch(r"\d{1,9}(,\d{1,9})*", seeds.replace(" ", "")):
        raise InputError(f"--seeds takes whole numbers, such as 0,1,2; not {seeds!r:.40}.")

    from phasetrace.data.formats.toml_file import apply_overrides
    from phasetrace.recipes.framework.configuration import configure_recipes
    from phasetrace.recipes.framework.reproduce import run_recipe

    sources = parse_pairs(data, "--data", "sciq=my-questions.jsonl")
    seed_list = None if seeds is None else [int(seed) for seed in seeds.split(",")]
    recipes = configure_recipes(name, scale, seed_list, sources, apply_overrides({}, overrides or []))
    if dry_run or out is None:
        print_plans(recipes, json)
        return
    rows = []
    workers = min(cores(), _MAX_DEFAULT_WORKERS) if workers is None else workers
    for recipe in recipes:
        reproduction = run_recipe(recipe, out, device, workers)
        rows += [{**asdict(claim), "recipe": recipe.name} for claim in reproduction.claims]
        if not json:
            print_claims(reproduction)
    if json:
        print_json(rows)
    log.info("Report: %s", out / "report.html")
