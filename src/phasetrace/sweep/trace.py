"""`trace`: from a list of models to a run with its report."""

import os
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from phasetrace.analysis.imported_scores import import_trainer_logs, keep_scores, read_score_files
from phasetrace.analysis.warnings import run_warnings
from phasetrace.checkpoints.downloads import Downloads
from phasetrace.checkpoints.hub import may_pass
from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.series import Model, checkpoints
from phasetrace.console import listed, log
from phasetrace.credentials import public_url
from phasetrace.distributed import process_group
from phasetrace.errors import InputError, PhasetraceError, PhasetraceWarning, warn
from phasetrace.ingest.regrade import regrade_unloadable
from phasetrace.measures.base import Measure
from phasetrace.models.distributed_init import join_process_group
from phasetrace.models.loading.loader import choose_device
from phasetrace.models.precision import default_dtype, require_dtype
from phasetrace.models.remote.server import Server
from phasetrace.models.remote.server_command import ServerCommand
from phasetrace.report.page import write_report
from phasetrace.report.sections.behaviour import behaviour_warnings, read_behaviour
from phasetrace.runs import manifest_updates
from phasetrace.runs.earlier_curves import restore_unchanged
from phasetrace.runs.records import Series
from phasetrace.runs.run import Run, finished_keys, keep_to, open_or_create, read_entries, read_manifest
from phasetrace.runs.stage_starts import record_stage_starts
from phasetrace.runs.storage.inputs import Inputs, NotStreamed
from phasetrace.runs.unsaved_steps import copy_unsaved
from phasetrace.sweep.memory_estimate import footprint_of
from phasetrace.sweep.plan import Plan, make_plan
from phasetrace.sweep.runner import Sweep
from phasetrace.sweep.setup import dtype_for, existing_run, parse_load_options, prepare_measures, save_inputs
from phasetrace.sweep.shared_tokenization import Tokenizers

PathLike = str | os.PathLike[str]


def trace(
    models: Model | Iterable[Model],
    measures: Measure | Sequence[Measure],
    out: PathLike,
    *,
    scores: PathLike | Sequence[PathLike] = (),
    keep_downloads: bool = False,
    download_dir: PathLike | None = None,
    server: Server | ServerCommand | None = None,
    distributed: bool = False,
    **load_options: Any,
) -> Run:
    """Apply the measures to each checkpoint, add the rows to the run at `out`, and refresh its report.

    What the run already has is skipped, and the same call made elsewhere at the same time shares the work. A
    checkpoint that fails is named in a warning and in `Run.failures`, and the rest go on. `scores` are tables to show
    beside the geometry. With a `server`, answers are sampled there. With `distributed`, every process of a launch makes
    this call. `load_options` are those of `LM.load`.
    """
    downloads = Downloads(Path(download_dir).expanduser() if download_dir else None, keep=keep_downloads)
    with join_process_group(distributed) as processes, downloads:
        given, ready = parse_load_options(load_options), list[tuple[Series, Measure]]()

        def begin() -> tuple[Plan, str]:
            named, tables, earlier = checkpoints(models), read_score_files(scores), existing_run(out)
            inputs = Inputs.behind(earlier, named)
            options = _in_precision(given, earlier, inputs)
            tokenizers = Tokenizers(earlier, options, downloads)
            ready.extend(_prepared(measures, inputs, options, server))
            series = [one for one, _ in ready]
            plan = make_plan(
                named, series, earlier, options, tokenizers, keep_downloads, served=isinstance(server, Server)
            )
            if isinstance(server, Server):
                server._check([item.checkpoint for item in plan.items if item.pending], len(named))
            elif not server and any(item.pending for item in plan.items):
                require_dtype(options.dtype, choose_device(options.device))
            log.info("%s", plan)
            save_inputs(inputs, run := open_or_create(out))
            tokenizers.save(run)
            _note_plan(run, plan, series, options, server)
            regrade_unloadable(run, ready)
            for path, rows in tables.items():
                keep_scores(run, path, rows)
            import_trainer_logs(run)
            return plan, options.dtype

        def follow() -> None:
            """After the first process, whose copies of the inputs the run now holds."""
            if not processes.is_main:
                inputs = Inputs.behind(run, [item.checkpoint for item in plan.items])
                ready.extend(_prepared(measures, inputs, options, server))
                save_inputs(inputs, run)

        plan, dtype = processes.on_main_process("planning", begin)
        options, run = replace(given, dtype=dtype), Run.open(out)
        processes.on_every_process("preparing", follow)
        processes.require_same("measures", [series.id for series, _ in ready])
        keep_to(run, [series for series, _ in ready])
        told = _tell(plan.cautions() if processes.is_main else [], [])
        try:
            Sweep(run, ready, options, downloads, server)(plan.items)
        except BaseException:
            if processes.is_main:
                with suppress(PhasetraceError):
                    manifest_updates.end(run, "interrupted")
                    write_report(run)
            raise
        processes.on_main_process("the report", partial(_end, run, plan, [series for series, _ in ready]))
    _tell(_cautions(run) if processes.is_main else [], told)
    return run


def plan_trace(
    models: Model | Iterable[Model],
    measures: Measure | Sequence[Measure],
    out: PathLike,
    *,
    keep_downloads: bool = False,
    server: Server | ServerCommand | None = None,
    **load_options: Any,
) -> Plan:
    """What `trace` would measure, download and hold. Nothing is written, and no weights are fetched."""
    options, run, named = parse_load_options(load_options), existing_run(out), checkpoints(models)
    inputs, series = Inputs.behind(run, named, may_stream=False), []
    options = _in_precision(options, run, inputs)
    # A probe that has yet to be streamed has nothing measured on it.
    with suppress(NotStreamed):
        series = [one for one, _ in _prepared(measures, inputs, options, server)]
    plan = make_plan(
        named, series, run, options, Tokenizers(run, options, None), keep_downloads, served=isinstance(server, Server)
    )
    files = [item.files for item in plan.items if item.pending and item.files and not server]
    needs = footprint_of(files, measures if isinstance(measures, Sequence) else [measures], options)
    return replace(plan, **asdict(needs)) if needs else plan


def _in_precision(options: LoadOptions, run: Run | None, inputs: Inputs) -> LoadOptions:
    dtype = dtype_for(options.dtype, device := choose_device(options.device), run, inputs.trainings)
    if options.dtype == "auto" and dtype != default_dtype(device):
        log.info("Measuring in %s, as before. --dtype chooses another precision.", dtype)
    return replace(options, dtype=dtype)


def _prepared(
    measures: Measure | Sequence[Measure], inputs: Inputs, options: LoadOptions, server: Server | ServerCommand | None
) -> list[tuple[Series, Measure]]:
    if not (found := prepare_measures(measures, inputs, options.dtype)):
        raise InputError("Give at least one measure, such as Geometry(texts).")
    if server is None:
        return found
    if not isinstance(server, Server | ServerCommand):
        raise InputError("The server is a Server(url), with the URL up to /v1, or a ServerCommand(command).")
    if isinstance(server, ServerCommand) and process_group().world_size > 1:
        raise InputError("A server spreads itself over the GPUs, so start this command once, without a launcher.")
    if weighed := [series.measure for series, _ in found if not series.settings.get("temperatures")]:
        raise InputError(f"A server only writes answers. Measure {listed(weighed)} without it, from the weights.")
    # A server's samples never mix with local ones, nor with those of a model that it knows by another name.
    marks = {"dtype": "served", "served_as": server.model}
    return [(Series(series.measure, {**series.settings, **marks}), measure) for series, measure in found]


def _note_plan(
    run: Run, plan: Plan, series: list[Series], options: LoadOptions, server: Server | ServerCommand | None
) -> None:
    named = [item.checkpoint for item in plan.items]
    command = {**asdict(options), "checkpoints": [one.address for one in named]}
    if server:
        command["server"] = public_url(server.url) if isinstance(server, Server) else server._label
        _warn_of_other_servers(run, series, command)
    manifest_updates.begin(run, named, series, command)
    record_stage_starts(run, named)
    # Files that are there but unusable are not the ones measured before. A deleted or unreachable model may be.
    broken = [item for item in plan.items if item.error and Path(item.checkpoint.source).is_dir()]
    seen = {item.checkpoint.address: item.weights for item in plan.items if item.weights or item in broken}
    errors = {item.checkpoint.address: item.error for item in plan.items if item.error}
    pending = {item.checkpoint.address for item in plan.items if item.pending}
    manifest_updates.note_checkpoints(run, seen, errors, unfinished=pending)


def _warn_of_other_servers(run: Run, series: list[Series], command: dict[str, Any]) -> None:
    """The address is no part of a series, since a server that is started again often has another."""
    earlier = [
        one["options"] for one in read_manifest(run)["commands"] if {own.id for own in series} & set(one["series"])
    ]
    same = [one for one in earlier if set(one.get("checkpoints", ())) & set(command["checkpoints"])]
    if others := sorted(
        {public_url(own) if "://" in (own := one["server"]) else own for one in same if "server" in one}
        - {command["server"]}
    ):
        warn(
            f"Samples that came from {listed(others)} are kept, and not asked for again. If this server has other "
            "weights or another precision, give it a run of its own."
        )


def _end(run: Run, plan: Plan, series: list[Series]) -> None:
    restore_unchanged(run)
    copy_unsaved(run, [item.checkpoint for item in plan.items], series)
    # Another worker may have failed to reach the hub for a checkpoint that this one has measured.
    weights, finished = {item.checkpoint.address: item.weights for item in plan.items}, finished_keys(run)
    done = {
        one.checkpoint.address: own
        for one in read_entries(run)
        if may_pass(one.error or "") and (own := weights.get(one.checkpoint.address))
        if all(each.key(one.checkpoint, own) in finished for each in series)
    }
    manifest_updates.note_checkpoints(run, done)
    failed = run.failures().keys() & {item.checkpoint.address for item in plan.items}
    manifest_updates.end(run, "incomplete" if failed else "finished")
    write_report(run)


def _cautions(run: Run) -> list[str]:
    gone = [Path(one.checkpoint.source).name for one in read_entries(run) if one.weights and one.is_gone()]
    kept = f"The run also keeps its earlier measurements of {listed(gone)}, whose folders are gone."
    behaviour = [text for one in read_behaviour([run]) for text in behaviour_warnings(one)]
    return [*run_warnings(run), *behaviour, *[kept] * bool(gone)]


def _tell(cautions: list[str], told: list[str]) -> list[str]:
    for caution in cautions:
        if caution not in told:
            warnings.warn(caution, PhasetraceWarning, stacklevel=3)
    return cautions
