"""`phasetrace train`: a training that a TOML file describes."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from phasetrace.cli.options import Json, Trackers, argument, option
from phasetrace.cli.output import mirror_to_trackers, print_json, print_lines, print_table
from phasetrace.cli.sweep_output import print_previews
from phasetrace.console import log
from phasetrace.distributed import process_group
from phasetrace.errors import InputError


def train(
    config: Annotated[Path, argument("CONFIG.toml", "A file that names the model, data, objective and measures.")],
    out: Annotated[Path | None, option("--out RUN", "The run to create or resume. A dry run needs none.")] = None,
    start: Annotated[str | None, option("--from MODEL", "Start from this model, or a run's last checkpoint.")] = None,
    overrides: Annotated[
        list[str] | None, option("--set KEY=VALUE", "Override a setting, as in seed=1 or objective.p_long=0.05.")
    ] = None,
    mirror: Trackers = None,
    dry_run: Annotated[
        bool, option("--dry-run", "Only show one example, marking the tokens that have a loss.")
    ] = False,
    json: Json = False,
) -> None:
    """Train a model, and measure it along the way.

    The objectives are next-token prediction (NTP), supervised fine-tuning (SFT), direct preference optimisation (DPO),
    and three kinds of RL on the model's own answers: STaR, REINFORCE and GRPO. The repository's examples/ has settings
    files to start from.

    Examples:
        phasetrace train examples/parity-pretrain.toml --out runs/pretrain
        phasetrace train examples/parity-rl.toml --from runs/pretrain --out runs/grpo
    """
    from phasetrace.data.formats.toml_file import read_toml

    # A broken file is reported before the slow import of torch.
    settings = read_toml(config, overrides or [])

    from phasetrace.analysis.traces import read_traces
    from phasetrace.analysis.training.seed_groups import read_studies
    from phasetrace.report.sections.geometry_findings import findings
    from phasetrace.report.sections.training import training_findings, training_table
    from phasetrace.training.config_file import preview_from_config, train_from_config

    if dry_run:
        preview = preview_from_config(settings, config, out, start)
        if json:
            print_json([asdict(preview)])
        else:
            print_previews([preview])
        return
    if out is None:
        raise InputError("Name the run to create or resume with --out.")
    with mirror_to_trackers(out, mirror):
        run = train_from_config(settings, config, out, start)
    if not process_group().is_main:
        return
    if json:
        print_json(run.rows())
    else:
        family = next(family for study in read_studies([run]) for family in study.groups if family.first.run is run)
        print_table(training_table(family.first))
        print_lines(training_findings(family))
        print_lines(sentence for trace in read_traces([run])[:1] for sentence in findings(trace))
    log.info("Report: %s", run.path / "report.html")
    raise typer.Exit(int(bool(run.failures())))
