"""The manual's links, and every example in the README, the guides and the help."""

import importlib.util
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers
import trl
import typer

import phasetrace
from phasetrace.cli import app
from phasetrace.cli.help import examples_of
from phasetrace.report import page as report_page

from support import beside_trl, plain, tiny
from support.manual import ROOT, with_stand_ins, write_readers_files

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDES = [ROOT / "README.md", *sorted((ROOT / "docs" / "guides").glob("*.md"))]
COMMANDS = typer.main.get_command(app).commands

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def commands(page):
    """Installing and `make` are what runs these tests, so those lines are left out."""
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()]
    return [line for line in lines if not line.startswith(("pip ", "make "))]


def arguments(line):
    """A launcher's own options are dropped, and patterns are expanded as a shell would."""
    words = shlex.split(line.partition("phasetrace ")[2], comments=True)
    return [found for word in words for found in (sorted(map(str, Path().glob(word))) if "*" in word else [word])]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_every_link_and_flag_exists(page):
    for target, anchor in re.findall(r'(?:\]\(|src=")(?!http)([^)#"]*)#?([^)"]*)', page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists() and (not anchor or anchor in anchors(linked)), f"{target}#{anchor}"
    for name, *words in filter(None, map(arguments, commands(page))):
        flags = {flag for option in COMMANDS[name].params for flag in option.opts + option.secondary_opts}
        assert {word for word in words if word.startswith("--")} <= flags, words


def test_the_index_has_every_page_and_the_source_names_only_pages_that_exist():
    index = (ROOT / "docs" / "README.md").read_text()
    assert [
        page for page in PAGES if page.name != "README.md" and f"({page.relative_to(ROOT / 'docs')})" not in index
    ] == []
    named = {
        page for file in (ROOT / "src").rglob("*.py") for page in re.findall(r"docs/[\w/-]+\.md", file.read_text())
    }
    assert named <= set(map(name_of, PAGES))


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory):
    write_readers_files(folder := tmp_path_factory.mktemp("manual"))
    return folder


@pytest.fixture
def as_a_reader(readers_files, tmp_path, monkeypatch):
    """Trainings take two steps, and tasks have few test problems."""
    monkeypatch.chdir(shutil.copytree(readers_files, tmp_path / "home"))
    monkeypatch.setattr(report_page, "_vega", str)
    monkeypatch.setattr("phasetrace.tasks.task._USUAL_TEST_SIZE", 12)
    train, config = phasetrace.train, trl.GRPOConfig
    monkeypatch.setattr(phasetrace, "train", lambda *given, **more: train(*given, **more | {"steps": 2}), raising=False)
    monkeypatch.setattr(
        trl, "GRPOConfig", lambda *given, **more: config(*given, **more | beside_trl.PLAIN | {"max_steps": 2})
    )
    if importlib.util.find_spec("lightning") is None:
        # A slow test runs that example in Lightning itself.
        monkeypatch.setitem(sys.modules, "lightning", SimpleNamespace(Callback=object, __spec__=None))


def run_commands(lines, cli, monkeypatch):
    for line in map(with_stand_ins, lines):
        if line.startswith("python "):
            monkeypatch.setattr(sys, "argv", line.split()[1:])
            runpy.run_path(sys.argv[0], run_name="__main__")
            assert phasetrace.Run.open("runs/own-loop").status == "finished"
            continue
        words = arguments(line)
        ended = cli(*words, *(["--set", "steps=2", "--set", "save_at=[]"] if words[0] == "train" else []))
        assert ended.status == 0, (line, ended.err)


@pytest.mark.parametrize("page", GUIDES, ids=name_of)
def test_every_example_runs_and_gives_what_its_comments_say(page, cli, as_a_reader, monkeypatch):
    assert commands(page) or blocks(page, "python")
    if page.name == "publishing.md":
        shutil.copytree("runs/other", "runs/mine")
    if page.name == "extending.md":
        shutil.copytree("saved", "runs/pretrain")
    run_commands(commands(page), cli, monkeypatch)
    names = {"__name__": "__main__", "texts": tiny.texts()}
    names["trainer"] = transformers.Trainer(tiny.model(), transformers.TrainingArguments("out/new", **beside_trl.PLAIN))
    names |= {"model": plain.model(), "token_ids": plain.IDS, "steps": 3, "train_one_step": lambda: 1.0}
    for block in map(with_stand_ins, blocks(page, "python")):
        exec(block, names)
        for expression, shown in re.findall(r"^(\w[\w.]*\(.*\))  # (True|[\d.]+|\[.*\])$", block, re.M):
            assert repr(eval(expression, names)).startswith(shown)


def test_every_example_in_the_help_runs(cli, as_a_reader, monkeypatch):
    in_guides = {line for page in GUIDES for line in commands(page)}
    # The later ones read what `trace` and `evaluate` leave in runs/mine.
    lines = [
        line
        for name, command in COMMANDS.items()
        for line in examples_of(command)
        if name in ("trace", "evaluate") or line not in in_guides
    ]
    run_commands(lines, cli, monkeypatch)
