"""What `reproduce` prints: the list of recipes, a dry run's plans, and the claims with their verdicts."""

import textwrap
from dataclasses import asdict
from typing import TYPE_CHECKING

from phasetrace.cli.output import print_json, print_lines, print_table
from phasetrace.console import Table
from phasetrace.recipes.framework.catalogue import CATALOGUE

if TYPE_CHECKING:
    from phasetrace.recipes.framework.configuration import ConfiguredRecipe
    from phasetrace.runs.claims import Reproduction

_LINE_WIDTH = 116


def print_catalogue(json: bool) -> None:
    """Print each recipe's name, subject and cost."""
    if json:
        print_json(map(asdict, CATALOGUE))
        return
    rows = [[entry.recipe, entry.shows, f"{entry.laptop_minutes} min", entry.paper_needs] for entry in CATALOGUE]
    header = ["Recipe", "Shows", "On two cores", "At paper scale"]
    print_table(Table(header, rows, "The costs are rough, and those of paper scale have never been measured."))


def print_plans(recipes: list["ConfiguredRecipe"], json: bool) -> None:
    """Print what each recipe would run and download, and its settings."""
    from phasetrace.recipes.framework.dry_run import plan_recipe

    plans = [plan_recipe(recipe) for recipe in recipes]
    if json:
        print_json(plans)
        return
    for plan in plans:
        settings = ", ".join(f"{key}={value}" for key, value in plan["settings"].items())
        lines = [*plan["work"], *(download["summary"] for download in plan["downloads"]), f"Settings: {settings}"]
        print_lines([f"{plan['recipe']}, at {plan['scale']} scale:", *(f"  {line}" for line in lines), ""])


def print_claims(reproduction: "Reproduction") -> None:
    """Print each claim and its verdict as a paragraph. The cells are sentences, and too long for a table."""
    from phasetrace.report.sections.claims import claims_summary, claims_table

    table = claims_table(reproduction)
    for claim, *cells in table.rows:
        print_lines(textwrap.wrap(claim, _LINE_WIDTH))
        for label, cell in zip(table.header[1:], cells, strict=True):
            print_lines(textwrap.wrap(cell, _LINE_WIDTH, initial_indent=f"  {label:<9}", subsequent_indent=" " * 11))
    print_lines(["", claims_summary(reproduction), ""])
