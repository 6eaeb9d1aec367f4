import re
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from phasetrace.cli import options, task_options
from phasetrace.cli.output import print_json, print_sentences, print_table
from phasetrace.console import Table, log
from phasetrace.errors import InputError

if TYPE_CHECKING:
    from phasetrace.recipes.framework.reproduce import Attempt
    from phasetrace.runs.claims import Reproduction

_MOST_WORKERS = 4


def reproduce(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="A recipe, or all. Without it, they are listed.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="RUN", help="The run to create, add to or resume.")] = None,
    scale: Annotated[str, typer.Option(metavar="laptop|paper", help="Two cores, or the paper's sizes.")] = "laptop",
    data: Annotated[
        list[str] | None, typer.Option(metavar="NAME=SOURCE", help="Your data in place of the hub's. May be repeated.")
    ] = None,
    seeds: Annotated[str | None, typer.Option(metavar="LIST", help="Such as 0,1,2. Default: the recipe's.")] = None,
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, which makes the result an analogue."),
    ] = None,
    device: Annotated[str, typer.Option(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")] = "auto",
    workers: Annotated[
        int | None, typer.Option(metavar="N", help="Small trainings at a time. Default: the cores, up to 4.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the plan, settings and downloads, and stop.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Rerun the papers' experiments, redraw their figures, and judge each claim by the data."""
    from phasetrace.recipes.framework.catalogue import LISTINGS

    if name is None:
        _print_listing(json)
        return
    if out is None and not dry_run:
        raise InputError("Name the run that is to hold the results, with --out.")
    if seeds is not None and not re.fullmatch(r"\d{1,9}(,\d{1,9})*", seeds.replace(" ", "")):
        raise InputError(f"--seeds takes whole numbers, such as 0,1,2; not {seeds!r:.40}.")
    if changes and name == "all":
        raise InputError("--set is for one recipe at a time.")

    from phasetrace.data.formats.toml_file import changed
    from phasetrace.machine import cores
    from phasetrace.recipes.framework.reproduce import attempt_of, carry_out

    given = task_options.pairs_of(data or [], "--data", "sciq=my-questions.jsonl")
    chosen = None if seeds is None else [int(one) for one in seeds.split(",")]
    names = [one.recipe for one in LISTINGS] if name == "all" else [name]
    attempts = [attempt_of(one, scale, chosen, given, changed({}, changes or [])) for one in names]
    if unused := [key for key in given if not any(key in one.data for one in attempts)]:
        read = ", ".join(dict.fromkeys(key for one in attempts for key in one.data)) or "none"
        raise InputError(f"At {scale} scale, {name} does not read {unused[0]}. It reads: {read}.")
    if seeds and not any(one.seeds for one in attempts):
        raise InputError(f"At {scale} scale, {name} trains nothing, and so takes no --seeds.")
    if dry_run or out is None:
        _print_plans(attempts, json)
        return
    found = []
    for attempt in attempts:
        found.append(carry_out(attempt, out, device, min(cores(), _MOST_WORKERS) if workers is None else workers))
        if not json:
            _print_claims(found[-1])
    if json:
        print_json({**asdict(claim), "recipe": one.recipe} for one in found for claim in one.claims)
    log.info("Report: %s", out / "report.html")


def _print_listing(json: bool) -> None:
    from phasetrace.recipes.framework.catalogue import LISTINGS

    if json:
        print_json(map(asdict, LISTINGS))
        return
    rows = [[one.recipe, one.shows, f"{one.laptop_minutes} min", one.paper_needs] for one in LISTINGS]
    print_table(
        Table(["Recipe", "Shows", "On two cores", "At paper scale"], rows, "Paper scale's costs are estimates.")
    )


def _print_plans(attempts: list["Attempt"], json: bool) -> None:
    from phasetrace.recipes.framework.dry_run import plan_of

    plans: list[dict[str, Any]] = [plan_of(one) for one in attempts]
    if json:
        print_json(plans)
    for plan in [] if json else plans:
        settings = ", ".join(f"{key}={value}" for key, value in plan["settings"].items())
        lines = [*plan["work"], *(one["summary"] for one in plan["downloads"]), f"Settings: {settings}"]
        print_sentences([f"{plan['recipe']}, at {plan['scale']} scale:", *(f"  {one}" for one in lines), ""])


def _print_claims(found: "Reproduction") -> None:
    """A table's row a paragraph, since the cells are sentences."""
    from phasetrace.report.sections.claims import claims_table, tally

    table = claims_table(found)
    for claim, *cells in table.rows:
        print_sentences(textwrap.wrap(claim, 116))
        for label, cell in zip(table.header[1:], cells, strict=True):
            print_sentences(textwrap.wrap(cell, 116, initial_indent=f"  {label:<9}", subsequent_indent=" " * 11))
    print_sentences(["", tally(found), ""])
