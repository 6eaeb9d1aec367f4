from typing import Annotated, Any

from phasetrace.cli import options, task_options
from phasetrace.cli.options import task_option
from phasetrace.cli.sweep_options import ServerOptions, SweepOptions
from phasetrace.cli.task_options import TaskOptions
from phasetrace.errors import InputError


@options.grouped
def evaluate(
    asking: TaskOptions,
    sweeping: SweepOptions,
    serving: ServerOptions,
    models: options.Models,
    out: options.Out,
    task: Annotated[
        list[str] | None, task_option(metavar="NAME", help=f"{task_options.TASK_HELP} May be repeated.")
    ] = None,
    data: Annotated[
        list[str] | None,
        task_option(metavar="SOURCE", help="The test problems, once for each task. Default: the hub's."),
    ] = None,
    samples: Annotated[
        int | None, task_option(metavar="N", help="Also sample N answers a problem, for pass@k.")
    ] = None,
    temperature: Annotated[
        list[float] | None, task_option(metavar="T", help="Of those. Default: 1. May be repeated.")
    ] = None,
    seed: Annotated[int, task_option(metavar="N", help="Of the sampling.")] = 0,
    name: Annotated[
        str | None,
        task_option("--name", metavar="NAME", help="Keep these scores beside the task's others, under this name."),
    ] = None,
    loss: Annotated[
        list[str] | None,
        task_option(metavar="NAME=SOURCE", help="The loss on a set, as in ood=alpaca.json. May be repeated."),
    ] = None,
    texts: options.AlsoGeometry = None,
) -> None:
    """Measure accuracy, pass@k and losses over a series of checkpoints, beside the run's geometry."""
    names, sets = task or [], task_options.pairs_of(loss or [], "--loss", "ood=alpaca.json")
    if not names and not sets:
        raise InputError("Name a --task, or a set for --loss.")
    if data and len(data) != len(names):
        raise InputError(f"There are {len(names)} tasks but {len(data)} --data. Give one for each, in the same order.")
    if len(names) != 1 and (name or asking.train):
        raise InputError("--name and --train are for one task at a time.")

    def measures() -> list[Any]:
        from phasetrace.measures.behaviour.accuracy import Accuracy
        from phasetrace.measures.behaviour.loss import Loss
        from phasetrace.measures.geometry.geometry import Geometry

        sources: list[Any] = data or [None for _ in names]
        tasks = [asking.task(*pair) for pair in zip(names, sources, strict=True)]
        if len({one.name for one in tasks}) < len(tasks):
            raise InputError("Two of these tasks have one name. Evaluate them one at a time, with --name.")
        temperatures = [0, *(temperature or [1] * (samples is not None))]
        sampling: dict[str, Any] = {
            "temperatures": temperatures,
            "samples": 1 if samples is None else samples,
            "seed": seed,
        }
        found: list[Any] = [Accuracy(one, name=name or one.name, **asking.sizes() | sampling) for one in tasks]
        found += [Loss(source, limit=asking.limit, name=f"loss-{label}") for label, source in sets.items()]
        return found + ([Geometry(texts)] if texts else [])

    sweeping.run_behaviour(models, measures, out, serving.chosen())
