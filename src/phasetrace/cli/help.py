"""The text of `--help`: commands and options in groups, with examples, and without the parser's own type names.

A command's docstring has a summary line, then what its terms mean, and then command lines under `Examples:`.
"""

import inspect
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from typer.core import TyperCommand, TyperGroup

_WIDEST_PAGE, _WIDEST_NAME = 110, 26


class Command(TyperCommand):
    """A command whose help is plain text."""

    def collect_usage_pieces(self, context: Any) -> list[str]:
        """Return what must be typed: the arguments and the required options."""
        needed = [_usage(each) for each in self.params if each.required or each.param_type_name == "argument"]
        return [*needed, "[OPTIONS]"]

    def format_help(self, context: Any, formatter: Any) -> None:
        """Write the description, the examples, and the arguments and options by group."""
        groups: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.params:
            usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
            group = getattr(parameter, "rich_help_panel", None) or usual
            groups.setdefault(group, []).append((_usage(parameter), _explanation(parameter)))
        lines = [f"Usage: {context.command_path} {' '.join(self.collect_usage_pieces(context))}", ""]
        lines += [*_paragraphs(description_of(self)), "Examples:", *(f"  {line}" for line in examples_of(self))]
        for title, entries in groups.items():
            lines += ["", f"{title}:", *_two_columns(entries)] if entries else []
        formatter.write("\n".join(lines))


class Program(TyperGroup):
    """The program, whose help lists its commands by the job that they do, each with an example."""

    def format_help(self, context: Any, formatter: Any) -> None:
        """Write the description, and each group of commands."""
        groups: dict[str, list[tuple[str, str]]] = {}
        for name, command in self.commands.items():
            text = f"{description_of(command).splitlines()[0]}\n$ {examples_of(command)[0]}"
            groups.setdefault(str(getattr(command, "rich_help_panel", "")), []).append((name, text))
        lines = [f"Usage: {context.command_path} COMMAND [OPTIONS]", "", *_paragraphs(description_of(self))]
        for title, entries in groups.items():
            lines += [f"{title}:", *_two_columns(entries, name_width=9), ""]
        closing = f"`{context.command_path} COMMAND --help` explains one command, and --version gives the version."
        formatter.write("\n".join([*lines, *_paragraphs(closing)]))


def description_of(command: Any) -> str:
    """Return a command's docstring without its examples."""
    return inspect.cleandoc(command.help).partition("\nExamples:")[0].strip()


def examples_of(command: Any) -> list[str]:
    """Return the command lines in a command's docstring."""
    return [line.strip() for line in command.help.partition("Examples:")[2].strip().splitlines()]


def _usage(parameter: Any) -> str:
    """Return an argument or an option as a user types it: `MODEL...`, `--limit N` or `--chat, --no-chat`."""
    flags = [] if parameter.param_type_name == "argument" else [*parameter.opts, *parameter.secondary_opts]
    return " ".join(filter(None, [", ".join(flags), parameter.metavar]))


def _explanation(parameter: Any) -> str:
    default = parameter.default
    is_worth_saying = default and not isinstance(default, bool) and "default" not in parameter.help.lower()
    shown = f"{default:,g}" if isinstance(default, int | float) else default
    return f"{parameter.help} Default: {shown}." if is_worth_saying else str(parameter.help)


def _page_width() -> int:
    return max(60, min(shutil.get_terminal_size().columns, _WIDEST_PAGE))


def _paragraphs(text: str) -> list[str]:
    return [line for part in text.split("\n\n") for line in [*_wrap(part, _page_width()), ""]]


def _two_columns(entries: Sequence[tuple[str, str]], name_width: int = 0) -> Iterator[str]:
    """Yield names with their texts beside them. A line that starts with `$` is a command, and is never broken."""
    width = name_width or max((len(name) for name, _ in entries if len(name) <= _WIDEST_NAME), default=_WIDEST_NAME)
    for name, text in entries:
        lines = [
            line
            for part in text.splitlines()
            for line in ([part] if part.startswith("$ ") else _wrap(part, _page_width() - width - 4))
        ]
        if len(name) > width:
            lines.insert(0, "")
        yield from (f"  {'' if index else name:<{width}}  {line}".rstrip() for index, line in enumerate(lines))


def _wrap(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=False)
