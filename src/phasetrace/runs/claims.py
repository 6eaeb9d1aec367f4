"""Store a reproduction in its run: a paper's claims with their verdicts, and the numbers behind its figures."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from phasetrace.errors import InputError
from phasetrace.runs.run import Run
from phasetrace.runs.storage.atomic_files import read_json, write_json

REPRODUCED, NOT_REPRODUCED, NOT_RUN = "reproduced", "not reproduced", "not run"


@dataclass(frozen=True)
class Claim:
    """One of a paper's claims, and whether a recipe reproduced it.

    Attributes:
        claim: The claim, in a sentence.
        paper: What the paper reports.
        measured: What the recipe measured, or None if it did not test the claim.
        verdict: `reproduced`, `not reproduced` or `not run`.
        rule: What the data had to show for the claim to count as reproduced.
        analogue: Where the user changed the experiment, whether that `agrees` or `disagrees` with the rule.
    """

    claim: str
    paper: str
    measured: str | None
    verdict: str
    rule: str
    analogue: str | None = None


@dataclass(frozen=True)
class Line:
    """One named curve in a figure. `low` and `high` shade a band, `guide` dashes it, and `dots` marks its points."""

    name: str
    x: Sequence[float]
    y: Sequence[float]
    low: Sequence[float] | None = None
    high: Sequence[float] | None = None
    guide: bool = False
    dots: bool = False


@dataclass(frozen=True)
class Panel:
    """One plot in a figure. `x` and `y` are the titles of its axes."""

    x: str
    y: str
    lines: Sequence[Line]
    log_x: bool = False
    log_y: bool = False


@dataclass(frozen=True)
class Figure:
    """The numbers and the words of one figure, from which the report draws it."""

    title: str
    caption: str
    panels: Sequence[Panel]


@dataclass(frozen=True)
class Reproduction:
    """The result of one recipe under one set of settings.

    Attributes:
        recipe: The recipe's name.
        label: The name of its files, which also tells its settings and seeds from others.
        scale: The scale that it ran at.
        seeds: The random seeds that it ran with.
        settings: Its settings, as JSON values.
        tried: Sentences that say what was run.
        seconds: How long it took.
        claims: The paper's claims, with their verdicts.
        figures: The figures that show them.
    """

    recipe: str
    label: str
    scale: str
    seeds: list[int]
    settings: dict[str, Any]
    tried: list[str]
    seconds: float
    claims: list[Claim]
    figures: list[Figure] = field(repr=False)


def store_reproduction(run: Run, reproduction: Reproduction) -> None:
    """Write a reproduction to the run, in place of any earlier one with its label."""
    write_json(run.path / "claims" / f"{reproduction.label}.json", asdict(reproduction))


def read_reproductions(run: Run) -> list[Reproduction]:
    """Return the run's reproductions, in the order of their labels."""
    reproductions = []
    for path in sorted((run.path / "claims").glob("*.json"), key=lambda path: path.stem):
        stored = read_json(path)
        try:
            claims = [Claim(**claim) for claim in stored["claims"]]
            figures = list(map(_parse_figure, stored["figures"]))
            reproductions.append(Reproduction(**stored | {"claims": claims, "figures": figures}))
        except (KeyError, TypeError):
            raise InputError(f"{path} is damaged. Delete that file, and run its recipe again.") from None
    return reproductions


def _parse_figure(stored: dict[str, Any]) -> Figure:
    panels = [Panel(**panel | {"lines": [Line(**line) for line in panel["lines"]]}) for panel in stored["panels"]]
    return Figure(stored["title"], stored["caption"], panels)
