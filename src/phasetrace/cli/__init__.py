"""The command line: one module for each command, beside the options and the printing that they share.

`--help` and the commands without a model must never load torch. So a command imports its work only when it runs: inside
the function, or as an attribute such as `phasetrace.Ablation`, which the package imports on first use.
"""

import sys
import time
from importlib import import_module
from typing import Annotated

import typer

from phasetrace.cli.help import Command, Program
from phasetrace.cli.output import print_diagnostic, terminal_logging
from phasetrace.errors import InputError, PhasetraceError
from phasetrace.machine import launch_rank
from phasetrace.version import __version__

# Each command is the function of that name in the module of that name.
_GROUPS = {
    "Measure checkpoints": ("trace", "evaluate", "spectrum", "ablate", "intervene", "winrate"),
    "Understand an RL run": ("import_results", "forecast", "compare", "grade"),
    "Read and publish the results": ("report", "plot", "export", "phases", "correlate"),
    "Compare a model with its corpus": ("index", "find", "align"),
    "Train": ("train", "reproduce"),
}
_WITH_MODELS = ("trace", "evaluate", "ablate", "intervene", "align", "forecast", "winrate", "train", "reproduce")
_SECONDS_TO_WAIT_FOR_RANK_0 = 5

app = typer.Typer(
    cls=Program,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group, names in _GROUPS.items():
    for name in names:
        # `import` cannot be the name of a module.
        register = app.command(name.removesuffix("_results"), cls=Command, rich_help_panel=group)
        register(getattr(import_module(f"phasetrace.cli.{name}"), name))


def _show_version(requested: bool) -> None:
    if requested:
        print(f"phasetrace {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Show what training does to a language model that the loss curve hides.

    A run is the folder that --out names. It holds the results and a report, and the same command resumes it. RankMe is
    the effective number of directions that a model's hidden states use, and alpha is how steeply their variance falls
    from one direction to the next. Rollouts are a model's sampled answers with their scores.
    """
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
