"""The record that defines a recipe, and the evidence that a recipe gives for each of its claims."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.runs.claims import NOT_REPRODUCED, NOT_RUN, REPRODUCED, Claim, Figure

SCALES = ("laptop", "paper")
# What the "Paper" column says of a claim that is ours, and not the paper's.
OPEN_QUESTION = "left open; the test is ours"
OUR_TEST = "no figure; the test is ours"


@dataclass(frozen=True)
class Evidence:
    """What a recipe measured for one claim, and whether that meets the claim's rule.

    Attributes:
        claim: The claim, as a sentence.
        paper: What the paper reports.
        measured: What the recipe measured, as text, or None if it measured nothing.
        rule: What the data have to show for the claim to hold.
        holds: Whether they show it, or None if they cannot tell, as when the experiment is too small for the claim.
    """

    claim: str
    paper: str
    measured: str | None
    rule: str
    holds: bool | None

    def to_claim(self, *, unmodified: bool) -> Claim:
        """Return the claim with its verdict.

        `unmodified` is false where the user gave other settings or fewer seeds, which counts only as an analogue.
        """
        if self.holds is None:
            return Claim(self.claim, self.paper, self.measured, NOT_RUN, self.rule)
        if not unmodified:
            analogue = "agrees" if self.holds else "disagrees"
            return Claim(self.claim, self.paper, self.measured, NOT_RUN, self.rule, analogue)
        return Claim(self.claim, self.paper, self.measured, REPRODUCED if self.holds else NOT_REPRODUCED, self.rule)


@dataclass(frozen=True)
class Recipe:
    """One experiment of a paper: its settings, and the functions that run it, judge its claims and draw its figures.

    Attributes:
        settings: A dataclass of settings for each scale. Its fields are the keys of --set.
        describe: Takes the settings, and returns sentences that say what will be run.
        run: Takes a workspace and the settings, trains and measures, and returns the results.
        judge: Takes the results and the settings, and returns the evidence for each claim.
        draw: Takes the results and the settings, and returns the figures.
        seeds: The default seeds for each scale. A scale that trains nothing has none.
        data: Takes the settings, and returns the names of the data sets that are read.
        downloads: Takes the settings, and returns each model to fetch with its number of checkpoints, or None for all.
        version: Raised whenever its trainings change. They then get a new folder, and leave the earlier ones alone.
    """

    settings: Mapping[str, Any]
    describe: Callable[[Any], list[str]]
    run: Callable[[Workspace, Any], Any]
    judge: Callable[[Any, Any], list[Evidence]]
    draw: Callable[[Any, Any], list[Figure]]
    seeds: Mapping[str, Sequence[int]] = field(default_factory=lambda: dict.fromkeys(SCALES, (0, 1, 2)))
    data: Callable[[Any], Sequence[str]] = lambda _: ()
    downloads: Callable[[Any], Sequence[tuple[str, int | None]]] = lambda _: ()
    version: int = 1
