"""Starting a server for each checkpoint."""

import json
import shlex
import signal
import subprocess
import sys
import time

import peft
import psutil
import pytest

from phasetrace import Accuracy, PhasetraceError, Run, ServerCommand, load_task, trace

from support import tiny
from support.servers import ANSWERS_W7

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")

ROWS = [{"question": text, "answer": "w7"} for text in tiny.texts(4, longest=5)]


@pytest.fixture
def command(tmp_path):
    (tmp_path / "server.py").write_text(ANSWERS_W7)
    return shlex.join([sys.executable, str(tmp_path / "server.py"), str(tmp_path / "notes")]) + " {model} {port}"


def started(tmp_path):
    return [json.loads(line) for line in (tmp_path / "notes").read_text().splitlines()]


def running(tmp_path):
    pids = {pid for entry in started(tmp_path) for pid in entry["pids"]}
    return [
        entry for entry in psutil.process_iter(["status"]) if entry.pid in pids and entry.info["status"] != "zombie"
    ]


def measure(**settings):
    return Accuracy(load_task("short-answer", ROWS, **settings), temperatures=[0], max_new_tokens=5)


def greedy(run):
    return [[entry["completion"].strip() for entry in run.samples(checkpoint)] for checkpoint in run.checkpoints()]


def test_each_checkpoint_gets_a_server_that_is_ended_even_if_it_fails(tmp_path, command):
    folders = tiny.save_series(tmp_path / "my $(models); {port}", [1, 13, 20])
    run = trace(folders[0].parent, measure(), tmp_path / "run", server=ServerCommand(f"{command} --api-key SECRET"))
    assert [entry["model"] for entry in started(tmp_path)] == list(map(str, folders)) and not running(tmp_path)
    (reason,) = run.failures().values()
    assert "ended with status 1" in reason and "No room for the model" in reason
    assert {row["step"] for row in run.rows()} == {1, 20}
    assert not any(b"SECRET" in file.read_bytes() for file in run.path.rglob("*") if file.is_file())


def test_any_number_of_stop_strings_ends_an_answer(tmp_path, command):
    stops = [f"w{index}" for index in range(10, 16)]
    run = trace(tiny.save(tmp_path / "model"), measure(stop=stops), tmp_path / "run", server=ServerCommand(command))
    assert greedy(run) == [["w7"] * 4]


def test_a_revision_on_the_hub_is_served_from_a_folder_that_is_deleted(tmp_path, command, hub):
    hub.publish("org/tiny", "step5", tiny.save(tmp_path / "model"))
    assert not trace("org/tiny@step5", measure(), tmp_path / "run", server=ServerCommand(command)).failures()
    (entry,) = started(tmp_path)
    assert {"config.json", "model.safetensors", "tokenizer.json"} <= set(entry["files"])
    assert not (tmp_path / entry["model"]).exists()


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
@pytest.mark.parametrize("kind", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_a_signal_ends_the_server_too(tmp_path, command, kind):
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    words = ["evaluate", tiny.save(tmp_path / "step-99"), "--task", "short-answer", "--data", tmp_path / "rows.json"]
    process = subprocess.Popen(
        [sys.executable, "-m", "phasetrace", *words, "--serve", command, "--out", tmp_path / "run"]
    )
    try:
        while not ((tmp_path / "notes").exists() and started(tmp_path)):
            assert process.poll() is None
            time.sleep(0.1)
        # As from a terminal, and again from a launcher that passes it on.
        for _ in range(2):
            process.send_signal(kind)
            time.sleep(0.002)
        assert process.wait(60) == 130
    finally:
        process.kill()
    assert not running(tmp_path) and Run.open(tmp_path / "run").status == "interrupted"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("python {model}", "needs {model} and {port}"),
        ("KEY=1 vllm {model} {port}", "no program 'KEY'"),
        ("a 'b", "split"),
    ],
)
def test_a_command_that_cannot_work_is_refused_at_once(text, words):
    with pytest.raises(PhasetraceError, match=words):
        ServerCommand(text)


@pytest.mark.slow
def test_transformers_serve_gives_the_local_answers_for_a_model_and_its_adapter(tmp_path):
    base = tiny.save(tmp_path / "series/checkpoint-1", built=tiny.model("llama"))
    config = peft.LoraConfig(r=2, init_lora_weights=False, base_model_name_or_path=str(base))
    adapted = peft.get_peft_model(tiny.model("llama"), config)
    config.base_model_name_or_path = str(base)
    adapted.save_pretrained(tmp_path / "series/checkpoint-2", save_embedding_layers=False)
    words = [sys.executable, "-m", "transformers.cli.transformers", "serve", "{model}", "--port", "{port}"]
    server = ServerCommand([*words, "--host", "127.0.0.1", "--device", "cpu", "--dtype", "float32"], concurrency=2)
    served = trace(base.parent, measure(), tmp_path / "served", server=server)
    first, second = greedy(trace(base.parent, measure(), tmp_path / "local"))
    assert not served.failures() and greedy(served) == [first, second] and first != second
