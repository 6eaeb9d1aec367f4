"""What a reproduction stores in its run: claims with their verdicts, and the numbers behind its figures."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from phasetrace.errors import InputError
from phasetrace.runs.run import Run
from phasetrace.runs.storage.atomic_files import read_json, write_json

REPRODUCED, NOT_REPRODUCED, NOT_RUN = "reproduced", "not reproduced", "not run"


@dataclass(frozen=True)
class Claim:
    """`rule` is what the data had to show. Where only a smaller experiment ran, `analogue` says if it met that rule."""

    claim: str
    paper: str
    measured: str | None
    verdict: str
    rule: str
    analogue: str | None = None


@dataclass(frozen=True)
class Line:
    """`low` and `high` shade a band. A `guide` is dashed, and `dots` marks each point."""

    name: str
    x: Sequence[float]
    y: Sequence[float]
    low: Sequence[float] | None = None
    high: Sequence[float] | None = None
    guide: bool = False
    dots: bool = False


@dataclass(frozen=True)
class Panel:
    x: str
    y: str
    lines: Sequence[Line]
    log_x: bool = False
    log_y: bool = False


@dataclass(frozen=True)
class Figure:
    title: str
    caption: str
    panels: Sequence[Panel]


@dataclass(frozen=True)
class Reproduction:
    """One recipe under one set of settings. `tried` says what was run, and `label` names its files."""

    recipe: str
    label: str
    scale: str
    seeds: list[int]
    settings: dict[str, Any]
    tried: list[str]
    seconds: float
    claims: list[Claim]
    figures: list[Figure] = field(repr=False)


def store_reproduction(run: Run, found: Reproduction) -> None:
    write_json(run.path / "claims" / f"{found.label}.json", asdict(found))


def read_reproductions(run: Run) -> list[Reproduction]:
    found = []
    for path in sorted((run.path / "claims").glob("*.json"), key=lambda path: path.stem):
        stored = read_json(path)
        try:
            claims, figures = [Claim(**one) for one in stored["claims"]], list(map(_figure, stored["figures"]))
            found.append(Reproduction(**stored | {"claims": claims, "figures": figures}))
        except (KeyError, TypeError):
            raise InputError(f"{path} is damaged. Delete that file, and run its recipe again.") from None
    return found


def _figure(stored: dict[str, Any]) -> Figure:
    panels = [Panel(**one | {"lines": [Line(**line) for line in one["lines"]]}) for one in stored["panels"]]
    return Figure(stored["title"], stored["caption"], panels)
