"""`phasetrace forecast`: what RL would do to each checkpoint, predicted from its samples."""

from functools import partial
from typing import Annotated, Any

import phasetrace
from phasetrace.cli.options import Models, Out, option, parse_numbers, with_option_groups
from phasetrace.cli.server_options import ServerOptions
from phasetrace.cli.sweep_options import SweepOptions
from phasetrace.cli.task_options import SamplingSeed, ScoresName, SingleTaskOptions

_option = partial(option, panel="Forecast")


@with_option_groups
def forecast(
    *,
    models: Models,
    out: Out,
    task: SingleTaskOptions,
    samples: Annotated[int, _option("--samples N", "How many answers to sample for each problem.")] = 16,
    temperature: Annotated[float, _option("--temperature T", "The temperature that RL would sample at.")] = 1.0,
    reward: Annotated[str, _option("--reward answer|trace", "Reward the final answer, or the whole trace.")] = "answer",
    rounds: Annotated[int, _option("--rounds N", "How many rounds of STaR to forecast.")] = 8,
    round_samples: Annotated[int, _option("--round-samples N", "How many samples a round of STaR would draw.")] = 3200,
    group_sizes: Annotated[str, _option("--group-sizes LIST", "The GRPO group sizes to assess.")] = "2,4,8,16,32,64",
    seed: SamplingSeed = 0,
    name: ScoresName = None,
    sweep: SweepOptions,
    server: ServerOptions,
) -> None:
    """Predict from its samples whether each checkpoint is ready for RL, and what RL will do."""
    settings: dict[str, Any] = {"samples": samples, "temperature": temperature, "reward": reward, "rounds": rounds}
    sizes = parse_numbers(group_sizes, "--group-sizes", int)
    settings |= {"round_samples": round_samples, "group_sizes": sizes, "seed": seed}
    sweep.run(models, out, lambda: [task.measure(phasetrace.Forecast, name, **settings)], server.parse())
