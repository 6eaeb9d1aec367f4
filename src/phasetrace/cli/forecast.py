"""`phasetrace forecast`: what RL would do to each checkpoint, predicted from saved rollouts or from new samples."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import phasetrace
from phasetrace.cli.options import Force, argument, option, parse_numbers, task_option, with_option_groups
from phasetrace.cli.output import print_json, print_lines, print_table
from phasetrace.cli.rollout_options import ScoringOptions, print_scoring
from phasetrace.cli.server_options import ServerOptions
from phasetrace.cli.sweep_options import SweepOptions
from phasetrace.cli.task_options import TASK_HELP, SamplingSeed, ScoresName, SingleTaskOptions, TaskOptions
from phasetrace.console import log
from phasetrace.errors import InputError

if TYPE_CHECKING:
    from phasetrace.ingest.rollouts.options import RolloutOptions

_option = partial(option, panel="Forecast")
_GRADERS = ("math-answer", "short-answer", "multiple-choice")


@with_option_groups
def forecast(
    *,
    sources: Annotated[
        list[str],
        argument(
            "FILE|RUN|MODEL...", "Saved rollouts, or a run that has samples. With --task and --out, models to sample."
        ),
    ],
    out: Annotated[
        Path | None, option("--out RUN", "The folder for the results. Saved rollouts are imported into it.")
    ] = None,
    task: Annotated[
        str | None, task_option("--task NAME", f"{TASK_HELP} For saved rollouts, only their grader.")
    ] = None,
    data: Annotated[str | None, task_option("--data SOURCE", "The test problems. Default: the hub's data set.")] = None,
    asking: TaskOptions,
    samples: Annotated[int, _option("--samples N", "How many answers to sample for each problem.")] = 16,
    temperature: Annotated[float, _option("--temperature T", "The temperature that RL would sample at.")] = 1.0,
    reward: Annotated[str, _option("--reward answer|trace", "Reward the final answer, or the whole trace.")] = "answer",
    rounds: Annotated[int, _option("--rounds N", "How many rounds of STaR to forecast.")] = 8,
    round_samples: Annotated[int, _option("--round-samples N", "How many samples a round of STaR would draw.")] = 3200,
    group_sizes: Annotated[
        str, _option("--group-sizes LIST", "GRPO's group sizes. The verdict is for the one nearest 8.")
    ] = "2,4,8,16,32,64",
    pass_at: Annotated[str, _option("--pass-at LIST", "More values of k to extrapolate pass@k to.")] = "",
    problems: Annotated[
        Path | None,
        _option("--problems FILE", "From saved rollouts, write each problem's forecast: .csv, .jsonl or .parquet."),
    ] = None,
    force: Force = False,
    seed: SamplingSeed = 0,
    name: ScoresName = None,
    scoring: ScoringOptions,
    sweep: SweepOptions,
    server: ServerOptions,
) -> None:
    """Say whether a checkpoint is ready for RL, and what RL may do.

    It reads rollouts, which are a model's sampled answers with their scores, or it samples a model on a task. GRPO
    compares a group of answers to one problem, so a group teaches only if it has both right and wrong ones. STaR trains
    in rounds on the answers that were right. pass@k is the chance that one of k answers is right.

    Examples:
        phasetrace forecast rollouts/0.jsonl
        phasetrace forecast out/my-training --task short-answer --data qa.jsonl --samples 8 --out runs/ready
    """
    settings: dict[str, Any] = {"reward": reward, "rounds": rounds, "round_samples": round_samples}
    settings |= {"group_sizes": sorted(set(parse_numbers(group_sizes, "--group-sizes", int)))}
    settings |= {"pass_at": parse_numbers(pass_at, "--pass-at", int)}
    if task is None or _are_rollouts(sources, task, data):
        sampling = (
            data,
            replace(asking, columns=None),
            samples,
            temperature,
            seed,
            name,
            replace(sweep, json=False),
            server,
        )
        if sampling != (None, TaskOptions(), 16, 1.0, 0, None, SweepOptions(), ServerOptions()):
            raise InputError("Options for sampling a model need --task and a model. Saved rollouts take none of them.")
        _from_saved(sources, out, scoring.parse(task, asking.columns), settings, sweep.json, problems, force)
        return
    if out is None or problems or scoring != ScoringOptions():
        raise InputError("Sampling a model needs --out RUN, and takes none of the options for saved rollouts.")
    chosen = SingleTaskOptions(task=task, data=data, **vars(asking))
    settings |= {"samples": samples, "temperature": temperature, "seed": seed}
    sweep.run(sources, out, lambda: [chosen.measure(phasetrace.Forecast, name, **settings)], server.parse())


def _are_rollouts(sources: list[str], task: str, data: str | None) -> bool:
    """Return whether the task only names a grader: the sources are tables, or it has no problems to sample."""
    from phasetrace.data.formats.file_kinds import BY_EXTENSION
    from phasetrace.data.formats.text_files import file_format

    are_tables = all(file_format(Path(source)) in (*BY_EXTENSION, ".eval") for source in sources)
    return are_tables or (task in _GRADERS and data is None and all(Path(source).exists() for source in sources))


def _from_saved(
    sources: list[str],
    out: Path | None,
    options: "RolloutOptions",
    settings: dict[str, Any],
    json: bool,
    problems: Path | None,
    force: bool,
) -> None:
    from phasetrace.analysis.forecast.rows import ForecastSettings
    from phasetrace.folder_kinds import check_output_folder, folder_kind
    from phasetrace.ingest.rollouts.forecast import SavedRollouts
    from phasetrace.outputs.output_file import OutputFile
    from phasetrace.outputs.tables import table_format, write_table
    from phasetrace.report.sections.forecasts import forecast_findings, forecast_tables

    chosen, paths = ForecastSettings(**settings), [Path(source).expanduser() for source in sources]
    if other := next(
        (path for path in paths if not path.exists() or (path.is_dir() and folder_kind(path) == "model")), None
    ):
        raise InputError(f"{other} is no file of rollouts and no run. To sample a model, give --task and --out.")
    if out:
        check_output_folder(out.expanduser(), "run")
    target = (
        OutputFile(problems, "problem forecasts", inputs=[*paths, *filter(None, [options.answers])], force=force)
        if problems
        else None
    )
    format = table_format(problems or Path())
    saved = SavedRollouts.read(sources, options, keeps_names=bool(problems))
    if out and saved.run:
        raise InputError(f"{saved.name} is a run already. Leave out --out, or give --task to sample its checkpoints.")
    groups = saved.forecasts(chosen)
    if target:
        OutputFile(
            target.path,
            "problem forecasts",
            inputs=[name for each in saved.rollouts for name in each.files],
            force=force,
        )
        write_table(saved.problem_rows(groups[-1]), target, format)
    if out:
        from phasetrace.ingest.import_results import Results, scores_of, store_results

        saved.run = store_results(Results(list(map(scores_of, saved.rollouts)), saved.rollouts), out)
        log.info("Report: %s", saved.run.path / "report.html")
    print_scoring(saved.rollouts, json)
    if json:
        print_json(row for results in groups for result in results for row in result.rows)
        return
    for results in groups:
        for table in forecast_tables(results, saved.run):
            print_table(table)
        print_lines(forecast_findings(results))
