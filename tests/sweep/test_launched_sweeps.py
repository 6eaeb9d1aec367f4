"""Two processes against one, for every measure."""

import json
import os
import socket

import pytest

from phasetrace import (
    Ablation,
    Accuracy,
    Alignment,
    Forecast,
    Geometry,
    Intervention,
    Loss,
    Measurement,
    NgramIndex,
    Problems,
    Run,
    build_index,
    load_task,
    trace,
)
from phasetrace.models.features.hidden_states import HiddenStateReader

from support import tiny
from support import training as small
from support.launch import in_two_processes, launch

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")


class Doubling:
    """A user's measure that changes the model, which another process would know nothing of."""

    name = "own"

    def prepare(self, inputs):
        return {}

    def __call__(self, lm):
        with lm.model.get_input_embeddings().register_forward_hook(lambda _, __, states: states + 1):
            return Measurement([{"variant": "any", "metric": "sum", "value": float(lm.features(tiny.texts()).std())}])


def measures(folder):
    task = Problems([{**row, "answer": "w7"} for row in small.prompts()], test_size=9)
    choices = [{"question": text, "choices": ["w1", "w2 w3", "w4"], "answer": 1} for text in tiny.texts(9)]
    return [
        Geometry(tiny.texts(150), layers="all", robustness=True, other_texts=[tiny.texts(30, 1)]),
        Geometry(tiny.texts(), pooling="tokens", layers="0,last", name="tokens"),
        Accuracy(task, samples=3, max_new_tokens=5),
        Forecast(task, samples=4, max_new_tokens=5),
        Loss(small.pairs()),
        Ablation(load_task("multiple-choice", choices), tiny.texts(), top=[3]),
        Intervention(task, tiny.texts(), head=3, layer=1, max_new_tokens=3, scales=[0]),
        Alignment(NgramIndex.open(folder / "index"), tiny.texts(60), context_words=2, continuation_words=1),
        Doubling(),
    ]


def sweeps(folder):
    read, passed = HiddenStateReader.read, []
    HiddenStateReader.read = lambda self, texts, **how: passed.append(len(texts)) or read(self, texts, **how)
    trace(folder / "sft", measures(folder), folder / "dealt", distributed=True)
    trace(folder / "sft" / "checkpoint-30", measures(folder), folder / "split", distributed=True)
    passed.clear()
    trace(folder / "sft" / "checkpoint-30", Geometry(tiny.texts(200)), folder / "counted", distributed=True)
    own_texts = sum(passed)
    if os.environ["RANK"] == "1":
        HiddenStateReader.read = lambda *_, **__: 1 / 0
    failed = trace(folder / "sft" / "checkpoint-30", Geometry(tiny.texts()), folder / "failed", distributed=True)
    return own_texts, list(failed.failures().values())


def assert_same_rows(rows, expected):
    def rounded(value):
        return pytest.approx(value, rel=1e-4, abs=1e-7) if isinstance(value, float) else value

    assert rows == [{name: rounded(value) for name, value in row.items()} for row in expected]


def stored_lines(run):
    return [len(file.read_text().splitlines()) for file in (run.path / "metrics").iterdir()]


def test_two_processes_give_the_rows_of_one(tmp_path):
    folders = tiny.save_series(tmp_path / "sft", [0, 30, 270, 810])
    build_index([{"text": text} for text in tiny.texts(300, 5)], folders[0], tmp_path / "index")
    (first_read, first_failures), (second_read, second_failures) = in_two_processes(sweeps, tmp_path)
    alone = trace(folders, measures(tmp_path), tmp_path / "one")
    dealt, split = Run.open(tmp_path / "dealt"), Run.open(tmp_path / "split")
    assert not alone.failures() and len({row["measure"] for row in alone.rows()}) == 9
    assert (
        dealt.status == "finished" and len(stored_lines(dealt)) == 2 and sum(stored_lines(dealt)) == len(alone.rows())
    )
    assert_same_rows(dealt.rows(), alone.rows())
    assert_same_rows(split.rows(), [row for row in alone.rows() if row["step"] == 30])
    assert split.samples(str(folders[1])) == alone.samples(str(folders[1]))
    assert 100 <= first_read <= 102 and 100 <= second_read <= 102
    assert first_failures == second_failures == ["geometry: ZeroDivisionError: division by zero"]


@pytest.mark.slow
def test_accelerate_launches_a_command_that_fetches_and_speaks_once(hub, tmp_path):
    """With its settings for FSDP, under which transformers loads weights in the first process alone."""
    hub.publish("lab/model", "main", tiny.save(tmp_path / "model"))
    probe = tiny.write_texts(tmp_path / "probe.jsonl")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    accelerate = [
        "-m",
        "accelerate.commands.launch",
        "--use_fsdp",
        "--num_processes",
        "2",
        "--main_process_port",
        port,
    ]
    command = ["-m", "phasetrace", "trace", "lab/model", "--texts", probe, "--out", tmp_path / "run", "--json"]
    ended = launch(*command, launcher=accelerate)
    assert ended.returncode == 0, ended.stderr
    alone = trace(tmp_path / "model", Geometry(probe), tmp_path / "one").rows()
    assert [row["value"] for row in json.loads(ended.stdout)] == pytest.approx(
        [row["value"] for row in alone], rel=1e-4
    )
    assert len(hub.weight_downloads()) == ended.stderr.count("Report:") == 1
    assert not list((hub.home / "phasetrace").iterdir())
