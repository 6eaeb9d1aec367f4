"""The names, arguments and flags that every later release keeps."""

import inspect
from pathlib import Path

import typer

import phasetrace
from phasetrace.cli import app
from phasetrace.training.train import SETTINGS

PINNED = Path(__file__).with_name("public_interface.txt")


def arguments(name, function):
    """One that may be given by position has its place; one that must be given, a `!`."""
    yield name
    try:
        parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    except (TypeError, ValueError):
        return
    for at, one in enumerate(parameters):
        if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL):
            place, needed = f"{at}: " * (one.kind is not one.KEYWORD_ONLY), "!" * (one.default is one.empty)
            yield f"{name}({place}{one.name}{needed})"


def interface():
    for name in phasetrace.__all__:
        yield from arguments(name, public := getattr(phasetrace, name))
        ours = [one for one in getattr(public, "__mro__", ()) if one.__module__.startswith("phasetrace.")]
        for member in {member for one in ours for member in vars(one) if member[0] != "_"}:
            if inspect.isroutine(value := getattr(public, member)) or isinstance(value, property):
                yield from arguments(f"{name}.{member}", value) if not member.startswith("on_") else ()
    yield from (f"train({name})" for name in SETTINGS)
    for name, command in typer.main.get_command(app).commands.items():
        yield f"phasetrace {name}"
        yield from (f"phasetrace {name} {flag}" for one in command.params for flag in one.opts if flag[0] == "-")


def test_nothing_that_was_released_is_gone():
    assert not set(PINNED.read_text().splitlines()) - set(interface()), "These were released, and must stay."


def test_no_name_or_flag_is_public_by_accident():
    """A method is public only if the manual shows it, so methods are pinned by hand."""
    unpinned = set(interface()) - set(PINNED.read_text().splitlines())
    assert not {line for line in unpinned if "." not in line}, f"Add these to {PINNED.name} to keep them for ever."
