"""`phasetrace evaluate`: accuracy, pass@k and losses over a series of checkpoints."""

from typing import Annotated, Any

from phasetrace.cli.options import AlsoGeometry, Models, Out, parse_pairs, task_option, with_option_groups
from phasetrace.cli.server_options import ServerOptions
from phasetrace.cli.sweep_options import SweepOptions
from phasetrace.cli.task_options import TASK_HELP, SamplingSeed, ScoresName, TaskOptions
from phasetrace.errors import InputError


@with_option_groups
def evaluate(
    *,
    models: Models,
    out: Out,
    task_names: Annotated[list[str] | None, task_option("--task NAME", f"{TASK_HELP} May be repeated.")] = None,
    data: Annotated[
        list[str] | None, task_option("--data SOURCE", "The test problems, once for each task. Default: the hub's.")
    ] = None,
    task_options: TaskOptions,
    samples: Annotated[int | None, task_option("--samples N", "Also sample N answers a problem, for pass@k.")] = None,
    temperatures: Annotated[
        list[float] | None, task_option("--temperature T", "The sampling temperature. Default: 1. May be repeated.")
    ] = None,
    seed: SamplingSeed = 0,
    name: ScoresName = None,
    loss: Annotated[
        list[str] | None, task_option("--loss NAME=SOURCE", "Measure a loss, as in ood=alpaca.json. May be repeated.")
    ] = None,
    texts: AlsoGeometry = None,
    sweep: SweepOptions,
    server: ServerOptions,
) -> None:
    """Measure accuracy, pass@k and losses over a series of checkpoints, beside the run's geometry."""
    names, loss_sources = task_names or [], parse_pairs(loss, "--loss", "ood=alpaca.json")
    if not names and not loss_sources:
        raise InputError("Name a --task, or a data set for --loss.")
    if data and len(data) != len(names):
        raise InputError(f"There are {len(names)} tasks but {len(data)} --data. Give one for each, in the same order.")
    if len(names) != 1 and (name or task_options.train):
        raise InputError("--name and --train are for one task at a time.")
    sampled_at = temperatures or ([] if samples is None else [1])
    settings = {"temperatures": [0, *sampled_at], "samples": 1 if samples is None else samples, **task_options.limits()}

    def make_measures() -> list[Any]:
        from phasetrace import Accuracy, Geometry, Loss

        tasks = [task_options.load(task, data[index] if data else None) for index, task in enumerate(names)]
        if len({task.name for task in tasks}) < len(tasks):
            raise InputError("Two of these tasks have the same name. Evaluate them one at a time, with --name.")
        accuracies = [Accuracy(task, name=name or task.name, seed=seed, **settings) for task in tasks]
        losses = [Loss(source, limit=task_options.limit, name=f"loss-{key}") for key, source in loss_sources.items()]
        return [*accuracies, *losses, *([Geometry(texts)] if texts else [])]

    sweep.run(models, out, make_measures, server.parse())
