from typing import Annotated, Any

from phasetrace.cli import options, task_options
from phasetrace.cli.options import forecast_option, task_option
from phasetrace.cli.sweep_options import ServerOptions, SweepOptions
from phasetrace.cli.task_options import TaskOptions


@options.grouped
def forecast(
    models: options.Models,
    out: options.Out,
    task: task_options.Name,
    data: task_options.Data = None,
    *,
    asking: TaskOptions,
    samples: Annotated[int, forecast_option(metavar="N", help="Answers to sample for each problem.")] = 16,
    temperature: Annotated[float, forecast_option(metavar="T", help="The one that RL would sample at.")] = 1.0,
    reward: Annotated[str, forecast_option(metavar="answer|trace", help="What RL would reward.")] = "answer",
    rounds: Annotated[int, forecast_option(metavar="N", help="STaR rounds to forecast.")] = 8,
    round_samples: Annotated[int, forecast_option(metavar="N", help="Samples that a round would draw.")] = 3200,
    group_sizes: Annotated[str, forecast_option(metavar="LIST", help="GRPO's.")] = "2,4,8,16,32,64",
    seed: Annotated[int, forecast_option(metavar="N", help="Of the sampling.")] = 0,
    name: Annotated[str | None, task_option("--name", metavar="NAME", help="Default: forecast-TASK.")] = None,
    sweeping: SweepOptions,
    serving: ServerOptions,
) -> None:
    """Say from samples whether each checkpoint is ready for RL, and what RL will do."""
    settings: dict[str, Any] = {"samples": samples, "temperature": temperature, "reward": reward, "rounds": rounds}
    settings |= {"round_samples": round_samples, "seed": seed}
    settings["group_sizes"] = options.parse_numbers(group_sizes, "--group-sizes", int)

    def measures() -> list[Any]:
        from phasetrace.measures.behaviour.forecast import Forecast

        chosen = asking.task(task, data)
        return [Forecast(chosen, name=name or f"forecast-{chosen.name}", **asking.sizes(), **settings)]

    sweeping.run_behaviour(models, measures, out, serving.chosen())
