"""What a recipe is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.runs.claims import NOT_REPRODUCED, NOT_RUN, REPRODUCED, Claim, Figure

SCALES = ("laptop", "paper")
OPEN_QUESTION = "left open; the test is ours"


@dataclass(frozen=True)
class Evidence:
    """`holds` is None where nothing was measured. Only paper scale can test a claim that is `large`.

    With a `stand_in`, such as another judge, no scale can.
    """

    claim: str
    paper: str
    measured: str | None
    rule: str
    holds: bool | None
    large: bool = False
    stand_in: bool = False

    def judged(self, scale: str, *, as_written: bool) -> Claim:
        """A recipe with other settings, or fewer seeds, is no longer the paper's experiment."""
        if self.holds is None:
            return Claim(self.claim, self.paper, self.measured, NOT_RUN, self.rule)
        if not as_written or self.stand_in or (self.large and scale != "paper"):
            analogue = "agrees" if self.holds else "disagrees"
            return Claim(self.claim, self.paper, self.measured, NOT_RUN, self.rule, analogue)
        return Claim(self.claim, self.paper, self.measured, REPRODUCED if self.holds else NOT_REPRODUCED, self.rule)


@dataclass(frozen=True)
class Recipe:
    """`settings` and `seeds` are by scale. `run` gives results, of which `judge` and `draw` are plain functions.

    `describe` says what will be run, and `downloads` names the series of checkpoints that it will measure.
    """

    settings: Mapping[str, Any]
    describe: Callable[[Any], list[str]]
    run: Callable[[Workspace, Any], Any]
    judge: Callable[[Any, Any], list[Evidence]]
    draw: Callable[[Any, Any], list[Figure]]
    seeds: Mapping[str, Sequence[int]] = field(default_factory=lambda: dict.fromkeys(SCALES, (0, 1, 2)))
    data: Callable[[Any], Sequence[str]] = lambda _: ()
    downloads: Callable[[Any], Sequence[tuple[str, int | None]]] = lambda _: ()
