"""A recipe's dry run: what it would do and download. Nothing is written, and no weights are fetched."""

from typing import Any

from phasetrace.errors import PhasetraceError
from phasetrace.recipes.framework.configuration import ConfiguredRecipe
from phasetrace.settings import plain_values


def plan_recipe(configured: ConfiguredRecipe) -> dict[str, Any]:
    """Return a recipe's work, downloads and settings, as `reproduce --dry-run --json` prints them."""
    return {
        "recipe": configured.name,
        "scale": configured.scale,
        "work": configured.describe(),
        "downloads": [_plan_download(*series) for series in configured.recipe.downloads(configured.settings)],
        "settings": plain_values(configured.settings),
    }


def _plan_download(model: str, count: int | None) -> dict[str, Any]:
    """Return the size of `count` checkpoints of a model, or None for the size if some cannot be reached."""
    from phasetrace.checkpoints.load_options import LoadOptions
    from phasetrace.checkpoints.series import checkpoints
    from phasetrace.sweep.plan import make_plan

    try:
        plan = make_plan(checkpoints(model, count=count), [], None, LoadOptions(), None, False)
    except PhasetraceError as error:
        return {"model": model, "bytes": None, "summary": f"{model}: {error}"}
    errors = [item.error for item in plan.items if item.error]
    summary = " ".join([f"{model}: {plan}", *errors[:1]])
    return {"model": model, "bytes": None if errors else plan.download_bytes, "summary": summary}
