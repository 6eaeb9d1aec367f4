"""examples/own_loop.py as a user runs it, sharded loops in two processes, and other projects' models and trainers."""

import runpy
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import distributed
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import init_device_mesh

from phasetrace import Geometry, Loss, Monitor, Run, trace

from support import launch, plain

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EXAMPLE = Path(__file__).parents[2] / "examples" / "own_loop.py"


def without_phasetrace(folder):
    """The example less its three lines. What the `with` held stays indented."""
    lines = EXAMPLE.read_text().splitlines()
    marked = [line for line in lines if line.endswith("# phasetrace")]
    assert len(marked) == 3
    kept = ["    if True:" if line is marked[1] else line for line in lines if line not in marked[::2]]
    (folder / "plain_loop.py").write_text("\n".join(kept))
    return folder / "plain_loop.py"


def arguments(folder, steps=6):
    return [str(word) for word in ("--steps", steps, "--every", 3, "--save", folder / "out", "--out", folder / "run")]


def check_example(watched, unwatched, cli, steps=6):
    last = f"out/ckpt_{steps:06}.pt"
    weights = [torch.load(folder / last)["model"] for folder in (watched, unwatched)]
    assert all(map(torch.equal, weights[0].values(), weights[1].values())) and not (unwatched / "run").exists()
    options = ["--loader", f"{EXAMPLE}:load", "--texts", watched / "out/val.bin", "--max-tokens", 32]
    saved = cli("trace", *(watched / "out").glob("ckpt_*.pt"), *options, "--out", watched / "saved", "--json").json()
    run = Run.open(watched / "run")
    live = [row for row in run.rows() if row["measure"] == "geometry"]
    assert [(row["step"], row["metric"]) for row in live] == [(row["step"], row["metric"]) for row in saved]
    assert [row["value"] for row in live] == pytest.approx([row["value"] for row in saved], rel=1e-5)
    assert [step["step"] for step in run.steps()] == list(range(1, steps + 1)) and run.status == "finished"
    model, inputs = runpy.run_path(str(EXAMPLE))["load"](watched / last).eval(), []
    model.head.register_forward_pre_hook(lambda _, args: inputs.append(args[0][:, -1].detach()))
    model(torch.tensor(np.fromfile(watched / "out/val.bin", np.uint16).astype(int)).view(-1, 32))
    assert plain.curve(run)[steps] == pytest.approx(plain.rankme(inputs[0]), rel=1e-5)


def test_three_lines_give_the_rows_of_a_sweep_and_change_no_weight(tmp_path, monkeypatch, cli):
    for script, name in [(EXAMPLE, "watched"), (without_phasetrace(tmp_path), "unwatched")]:
        monkeypatch.setattr(sys, "argv", [str(script), *arguments(tmp_path / name)])
        runpy.run_path(str(script), run_name="__main__")
    check_example(tmp_path / "watched", tmp_path / "unwatched", cli)


@pytest.mark.slow
def test_the_same_holds_in_two_processes(tmp_path, cli):
    for script, name in [(EXAMPLE, "watched"), (without_phasetrace(tmp_path), "unwatched")]:
        ended = launch.launch(script, *arguments(tmp_path / name))
        assert ended.returncode == 0, ended.stderr[-3000:]
    check_example(tmp_path / "watched", tmp_path / "unwatched", cli)


@pytest.mark.slow
def test_the_same_holds_after_kills(tmp_path, cli):
    generator, watched = np.random.default_rng(0), tmp_path / "watched"
    command, manifest = [sys.executable, EXAMPLE, *arguments(watched, 60)], watched / "run" / "run.json"
    for _ in range(6):
        before = manifest.stat().st_mtime_ns if manifest.exists() else None
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and (manifest.stat().st_mtime_ns if manifest.exists() else None) == before:
                time.sleep(0.02)
            time.sleep(generator.uniform(0, 2.5))
            process.kill()
        assert process.returncode in (0, -signal.SIGKILL)
    subprocess.run(command, check=True)
    subprocess.run([sys.executable, without_phasetrace(tmp_path), *arguments(tmp_path / "unwatched", 60)], check=True)
    check_example(watched, tmp_path / "unwatched", cli, 60)


def sharded_trainings(folder):
    distributed.init_process_group("gloo")
    mesh, results = init_device_mesh("cpu", (2,)), {}
    for name, dtype, every in [("float32", None, 2), ("bfloat16", torch.bfloat16, None)]:
        for is_watched in (True, False):
            model = plain.model("tied")
            del model.head
            for module in [*model.layers.values(), model]:
                fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
            torch.manual_seed(distributed.get_rank())
            shards = list(model.parameters())
            measures = [Geometry(plain.IDS, layers="all"), Loss(plain.IDS)]
            with Monitor(model, measures, every, out=folder / name) if is_watched else nullcontext() as monitor:
                for step in range(1, 5):
                    plain.train(model, [step], weights=shards)
                    # An evaluation leaves the outermost weights gathered.
                    with torch.no_grad():
                        model(torch.as_tensor(plain.IDS[:2]))
                    if monitor:
                        monitor.step(step)
            model.reshard()
            results[name, is_watched] = {key: weight.full_tensor() for key, weight in model.named_parameters()}
    distributed.destroy_process_group()
    return results


def test_under_fsdp_2_the_training_is_unchanged_and_the_whole_weights_are_measured(tmp_path):
    results, _ = launch.in_two_processes(sharded_trainings, tmp_path)
    for name in ("float32", "bfloat16"):
        assert all(map(torch.equal, results[name, True].values(), results[name, False].values()))
        model = plain.model("tied")
        model.load_state_dict(results[name, True], strict=False)
        rows = Run.open(tmp_path / name).rows()
        found = {row["step"]: row["value"] for row in rows if (row["variant"], row["metric"]) == ("last", "rankme")}
        assert found[4] == pytest.approx(plain.rankme(plain.head_inputs(model)[:, -1]), rel=1e-5)
        assert list(found) == ([0, 2, 4] if name == "float32" else [0, 4])


def litgpt_model(path=None):
    from litgpt import GPT, Config

    sizes = {"block_size": 16, "vocab_size": plain.SIZE, "n_layer": 2, "n_head": 2, "n_embd": 16}
    model = GPT(Config(**sizes, norm_class_name="RMSNorm", mlp_class_name="LLaMAMLP", intermediate_size=24))
    if path:
        model.load_state_dict(torch.load(path))
    return model


@pytest.mark.slow
def test_litgpts_model_works_unchanged(tmp_path):
    pytest.importorskip("litgpt", reason="`make test-slow` installs it")
    model, inputs = litgpt_model(), []
    with Monitor(model, Geometry(plain.IDS, layers="all"), 2, out=tmp_path / "run") as monitor:
        plain.train(model, range(1, 5), lambda step, loss: monitor.step(step, loss=loss))
    torch.save(model.state_dict(), tmp_path / "step-4.pth")
    saved = trace(tmp_path / "step-4.pth", Geometry(plain.IDS, layers="all"), tmp_path / "saved", loader=litgpt_model)
    live = [row for row in monitor.run.rows() if (row["measure"], row["step"]) == ("geometry", 4)]
    assert [row["value"] for row in live] == [row["value"] for row in saved.rows()]
    assert {row["variant"] for row in live} == {"layer-0", "layer-1", "last", "last-prenorm"}
    model.lm_head.register_forward_pre_hook(lambda _, args: inputs.append(args[0][:, -1].detach()))
    model(torch.as_tensor(plain.IDS))
    assert plain.curve(saved)[4] == pytest.approx(plain.rankme(inputs[0]), rel=1e-5)


@pytest.mark.slow
def test_the_manuals_lightning_callback_works_and_resumes(tmp_path):
    lightning = pytest.importorskip("lightning", reason="`make test-slow` installs it")
    page = (EXAMPLE.parents[1] / "docs" / "guides" / "own-loop.md").read_text()
    exec(page.partition("## Lightning")[2].partition("```python")[2].partition("```")[0], names := {})

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = plain.model()

        def forward(self, ids):
            return self.model(ids)

        def training_step(self, batch, index):
            torch.manual_seed(self.global_step)
            return torch.nn.functional.cross_entropy(self(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.3)

    def fit(steps, out=None, resume=None):
        callbacks = [names["Watch"](Geometry(plain.IDS), every=2, out=tmp_path / out)] if out else []
        options = {"logger": False, "enable_checkpointing": False, "accumulate_grad_batches": 2, "accelerator": "cpu"}
        trainer = lightning.Trainer(max_steps=steps, callbacks=callbacks, precision="bf16-mixed", **options)
        trainer.fit(module := Module(), torch.utils.data.DataLoader(plain.IDS[:12], 2), ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return module

    watched, unwatched = fit(6, "whole"), fit(6)
    assert all(map(torch.equal, watched.parameters(), unwatched.parameters()))
    fit(3, "resumed")
    fit(6, "resumed", tmp_path / "3.ckpt")
    whole, resumed = (plain.curve(Run.open(tmp_path / name)) for name in ("whole", "resumed"))
    assert list(whole) == [0, 2, 4, 6] and list(resumed) == [0, 2, 3, 4, 6]
    assert whole[6] == pytest.approx(plain.rankme(plain.head_inputs(watched.model)[:, -1]), rel=1e-5)
    log = Run.open(tmp_path / "whole").steps()
    assert [step["step"] for step in log] == [1, 2, 3, 4, 5, 6] and log[0]["loss"] == pytest.approx(np.log(24), abs=0.6)
    assert resumed[6] == pytest.approx(whole[6], rel=0.01)
