"""Every command that writes, against every kind of thing that may already be there."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from phasetrace import ForVerl, Geometry, Parity, PhasetraceError, Run, build_index, export_rows, trace
from phasetrace.report import page

from support import tiny

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")

TOML = "steps = 1\n[task]\nname = 'parity:6'\ntest_size = 4\n[objective]\nname = 'sft'\n"
FILE_WRITERS = {
    "export": ["export", "run"],
    "export json": ["export", "run", "--format", "json"],
    "grade": ["grade", "data"],
    "report": ["report", "run"],
    "overlay": ["report", "run", "other"],
    "report of a log": ["report", "logs/loss.csv"],
}
FOLDER_WRITERS = {
    "trace": ["trace", "model", "--texts", "probe.jsonl"],
    "evaluate": ["evaluate", "model", "--task", "math-answer", "--data", "data/a.jsonl", "--max-new-tokens", 1],
    "forecast": ["forecast", "model", "--task", "math-answer", "--data", "data/a.jsonl", "--max-new-tokens", 1],
    "ablate": ["ablate", "model", "--task", "math-answer", "--data", "data/a.jsonl", "--texts", "probe.jsonl"],
    "intervene": ["intervene", "model", "--task", "math-answer", "--data", "data/a.jsonl", "--texts", "probe.jsonl"],
    "align": ["align", "model", "--index", "index", "--data", "probe.jsonl"],
    "winrate": ["winrate", "model", "--against", "model", "--judge", "model", "--data", "data/a.jsonl"],
    "train": ["train", "train.toml", "--from", "model"],
    "import": ["import", "logs/loss.csv"],
    "spectrum": ["spectrum", "logs/step_1.npy"],
    "follow": ["trace", "logs", "--follow", "--stop-after", 0, "--texts", "probe.jsonl"],
    "reproduce": ["reproduce", "toy-phases"],
    "index": ["index", "probe.jsonl", "--tokenizer", "model"],
}
# What is never a target of a file, each of which also stands for a folder that is no place for a run or an index.
PARTS = [
    *("run/run.json", "run/metrics", "run/metrics/new.jsonl", "run/inputs/*", "run/details/*", "run/steps.jsonl"),
    *("run/checkpoints/step-5", "run/RUN.JSON", "other/report.html", "run/resume", "link-to-manifest.json"),
    *("model/config.json", "model/tokenizer.json", "model/adapter_config.json", "model/model.safetensors"),
    *("linked-model/config.json", "index/phasetrace.json", "index/table.0", "index/tokenizer/tokenizer.json"),
]
OTHERS = ["mine.csv", "mine.json", "mine.html", "mine.parquet", "link-to-mine.csv", "notes/run.json", "model/notes.csv"]
INPUTS = {"export": "probe.jsonl", "export json": "link-to-probe.json", "grade": "data/a.jsonl"}
FOLDERS = ["notes", "model", "data", "run/details", ".", "foreign-index"]


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    home = tmp_path_factory.mktemp("template")
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(page, "_vega", str)
        patched.chdir(home)
        tiny.save(home / "model")
        tiny.write_texts(home / "probe.jsonl")
        for name in ("run", "other"):
            trace("model", Geometry("probe.jsonl"), name)
        build_index("probe.jsonl", "model", "index")
    for name in ("data", "notes", "logs", "foreign-index"):
        (home / name).mkdir()
    (home / "logs/loss.csv").write_text("step,loss\n1,2\n2,1\n")
    np.save(home / "logs/step_1.npy", np.eye(3))
    (home / "data/a.jsonl").write_text(json.dumps({"question": "w1", "answer": "1", "completion": "1"}) + "\n")
    (home / "train.toml").write_text(TOML)
    for name in [*(other for other in OTHERS if "link" not in other), "foreign-index/phasetrace.json"]:
        (home / name).write_text('{"mine": 1}\n')
    links = {"to-manifest.json": "run/run.json", "to-mine.csv": "mine.csv", "to-probe.json": "probe.jsonl"}
    for name, real in links.items():
        (home / f"link-{name}").symlink_to(real)
    (home / "linked-model").symlink_to("model")
    return home


@pytest.fixture
def home(template, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_vega", str)
    monkeypatch.chdir(shutil.copytree(template, tmp_path / "home", symlinks=True))
    return Path()


def contents():
    return {
        path: path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        for path in Path().rglob("*")
    }


def first_match(pattern):
    return next(Path().glob(pattern)) if "*" in pattern else Path(pattern)


@pytest.mark.parametrize("command", [*FILE_WRITERS, *FOLDER_WRITERS])
def test_no_command_writes_over_anything(home, cli, command):
    before, is_file = contents(), command in FILE_WRITERS
    never = [*PARTS, *FOLDERS, *([INPUTS[command]] if command in INPUTS else [])]
    attempts = [(target, flags) for target in never for flags in ([[], ["--force"]] if is_file else [[]])]
    wrong_kind = [] if is_file else ["run" if command == "index" else "index"]
    for target, flags in [*attempts, *((target, []) for target in [*OTHERS, *wrong_kind])]:
        done = cli(*(FILE_WRITERS | FOLDER_WRITERS)[command], "--out", first_match(target), *flags)
        assert done.status == 2 and "elete" not in done.err, (target, flags, done.err)
        assert target.split("/")[0] in done.err or "format" in done.err or target.startswith("link"), done.err
        assert contents() == before, (target, flags)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(
    st.lists(
        st.tuples(st.sampled_from([*FILE_WRITERS, "edit"]), st.booleans(), st.sampled_from(["", "./", "run/../"])),
        min_size=2,
        max_size=5,
    ),
    st.sampled_from(["csv", "json", "parquet"]),
)
def test_a_file_is_replaced_only_by_its_own_command_or_by_force(home, cli, steps, format):
    owners = {}
    for path in Path().glob("out.*"):
        path.unlink()
    for command, force, prefix in steps:
        kind = {"overlay": "report"}.get(command, command.split()[0])
        path = Path("out.html" if kind == "report" else f"out.{format}")
        if command == "edit":
            for path in owners:
                path.write_bytes(path.read_bytes() + b"\nmy note")
            owners = dict.fromkeys(owners, "user")
            continue
        before, may = contents(), force or owners.get(path, kind) == kind
        done = cli(*FILE_WRITERS[command], "--out", f"{prefix}{path}", *(["--force"] if force else []))
        assert done.status == (0 if may else 2) and (may or "--force" in done.err), done.err
        after = contents()
        assert {file for file in after if after[file] != before.get(file)} <= ({path} if may else set())
        owners[path] = kind if may else owners[path]


def test_an_output_from_another_machine_is_known_by_its_content(home, cli, monkeypatch, tmp_path):
    calls = [
        [*FILE_WRITERS[command], "--out", f"{command}.{end}"]
        for command in ("export", "grade")
        for end in ("csv", "json", "parquet")
    ]
    for cache in ("here", "there"):
        monkeypatch.setenv("PHASETRACE_CACHE", str(tmp_path / cache))
        assert [cli(*call).status for call in [*calls, ["report", "run", "other"]]] == [0] * 7


def test_an_overlay_leaves_the_page_that_is_in_the_current_folder(home, cli):
    Path("report.html").write_text("<!doctype html><title>Mine</title>")
    assert cli("report", "run", "other").status == 2 and "Mine" in Path("report.html").read_text()


def test_charts_follow_the_rule_and_nothing_is_written_if_one_is_refused(home, cli):
    call = ["report", "run", "--out", "page.html", "--charts", "figures", "--format", "svg"]
    assert [cli(*call).status for _ in range(2)] == [0, 0]
    sorted(Path("figures").iterdir())[-1].write_text("retouched")
    Path("page.html").unlink()
    before = contents()
    assert cli(*call).status == 2 and contents() == before


def test_the_functions_follow_the_rule(home):
    rows, verl = Run.open("run").rows(), ForVerl(Parity(6, test_size=4), size=4)
    with pytest.raises(PhasetraceError, match="belongs to the model"):
        export_rows(rows, "model/config.json", force=True)
    assert export_rows(rows, "run/rows.csv").read_bytes() == export_rows(rows, "mine.csv", force=True).read_bytes()
    assert verl.write("verl") == verl.write("verl")
    Path("notes/test.parquet").write_text("mine")
    with pytest.raises(PhasetraceError, match="--force"):
        verl.write("notes")
    assert not Path("notes/train.parquet").exists()
