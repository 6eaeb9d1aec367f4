from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from phasetrace.cli import options
from phasetrace.cli.output import mirroring, print_json, print_previews, print_sentences, print_table
from phasetrace.console import log
from phasetrace.distributed import process_group
from phasetrace.errors import InputError


def train(
    config: Annotated[Path, typer.Argument(metavar="CONFIG.toml", help="The model, data, objective and measures.")],
    out: Annotated[
        Path | None, typer.Option(metavar="RUN", help="The run to create or resume. A dry run needs none.")
    ] = None,
    start: Annotated[
        str | None,
        typer.Option("--from", metavar="MODEL", help="Start from this model, checkpoint, or a run's last checkpoint."),
    ] = None,
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, as in seed=1 or objective.p_long=0.05."),
    ] = None,
    mirror: options.Mirror = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show one row as the model gets it, with the scored tokens, and stop.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Train with NTP, SFT, DPO, STaR, REINFORCE or GRPO, measuring along the way, and write a report."""
    from phasetrace.data.formats.toml_file import read_toml

    table = read_toml(config, changes or [])

    from phasetrace.analysis.traces import read_traces
    from phasetrace.analysis.training_runs import read_studies
    from phasetrace.report.sections.geometry_findings import findings
    from phasetrace.report.sections.training import family_findings, training_table
    from phasetrace.training.config_file import preview_from, train_from

    if dry_run:
        preview = preview_from(table, config, out, start)
        print_json([asdict(preview)]) if json else print_previews([preview])
        return
    if out is None:
        raise InputError("Name the run to create or resume with --out.")
    with mirroring(out, mirror):
        run = train_from(table, config, out, start)
    if not process_group().is_main:
        return
    if json:
        print_json(run.rows())
    else:
        family = next(one for study in read_studies([run]) for one in study.families if one.first.run is run)
        print_table(training_table(family.first))
        print_sentences([*family_findings(family), *(text for one in read_traces([run])[:1] for text in findings(one))])
    log.info("Report: %s", run.path / "report.html")
    raise typer.Exit(int(bool(run.failures())))
