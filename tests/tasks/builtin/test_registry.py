"""A built-in task is one file and one row of a table."""

import subprocess
import sys

import pytest

from phasetrace import Parity, PhasetraceError, load_task
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.tasks import builtin
from phasetrace.tasks.builtin.registry import BUILTIN_TASKS, GeneratedTask, is_generated_task, task_names_for_help
from phasetrace.tasks.stored_tasks import describe_task, rebuild_generated_task, rebuild_task

REVERSAL = """
from dataclasses import dataclass
from phasetrace import Problem, Task

@dataclass(eq=False)
class Reversal(Task):
    length: int = 4

    def draw(self, rng):
        letters = rng.choices("abcdefgh", k=self.length)
        return Problem(" ".join(letters) + " =", " ".join(reversed(letters)))
"""


@pytest.fixture
def reversal(tmp_path, monkeypatch):
    (tmp_path / "reversal.py").write_text(REVERSAL)
    monkeypatch.setattr(builtin, "__path__", [*builtin.__path__, str(tmp_path)])
    monkeypatch.setitem(BUILTIN_TASKS, "reversal", GeneratedTask("reversal:Reversal", "length"))
    yield
    sys.modules.pop(f"{builtin.__name__}.reversal", None)


def test_a_new_task_is_loaded_listed_and_rebuilt(reversal):
    task = load_task("reversal:6", test_size=5, seed=3)
    assert (task.length, is_generated_task("Reversal:6")) == (6, True)
    assert task_names_for_help().endswith("parity[:BITS], multiplication[:DIGITS], reversal[:LENGTH]")
    record = describe_task(task, training=False)
    for rebuilt in (rebuild_task(Inputs(None, []), record), rebuild_generated_task(record)):
        assert rebuilt.test_problems == task.test_problems


def test_a_new_task_is_trained_on_from_a_settings_file(reversal, tmp_path, cli):
    (tmp_path / "sft.toml").write_text(
        'steps = 1\n[model]\nwidth = 16\n[task]\nname = "reversal:3"\ntest_size = 4\n[objective]\nname = "sft"\n'
        "p_long = 0.0\n"
    )
    assert cli("train", tmp_path / "sft.toml", "--out", tmp_path / "run").status == 0


@pytest.mark.parametrize("name", ["parity:many", "gsm8k:5", "gsm8k:", "unsized:3", "absent"])
def test_a_size_goes_only_with_a_task_that_has_one(name, monkeypatch):
    monkeypatch.setitem(BUILTIN_TASKS, "unsized", GeneratedTask("parity:Parity"))
    with pytest.raises(PhasetraceError, match="There is no task"):
        load_task(name)


def test_only_a_task_with_the_recorded_problems_is_rebuilt_from_its_record():
    task = Parity(12, test_size=8)
    fewer = task.copy_with_attributes(test_problems=task.test_problems[1:])
    assert rebuild_generated_task(describe_task(fewer, training=False)) is None
    branched = task.copy_with_attributes(parent_test_seed=5)
    assert rebuild_generated_task(describe_task(branched, training=False)).test_problems == branched.test_problems
    assert branched.recorded_settings() == task.recorded_settings()


def test_reading_the_table_imports_no_task_and_no_numpy():
    script = "import sys, phasetrace.tasks.builtin.registry; print({'numpy', 'phasetrace.tasks.task'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
