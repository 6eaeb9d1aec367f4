"""Which model `Change` compares with, in sweeps and in trainings, and what that costs."""

import shutil
import weakref

import pytest
import torch

from phasetrace import LM, Change, Geometry, LoRA, Monitor, PhasetraceWarning, follow, trace, train, write_report
from phasetrace.sweep import runner
from phasetrace.sweep.references import planned

from support import plain, tiny
from support import training as small

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")

TEXTS = tiny.texts(40)


def changes(run, *steps):
    rows = [row for row in run.rows() if row["measure"] == "change" and (not steps or row["step"] in steps)]
    return {(row["step"], row["variant"], row["metric"]): row["value"] for row in rows}


def same(ours, theirs):
    return ours and ours == pytest.approx(theirs, abs=1e-4, rel=1e-3)


@pytest.mark.parametrize("against", ["first", "previous", "named"])
def test_one_model_at_a_time_and_one_pass_each(tmp_path, monkeypatch, cli, against):
    folders, models, passes = tiny.save_series(tmp_path / "series", [0, 1, 2]), [], []
    load, extract = runner.load_from_files, LM.extract_features

    def load_alone(*arguments):
        assert not any(model() for model in models)
        loaded = load(*arguments)
        models.append(weakref.ref(loaded[0].model))
        return loaded

    for module in (runner, planned):
        monkeypatch.setattr(module, "load_from_files", load_alone)
    monkeypatch.setattr(LM, "extract_features", lambda *given, **named: passes.append(1) or extract(*given, **named))
    reference = tiny.save(tmp_path / "base", seed=9) if against == "named" else against
    options = ["--texts", tiny.write_texts(tmp_path / "texts.jsonl"), "--against", reference, "--out", tmp_path / "run"]
    rows = cli("trace", *folders, *options, "--json").json()
    assert len(models) == len(passes) == 3 + (against == "named")
    for metric in ("cka", "neighbour_overlap", "subspace_overlap", "kl"):
        assert [row["step"] for row in rows if row["metric"] == metric] == [0, 1, 2][against == "previous" :]
    assert "Shared neighbours" in cli("trace", *folders, *options).out and len(models) == len(passes)


def test_previous_is_the_one_before_after_a_failure_or_a_stop(tmp_path):
    folders, measure = tiny.save_series(tmp_path / "series", range(4)), Change(TEXTS, against="previous")
    whole = trace(folders, measure, tmp_path / "whole")
    saved = (weights := folders[1] / "model.safetensors").read_bytes()
    weights.write_bytes(saved[:-9])
    run = trace(folders, measure, tmp_path / "run")
    assert len(run.failures()) == 2 and same(changes(run), changes(whole, 3))
    weights.write_bytes(saved)
    assert same(changes(trace(folders, measure, tmp_path / "run")), changes(whole))


@pytest.mark.parametrize(("against", "lora"), [("first", LoRA(rank=4)), ("previous", None)])
def test_a_training_gives_the_rows_of_a_trace_and_its_branch_goes_on(tmp_path, against, lora):
    measure, settings = Change(TEXTS, against=against, layers=[1, "last"]), {"steps": 2, "measure_at": 1, "save_at": 1}
    start, objective = tiny.save(tmp_path / "base"), small.objective("sft")
    run = train(start, objective, measures=[measure], lora=lora, learning_rate=0.01, out=tmp_path / "a", **settings)
    assert same(changes(run), changes(trace(run.checkpoints(), measure, tmp_path / "traced")))
    if not lora:
        branch = train(run.checkpoints()[-1], objective, out=tmp_path / "b", **settings)
        assert {step for step, *_ in changes(branch)} == {1, 2}
        sibling = train(run.checkpoints()[-1], objective, out=tmp_path / "c", seed=1, inherit=False, **settings)
        listed = [run.checkpoints()[-1], branch.checkpoints()[-1], sibling.checkpoints()[0]]
        assert changes(trace(listed, measure, tmp_path / "tree"))[0, "all", "weight_change"] == 0


def monitored(model, out, against, steps, saved=None, **options):
    def after(step, _):
        monitor.step(step)
        if saved:
            torch.save(model.state_dict(), saved / f"ckpt_{step}.pt")

    with Monitor(model, Change(plain.IDS, against=against), every=2, out=out, **options) as monitor:
        plain.train(model, steps, after)
    return monitor.run


@pytest.mark.parametrize("against", ["first", "previous"])
def test_a_monitor_resumes_with_its_reference(tmp_path, against):
    model = plain.model()
    torch.save(model.state_dict(), tmp_path / "ckpt_0.pt")
    monitored(model, tmp_path / "run", against, range(1, 5), tmp_path)
    # From a step that was not measured, and that the run has gone past.
    run = monitored(plain.load(tmp_path / "ckpt_3.pt"), tmp_path / "run", against, range(4, 9), tmp_path)
    files = [tmp_path / f"ckpt_{step}.pt" for step in range(0, 9, 2)]
    assert same(
        changes(run), changes(trace(files, Change(plain.IDS, against=against), tmp_path / "t", loader=plain.load))
    )
    assert len(list(run.path.glob("references/*/*"))) == 1 + (against == "previous")


@pytest.mark.parametrize(("against", "earlier"), [("previous", {"every": 4}), ("first", {"every": 1, "start": 2})])
def test_the_same_weights_with_another_reference_are_compared_again(tmp_path, against, earlier):
    def measured(out, every, start=0):
        plain.train(model := plain.model(), range(start))
        with Monitor(model, Change(plain.IDS, against=against), every, out=tmp_path / out, start=start) as monitor:
            plain.train(model, range(start + 1, 5), lambda step, _: monitor.step(step))
        return changes(monitor.run)

    measured("run", **earlier)
    assert same(measured("run", 2), measured("fresh", 2))


@pytest.mark.parametrize("against", ["first", "previous"])
def test_a_later_command_goes_on_with_the_runs_own_series(tmp_path, against):
    folders, measure = tiny.save_series(tmp_path / "series", range(5)), Change(TEXTS, against=against)
    whole = trace(folders, measure, tmp_path / "whole")
    trace(folders[:3], measure, tmp_path / "run")
    shutil.rmtree(folders[1])
    assert same(changes(trace(folders[3], measure, tmp_path / "run")), changes(whole, 0, 1, 2, 3))
    for folder in (folders[0], folders[3]):
        shutil.rmtree(folder)
    run = trace(tmp_path / "series", measure, tmp_path / "run")
    assert same(changes(run), changes(whole, 0, 1, 2, 3)) and "has been deleted" in run.failures()[str(folders[4])]


def test_a_scale_that_is_learned_after_the_head_counts_in_the_kl(tmp_path):
    model, ids = plain.model("einsum"), torch.as_tensor(plain.IDS)
    scale = torch.ones(())
    model.register_forward_hook(lambda *given: given[-1] * scale)
    before = model.eval()(ids)[:, -1].log_softmax(1).detach()
    with Monitor(model, Change(plain.IDS), 1, out=tmp_path / "run") as monitor:
        scale *= 3
        monitor.step(1)
    expected = (before.exp() * (before - (3 * before).log_softmax(1))).sum(1).mean()
    assert changes(monitor.run)[1, "last", "kl"] == pytest.approx(float(expected), abs=1e-4)


def test_a_lost_reference_is_never_replaced_by_another(tmp_path):
    run = monitored(model := plain.model(), tmp_path / "run", "first", range(1, 3))
    shutil.rmtree(run.path / "references")
    with pytest.warns(PhasetraceWarning, match="step-0 is no longer in the run"):
        monitored(model, run.path, "first", range(3, 5), start=2)
    assert not changes(run, 4)


def test_a_new_training_in_an_old_run_has_its_own_first(tmp_path):
    monitored(plain.model(), tmp_path / "run", "first", range(1, 3))
    ours, theirs = (monitored(plain.model(seed=1), tmp_path / name, "first", range(1, 3)) for name in ("run", "fresh"))
    assert same(changes(ours), changes(theirs))


def test_a_monitor_compares_with_a_named_model(tmp_path):
    measure = Change(TEXTS, against=tiny.save(tmp_path / "base", seed=3))
    with Monitor(tiny.model(), measure, tokenizer=tiny.tokenizer(), out=tmp_path / "run") as monitor:
        pass
    assert same(changes(monitor.run), changes(trace(tiny.save(tmp_path / "step-0"), measure, tmp_path / "traced")))


@pytest.mark.parametrize("against", ["first", "previous"])
def test_following_outlasts_the_references_files(tmp_path, against):
    folders, measure = tiny.save_series(tmp_path / "all", range(3)), Change(TEXTS, against=against)
    for folder in folders:
        (shutil.copytree(folder, tmp_path / "live" / folder.name) / "trainer_state.json").write_text("{}")
        run = follow(tmp_path / "live", measure, tmp_path / "run", stop_after=0)
        shutil.rmtree(tmp_path / "live" / folder.name)
    assert same(changes(run), changes(trace(folders, measure, tmp_path / "traced")))


def test_a_page_for_sharing_has_none_of_the_texts(tmp_path):
    geometry = Geometry([f"{text} w1 w2 w3" for text in TEXTS])
    run = trace(tiny.save_series(tmp_path / "series", [0, 1]), [geometry, Change(geometry)], tmp_path / "run")
    page = (run.path / "report.html").read_text()
    assert "w1 w2 w3" in page and "hidden-" not in page.partition("<script")[0]
    assert "w1 w2 w3" not in write_report(run, tmp_path / "shared.html").read_text()
