from typing import Annotated, Any

from phasetrace.cli import options, task_options
from phasetrace.cli.options import task_option
from phasetrace.cli.sweeping import Sweeping, sweeps
from phasetrace.errors import InputError


@sweeps
def evaluate(
    sweeping: Sweeping,
    models: options.Models,
    out: options.Out,
    task: Annotated[
        list[str] | None, task_option(metavar="NAME", help=f"{task_options.TASK_HELP} May be repeated.")
    ] = None,
    data: Annotated[
        list[str] | None,
        task_option(metavar="SOURCE", help="The test problems, once for each task. Default: the hub's."),
    ] = None,
    limit: task_options.Limit = None,
    samples: Annotated[
        int | None, task_option(metavar="N", help="Also sample N answers a problem, for pass@k.")
    ] = None,
    temperature: Annotated[
        list[float] | None, task_option(metavar="T", help="Of those. Default: 1. May be repeated.")
    ] = None,
    max_new_tokens: task_options.MaxNewTokens = None,
    seed: Annotated[int, task_option(metavar="N", help="Of the sampling.")] = 0,
    shots: task_options.Shots = 0,
    train: task_options.Train = None,
    chat: task_options.Chat = False,
    prompt: task_options.Prompt = None,
    stop: task_options.Stop = None,
    columns: task_options.Columns = None,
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
    if len(names) != 1 and (name or train):
        raise InputError("--name and --train are for one task at a time.")

    def measures() -> list[Any]:
        from phasetrace.measures.accuracy import Accuracy
        from phasetrace.measures.geometry import Geometry
        from phasetrace.measures.loss import Loss

        asking: dict[str, Any] = {"limit": limit, "shots": shots, "train": train, "chat": chat, "columns": columns}
        sources: list[Any] = data or [None for _ in names]
        tasks = [
            task_options.named_task(*pair, prompt=prompt, stop=stop, **asking)
            for pair in zip(names, sources, strict=True)
        ]
        if len({one.name for one in tasks}) < len(tasks):
            raise InputError("Two of these tasks have one name. Evaluate them one at a time, with --name.")
        temperatures = [0, *(temperature or [1] * (samples is not None))]
        sampling = {"temperatures": temperatures, "samples": 1 if samples is None else samples, "seed": seed}
        found: list[Any] = [
            Accuracy(one, limit=limit, max_new_tokens=max_new_tokens, name=name or one.name, **sampling)  # type: ignore[arg-type]
            for one in tasks
        ]
        found += [Loss(source, limit=limit, name=f"loss-{label}") for label, source in sets.items()]
        return found + ([Geometry(texts)] if texts else [])

    sweeping.run_behaviour(models, measures, out)
