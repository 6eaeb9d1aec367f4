"""The recipes by name, with their cost. Listing them imports none."""

from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from phasetrace.errors import InputError

if TYPE_CHECKING:
    from phasetrace.recipes.framework.recipe import Recipe


@dataclass(frozen=True)
class Listing:
    """`laptop_minutes` is on two cores. `paper_needs` is an estimate."""

    recipe: str
    shows: str
    laptop_minutes: int
    paper_needs: str


LISTINGS = (
    Listing("toy-phases", "The linear model of the phases, and its controls", 1, "the same"),
    Listing("linear-parity", "Theorems 1 and 2, by SGD on the linear model", 1, "the same"),
    Listing("parity", "Pretraining against GRPO, at 50 bits", 10, "GPU hours"),
    Listing("parity-threshold", "The greedy switch over p_long", 10, "GPU hours"),
    Listing("parity-protocols", "Methods, rewards, temperature, rare and partial traces", 17, "a GPU day"),
    Listing("multiplication", "RL on a deeper task, and with nothing to amplify", 22, "GPU weeks"),
    Listing("math-rl", "SFT with rare reasoning, then GRPO", 28, "GPU weeks, 140 GB; 3 TB of disk"),
    Listing(
        "pretraining-phases", "The three phases, their robustness, and alignment", 44, "GPU days, terabytes to fetch"
    ),
    Listing("ablation", "SciQ with top directions kept or removed", 2, "GPU hours"),
    Listing("post-training", "Geometry through SFT, DPO and RL", 14, "GPU days"),
    Listing("noisy-traces", "RL after flawed demonstrations, beside its forecast", 11, "GPU days"),
    Listing("geometry-intervention", "RankMe held up or driven down, at equal loss", 5, "GPU hours"),
)


def recipe_named(name: str) -> "Recipe":
    if name not in (names := [one.recipe for one in LISTINGS]):
        raise InputError(f"There is no recipe {name!r:.60}. Choose one of: {', '.join(names)}.")
    modules = (f"phasetrace.recipes.{subject}.{name.replace('-', '_')}" for subject in ("geometry", "rl"))
    recipe: Recipe = import_module(next(filter(find_spec, modules))).RECIPE
    return recipe
