import random
import time
from contextlib import ExitStack

import numpy as np
import pytest
import torch

from phasetrace import Geometry, Loss, Monitor, PhasetraceError, PhasetraceWarning, Run, trace
from phasetrace.integrations import monitor as monitor_module
from phasetrace.integrations.pacing import Pacer

from support import plain

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")


def monitored(model, out, steps, measures=None, every=2, **options):
    with Monitor(model, measures or Geometry(plain.IDS), every, out=out, **options) as monitor:
        for step in steps:
            # Seeded by the step, so that a resumed training repeats itself.
            torch.manual_seed(step)
            plain.train(model, [step], lambda step, loss: monitor.step(step, loss=loss, tokens=32 * step))
    return Run.open(out)


def unruly(lm):
    lm.model.train()
    return float(torch.rand(1) + random.random() + np.random.rand())


@pytest.mark.parametrize("setting", ["plain", "autocast", "compiled", "compiled blocks"])
def test_the_training_is_left_bit_for_bit_and_the_rows_are_a_sweeps(tmp_path, setting):
    def prepared():
        model = plain.model()
        random.seed(0)
        np.random.seed(0)
        for block in model.layers.values() if setting == "compiled blocks" else ():
            block.compile(backend="eager")
        return model, torch.compile(model, backend="eager") if setting == "compiled" else model

    def state(model):
        gradients = [weight.grad.clone() for weight in model.parameters()]
        return [
            *model.state_dict().values(),
            *gradients,
            torch.rand(1),
            torch.tensor(random.random() + np.random.rand()),
        ]

    def save(step, loss=None):
        torch.save(model.state_dict(), tmp_path / f"ckpt_{step}.pt")
        return monitor.step(step, loss=loss) if step else None

    expected, found, options = [], [], {"autocast": setting == "autocast"}
    model, trained = prepared()
    plain.train(trained, range(1, 6), lambda *_: expected.extend(part.clone() for part in state(model)), **options)
    model, trained = prepared()
    measures = [Geometry(plain.IDS, layers="all"), Loss(plain.IDS)]
    with Monitor(trained, [*measures, unruly], every=2, out=tmp_path / "live") as monitor:
        assert (tmp_path / "live" / "report.html").exists()
        save(0)
        plain.train(
            trained, range(1, 6), lambda *args: (save(*args), found.extend(map(torch.clone, state(model)))), **options
        )
    assert len(found) == len(expected) and all(map(torch.equal, found, expected)) and model.training
    assert model.layers["0"].loads == [4] * 5
    assert [step["step"] for step in monitor.run.steps() if step["loss"] > 0] == [1, 2, 3, 4, 5]
    live = [row for row in monitor.run.rows() if row["measure"] in ("geometry", "loss")]
    assert {row["step"] for row in live} == {0, 2, 4, 5} and monitor.run.status == "finished"
    # The model's table is filled under autocast in training, and so is another function than the loaded one's.
    if setting != "autocast":
        saved = trace(
            [tmp_path / f"ckpt_{step}.pt" for step in (0, 2, 4, 5)], measures, tmp_path / "saved", loader=plain.load
        )
        assert [row["value"] for row in live] == [row["value"] for row in saved.rows()]
    last = next(row for row in live if (row["step"], row["variant"], row["metric"]) == (5, "last", "rankme"))
    assert last["value"] == pytest.approx(plain.rankme(plain.head_inputs(model)[:, -1]), rel=1e-5)


@pytest.mark.parametrize(("saved", "killed"), [(0, 3), (2, 5), (3, 3), (3, 6), (4, 4), (6, 7)])
def test_a_resumed_loop_gives_the_rows_and_the_log_of_an_unbroken_one(tmp_path, saved, killed):
    whole = monitored(plain.model(), tmp_path / "whole", range(1, 8))
    # Never left, as after a kill.
    monitor = Monitor(model := plain.model(), Geometry(plain.IDS), 2, out=tmp_path / "run").__enter__()
    resumed = plain.model()
    for step in range(1, killed + 1):
        torch.manual_seed(step)
        plain.train(model, [step], lambda step, loss: monitor.step(step, loss=loss, tokens=32 * step))
        if step == saved:
            resumed.load_state_dict(model.state_dict())
    run = monitored(resumed, tmp_path / "run", range(saved + 1, 8))
    assert plain.curve(run) == plain.curve(whole) and run.steps() == whole.steps()
    assert list(run.frame()["tokens"]) == list(whole.frame()["tokens"])


def test_a_step_that_was_saved_but_not_measured_is_measured_on_resuming(tmp_path):
    whole, model = monitored(plain.model(), tmp_path / "whole", range(1, 6)), plain.model()
    with pytest.raises(KeyboardInterrupt), Monitor(model, Geometry(plain.IDS), 2, out=tmp_path / "run") as monitor:
        for step in range(1, 5):
            torch.manual_seed(step)
            plain.train(model, [step])
            if step == 4:
                raise KeyboardInterrupt
            monitor.step(step)
    assert monitor.run.status == "interrupted" and list(plain.curve(monitor.run)) == [0, 2]
    assert plain.curve(monitored(model, tmp_path / "run", [5])) == plain.curve(whole)


def test_another_training_in_the_same_folder_starts_a_curve_of_its_own(tmp_path):
    first = plain.curve(monitored(plain.model(), tmp_path / "run", range(1, 5)))
    with pytest.warns(PhasetraceWarning, match="holds an earlier training"):
        run = monitored(plain.model(seed=1), tmp_path / "run", range(1, 3))
    assert plain.curve(run) == plain.curve(monitored(plain.model(seed=1), tmp_path / "alone", range(1, 3)))
    assert set(first.values()) < {row["value"] for row in run.rows(all_series=True)}


def test_a_model_that_was_not_at_step_0_is_never_stored_as_that(tmp_path):
    with pytest.warns(PhasetraceWarning, match="start="):
        assert list(plain.curve(monitored(plain.model(), tmp_path / "a", [501, 501, 502]))) == [502]
    assert list(plain.curve(monitored(plain.model(), tmp_path / "b", [501, 502], start=500))) == [500, 502]
    assert list(plain.curve(monitored(plain.model(), tmp_path / "c", [10, 20]))) == [0, 10, 20]


def test_weights_are_never_stored_under_a_step_that_they_have_left(tmp_path):
    monitor = Monitor(model := plain.model(), Geometry(plain.IDS), 100, out=tmp_path / "run")
    with pytest.warns(PhasetraceWarning, match="changed since step 4"), monitor:
        plain.train(model, range(1, 6), lambda step, _: step % 2 or monitor.step(step))
    assert list(plain.curve(monitor.run)) == [0]
    with pytest.warns(PhasetraceWarning, match="Count from 1"):
        monitored(plain.model(), tmp_path / "other", [0, 1])


def test_a_loop_that_goes_back_replaces_the_later_steps(tmp_path):
    run = monitored(plain.model(), tmp_path / "run", [1, 2, 3, 4, 5, 3])
    assert list(plain.curve(run)) == [0, 2, 3] and [step["step"] for step in run.steps()] == [1, 2, 3]


def test_nothing_that_fails_ends_the_training(tmp_path, monkeypatch):
    def full_disk(*_, **__):
        raise OSError("No space left on device")

    monitor = Monitor(plain.model(), [lambda lm: 1 / 0, Geometry(plain.IDS)], 1, out=tmp_path / "run")
    with pytest.warns(PhasetraceWarning) as caught, monitor:
        monitor.step(1, loss=torch.ones(3), note="text", norm=float("nan"), rate=np.float32(0.5))
        for name in ("append_steps", "edit_manifest", "write_report"):
            monkeypatch.setattr(f"phasetrace.sweep.recorder.{name}", full_disk)
        monitor.step(2, loss=1.0, tokens=float("nan"))
    messages = " ".join(str(warning.message) for warning in caught)
    assert all(part in messages for part in ("ZeroDivisionError", "loss is not one number", "Step 2 was not measured"))
    assert list(plain.curve(monitor.run)) == [0, 1] and monitor.run.steps() == [
        {"rate": 0.5, "step": 1, "tokens": None}
    ]


def test_a_wrong_probe_or_call_shows_before_the_first_step(tmp_path):
    with pytest.raises(PhasetraceError, match="outside the model's vocabulary"):
        monitored(plain.model(), tmp_path / "run", [], Geometry(plain.IDS + 5))
    with pytest.raises(PhasetraceError, match="steps="):
        Monitor(plain.model(), Geometry(plain.IDS), "log:5", out=tmp_path / "other")


def test_weights_of_mixed_types_that_need_autocast_are_measured_in_float32(tmp_path):
    model = plain.model()
    model.embed.bfloat16()
    with Monitor(model, Geometry(plain.IDS), out=tmp_path / "run") as monitor:
        assert model.embed.weight.dtype == torch.bfloat16
    expected = plain.rankme(plain.head_inputs(model.float())[:, -1])
    assert plain.curve(monitor.run) == pytest.approx({0: expected}, rel=1e-5)


def test_a_collapse_is_announced_at_its_step(tmp_path):
    model = plain.model()
    with Monitor(model, Geometry(plain.IDS), 100, out=tmp_path / "run") as monitor:
        for step in (100, 200, 300):
            plain.train(model, [step], monitor_step := lambda step, loss: monitor.step(step))
        model.norm.weight.data[1:] *= 0.01
        with pytest.warns(PhasetraceWarning, match="RankMe has collapsed at step 400"):
            monitor_step(400, None)
    assert "RankMe has collapsed at step 400" in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.parametrize("cost", [0.05, 2.0, 30.0])
@pytest.mark.parametrize("steps", [None, 20_000])
def test_the_pace_keeps_under_two_percent_and_uses_its_share(cost, steps):
    now, generator, measured = [0.0], np.random.default_rng(0), []
    pacer = Pacer(steps, lambda: now[0])
    for step in range(20_001):
        now[0] += 0.5 if step else 0
        if step in (0, 20_000) or pacer.is_due(step):
            with pacer.timing(), pacer.measuring(step):
                now[0] += cost * generator.uniform(0.8, 1.3)
            measured.append(step)
    assert pacer.share < 0.02 and (pacer.share > 0.01 or len(measured) > 400)
    if steps and cost == 2:
        assert measured[1] < 20


@pytest.mark.parametrize("steps", range(5000, 16_000, 1000))
def test_the_pace_leaves_time_for_the_reports_of_a_short_training(steps):
    now = [0.0]
    pacer = Pacer(None, lambda: now[0])

    def take(seconds, *blocks):
        with ExitStack() as stack:
            for block in (pacer.timing(), *blocks):
                stack.enter_context(block)
            now[0] += seconds

    take(0.14, pacer.measuring(0))
    take(0.1, pacer.finishing_measurement())
    for step in range(1, steps):
        now[0] += 0.015
        take(0.00013)
        if pacer.is_due(step):
            # Its report has a longer log to draw than the first one.
            take(0.48, pacer.measuring(step))
    take(0.2, pacer.measuring(steps))
    take(0.23)
    assert pacer.share < 0.02


def test_with_no_every_it_paces_itself_and_reports_its_share(tmp_path, monkeypatch, capsys):
    # Each step is made to count for a minute, and the measurements for what they take.
    skipped = [0.0]
    monkeypatch.setattr(monitor_module, "Pacer", lambda steps: Pacer(steps, lambda: time.monotonic() + skipped[0]))
    model = plain.model()
    with Monitor(model, Geometry(plain.IDS), out=tmp_path / "run") as monitor:
        monitor.step(1)
        skipped[0] = 10_000
        plain.train(model, [2, 3], lambda step, _: monitor.step(step))
    assert (
        list(plain.curve(monitor.run)) == [0, 2, 3]
        and f"took {monitor.share:.1%} of the time" in capsys.readouterr().err
    )


@pytest.mark.filterwarnings("always::phasetrace.PhasetraceWarning")
def test_a_failing_rl_run_is_warned_of_while_it_trains(tmp_path, recwarn):
    with Monitor(plain.model(), Geometry(plain.IDS), 10, out=tmp_path / "run") as monitor:
        for step in range(1, 31):
            monitor.step(step, reward=0.5, entropy=0.5 if step < 20 else 6)
        assert sum("At step 22, entropy has exploded" in str(warning.message) for warning in recwarn) == 1
    assert "At step 22, entropy has exploded" in (tmp_path / "run" / "report.html").read_text()
