from functools import cache
from pathlib import Path
from typing import Annotated, Any

import typer

from phasetrace.cli import options
from phasetrace.cli.options import task_option
from phasetrace.cli.output import print_json, print_rows
from phasetrace.cli.sweep_options import SweepOptions, print_behaviour
from phasetrace.distributed import process_group
from phasetrace.errors import InputError


@options.grouped
def winrate(
    sweeping: SweepOptions,
    candidates: Annotated[
        list[str], typer.Argument(metavar="MODEL|FILE...", help="Models, or files of their outputs.")
    ],
    against: Annotated[str, task_option(metavar="MODEL|FILE", help="The baseline.")],
    judge: Annotated[
        str, task_option(metavar="MODEL|URL", help="A language model, a reward model, or an endpoint's /v1.")
    ],
    judge_model: Annotated[str | None, task_option(metavar="NAME", help="The model to ask at that endpoint.")] = None,
    data: Annotated[
        str | None, task_option(metavar="SOURCE", help="The prompts. Default: the baseline file's.")
    ] = None,
    limit: Annotated[int | None, task_option(metavar="N", help="Use the first N prompts.")] = None,
    max_new_tokens: Annotated[
        int | None, task_option(metavar="N", help="The longest answer of a model. Default: 2,048, and room to reason.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN", help="For models: the run to create, add to or resume.")
    ] = None,
) -> None:
    """How often a judge prefers these answers to a baseline's. It sees each pair in both orders."""
    files = [Path(one).expanduser().is_file() for one in candidates]
    if any(files) and (out or sweeping.dry_run or not all(files)):
        raise InputError("Files of outputs are judged by themselves, with no models among them, --out or --dry-run.")
    if not any(files) and out is None:
        raise InputError(f"{candidates[0]} is no file of outputs. If it is a model, name a run for it with --out.")

    @cache
    def measure() -> Any:
        from phasetrace.checkpoints.load_options import LoadOptions
        from phasetrace.measures.behaviour.win_rate import WinRate
        from phasetrace.models.judges import Judge

        asked = Judge(
            judge, model=judge_model, device=sweeping.device, dtype=LoadOptions(dtype=sweeping.dtype).weights_dtype
        )
        prompts = data or (candidates[0] if all(files) and not Path(against).expanduser().is_file() else None)
        return WinRate(against, asked, prompts=prompts, limit=limit, max_new_tokens=max_new_tokens)

    if out:
        sweeping.run(
            candidates, measure, out, lambda run, done: print_behaviour(run, done, [measure().name], sweeping.json)
        )

    def judged() -> list[Any]:
        with measure().judge._until_all_arrive():
            return [row for file in candidates for row in measure().of_outputs(file)]

    rows = process_group().on_main_process("judging", judged)
    print_json(rows) if sweeping.json else print_rows(rows)
