"""`phasetrace evaluate`: accuracy, pass@k and losses over a series of checkpoints."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from phasetrace.cli.options import (
    AlsoGeometry,
    IndexTokenizer,
    Models,
    Out,
    option,
    parse_pairs,
    task_option,
    with_option_groups,
)
from phasetrace.cli.server_options import ServerOptions
from phasetrace.cli.sweep_options import SweepOptions
from phasetrace.cli.task_options import TASK_HELP, SamplingSeed, ScoresName, TaskOptions
from phasetrace.errors import InputError

_corpus_option = partial(option, panel="Corpus")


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
    index: Annotated[
        list[Path] | None, _corpus_option("--index DIR", "Mark the problems that this corpus holds. May be repeated.")
    ] = None,
    index_tokenizer: IndexTokenizer = None,
    copying: Annotated[
        str | None, _corpus_option("--copying SOURCE", "Measure copying from the index, beside these held-out texts.")
    ] = None,
    recite: Annotated[
        str | None, _corpus_option("--recite SOURCE", "The training texts for --copying. Default: some of the index's.")
    ] = None,
    texts: AlsoGeometry = None,
    sweep: SweepOptions,
    server: ServerOptions,
) -> None:
    """Measure accuracy and losses over checkpoints, on the same axis.

    Every problem gets a greedy answer, which takes the likeliest token each time. With --samples there is also pass@k,
    the chance that one of k sampled answers is right.

    Examples:
        phasetrace evaluate out/my-training --task gsm8k --samples 16 --out runs/mine
        phasetrace evaluate out/my-training --task short-answer --data qa.jsonl --out runs/mine
        phasetrace evaluate out/my-training --loss web=held-out.jsonl --out runs/mine
    """
    names, loss_sources = task_names or [], parse_pairs(loss, "--loss", "ood=alpaca.json")
    if not names and not loss_sources and not copying:
        raise InputError("Name a --task, or a data set for --loss or --copying.")
    if ((copying or index_tokenizer) and not index) or (recite and not copying):
        raise InputError("--copying and --index-tokenizer need an --index, and --recite needs --copying.")
    if index and not (names or copying):
        raise InputError("--index needs a --task whose problems to look for, or --copying.")
    if data and len(data) != len(names):
        raise InputError(f"There are {len(names)} tasks but {len(data)} --data. Give one for each, in the same order.")
    if len(names) != 1 and (name or task_options.train):
        raise InputError("--name and --train are for one task at a time.")
    sampled_at = temperatures or ([] if samples is None else [1])
    settings = {"temperatures": [0, *sampled_at], "samples": 1 if samples is None else samples, **task_options.limits()}

    def make_measures() -> list[Any]:
        from phasetrace import Accuracy, Copying, Geometry, Loss, NgramIndex

        tasks = [task_options.load(task, data[number] if data else None) for number, task in enumerate(names)]
        if len({task.name for task in tasks}) < len(tasks):
            raise InputError("Two of these tasks have the same name. Evaluate them one at a time, with --name.")
        corpus = NgramIndex.open(index, tokenizer=index_tokenizer) if index else None
        limit = task_options.limit or Copying.limit
        copies = [Copying(corpus, copying, training=recite, limit=limit, seed=seed)] if copying else []
        accuracies = [Accuracy(task, name=name or task.name, seed=seed, index=corpus, **settings) for task in tasks]
        losses = [Loss(source, limit=task_options.limit, name=f"loss-{key}") for key, source in loss_sources.items()]
        return [*accuracies, *losses, *copies, *([Geometry(texts)] if texts else [])]

    sweep.run(models, out, make_measures, server.parse())
