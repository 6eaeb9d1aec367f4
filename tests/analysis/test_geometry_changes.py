"""`compare` on geometry: by layer, by band of eigenvalues, and between groups of seeds."""

import numpy as np
import pytest

from phasetrace import Geometry, Monitor, compare_runs, compare_stages, trace, write_report

from support import plain, tiny
from support.runs import features, pretraining, simulated_run

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")


def test_each_layer_has_its_own_paired_interval(tmp_path, cli):
    folders, texts = tiny.save_series(tmp_path / "series", [0, 1]), tiny.texts(100)
    run = trace(folders, Geometry(texts, layers="all"), tmp_path / "run")
    rows = {(row["variant"], row["metric"]): row for row in cli("compare", run.path, "--json").json()}
    assert list(dict.fromkeys(layer for layer, _ in rows)) == ["layer-0", "layer-1", "layer-2", "last-prenorm", "last"]
    for alone in compare_stages(trace(folders, Geometry(texts, layers=1), tmp_path / "alone")):
        assert [rows["layer-1", alone.metric][end] for end in ("low", "high")] == pytest.approx(
            [alone.low, alone.high], abs=1e-5
        )
    (backwards, *_) = compare_stages(run, "checkpoint-1", "checkpoint-0", all_layers=True)
    assert (backwards.variant, backwards.after) == ("layer-0", rows["layer-0", "rankme"]["before"])
    assert "last-prenorm" in cli("compare", run.path, "checkpoint-0", "checkpoint-1").out
    assert "It has checkpoint-0 and checkpoint-1" in cli("compare", run.path, "checkpoint-0", "other").err


def test_the_report_explains_each_phase(tmp_path, cli):
    run = simulated_run(tmp_path / "run", pretraining())
    section = write_report(run).read_text().partition("<h2>What changed</h2>")[2].partition("</ul>")[0]
    assert [part.split()[1] for part in section.split("<li>")[1:]] == ["fell", "rose", "fell"]
    assert "RankMe fell" in cli("compare", run.path).out


def seeds(folder, name, alphas):
    curves = (pretraining([2, alpha], repo=f"lab/{name}{seed}") for seed, alpha in enumerate(alphas))
    return [simulated_run(folder / f"{name}-seed{seed}", curve) for seed, curve in enumerate(curves)]


def test_a_difference_is_judged_against_the_seeds(tmp_path, cli):
    base, near, far = (
        seeds(tmp_path / name, name, mean + np.array([0, 0.1, -0.1]))
        for name, mean in (("base", 0.8), ("near", 0.9), ("far", 1.6))
    )
    assert compare_runs(base[0], near[0])[0].significant
    assert [compare_runs(base, other)[0].significant for other in (near, far)] == [False, True]
    found = cli("compare", *(run.path for run in base + far), "--json").json()[0]
    assert found["before"] == pytest.approx(np.mean([plain.rankme(features(alpha)) for alpha in (0.7, 0.8, 0.9)]))
    assert cli("compare", tmp_path / "base", tmp_path / "far", "--json").json()[0]["low"] == found["low"]
    assert "not two or more groups" in cli("compare", *(run.path for run in base)).err
    page = write_report(base + near, tmp_path / "all.html").read_text()
    assert "Means over seeds" in page and "near (3 seeds) at step 4" in page and "no clear difference" in page


def test_monitored_runs_are_one_curve_only_if_their_names_differ_in_the_seed_alone(tmp_path):
    for seed, name in enumerate(["small-seed0", "small-seed1", "large-seed2"]):
        model = plain.model(seed=seed)
        with Monitor(model, Geometry(plain.IDS), every=1, out=tmp_path / name, settings={"seed": seed}) as monitor:
            plain.train(model, [1], lambda step, _: monitor.step(step))
    page = write_report(sorted(tmp_path.iterdir()), tmp_path / "all.html").read_text()
    assert "small (2 seeds)" in page and "3 seeds" not in page and "The lone run" in page
