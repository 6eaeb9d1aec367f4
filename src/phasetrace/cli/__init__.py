"""The command line: one module for each command, beside the options and the printing that they share.

`--help` and the commands without a model must never load torch. So a command imports its work only when it runs: inside
the function, or as an attribute such as `phasetrace.Ablation`, which the package imports on first use.
"""

import sys
import time
from importlib import import_module
from typing import Annotated

import typer

from phasetrace.cli.output import print_diagnostic, terminal_logging
from phasetrace.errors import InputError, PhasetraceError
from phasetrace.machine import launch_rank
from phasetrace.version import __version__

# Each command is the function of that name in the module of that name.
_WITH_MODELS = ("trace", "evaluate", "ablate", "intervene", "align", "forecast", "winrate", "train", "reproduce")
_WITHOUT_MODELS = (
    "index",
    "find",
    "import_results",
    "spectrum",
    "phases",
    "grade",
    "compare",
    "correlate",
    "report",
    "export",
)
_SECONDS_TO_WAIT_FOR_RANK_0 = 5

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name in (*_WITH_MODELS, *_WITHOUT_MODELS):
    panel = "Commands that run models" if name in _WITH_MODELS else "Commands that need no model"
    # `import` cannot be the name of a module.
    app.command(name.removesuffix("_results"), rich_help_panel=panel)(
        getattr(import_module(f"phasetrace.cli.{name}"), name)
    )


def _show_version(requested: bool) -> None:
    if requested:
        print(f"phasetrace {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Show what training does to a language model that the loss curve hides."""
    # Under torchrun or accelerate, the ranks share a command that runs models, and rank 0 alone runs any other.
    if launch_rank() is not None and context.invoked_subcommand in _WITH_MODELS:
        from phasetrace.models.distributed_init import join_process_group

        context.with_resource(join_process_group(True))
    elif launch_rank():
        raise typer.Exit


def main(arguments: list[str] | None = None) -> None:
    """Run a command, by default the one in `sys.argv`, and exit.

    The exit status is 0 if all went well, 1 if some of the work failed, and 2 if the call or its input is wrong.
    """
    try:
        with terminal_logging(silent=bool(launch_rank())):
            app(arguments, prog_name="phasetrace")
    except (PhasetraceError, OSError) as error:
        if launch_rank():
            # Rank 0 most often has the same error. It prints it once, and the launcher then ends the other ranks.
            time.sleep(_SECONDS_TO_WAIT_FOR_RANK_0)
        print_diagnostic("error", str(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
    except MemoryError:
        print_diagnostic("error", "There is not enough memory. Use less data, as with --limit, or a larger machine.")
        sys.exit(1)
