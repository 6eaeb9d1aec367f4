"""Stale copies are flagged, and count in no phase, change or correlation."""

from dataclasses import replace

import pyarrow.parquet
import pytest

from phasetrace import Checkpoint, compare_stages, export_rows, find_phases
from phasetrace.analysis.warnings import run_warnings
from phasetrace.runs.duplicate_weights import find_copies
from phasetrace.runs.records import Entry, Weights

from support.runs import features, pretraining, simulated_run

STEPS = [1000 * index for index in range(2, 16)]
FALLING = [0.3 + 0.1 * index for index in range(len(STEPS))]


def with_copies(path, copied, *, resaved=False):
    """`copied` maps a checkpoint's place to the place of the one whose weights it has."""
    places = [copied.get(index, index) for index in range(len(STEPS))]
    digests = None if resaved else list(map(str, places))
    return simulated_run(path, pretraining([FALLING[index] for index in places], STEPS), digests=digests)


def stale_steps(run):
    return {row["step"] for row in run.rows() if row["stale"]}


@pytest.mark.parametrize("resaved", [False, True])
@pytest.mark.parametrize("copied", [{11: 0, 12: 0, 13: 0}, {5: 13, 6: 13, 7: 13}, {13: 2}, {4: 3}])
def test_stale_copies_make_no_phase_and_are_flagged(tmp_path, copied, resaved):
    run = with_copies(tmp_path, copied, resaved=resaved)
    assert stale_steps(run) == {STEPS[index] for index in copied}
    assert [phase.name for phase in find_phases(run)] == ["compression"]
    assert any("stale copy" in warning for warning in run_warnings(run))


def test_the_final_weights_in_the_middle_of_a_fast_moving_curve_are_the_copy(tmp_path):
    alphas = [0.3, 0.8, 2.3, 1.7, 2.0, 2.2, 2.3]
    run = simulated_run(tmp_path, pretraining(alphas, STEPS), digests=list("abgdefg"))
    assert stale_steps(run) == {STEPS[2]}


def test_the_loss_tells_the_original_where_geometry_is_flat():
    entries = entries_of("a", "e", "c", "d", "f", "e")
    losses = dict(zip([entry.checkpoint.address for entry in entries], [5.2, 4.1, 4.7, 4.4, 4.2, 4.1], strict=True))
    assert list(find_copies(entries, dict.fromkeys(losses, 1), {}, [losses]).stale) == [entries[1].checkpoint.address]


def test_several_stages_may_differ_only_in_their_tokenizers():
    stages = [Entry(Checkpoint(f"lab/{name}", stage=name), Weights(name, {"model": "same"})) for name in "abc"]
    assert not find_copies(stages, {}, {}).stale


def test_the_flag_reaches_frames_and_files(tmp_path):
    run = with_copies(tmp_path / "run", {13: 2})
    assert set(run.frame().query("stale").step) == {STEPS[13]}
    table = pyarrow.parquet.read_table(export_rows(run.rows(), tmp_path / "rows.parquet"))
    assert table["stale"].to_pylist() == [row["stale"] for row in run.rows()]


def test_a_change_starts_from_the_last_sound_checkpoint(tmp_path):
    alphas = [*FALLING[:5], FALLING[0]]
    measured = [*pretraining(alphas, STEPS), (Checkpoint("lab/sft", stage="sft"), features(2))]
    run = simulated_run(tmp_path, measured, digests=list("abcdeaf"))
    before = {row["step"]: row["value"] for row in run.rows() if row["metric"] == "rankme"}[STEPS[4]]
    assert compare_stages(run)[0].before == before


def entries_of(*files, stage="pretrain", steps=STEPS):
    return [
        Entry(Checkpoint(f"lab/{stage}", f"step{step}", stage, step), Weights(contents, dict(enumerate(contents))))
        for step, contents in zip(steps, files, strict=False)
    ]


def test_a_shard_is_stale_unless_it_is_frozen_throughout():
    assert list(find_copies(entries_of("ab", "cd", "eb"), {}, {}).partial) == ["lab/pretrain@step4000"]
    assert not find_copies(entries_of("ab", "cb", "eb"), {}, {}).stale


def test_a_step_0_continues_its_parent_and_a_step_1_may_equal_it():
    tuned = entries_of("b", "b", "c", stage="sft", steps=[0, 1, 2])
    found = find_copies([*entries_of("a", "b"), *tuned], {}, {})
    assert (found.stale, found.starts) == ({}, {"lab/sft@step0": "lab/pretrain@step3000"})


def test_one_adapter_on_two_bases_is_two_models():
    first, second = (
        replace(entry, weights=Weights(str(index), {"a": "x"}, True))
        for index, entry in enumerate(entries_of("a", "b"))
    )
    assert not find_copies([first, second], {}, {}).stale
