"""The manual's links, command lines and examples."""

import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import transformers
import trl
import typer

import phasetrace
from phasetrace.cli import app
from phasetrace.report import page as report_page

from support import beside_trl, tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Examples with these need the hub's revisions or data sets, a server, an account, or many minutes.
ELSEWHERE = re.compile(
    r"pythia-(1b|12b)|sft-lora|runs/pythia|compare runs/(?!change)|seed\*|org/|\$|sciq|gsm8k|http|wandb|"
    r"reproduce|Monitor\(|--follow|--loader|--base|features/|torchrun|accelerate|winrate|narrow"
)

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()]
    return [line for line in lines if re.search(r"(^|-m )phasetrace ", line)]


def arguments(line):
    return shlex.split(re.sub(r" > \S+", "", line.partition("phasetrace ")[2]), comments=True)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_flag_exists(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists() and (not anchor or anchor in anchors(linked)), f"{target}#{anchor}"
    for name, *words in map(arguments, commands(page)):
        flags = {
            flag
            for option in typer.main.get_command(app).commands[name].params
            for flag in option.opts + option.secondary_opts
        }
        assert {word for word in words if word.startswith("--")} <= flags, words


@pytest.fixture(scope="module")
def users_files(tmp_path_factory):
    """What the examples take a reader to have."""
    folder = tmp_path_factory.mktemp("manual")
    shutil.copytree(ROOT / "examples", folder / "examples")
    tiny.save_series(folder / "out" / "my-training", [0, 50, 500])
    (folder / "corpus").mkdir()
    for name in ("held-out.jsonl", "corpus/texts.jsonl"):
        tiny.write_texts(folder / name)
    pairs = [
        {"question": text, "answer": other[:7]}
        for text, other in zip(tiny.texts(seed=2), tiny.texts(seed=1), strict=True)
    ]
    (folder / "qa.jsonl").write_text("".join(json.dumps(row) + "\n" for row in pairs))
    (folder / "completions.jsonl").write_text(json.dumps({"completion": "So 4.", "answer": "4"}))
    (folder / "rollouts").mkdir()
    for step in (0, 50):
        rows = [{"input": str(n // 4), "output": "4", "gts": "4", "score": n % 2, "step": step} for n in range(8)]
        (folder / "rollouts" / f"{step}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "mmlu.json").write_text(json.dumps([{"completion": "It is (B).", "answer": "B"}]))
    for name, rows in {
        "answers.csv": [["completion", "answer"], ["Paris", "paris"]],
        "evals.csv": [["step", "sciq"], [0, 0.2], [2, 0.3], [4, 0.2], [6, 0.4], [50, 0.3], [500, 0.5]],
        "curve.csv": [["step", "rankme"], *enumerate([30, 12, 5, 14, 40, 60, 45, 30])],
    }.items():
        with (folder / name).open("w", newline="") as stream:
            csv.writer(stream).writerows(rows)
    task = phasetrace.Parity(test_size=16)
    measures = [phasetrace.Geometry(task.probe()), phasetrace.Accuracy(task)]
    objective, scratch = phasetrace.NTP(task.demonstrations(0.25), batch_size=2), phasetrace.Scratch(width=16, layers=1)
    phasetrace.train(scratch, objective, measures=measures, steps=1, out=folder / "runs" / "a")
    for name in ("b", "other"):
        shutil.copytree(folder / "runs" / "a", folder / "runs" / name)
    for step in (100, 900):
        shutil.copytree(folder / "runs/a/checkpoints/step-1", folder / f"saved/checkpoints/step-{step}")
    phasetrace.build_index(folder / "corpus", folder / "out/my-training/checkpoint-0", folder / "indexes" / "mine")
    return folder


@pytest.fixture
def as_a_reader(users_files, tmp_path, monkeypatch):
    """Trainings take two steps, and tasks have few test problems."""
    monkeypatch.chdir(shutil.copytree(users_files, tmp_path / "home"))
    monkeypatch.setattr(report_page, "_vega", str)
    monkeypatch.setattr("phasetrace.tasks.task._USUAL_TEST_SIZE", 12)
    train, config = phasetrace.train, trl.GRPOConfig
    monkeypatch.setattr(phasetrace, "train", lambda *given, **more: train(*given, **more | {"steps": 2}), raising=False)
    monkeypatch.setattr(
        trl, "GRPOConfig", lambda *given, **more: config(*given, **more | beside_trl.PLAIN | {"max_steps": 2})
    )


def lengthen_texts():
    """Reciting takes texts of 64 tokens, and held-out ones that the corpus lacks."""
    shutil.rmtree("indexes")
    for seed, name in enumerate(("held-out.jsonl", "corpus/texts.jsonl")):
        Path(name).write_text("".join(json.dumps({"text": text}) + "\n" for text in tiny.texts(12, seed, longest=200)))
    phasetrace.build_index("corpus", "out/my-training/checkpoint-0", "indexes/mine")


def runnable(examples):
    return [example for example in examples if not ELSEWHERE.search(example)]


@pytest.mark.parametrize("page", [page for page in PAGES if runnable(commands(page))], ids=lambda page: page.name)
def test_the_commands_run(page, cli, as_a_reader):
    if page.name in ("grading.md", "phases.md"):
        shutil.copytree("runs/a", "runs/mine")
    if page.name == "forecast.md":
        shutil.copytree("runs/a", "runs/pretrain")
    if page.name == "corpus.md":
        lengthen_texts()
    if page.name == "indexes.md":
        shutil.rmtree("indexes")
        Path("more.jsonl.zst").write_bytes(pytest.importorskip("backports.zstd").compress(b'{"text": "More."}\n'))
    for line in runnable(commands(page)):
        words = arguments(line.replace("step-100", "step-2").replace("Who wrote Emma?", "w1 w2"))
        if words[0] == "train":
            words += ["--set", "steps=2", "--set", "save_at=[]"]
        ended = cli(*words)
        assert ended.status == 0, (line, ended.err)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if runnable(blocks(page, "python"))], ids=lambda page: page.name
)
def test_the_python_examples_run_and_give_what_their_comments_say(page, as_a_reader):
    shutil.copytree("saved", "runs/pretrain")
    if page.name == "corpus.md":
        lengthen_texts()
    trainer = transformers.Trainer(tiny.model(), transformers.TrainingArguments("out/new", **beside_trl.PLAIN))
    names = {name: getattr(phasetrace, name) for name in phasetrace.__all__} | {"__name__": "__main__"}
    names |= {"texts": tiny.texts(), "trainer": trainer, "task": phasetrace.Parity(), "model": phasetrace.Scratch()}
    for block in runnable(blocks(page, "python")):
        exec(block, names)
        for expression, shown in re.findall(r"^(\w[\w.]*\(.*\))  # (True|[\d.]+|\[.*\])$", block, re.M):
            assert repr(eval(expression, names)).startswith(shown)
