from typing import Annotated, Any

from phasetrace.cli import options, task_options
from phasetrace.cli.editing_options import Editing
from phasetrace.cli.options import ablation_option
from phasetrace.cli.sweep_options import SweepOptions
from phasetrace.cli.task_options import TaskOptions


@options.grouped
def intervene(
    models: options.Models,
    out: options.Out,
    task: task_options.Name,
    data: task_options.Data = None,
    *,
    asking: TaskOptions,
    head: Annotated[int, ablation_option(metavar="K", help="The top K directions. The tail is all the others.")] = 10,
    scales: Annotated[
        str, ablation_option(metavar="LIST", help="Rescale each part by these. 0 removes it.")
    ] = "0,0.5,2",
    noise: Annotated[
        str, ablation_option(metavar="LIST", help="Add noise to each, with these shares of the total variance.")
    ] = "0.25",
    editing: Editing,
    sweeping: SweepOptions,
) -> None:
    """Score a task with the spectrum's head or tail rescaled, removed or noisy, beside controls of equal variance."""
    settings: dict[str, Any] = editing.settings() | asking.sizes() | {"head": head}
    settings["scales"] = options.parse_numbers(scales, "--scales", float)
    settings["noise"] = options.parse_numbers(noise, "--noise", float)

    def measures() -> list[Any]:
        from phasetrace.measures.behaviour.intervention import Intervention

        chosen = asking.task(task, data)
        return [Intervention(chosen, name=editing.name("intervention", chosen.name), **settings)]

    sweeping.run_behaviour(models, measures, out)
