import re
from typing import Annotated, Any

from phasetrace.cli import options, task_options
from phasetrace.cli.options import ablation_option, probe_option, task_option
from phasetrace.cli.sweeping import Sweeping, sweeps
from phasetrace.errors import InputError


@sweeps
def ablate(
    sweeping: Sweeping,
    models: options.Models,
    out: options.Out,
    task: Annotated[str, task_option(metavar="NAME", help=task_options.TASK_HELP)],
    data: Annotated[str | None, task_option(metavar="SOURCE", help="The test problems. Default: the hub's.")] = None,
    limit: task_options.Limit = None,
    top: Annotated[
        str | None, ablation_option(metavar="LIST", help="Keep, and remove, the top k. Default: 10,50.")
    ] = None,
    bands: Annotated[
        str | None, ablation_option(metavar="LIST", help="The same for ranks such as 11-50,51-100.")
    ] = None,
    layer: Annotated[str, ablation_option(metavar="N", help="last, or a layer's number.")] = "last",
    controls: Annotated[int, ablation_option(metavar="N", help="Random subspaces to average for each size.")] = 1,
    seed: Annotated[int, ablation_option(metavar="N", help="Of those subspaces.")] = 0,
    texts: Annotated[
        str | None,
        probe_option(metavar="SOURCE", help="The probe that gives the directions. Default: the run's, or FineWeb."),
    ] = None,
    probe_limit: Annotated[
        int | None, probe_option(metavar="N", help="Use its first N texts. Default: 15,000.")
    ] = None,
    max_tokens: Annotated[int, probe_option(metavar="N", help="Cut each text at N tokens.")] = 512,
    max_new_tokens: task_options.MaxNewTokens = None,
    shots: task_options.Shots = 0,
    train: task_options.Train = None,
    chat: task_options.Chat = False,
    prompt: task_options.Prompt = None,
    stop: task_options.Stop = None,
    columns: task_options.Columns = None,
) -> None:
    """Score a task with only the top eigendirections of the representation, and without them."""
    ranks = {"top": [k for (k,) in _numbers(top or ("" if bands else "10,50"), 1)], "bands": _numbers(bands or "", 2)}
    if not re.fullmatch(r"last|-?\d{1,4}", layer):
        raise InputError(f"--layer is last or a number; not {layer!r:.40}.")

    def measures() -> list[Any]:
        from phasetrace.measures.ablation import Ablation

        asking = {"limit": limit, "shots": shots, "train": train, "chat": chat, "columns": columns}
        chosen = task_options.named_task(task, data, prompt=prompt, stop=stop, **asking)
        at = "last" if layer in ("last", "-1") else int(layer)
        sizes: dict[str, Any] = {"probe_limit": probe_limit, "max_tokens": max_tokens, "limit": limit, **ranks}
        name = f"ablation-{chosen.name}" + f"-layer-{at}" * (at != "last")
        sizes["max_new_tokens"] = max_new_tokens
        return [Ablation(chosen, texts, layer=at, controls=controls, seed=seed, name=name, **sizes)]

    sweeping.run_behaviour(models, measures, out)


def _numbers(text: str, each: int) -> list[list[int]]:
    items = [item.strip().split("-") for item in text.split(",") if item.strip()]
    if not all(len(item) == each and all(re.fullmatch(r"\d{1,6}", part) for part in item) for item in items):
        raise InputError(f"--top takes numbers such as 10,50, and --bands ranges such as 11-50; not {text!r:.40}.")
    return [list(map(int, item)) for item in items]
