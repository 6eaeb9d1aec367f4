"""The command line. Commands import their work when they run, so that those without a model never load torch."""

import sys
import time
from types import ModuleType
from typing import Annotated

import typer

from phasetrace.cli import (
    ablate,
    align,
    compare,
    correlate,
    evaluate,
    export,
    forecast,
    grade,
    index,
    intervene,
    phases,
    report,
    reproduce,
    spectrum,
    trace,
    train,
    winrate,
)
from phasetrace.cli.output import complain, speaking
from phasetrace.errors import InputError, PhasetraceError
from phasetrace.machine import launch_rank
from phasetrace.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_WITH_MODELS = (trace, evaluate, ablate, intervene, align, forecast, winrate, train, reproduce)
_SECONDS_FOR_THE_FIRST = 5


def _name_of(module: ModuleType) -> str:
    return module.__name__.rpartition(".")[2]


for module in (*_WITH_MODELS, index, spectrum, phases, grade, compare, correlate, report, export):
    app.command()(getattr(module, _name_of(module)))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"phasetrace {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Show what training does to a language model that the loss curve hides."""
    if launch_rank() is not None:
        if context.invoked_subcommand in list(map(_name_of, _WITH_MODELS)):
            from phasetrace.models.distributed_init import join_process_group

            context.with_resource(join_process_group(True))
        elif launch_rank():
            raise typer.Exit


def main(arguments: list[str] | None = None) -> None:
    """Exit status: 0 done, 1 some of the work failed, 2 the call or its input is wrong."""
    try:
        with speaking(aloud=not launch_rank()):
            app(arguments, prog_name="phasetrace")
    except (PhasetraceError, OSError) as error:
        if launch_rank():
            # The first process most often has the same error. It says it once, and the launcher then ends the rest.
            time.sleep(_SECONDS_FOR_THE_FIRST)
        complain("error", str(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
    except MemoryError:
        complain("error", "There is not enough memory. Give it less data at a time, as with --limit, or more memory.")
        sys.exit(1)
