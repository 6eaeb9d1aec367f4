"""The names, arguments and flags that every later release keeps."""

import inspect
from pathlib import Path

import typer

import phasetrace
from phasetrace.cli import app
from phasetrace.training.job import SETTINGS

PINNED = Path(__file__).with_name("public_interface.txt")
# Users are handed these, and never make one.
NO_CONSTRUCTOR = {"Run", "NgramIndex", "ReferenceCheckpoint", "SavedReference", "TrainingContext"}


def arguments(name, function):
    """Yield a line for the function and each argument: its position, if it has one, and `!` if it is required."""
    yield name
    try:
        parameters = [
            parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"
        ]
    except (TypeError, ValueError):
        return
    for position, parameter in enumerate(parameters):
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            place = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{position}: "
            needed = "!" if parameter.default is parameter.empty else ""
            yield f"{name}({place}{parameter.name}{needed})"


def interface():
    for name in phasetrace.__all__:
        public = getattr(phasetrace, name)
        yield from [name] if name in NO_CONSTRUCTOR else arguments(name, public)
        ours = [base for base in getattr(public, "__mro__", ()) if base.__module__.startswith("phasetrace.")]
        for member in {member for base in ours for member in vars(base) if member[0] != "_"}:
            if inspect.isroutine(value := getattr(public, member)) or isinstance(value, property):
                yield from arguments(f"{name}.{member}", value) if not member.startswith("on_") else ()
    yield from (f"train({name})" for name in SETTINGS)
    for name, command in typer.main.get_command(app).commands.items():
        yield f"phasetrace {name}"
        yield from (f"phasetrace {name} {flag}" for option in command.params for flag in option.opts if flag[0] == "-")


def test_nothing_that_was_released_is_gone():
    assert not set(PINNED.read_text().splitlines()) - set(interface()), "These were released, and must stay."


def test_no_name_or_flag_is_public_by_accident():
    """A method is public only if the manual shows it, so methods are pinned by hand."""
    unpinned = set(interface()) - set(PINNED.read_text().splitlines())
    assert not {line for line in unpinned if "." not in line}, f"Add these to {PINNED.name} to keep them for ever."
