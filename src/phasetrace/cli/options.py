"""How commands declare their options, the options that several of them share, and the parsing of their values."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from phasetrace.errors import InputError


def argument(metavar: str, help: str) -> Any:
    """Declare a positional argument, which `--help` shows as `metavar`."""
    return typer.Argument(metavar=metavar, help=help)


def option(usage: str, help: str, panel: str | None = None) -> Any:
    """Declare an option as a user types it, such as "--limit N" or "--force". `--help` lists it under `panel`."""
    flag, _, metavar = usage.partition(" ")
    return typer.Option(flag, metavar=metavar or None, help=help, rich_help_panel=panel)


probe_option = partial(option, panel="Probe texts")
feature_option = partial(option, panel="Features and metrics")
model_option = partial(option, panel="Loading models")
task_option = partial(option, panel="Task")

Models = Annotated[
    list[str],
    argument(
        "MODEL...",
        "A model's folder or file, a folder of checkpoints, a run, a hub name, name@revision, or a published series "
        "such as pythia-1b. A prefix, as in sft=MODEL, names its stage of training.",
    ),
]
RunFolder = Annotated[Path, argument("RUN", "A run's folder, which another command wrote with --out.")]
Out = Annotated[Path, option("--out RUN", "The folder for the results. An existing run is added to or resumed.")]
Force = Annotated[bool, option("--force", "Overwrite a file even if this command did not write it.")]
Json = Annotated[bool, option("--json", "Print the results as one JSON list, and nothing else.")]
IndexTokenizer = Annotated[
    str | None, option("--index-tokenizer NAME", "The tokenizer of an index that infini-gram built.", "Corpus")
]
Metrics = Annotated[
    list[str] | None,
    option(
        "--metric NAME",
        "A metric such as rankme, alpha, loss, accuracy or pass@16, or a task such as gsm8k. To narrow it, give "
        "more of measure/variant/metric, as in gsm8k/greedy/accuracy or layer-6/rankme. May be repeated. Default: "
        "each measure's main ones.",
    ),
]
Device = Annotated[str, model_option("--device NAME", "cpu, cuda, cuda:N or mps. Default: the fastest that there is.")]
Scores = Annotated[
    list[Path] | None,
    option("--scores FILE", "Add a log, results or a table, as `import` reads them. May be repeated."),
]
Trackers = Annotated[
    list[str] | None, option("--mirror TRACKER", "Log to tensorboard[:DIR] or wandb[:PROJECT]. May be repeated.")
]
FromInit = Annotated[
    bool | None,
    option(
        "--from-init/--not-from-init",
        "Whether the checkpoints start near initialisation, so that a first fall is warm-up. Default: inferred.",
    ),
]
AlsoGeometry = Annotated[str | None, probe_option("--texts SOURCE", "Also measure what `trace` does, on these texts.")]
Convention = Annotated[
    str | None,
    feature_option(
        "--convention NAME",
        "Whose RankMe: default (every eigenvalue), authors (the geometry paper's code), reptrix (that package's) "
        "or garrido (the first definition, on singular values).",
    ),
]
AlphaWindow = Annotated[
    str | None,
    feature_option("--alpha-window FIRST,LAST", "The directions, by rank, that alpha is fitted to. Default: 12,100."),
]


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take a dataclass of options as one parameter.

    typer is shown one option for each of the dataclass's fields, and the command is called with an instance.
    The parameters and the fields must be keyword-only, so that required ones can follow optional ones.
    """
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            parameters += inspect.signature(groups[parameter.name]).parameters.values()
        else:
            parameters.append(parameter)
    # `--help` keeps this order, so the required options come first.
    parameters.sort(key=lambda parameter: parameter.default is not parameter.empty)

    @wraps(command)
    def expanded(**values: Any) -> None:
        instances = {}
        for name, group in groups.items():
            instances[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**instances, **values)

    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded


def parse_numbers(text: str, flag: str, kind: type) -> list[Any]:
    """Parse the value of `flag`, such as "2,4,8", into a list of `kind`: int or float."""
    try:
        return [kind(item) for item in text.split(",") if item.strip()]
    except ValueError:
        expected = "whole numbers" if kind is int else "numbers"
        raise InputError(f"{flag} takes {expected} separated by commas; not {text!r:.40}.") from None


def parse_pairs(texts: Sequence[str] | None, flag: str, example: str) -> dict[str, str]:
    """Parse the NAME=VALUE values of a repeated `flag` into a dictionary. `example` is shown if one is malformed."""
    pairs = {name: value for name, _, value in (text.partition("=") for text in texts or ())}
    if len(pairs) < len(texts or ()) or not all([*pairs, *pairs.values()]):
        raise InputError(f"{flag} takes a name and a value, as in {example}, with a different name each time.")
    return pairs


def parse_alpha_window(text: str | None) -> tuple[int, int] | None:
    """Parse the value of --alpha-window into its first and last rank, or return None if it was not given."""
    if text is None:
        return None
    if not (match := re.fullmatch(r"\s*(\d{1,9})\s*[,:-]\s*(\d{1,9})\s*", text)):
        raise InputError(f"--alpha-window takes two ranks, such as 12,100; not {text!r}.")
    return int(match[1]), int(match[2])


def unescape_newlines(text: str) -> str:
    r"""Turn `\n`, which a shell passes as two characters, into a line break, except in LaTeX such as `\neq`."""
    return re.sub(r"\\n(?!(?:eq?|abla|ot|otin|u|eg|mid)\b)", "\n", text)
