import re
from typing import Annotated, Any

from phasetrace.cli import options, task_options
from phasetrace.cli.editing_options import Editing
from phasetrace.cli.options import ablation_option
from phasetrace.cli.sweep_options import SweepOptions
from phasetrace.cli.task_options import TaskOptions
from phasetrace.errors import InputError


@options.grouped
def ablate(
    models: options.Models,
    out: options.Out,
    task: task_options.Name,
    data: task_options.Data = None,
    *,
    asking: TaskOptions,
    top: Annotated[
        str | None, ablation_option(metavar="LIST", help="Keep, and remove, the top k. Default: 10,50.")
    ] = None,
    bands: Annotated[
        str | None, ablation_option(metavar="LIST", help="The same for ranks such as 11-50,51-100.")
    ] = None,
    editing: Editing,
    sweeping: SweepOptions,
) -> None:
    """Score a task with only the top eigendirections of the representation, and without them."""
    ranks = {"top": [k for (k,) in _numbers(top or ("" if bands else "10,50"), 1)], "bands": _numbers(bands or "", 2)}
    settings: dict[str, Any] = editing.settings() | asking.sizes() | ranks

    def measures() -> list[Any]:
        from phasetrace.measures.behaviour.ablation import Ablation

        chosen = asking.task(task, data)
        return [Ablation(chosen, name=editing.name("ablation", chosen.name), **settings)]

    sweeping.run_behaviour(models, measures, out)


def _numbers(text: str, each: int) -> list[list[int]]:
    items = [item.strip().split("-") for item in text.split(",") if item.strip()]
    if not all(len(item) == each and all(re.fullmatch(r"\d{1,6}", part) for part in item) for item in items):
        raise InputError(f"--top takes numbers such as 10,50, and --bands ranges such as 11-50; not {text!r:.40}.")
    return [list(map(int, item)) for item in items]
