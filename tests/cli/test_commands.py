"""What holds for all commands: their help, their exit status, and when they import torch."""

import re
import subprocess
import sys

import numpy as np
import pytest
import typer

import phasetrace
from phasetrace.cli import app

from support.runs import features, pretraining, simulated_run


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("command", ["spectrum", "phases", "report", "export"])
def test_a_missing_input_gives_status_2(cli, command):
    result = cli(command, "gone")
    assert result.status == 2 and result.err.startswith("error: ") and "gone" in result.err


@pytest.mark.parametrize(
    "call",
    [
        "--help",
        "trace --help",
        "reproduce",
        "spectrum x.npy",
        "phases run",
        "report run",
        "export run",
        "plot run --out f.svg",
    ],
)
def test_commands_without_a_model_never_import_torch(call):
    simulated_run("run", pretraining())
    np.save("x.npy", features(1))
    command = [sys.executable, "-X", "importtime", "-m", "phasetrace", *call.split()]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "phasetrace.cli" in modules and not {"torch", "transformers"} & modules


def test_every_public_name_exists():
    assert [getattr(phasetrace, name).__name__ for name in phasetrace.__all__] == phasetrace.__all__


def test_every_command_and_option_has_help():
    for command in typer.main.get_command(app).commands.values():
        assert command.help and all(parameter.help for parameter in command.params), command.name


@pytest.mark.parametrize("name", ["", *typer.main.get_command(app).commands])
def test_help_has_an_example_and_none_of_the_parsers_noise(cli, name):
    shown = cli(*name.split(), "--help")
    assert shown.status == 0 and f" phasetrace {name}" in shown.out.partition("\n")[2]
    assert not re.search(r"<(bool|str|list)|\}\.\.\.|\[default|\[required|Default: (default|auto|None)", shown.out)
    words = " ".join(shown.out.split())
    assert "RankMe" not in words or "effective number of directions" in words


def test_ablate_and_intervene_differ_only_in_their_edits():
    commands = typer.main.get_command(app).commands
    ablate, intervene = ({option.opts[0] for option in commands[name].params} for name in ("ablate", "intervene"))
    assert (ablate - intervene, intervene - ablate) == ({"--top", "--bands"}, {"--head", "--scales", "--noise"})
