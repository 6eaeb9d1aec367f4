"""What the commands that sweep a series share: their model options, the dry run, and the exit status."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any

import typer

from phasetrace.cli import options
from phasetrace.cli.output import mirroring, print_json, print_previews, print_sentences, print_table
from phasetrace.console import Table, byte_size, log
from phasetrace.distributed import process_group
from phasetrace.errors import InputError

if TYPE_CHECKING:
    from phasetrace.models.remote.server import Server
    from phasetrace.models.remote.server_command import ServerCommand
    from phasetrace.runs.run import Run
    from phasetrace.sweep.plan import Plan


@dataclass(kw_only=True)
class ServerOptions:
    server: Annotated[
        str | None, options.server_option(metavar="URL", help="Sample at this OpenAI-compatible server, up to /v1.")
    ] = None
    serve: Annotated[
        str | None,
        options.server_option(
            metavar="COMMAND", help="Start a server for each checkpoint, as 'vllm serve {model} --port {port}' does."
        ),
    ] = None
    server_model: Annotated[
        str | None,
        options.server_option(metavar="NAME", help="Its name for the model, or such as lora-{step}. Default: MODEL."),
    ] = None
    concurrency: Annotated[int | None, options.server_option(metavar="N", help="Requests at a time. Default: 32.")] = (
        None
    )

    def chosen(self) -> "Server | ServerCommand | None":
        if self.server is not None and self.serve is not None:
            raise InputError("Give --server for one that is running, or --serve to start one, and not both.")
        if self.server is None and self.serve is None:
            if self.server_model or self.concurrency is not None:
                raise InputError("--server-model and --concurrency go with --server or --serve.")
            return None
        from phasetrace.models.remote.server import Server
        from phasetrace.models.remote.server_command import ServerCommand

        concurrency = Server.concurrency if self.concurrency is None else self.concurrency
        if self.server is None:
            return ServerCommand(self.serve or "", model=self.server_model, concurrency=concurrency)
        return Server(self.server, model=self.server_model, concurrency=concurrency)


@dataclass(kw_only=True)
class SweepOptions:
    count: options.Count = None
    device: options.Device = "auto"
    dtype: options.Dtype = "auto"
    batch_tokens: options.BatchTokens = None
    memory: options.Memory = None
    tokenizer: options.Tokenizer = None
    base: options.Base = None
    weights: options.WeightLayout = None
    trust_remote_code: options.TrustRemoteCode = False
    allow_pickle: options.AllowPickle = False
    keep_downloads: options.KeepDownloads = False
    download_dir: options.DownloadDir = None
    scores: options.Scores = None
    mirror: options.Mirror = None
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the plan, disk and memory, and any task's first row, and stop.")
    ] = False
    json: options.Json = False

    def run(
        self,
        models: Sequence[str],
        measures: Callable[[], Any],
        out: Any,
        show: Callable[["Run", set[str]], None],
        server: "Server | ServerCommand | None" = None,
        *,
        previews: bool = False,
    ) -> None:
        """`measures` is called once the models' names are known to be good. `show` gets the addresses measured.

        With `previews`, a dry run also prints a row of each measure.
        """
        from phasetrace.checkpoints.series import checkpoints

        series = checkpoints(*models, count=self.count)

        from phasetrace.sweep import trace

        own = ("count", "download_dir", "scores", "mirror", "dry_run", "json")
        loading = {name: value for name, value in asdict(self).items() if name not in own}
        loading["server"] = server
        is_first = process_group().is_main
        if self.dry_run:
            if not is_first:
                raise typer.Exit
            plan = trace.plan_trace(series, measures(), out, **loading)
            _print_plan(plan, self.json)
            if previews:
                from phasetrace.sweep.prompt_preview import previews_of_plan
                from phasetrace.sweep.setup import existing_run, parse_load_options

                load = parse_load_options(
                    {name: loading[name] for name in loading.keys() - {"keep_downloads", "server"}}
                )
                print_previews(previews_of_plan(plan, measures(), existing_run(out), load), aside=self.json)
            raise typer.Exit(int(any(item.error for item in plan.items)))
        with mirroring(out, self.mirror):
            run = trace.trace(
                series, measures(), out, scores=self.scores or (), download_dir=self.download_dir, **loading
            )
        if not is_first:
            raise typer.Exit
        addresses = {checkpoint.address for checkpoint in series}
        show(run, addresses - run.failures().keys())
        log.info("Report: %s", run.path / "report.html")
        raise typer.Exit(int(bool(addresses & run.failures().keys())))

    def run_behaviour(
        self,
        models: Sequence[str],
        measures: Callable[[], list[Any]],
        out: Any,
        server: "Server | ServerCommand | None" = None,
    ) -> None:
        made = cache(measures)
        self.run(
            models,
            made,
            out,
            lambda run, done: print_behaviour(run, done, [one.name for one in made()], self.json),
            server,
            previews=True,
        )


def print_behaviour(run: "Run", addresses: set[str], names: Sequence[str], json: bool) -> None:
    """The measures of these names, at these checkpoints."""
    from dataclasses import replace

    from phasetrace.report.sections.behaviour import behaviour_tables, read_behaviour
    from phasetrace.report.sections.behaviour_findings import behaviour_findings

    if json:
        print_json(row for row in run.rows() if row["measure"] in names and row["checkpoint"] in addresses)
        return
    traces = [trace for trace in read_behaviour([run]) if trace.series.measure in names]
    for trace in traces:
        if points := [point for point in trace.measured if point.checkpoint.address in addresses]:
            for table in behaviour_tables(replace(trace, measured=points)):
                print_table(table)
    print_sentences(sentence for trace in traces for sentence in behaviour_findings(trace, levels=False))


def _print_plan(plan: "Plan", json: bool) -> None:

    rows = [
        {
            "checkpoint": item.checkpoint.address,
            **{name: asdict(item.checkpoint)[name] for name in ("stage", "step", "tokens")},
            "state": "done" if item.done else "unusable" if item.error else "to measure",
            "download_bytes": sum(item.downloads().values()),
            **{name: getattr(plan, name) for name in ("memory_bytes", "gpu_bytes", "scratch_bytes")},
            "notes": [item.error] if item.error else item.files.notes if item.files else [],
        }
        for item in plan.items
    ]
    if json:
        log.info("%s", plan)
        print_json(rows)
        return
    cells = [
        [
            row["checkpoint"],
            row["stage"] or "",
            *("" if row[name] is None else f"{row[name]:,}" for name in ("step", "tokens")),
            byte_size(row["download_bytes"]),
            row["state"],
        ]
        for row in rows
    ]
    print_table(Table(["Checkpoint", "Stage", "Step", "Tokens", "Download", "State"], cells))
    print_sentences([*plan.cautions(), str(plan)])
