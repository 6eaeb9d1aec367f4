"""The options of the commands that measure a series of checkpoints, and the one function that runs such a sweep."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import typer

from phasetrace.cli.options import Device, Json, Scores, Trackers, model_option, option
from phasetrace.cli.output import mirror_to_trackers
from phasetrace.cli.sweep_output import print_behaviour, print_plan, print_previews
from phasetrace.console import log
from phasetrace.distributed import process_group
from phasetrace.errors import InputError

# The fields of `SweepOptions` that are not keywords of `LM.load`.
_NOT_FOR_LOADING = (
    "count",
    "keep_downloads",
    "download_dir",
    "scores",
    "mirror",
    "follow",
    "stop_after",
    "dry_run",
    "json",
)


@dataclass(kw_only=True)
class SweepOptions:
    """The options that say which checkpoints to measure, how to load them, and where else the results go."""

    count: Annotated[
        int | None, model_option("--checkpoints N", "Measure only N of each series, evenly spaced on a log axis.")
    ] = None
    device: Device = "auto"
    dtype: Annotated[
        str,
        model_option(
            "--dtype NAME",
            "float32, tf32, bfloat16, float16 or float64. Default: the run's, or tf32 on CUDA, or else float32.",
        ),
    ] = "auto"
    batch_tokens: Annotated[int | None, model_option("--batch-tokens N", "Tokens a batch. Default: by device.")] = None
    memory: Annotated[
        str | None, model_option("--memory SIZE", "A budget such as 20GB. Weights and features past it stay on disk.")
    ] = None
    tokenizer: Annotated[str | None, model_option("--tokenizer MODEL", "Use this model's tokenizer instead.")] = None
    base: Annotated[
        str | None, model_option("--base MODEL", "The base of LoRA adapters, or a bare state dict's architecture.")
    ] = None
    loader: Annotated[
        str | None, model_option("--loader FILE.py:NAME", "Your function from a checkpoint's path to a torch module.")
    ] = None
    lm_head: Annotated[str | None, model_option("--lm-head NAME", "That module's output head, if it is not found.")] = (
        None
    )
    blocks: Annotated[str | None, model_option("--blocks NAME", "Its list of blocks, if that is not found.")] = None
    weights: Annotated[
        str | None,
        model_option("--weights LAYOUT", "The files to load: safetensors, safetensors-sharded, bin or bin-sharded."),
    ] = None
    trust_remote_code: Annotated[bool, model_option("--trust-remote-code", "Run a model's own Python code.")] = False
    allow_pickle: Annotated[bool, model_option("--allow-pickle", "Open pickles that hold more than tensors.")] = False
    keep_downloads: Annotated[bool, model_option("--keep-downloads", "Leave downloads in the hub's cache.")] = False
    download_dir: Annotated[Path | None, model_option("--download-dir DIR", "Where to put temporary downloads.")] = None
    scores: Scores = None
    mirror: Trackers = None
    follow: Annotated[bool, option("--follow", "Measure each checkpoint that a running trainer saves in MODEL.")] = (
        False
    )
    stop_after: Annotated[
        float | None, option("--stop-after SECONDS", "With --follow, stop after so long with no new checkpoint.")
    ] = None
    dry_run: Annotated[bool, option("--dry-run", "Only show the plan, disk and memory, and any task's prompt.")] = False
    json: Json = False

    def run(
        self,
        models: Sequence[str],
        out: Path,
        make_measures: Callable[[], list[Any]],
        server: Any = None,
        *,
        print_results: Callable[..., None] = print_behaviour,
        previews: bool = True,
    ) -> None:
        """Measure the models and print the results, or in a dry run the plan. Exit with 1 if a checkpoint failed.

        Args:
            models: The MODEL arguments.
            out: The run's folder.
            make_measures: Returns the measures. Importing torch and reading data are slow, so it is called only
                once the models' names are known to be good.
            server: The `Server` or `ServerCommand` to sample from, if any.
            print_results: Prints what was measured. It takes the arguments of `print_behaviour`.
            previews: Whether a dry run also shows each measure's first prompt as the model would get it.
        """
        loading = {name: value for name, value in asdict(self).items() if name not in _NOT_FOR_LOADING}
        settings = {**loading, "keep_downloads": self.keep_downloads, "server": server}
        if self.follow:
            self._follow(models, out, cache(make_measures), settings, print_results)
        if self.stop_after is not None:
            raise InputError("--stop-after says when --follow ends. Give that too.")

        from phasetrace import checkpoints

        series = checkpoints(*models, count=self.count)

        from phasetrace import plan_trace, trace
        from phasetrace.sweep.prompt_preview import previews_of_plan
        from phasetrace.sweep.setup import existing_run, parse_load_options

        if self.dry_run:
            if not process_group().is_main:
                return
            measures = make_measures()
            plan = plan_trace(series, measures, out, **settings)
            print_plan(plan, self.json)
            if previews:
                prompts = previews_of_plan(plan, measures, existing_run(out), parse_load_options(loading))
                print_previews(prompts, to_stderr=self.json)
            raise typer.Exit(int(any(item.error for item in plan.items)))
        with mirror_to_trackers(out, self.mirror):
            measures = make_measures()
            run = trace(series, measures, out, scores=self.scores or (), download_dir=self.download_dir, **settings)
        if process_group().is_main:
            self._finish(run, {checkpoint.address for checkpoint in series}, measures, print_results)

    def _follow(
        self,
        models: Sequence[str],
        out: Path,
        make_measures: Callable[[], list[Any]],
        settings: dict[str, Any],
        print_results: Callable[..., None],
    ) -> None:
        from phasetrace.sweep.follow import follow_with

        if len(models) > 1 or self.count or self.dry_run:
            raise InputError("--follow takes one folder, and neither --checkpoints nor --dry-run.")
        with mirror_to_trackers(out, self.mirror):
            settings = settings | {"download_dir": self.download_dir}
            run = follow_with(models[0], make_measures, out, self.stop_after, self.scores or (), settings)
        self._finish(run, {checkpoint.address for checkpoint in run.checkpoints()}, make_measures(), print_results)

    def _finish(self, run: Any, addresses: set[str], measures: list[Any], print_results: Callable[..., None]) -> None:
        failed = addresses & run.failures().keys()
        print_results(run, addresses - failed, [measure.name for measure in measures], self.json)
        log.info("Report: %s", run.path / "report.html")
        raise typer.Exit(int(bool(failed)))
