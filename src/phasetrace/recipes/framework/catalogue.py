"""The list of recipes, with what each shows and costs. A recipe's module is imported only when it is asked for."""

from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from phasetrace.errors import InputError

if TYPE_CHECKING:
    from phasetrace.recipes.framework.recipe import Recipe


@dataclass(frozen=True)
class Listing:
    """One recipe's line in the list that `phasetrace reproduce` prints.

    Attributes:
        recipe: Its name. Its module, in `geometry` or `rl`, has the same name with underscores for hyphens.
        shows: What the experiment is about.
        laptop_minutes: The time that laptop scale takes on two cores.
        paper_needs: An estimate of what paper scale needs.
    """

    recipe: str
    shows: str
    laptop_minutes: int
    paper_needs: str


CATALOGUE = (
    Listing("toy-phases", "The linear model of the phases, and its controls", 2, "the same"),
    Listing("compression-causes", "What makes a tiny transformer compress: five controls", 6, "the same"),
    Listing("linear-parity", "Theorems 1 and 2, by SGD on the linear model", 1, "the same"),
    Listing("parity", "Pretraining against GRPO, at 50 bits", 7, "GPU hours"),
    Listing("parity-threshold", "The greedy switch over p_long", 7, "GPU hours"),
    Listing("parity-protocols", "Methods, rewards, temperature; at paper scale, rare traces", 9, "a GPU day"),
    Listing("multiplication", "RL on a deeper task, and with nothing to amplify", 22, "GPU weeks"),
    Listing("math-rl", "SFT with rare reasoning, then GRPO", 20, "GPU weeks, 140 GB; 3 TB of disk"),
    Listing(
        "pretraining-phases", "The three phases, their robustness, and alignment", 24, "GPU days, terabytes to fetch"
    ),
    Listing("ablation", "SciQ with top directions kept or removed", 2, "GPU hours"),
    Listing("post-training", "Geometry through SFT, DPO and RL; needs paper scale", 1, "GPU days"),
    Listing("noisy-traces", "RL after flawed demonstrations, beside its forecast", 10, "GPU days"),
    Listing("geometry-intervention", "RankMe held up or driven down, at equal loss", 6, "GPU hours"),
)


def load_recipe(name: str) -> "Recipe":
    """Import the recipe with this name, such as `toy-phases`, and return it."""
    if name not in (names := [listing.recipe for listing in CATALOGUE]):
        raise InputError(f"There is no recipe {name!r:.60}. Choose one of: {', '.join(names)}.")
    modules = [f"phasetrace.recipes.{package}.{name.replace('-', '_')}" for package in ("geometry", "rl")]
    recipe: Recipe = import_module(next(filter(find_spec, modules))).RECIPE
    return recipe
