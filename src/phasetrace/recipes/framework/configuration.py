"""Checks the scale, seeds, data and settings that a user gives a recipe, before anything is run or written."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from phasetrace.console import join_and, plural
from phasetrace.errors import InputError, warn
from phasetrace.recipes.framework.catalogue import CATALOGUE, load_recipe
from phasetrace.recipes.framework.data_sources import DEFAULT_SOURCES, resolve_sources
from phasetrace.recipes.framework.recipe import SCALES, Evidence, Recipe
from phasetrace.runs.claims import NOT_RUN, Claim
from phasetrace.runs.records import digest
from phasetrace.settings import plain_values, refuse_unknown


@dataclass(frozen=True)
class ConfiguredRecipe:
    """A recipe together with the scale, settings, seeds and data sources that it will run with.

    `overrides` holds the settings that the user changed from the recipe's defaults.
    """

    name: str
    recipe: Recipe
    scale: str
    settings: Any
    seeds: tuple[int, ...]
    data: dict[str, str]
    overrides: dict[str, Any]

    @property
    def folder(self) -> str:
        """The name of the folder for its trainings and sweeps. Each scale, version and set of overrides has its own."""
        return self._variant if self.recipe.version == 1 else f"{self._variant}-v{self.recipe.version}"

    @property
    def label(self) -> str:
        """The name that its claims are stored under.

        Other seeds share the folder, but get their own label, so that they never replace the default seeds' claims.
        """
        has_default_seeds = self.seeds == tuple(self.recipe.seeds[self.scale])
        return self._variant if has_default_seeds else f"{self._variant}-seeds-{digest(self.seeds)[:6]}"

    @property
    def _variant(self) -> str:
        name = f"{self.name}-paper" if self.scale == "paper" else self.name
        return f"{name}-{digest(self.overrides)[:6]}" if self.overrides else name

    @property
    def modifications(self) -> list[str]:
        """The changes that make this a mere analogue of the recipe: overridden settings, and fewer seeds."""
        has_fewer_seeds = len(self.seeds) < len(self.recipe.seeds[self.scale])
        return [*self.overrides, "the number of seeds"] if has_fewer_seeds else list(self.overrides)

    def judge(self, evidence: Evidence) -> Claim:
        """Return the claim with its verdict. If that takes the user's data to be the paper's, the rule says so."""
        claim = evidence.to_claim(unmodified=not self.modifications)
        given = [name for name, source in self.data.items() if DEFAULT_SOURCES[name] not in ("", source)]
        if given and self.scale == "paper" and claim.verdict != NOT_RUN:
            return replace(
                claim, rule=f"{claim.rule}; taking the data given for {join_and(given, 9)} to be the paper's"
            )
        return claim

    def describe(self) -> list[str]:
        """Return sentences that say what will be run, with which seeds, and on which data."""
        sentences = self.recipe.describe(self.settings)
        if self.seeds:
            sentences.append(f"{plural(len(self.seeds), 'seed')}: {join_and(list(map(str, self.seeds)), 5)}.")
        shortened = {name: Path(path).name if Path(path).is_absolute() else path for name, path in self.data.items()}
        if sources := [f"{name} from {source}" for name, source in shortened.items() if self.data[name]]:
            sentences.append(f"Data: {join_and(sources, 9)}.")
        if self.modifications:
            sentences.append(f"With {join_and(self.modifications, 9)} changed, it counts only as an analogue.")
        return sentences


def configure_recipe(
    name: str, scale: str, seeds: Sequence[int] | None, data: Mapping[str, Any], overrides: Mapping[str, Any]
) -> ConfiguredRecipe:
    """Check the arguments of `reproduce`, and return the recipe of this name with them applied."""
    if scale not in SCALES:
        raise InputError(f"The scale is laptop or paper, not {scale!r:.40}.")
    recipe = load_recipe(name)
    defaults = settings_as_json(recipe.settings[scale])
    refuse_unknown(overrides, list(defaults), name)
    settings = replace(recipe.settings[scale], **overrides)
    changed = {key: value for key, value in settings_as_json(settings).items() if value != defaults[key]}
    if seeds is not None and not (
        seeds and len(set(seeds)) == len(seeds) and all(isinstance(seed, int) and seed >= 0 for seed in seeds)
    ):
        raise InputError(f"Seeds are different whole numbers, such as 0,1,2; not {list(seeds)!r:.60}.")
    if seeds is None or not recipe.seeds[scale]:
        seeds = recipe.seeds[scale]
    sources = resolve_sources(recipe.data(settings), {key: os.fspath(source) for key, source in data.items()})
    return ConfiguredRecipe(name, recipe, scale, settings, tuple(seeds), sources, changed)


def configure_recipes(
    name: str, scale: str, seeds: Sequence[int] | None, data: Mapping[str, str], overrides: Mapping[str, Any]
) -> list[ConfiguredRecipe]:
    """Configure one recipe, or `all`, for the command line, which refuses data or seeds that none of them uses."""
    if overrides and name == "all":
        raise InputError("--set is for one recipe at a time.")
    names = [listing.recipe for listing in CATALOGUE] if name == "all" else [name]
    recipes = [configure_recipe(recipe_name, scale, seeds, data, overrides) for recipe_name in names]
    # One command line serves both scales, though laptop scale may need less of it.
    every_scale = [(recipe.recipe, scale) for recipe in recipes for scale in SCALES]
    needed = dict.fromkeys(key for recipe, scale in every_scale for key in recipe.data(recipe.settings[scale]))
    needed |= dict.fromkeys(read := [key for recipe in recipes for key in recipe.data])
    if unknown := [key for key in data if key not in needed]:
        raise InputError(f"{name} does not read {unknown[0]}. It reads: {', '.join(needed) or 'none'}.")
    if seeds and not any(recipe.seeds[scale] for recipe, scale in every_scale):
        raise InputError(f"{name} trains nothing, and so takes no --seeds.")
    unused = [f"--data {key}" for key in data if key not in read]
    if unused := unused + (["--seeds"] if seeds and not any(recipe.seeds for recipe in recipes) else []):
        warn(f"At {scale} scale, {name} does not use {join_and(unused, 9)}.")
    return recipes


def settings_as_json(settings: Any) -> dict[str, Any]:
    """Return a recipe's settings as they are after being stored as JSON and read back."""
    return dict(json.loads(json.dumps(plain_values(settings), default=str)))
