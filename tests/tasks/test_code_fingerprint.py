"""A change anywhere in a user's own code is noticed."""

import json
import subprocess
import sys

import pytest

from phasetrace import GRPO, Accuracy, Geometry, PhasetraceError, Problems, trace, train
from phasetrace.measures.behaviour import accuracy
from phasetrace.report import page
from phasetrace.user_code.fingerprint import code_fingerprint
from phasetrace.user_code.imports import import_object

from support import tiny
from support import training as small

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")

FILES = {
    "t.py": """from phasetrace import Grade, Problem, Task
from helpers import beside

CONSTANT = 0
TABLE = {"right": [0]}

def helper():
    return 0

class Base(Task):
    max_new_tokens = 3
    def inherited(self):
        return 0

class T(Base):
    def draw(self, rng):
        return Problem(f"w{rng.randrange(90)}", "w1")
    def grade(self, problem, completion):
        from tools.late import LATE
        right = bool(CONSTANT + TABLE["right"][0] + helper() + self.inherited() + beside() + LATE)
        return Grade(right, right, "short")

def reward(completions, **_):
    return [len(text) % 2 + beside() for text in completions]
""",
    "helpers.py": "import deeper\ndef beside():\n    return 0 + deeper.DEEP\n",
    "deeper.py": "DEEP = 0\n",
    "tools/__init__.py": "",
    "tools/late.py": "from .sibling import LATE\n",
    "tools/sibling.py": "LATE = 0\n",
}
CHANGES = [
    ("t.py", "CONSTANT = 0"),
    ("t.py", "[0]}"),
    ("t.py", "helper():\n    return 0"),
    ("t.py", "(self):\n        return 0"),
    ("helpers.py", "return 0"),
    ("deeper.py", "DEEP = 0"),
    ("tools/sibling.py", "LATE = 0"),
]


@pytest.fixture
def code(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_vega", str)
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    def change(name, old, new=None):
        (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new or old.replace("0", "1")))

    return change


@pytest.mark.parametrize(("name", "old"), CHANGES)
def test_stored_samples_are_graded_again_and_not_drawn_again(code, cli, tmp_path, monkeypatch, name, old):
    call = ["evaluate", tiny.save(tmp_path / "model"), "--task", f"{tmp_path}/t.py:T", "--out", tmp_path / "run"]

    def accuracies():
        return {row["value"] for row in cli(*call, "--json").json() if row["metric"] == "accuracy"}

    monkeypatch.setattr("phasetrace.tasks.task.Task.grade_truncated", lambda self, *sample: self.grade(*sample))
    assert accuracies() == {0}
    code(name, old)
    monkeypatch.setattr(accuracy, "written_answers", None)
    assert accuracies() == {1}


def test_a_longer_limit_in_the_code_draws_again(code, tmp_path):
    def longest():
        task = import_object("t.py:T", tmp_path)()
        run = trace(tiny.save(tmp_path / "model"), Accuracy(task), tmp_path / "run")
        return max(sample["length"] for sample in run.samples(run.checkpoints()[0]))

    assert longest() == 3
    code("t.py", "max_new_tokens = 3", "max_new_tokens = 5")
    assert longest() == 5


def test_comments_change_nothing(code, tmp_path):
    before = code_fingerprint(import_object("t.py:T", tmp_path))
    code("helpers.py", "import deeper", "# A note.\n\nimport  deeper")
    code("t.py", "CONSTANT = 0", "CONSTANT = 0  # A note.")
    assert code_fingerprint(import_object("t.py:T", tmp_path)) == before


def test_a_rewards_helper_is_noticed_and_the_whole_curve_is_graded_again(code, tmp_path):
    def trained(steps):
        task, reward = (import_object(f"t.py:{name}", tmp_path) for name in ("T", "reward"))
        type.__setattr__(task, "grade_truncated", task.grade)
        objective, measure = GRPO(task(), reward=reward, prompts=2), Accuracy(task(), temperatures=[0])
        run = train(small.lm(), objective, steps=steps, measure_at=1, measures=measure, out=tmp_path / "run")
        return [row["value"] for row in run.rows() if (row["variant"], row["metric"]) == ("greedy", "accuracy")]

    assert trained(2) == [0] * 3
    code("deeper.py", "DEEP = 0")
    with pytest.raises(PhasetraceError, match="other code for its reward"):
        trained(2)
    with pytest.warns(match="The code of your reward, task or objective has changed"):
        assert trained(3) == [1] * 4


def test_a_training_with_a_digest_of_the_last_release_goes_on_in_silence(tmp_path, recwarn):
    def trained(steps):
        return train(small.lm(), small.objective("grpo"), steps=steps, out=tmp_path)

    for steps in (2, 4):
        manifest = json.loads((trained(2).path / "run.json").read_text())
        manifest["training"]["objective"]["code"] = "0123456789abcdef"
        (tmp_path / "run.json").write_text(json.dumps(manifest))
        assert len(trained(steps).steps()) == steps
    assert not [warning for warning in recwarn if "code" in str(warning.message)]


def test_a_measure_of_ones_own_is_measured_again(code, tmp_path):
    (tmp_path / "m.py").write_text(
        "from phasetrace import Measurement\nfrom helpers import beside\nclass M:\n    name = 'm'\n"
        "    def prepare(self, inputs): return {}\n"
        "    def __call__(self, lm): return Measurement([{'variant': 'v', 'metric': 'm', 'value': beside()}])\n"
    )
    for expected in (0, 1):
        run = trace(tiny.save(tmp_path / "model"), import_object("m.py:M", tmp_path)(), tmp_path / "run")
        assert [row["value"] for row in run.rows()] == [expected]
        code("deeper.py", "DEEP = 0")
    assert code_fingerprint(Geometry, Problems) is None


SCRIPT = """import re
from phasetrace.user_code.fingerprint import code_fingerprint
import helpers
WORDS, PATTERN, calls, seen = {"a", "b"}, re.compile("a+"), 0, []
def inner(text): return len(text) > 5
class Scorer:
    SCALE = 2
    @staticmethod
    def score(text): return inner(text) * Scorer.SCALE
def reward(completions):
    global calls
    calls += 1
    seen.append(calls)
    return [Scorer.score(text) + helpers.beside() + (text in WORDS) + bool(PATTERN.match(text)) for text in completions]
first = code_fingerprint(reward)
reward(["a"])
assert code_fingerprint(reward) == first
print(first, end="")  # steps = 100
"""


@pytest.mark.parametrize("has_file", [True, False])
def test_in_a_script_or_a_notebook_only_what_the_code_uses_counts(code, tmp_path, has_file):
    def digest(script=SCRIPT):
        (tmp_path / "script.py").write_text(script)
        command = [sys.executable, "-B", *(["script.py"] if has_file else ["-c", script])]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    first = digest()
    assert digest("steps = 200\n" + SCRIPT) == first
    edits = [("> 5", "> 6"), ("SCALE = 2", "SCALE = 3"), ('"b"}', '"c"}'), ("a+", "b+")]
    changed = [digest(SCRIPT.replace(*edit)) for edit in edits]
    code("deeper.py", "DEEP = 0")
    assert len({first, *changed, digest()}) == 6


@pytest.mark.parametrize("use", ["settings.CFG['ok']", "settings.lower['ok']", "own['ok']", "settings.helper()"])
def test_tables_read_from_files_count_wherever_the_project_lies(tmp_path, use):
    (folder := tmp_path / "transformers" / "project").mkdir(parents=True)
    reading = "json.loads(pathlib.Path(__file__).with_name('c.json').read_text())"
    (folder / "t.py").write_text(
        f"import json, pathlib, settings\nown = {reading}\ndef reward(**_):\n    return {use}\n"
    )
    script = "from phasetrace.user_code.fingerprint import code_fingerprint as of; import t; print(of(t.reward))"
    digests = []
    for value in (0, 1):
        edited = value if "helper" in use else 0
        (folder / "c.json").write_text(json.dumps({"ok": value - edited}))
        (folder / "settings.py").write_text(
            f"import json, pathlib\nCFG = {reading}\nlower = {reading}\ndef helper():\n    return {edited}\n"
        )
        digests.append(subprocess.check_output([sys.executable, "-B", "-c", script], cwd=folder))
    assert digests[0] != digests[1]
