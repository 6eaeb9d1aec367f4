"""`phasetrace winrate`: how often a judge prefers a model's answers to a baseline's."""

from pathlib import Path
from typing import Annotated, Any

import phasetrace
from phasetrace.cli.options import argument, option, task_option, with_option_groups
from phasetrace.cli.output import print_rows
from phasetrace.cli.sweep_options import SweepOptions
from phasetrace.distributed import process_group
from phasetrace.errors import InputError


@with_option_groups
def winrate(
    *,
    candidates: Annotated[list[str], argument("MODEL|FILE...", "The models to judge, or files of their outputs.")],
    against: Annotated[str, task_option("--against MODEL|FILE", "The baseline model, or a file of its outputs.")],
    judge: Annotated[str, task_option("--judge MODEL|URL", "A language model, a reward model, or an API up to /v1.")],
    judge_model: Annotated[
        str | None, task_option("--judge-model NAME", "The model to ask at the judge's API.")
    ] = None,
    data: Annotated[str | None, task_option("--data SOURCE", "The prompts. Default: the baseline file's.")] = None,
    limit: Annotated[int | None, task_option("--limit N", "Use only the first N prompts.")] = None,
    max_new_tokens: Annotated[
        int | None,
        task_option("--max-new-tokens N", "The most tokens to generate. Default: 2,048, plus room to reason."),
    ] = None,
    out: Annotated[Path | None, option("--out RUN", "For models: the run to create, add to or resume.")] = None,
    sweep: SweepOptions,
) -> None:
    """Measure how often a judge prefers these answers to a baseline's.

    The judge is a language model or a reward model. It sees each pair in both orders, which cancels its liking for one
    place.

    Examples:
        phasetrace winrate ours.json --against theirs.json --judge org/judge
    """
    are_files = [Path(candidate).expanduser().is_file() for candidate in candidates]
    if any(are_files) and (out or sweep.dry_run or not all(are_files)):
        raise InputError("Files of outputs are judged by themselves. Leave out any models, --out and --dry-run.")
    if not any(are_files) and out is None:
        raise InputError(f"{candidates[0]} is no file of outputs. If it is a model, name a run for it with --out.")

    def make_measure() -> Any:
        from phasetrace.checkpoints.load_options import LoadOptions

        dtype = LoadOptions(dtype=sweep.dtype).weights_dtype
        referee = phasetrace.Judge(judge, model=judge_model, device=sweep.device, dtype=dtype)
        prompts = data or (candidates[0] if all(are_files) and not Path(against).expanduser().is_file() else None)
        return phasetrace.WinRate(against, referee, prompts=prompts, limit=limit, max_new_tokens=max_new_tokens)

    def judge_files() -> list[Any]:
        measure = make_measure()
        with measure.judge.temporary_cache():
            return [row for file in candidates for row in measure.of_outputs(file)]

    if out:
        sweep.run(candidates, out, lambda: [make_measure()], previews=False)
    else:
        print_rows(process_group().on_main_process("judging", judge_files), sweep.json)
