"""A recipe's dry run: what it would do and download. Nothing is written, and no weights are fetched."""

from typing import Any

from phasetrace.errors import PhasetraceError
from phasetrace.recipes.framework.reproduce import Attempt
from phasetrace.settings import plain_values


def plan_of(attempt: Attempt) -> dict[str, Any]:
    return {
        "recipe": attempt.name,
        "scale": attempt.scale,
        "work": attempt.described(),
        "downloads": [_download(*series) for series in attempt.recipe.downloads(attempt.settings)],
        "settings": plain_values(attempt.settings),
    }


def _download(model: str, count: int | None) -> dict[str, Any]:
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
