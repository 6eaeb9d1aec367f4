"""The command line. Commands import their work when they run, so that those without a model never load torch."""

import sys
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
from phasetrace.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_WITH_MODELS = (trace, evaluate, ablate, intervene, align, forecast, winrate, train, reproduce)
for module in (*_WITH_MODELS, index, spectrum, phases, grade, compare, correlate, report, export):
    app.command()(getattr(module, module.__name__.rpartition(".")[2]))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"phasetrace {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Show what training does to a language model that the loss curve hides."""


def main(arguments: list[str] | None = None) -> None:
    """Exit status: 0 done, 1 some of the work failed, 2 the call or its input is wrong."""
    try:
        with speaking():
            app(arguments, prog_name="phasetrace")
    except (PhasetraceError, OSError) as error:
        complain("error", str(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
