"""`trace` measures a list of checkpoints into a run with its report, and `plan_trace` is its dry run."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from phasetrace.analysis.imported_scores import import_scores, import_trainer_logs
from phasetrace.analysis.traces import read_behaviour
from phasetrace.analysis.warnings import behaviour_warnings, run_warnings
from phasetrace.checkpoints.downloads import Downloads
from phasetrace.checkpoints.hub import is_hub_outage
from phasetrace.checkpoints.load_options import LoadOptions, load_options_from
from phasetrace.checkpoints.model_files import ModelFiles
from phasetrace.checkpoints.series import ModelSource, checkpoints
from phasetrace.console import join_and, log
from phasetrace.credentials import public_url
from phasetrace.data.logs.sources import ScoreSources, read_scores
from phasetrace.distributed import process_group
from phasetrace.errors import InputError, PhasetraceWarning, warn
from phasetrace.ingest.regrade import regrade_unloadable
from phasetrace.measures.base import Measure, measured_task, requested_reference
from phasetrace.models.distributed_init import join_process_group
from phasetrace.models.loading.device_map import choose_device
from phasetrace.models.precision import default_dtype, require_dtype
from phasetrace.models.remote.server import Server
from phasetrace.models.remote.server_command import ServerCommand
from phasetrace.report.page import write_report
from phasetrace.runs import manifest_updates
from phasetrace.runs.earlier_curves import restore_unchanged
from phasetrace.runs.records import Checkpoint, Series
from phasetrace.runs.run import Run, open_or_create, pin_series
from phasetrace.runs.stage_starts import record_stage_starts
from phasetrace.runs.storage.inputs import Inputs, NotStreamed
from phasetrace.runs.storage.manifest import read_entries, read_manifest
from phasetrace.runs.unsaved_steps import copy_unsaved_steps
from phasetrace.sweep import setup
from phasetrace.sweep.memory_estimate import with_memory_estimate
from phasetrace.sweep.plan import Plan, make_plan
from phasetrace.sweep.recorder import mark_interrupted
from phasetrace.sweep.runner import Sweep
from phasetrace.sweep.shared_tokenization import RunTokenizers
from phasetrace.sweep.store import copy_measurement

PathLike = str | os.PathLike[str]
AnyServer = Server | ServerCommand | None


def trace(
    models: ModelSource | Iterable[ModelSource],
    measures: Measure | Sequence[Measure],
    out: PathLike,
    *,
    scores: ScoreSources = (),
    keep_downloads: bool = False,
    download_dir: PathLike | None = None,
    server: AnyServer = None,
    distributed: bool = False,
    **load_options: Any,
) -> Run:
    """Apply measures to each checkpoint, add their rows to a run, and write its report.

    What the run already has is skipped, and the same call made elsewhere at the same time shares the work. A
    checkpoint that fails is named in a warning and in `Run.failures`, and the rest go on.

    Args:
        models: The checkpoints, in any form that `checkpoints` takes.
        measures: One measure or a list, such as `Geometry(texts)` or a function of an `LM`.
        out: The run's folder, new or existing.
        scores: Other tools' logs and results to add to the run, in any form that `import_results` takes.
        keep_downloads: Whether files from the hub stay in its cache. By default each is deleted after use.
        download_dir: Where those files are meanwhile.
        server: A server that samples the answers, in place of the local model.
        distributed: Whether every process of a torchrun or accelerate launch makes this call, and shares the work.
        **load_options: The keywords of `LM.load`, such as `device` and `dtype`.

    Returns:
        The run.
    """
    options = load_options_from(load_options)
    with join_process_group(distributed):
        run, messages = run_sweep(models, measures, out, scores, options, keep_downloads, download_dir, server)
    _warn_caller(messages)
    return run


def run_sweep(
    models: ModelSource | Iterable[ModelSource],
    measures: Measure | Sequence[Measure],
    out: PathLike,
    scores: ScoreSources,
    given_options: LoadOptions,
    keep_downloads: bool = False,
    download_dir: PathLike | None = None,
    server: AnyServer = None,
    held: Mapping[Checkpoint, ModelFiles] | None = None,
) -> tuple[Run, list[str]]:
    """Do what `trace` does, and return the run with its closing warnings. `held` is as in `make_plan`."""
    processes, prepared = process_group(), list[tuple[Series, Measure]]()
    with Downloads(Path(download_dir).expanduser() if download_dir else None, keep=keep_downloads) as downloads:
        given_options = setup.checked_load_options(given_options)

        def begin() -> tuple[Plan, str]:
            named, tables, earlier = checkpoints(models), read_scores(scores), setup.existing_run(out)
            inputs = Inputs.for_checkpoints(earlier, named)
            options = _with_dtype(given_options, earlier, inputs)
            tokenizers = RunTokenizers(earlier, options, downloads)
            prepared.extend(_prepare(measures, inputs, options, server))
            is_served = isinstance(server, Server)
            plan = make_plan(named, prepared, earlier, options, tokenizers, keep_downloads, is_served, held)
            pending = [item.checkpoint for item in plan.items if item.pending]
            if isinstance(server, Server):
                server.check_models(pending, len(named))
            elif pending and not server:
                require_dtype(options.dtype, choose_device(options.device))
            log.info("%s", plan)
            setup.save_inputs(inputs, run := open_or_create(out))
            tokenizers.save(run)
            _record_plan(run, plan, options, server)
            regrade_unloadable(run, [(series, measured_task(measure)) for series, measure in prepared])
            import_scores(run, tables)
            import_trainer_logs(run)
            return plan, options.dtype

        def follow() -> None:
            # After the main process, whose copies of the inputs the run now holds.
            if not processes.is_main:
                inputs = Inputs.for_checkpoints(run, [item.checkpoint for item in plan.items])
                prepared.extend(_prepare(measures, inputs, options, server))
                setup.save_inputs(inputs, run)

        plan, dtype = processes.on_main_process("planning", begin)
        options, run = replace(given_options, dtype=dtype), Run.open(out)
        processes.on_every_process("preparing", follow)
        processes.require_same("measures", [series.id for series, _ in prepared])
        pin_series(run, plan.series)
        early_warnings = plan.list_warnings() if processes.is_main else []
        _warn_caller(early_warnings, depth=4)
        try:
            Sweep(run, plan, [measure for _, measure in prepared], options, downloads, server).run()
        except BaseException:
            if processes.is_main:
                mark_interrupted(run)
            raise
        processes.on_main_process("the report", partial(_finish, run, plan))
    return run, [text for text in _final_warnings(run) if text not in early_warnings] if processes.is_main else []


def plan_trace(
    models: ModelSource | Iterable[ModelSource],
    measures: Measure | Sequence[Measure],
    out: PathLike,
    *,
    keep_downloads: bool = False,
    server: AnyServer = None,
    **load_options: Any,
) -> Plan:
    """Work out what `trace` would measure, download and hold in memory. Nothing is written, and no weights are fetched.

    Args:
        models: The checkpoints, in any form that `checkpoints` takes.
        measures: One measure or a list.
        out: The run's folder, which need not exist.
        keep_downloads: Whether files from the hub would stay in its cache.
        server: The server that would sample the answers.
        **load_options: The keywords of `LM.load`.

    Returns:
        The plan. Print it for a summary.
    """
    options, run, named = setup.parse_load_options(load_options), setup.existing_run(out), checkpoints(models)
    inputs, prepared = Inputs.for_checkpoints(run, named, may_stream=False), []
    options = _with_dtype(options, run, inputs)
    # A probe that has yet to be streamed has nothing measured on it.
    with suppress(NotStreamed):
        prepared = _prepare(measures, inputs, options, server)
    plan = make_plan(
        named, prepared, run, options, RunTokenizers(run, options, None), keep_downloads, isinstance(server, Server)
    )
    return plan if server else with_memory_estimate(plan, setup.as_list(measures), options)


def _with_dtype(options: LoadOptions, run: Run | None, inputs: Inputs) -> LoadOptions:
    dtype = setup.resolve_dtype(options.dtype, device := choose_device(options.device), run, inputs.trainings)
    if options.dtype == "auto" and dtype != default_dtype(device):
        log.info("Measuring in %s, as before. --dtype chooses another precision.", dtype)
    return replace(options, dtype=dtype)


def _prepare(
    measures: Measure | Sequence[Measure], inputs: Inputs, options: LoadOptions, server: AnyServer
) -> list[tuple[Series, Measure]]:
    if not (prepared := setup.prepare_measures(measures, inputs, options.dtype, is_live=False)):
        raise InputError("Give at least one measure, such as Geometry(texts).")
    if server is None:
        return prepared
    if not isinstance(server, Server | ServerCommand):
        raise InputError("The server is a Server(url), with the URL up to /v1, or a ServerCommand(command).")
    if isinstance(server, ServerCommand) and process_group().world_size > 1:
        raise InputError("A server spreads itself over the GPUs, so start this command once, without a launcher.")
    local = [
        series.measure
        for series, measure in prepared
        if not series.settings.get("temperatures") or requested_reference(measure)
    ]
    if local:
        raise InputError(f"A server only writes answers. Measure {join_and(local)} without it, from the weights.")
    # A server's samples never mix with local ones, nor with those of a model that it knows by another name.
    served = {"dtype": "served", "served_as": server.model}
    return [(Series(series.measure, {**series.settings, **served}), measure) for series, measure in prepared]


def _record_plan(run: Run, plan: Plan, options: LoadOptions, server: AnyServer) -> None:
    """Write the command and its checkpoints into the run, and copy the comparisons that need not be made again."""
    named, items = [item.checkpoint for item in plan.items], {item.checkpoint.address: item for item in plan.items}
    command = {**vars(options), "loader": options.loader and options.loader.fingerprint, "checkpoints": list(items)}
    if server:
        command["server"] = public_url(server.url) if isinstance(server, Server) else server.label
        _warn_of_other_servers(run, plan.series, command)
    manifest_updates.begin_command(run, named, plan.series, command)
    record_stage_starts(run, named)
    # Files that are there but unusable are not the ones measured before. A deleted or unreachable model may be.
    seen = {
        address: item.weights
        for address, item in items.items()
        if item.weights or (item.error and Path(item.checkpoint.source).is_dir())
    }
    errors = {address: item.error for address, item in items.items() if item.error}
    manifest_updates.record_checkpoints(
        run, seen, errors, unfinished=[address for address in items if items[address].pending]
    )
    for item in [*plan.items, *plan.others]:
        for series in item.series:
            if item.weights and series.id in item.reusable:
                copy_measurement(run, item.reusable[series.id], series, item.checkpoint, item.weights)


def _warn_of_other_servers(run: Run, all_series: list[Series], command: dict[str, Any]) -> None:
    """A server's address is no part of a series, since one that is started again often has another."""
    ids, servers = {series.id for series in all_series}, set()
    for earlier in read_manifest(run)["commands"]:
        server, addresses = earlier["options"].get("server"), earlier["options"].get("checkpoints", ())
        if server and ids & set(earlier["series"]) and set(addresses) & set(command["checkpoints"]):
            servers.add(public_url(server) if "://" in server else server)
    if others := sorted(servers - {command["server"]}):
        warn(
            f"Samples that came from {join_and(others)} are kept, and not asked for again. If this server has other "
            "weights or another precision, give it a run of its own."
        )


def _finish(run: Run, plan: Plan) -> None:
    restore_unchanged(run)
    copy_unsaved_steps(run, [item.checkpoint for item in plan.items], plan.series)
    # Another worker may have failed to reach the hub for a checkpoint that this one has measured.
    outages = {address for address, reason in run.failures().items() if is_hub_outage(reason)}
    recovered = [item for item in plan.items if item.checkpoint.address in outages and item.weights]
    done = {item.checkpoint.address: item.weights for item in recovered if not item.missing_series(run, item.weights)}
    manifest_updates.record_checkpoints(run, done)
    failed = run.failures().keys() & {item.checkpoint.address for item in plan.items}
    manifest_updates.end_command(run, "incomplete" if failed else "finished")
    write_report(run)


def _final_warnings(run: Run) -> list[str]:
    messages = [*run_warnings(run), *(text for curve in read_behaviour([run]) for text in behaviour_warnings(curve))]
    if gone := [Path(entry.checkpoint.source).name for entry in read_entries(run) if entry.weights and entry.is_gone()]:
        messages.append(f"The run also keeps its earlier measurements of {join_and(gone)}, whose folders are gone.")
    return messages


def _warn_caller(messages: list[str], depth: int = 3) -> None:
    for message in messages:
        warnings.warn(message, PhasetraceWarning, stacklevel=depth)
