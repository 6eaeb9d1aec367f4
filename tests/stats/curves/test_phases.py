import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from phasetrace.stats.curves.phases import detect_phases, find_plateaus, too_few_to_tell

from support.simulations import (
    FALL,
    OUTLIERS,
    SHAPES,
    THREE,
    boundary_hit_rate,
    correlated_noise,
    false_phase_rate,
    phase_rates,
    slight_compression_rate,
)


def phases_of(rankme, alpha=None, x=None, from_init=True, **options):
    x = np.geomspace(1, 1e5, len(rankme)) if x is None else np.array(x, float)
    alpha = None if alpha is None else np.array(alpha, float)
    return detect_phases(x, np.array(rankme, float), alpha, from_init=from_init, **options)[0]


def names(phases):
    return [phase.name for phase in phases]


def through(levels, size, noise=0.02):
    curve = np.interp(np.linspace(0, 1, size), np.linspace(0, 1, len(levels)), np.log(levels))
    return np.exp(curve + noise * np.random.default_rng(0).standard_normal(size))


@pytest.mark.parametrize("with_alpha", [True, False])
def test_a_small_pretraining_shows_warmup_and_expansion(with_alpha):
    steps = [0, 11, 25, 38, 57, 86, 129, 194, 291, 656, 1477, 3325, 5000]
    rankme = [57.3, 55.8, 34.9, 16.0, 13.1, 12.5, 18.2, 22.7, 29.1, 36.1, 41.7, 45.4, 48.5]
    alpha = [0.93, 0.97, 1.13, 1.69, 1.90, 2.10, 2.19, 1.94, 1.63, 1.13, 0.82, 0.72, 0.69]
    phases = phases_of(rankme, alpha if with_alpha else None, steps)
    assert [(p.name, p.start, p.end) for p in phases] == [("warmup", 0, 86), ("expansion", 86, 5000)]


@pytest.mark.parametrize("with_alpha", [True, False])
def test_a_narrow_model_shows_compression_too_with_an_uncertain_start(with_alpha):
    steps = [0, 25, 86, 194, 656, 1477, 3325, 11222, 25251, 40000]
    rankme = [17.5, 7.8, 6.5, 14.5, 17.9, 21.7, 21.5, 19.9, 18.5, 17.7]
    alpha = [1.26, 2.05, 3.12, 1.95, 0.87, 0.66, 0.56, 0.66, 0.67, 0.65]
    phases = phases_of(rankme, alpha if with_alpha else None, steps)
    assert names(phases) == ["warmup", "expansion", "compression"]
    assert (phases[0].end, phases[2].start_low, phases[2].start_high) == (86, 1477, 3325)


@pytest.mark.parametrize("smooth", [False, True])
def test_boundaries_of_the_papers_shape_land_within_one_checkpoint(smooth):
    assert boundary_hit_rate(np.random.default_rng(0), 400, smooth, with_alpha=True) >= 0.95


@pytest.mark.parametrize(("checkpoints", "noise"), [(25, 0.03), (25, 0.15), (10, 0.1), (5, 0.03)])
def test_flat_noise_rarely_gives_a_phase(checkpoints, noise):
    assert false_phase_rate(np.random.default_rng(0), 300, checkpoints, noise) <= 0.05


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([300, 300], []),
        ([300, 450], ["expansion"]),
        ([400, 20, 800, 300, 450], ["warmup", "expansion", "compression", "expansion"]),
    ],
)
def test_a_series_may_have_none_one_or_four(levels, expected):
    assert names(phases_of(through(levels, 33))) == expected


def test_a_first_fall_is_warmup_only_from_initialisation():
    assert names(phases_of(through([800, 300], 12))) == ["warmup"]
    assert names(phases_of(through([800, 300], 12), from_init=False)) == ["compression"]


def test_a_lone_spike_is_set_aside():
    rankme = through([100, 400], 20)
    rankme[12] /= 3
    phases, spikes = detect_phases(np.arange(20.0), rankme, None, from_init=True)
    assert (names(phases), spikes) == (["expansion"], [12])


def test_a_change_within_the_measurements_uncertainty_is_no_phase():
    rankme = through([100, 115], 30, noise=0.002)
    assert names(phases_of(rankme)) == ["expansion"]
    assert phases_of(rankme, uncertainty=0.1) == []


def test_alpha_confirms_or_disputes_a_phase():
    assert phases_of(through([100, 400], 12), through([2, 1], 12))[0].alpha_agrees is True
    assert phases_of(through([100, 400], 12), through([1, 2], 12))[0].alpha_agrees is False


def test_a_boundary_reaches_to_where_alpha_turns():
    rankme, alpha = [400, 200, 100, 50, 100, 200, 400, 800], [1, 1.3, 1.6, 2, 2.5, 3, 2, 1]
    warmup = phases_of(rankme, alpha, range(8))[0]
    assert (warmup.end, warmup.end_low, warmup.end_high) == (3, 3, 5)


def test_a_dense_series_is_binned_on_the_log_axis():
    steps = np.arange(20_000)
    rankme = np.exp(np.interp(np.log1p(steps), np.log1p([0, 50, 3000, 20_000]), np.log([400, 20, 800, 300])))
    phases = phases_of(rankme * np.random.default_rng(0).normal(1, 0.03, len(steps)), x=steps)
    assert [phase.end for phase in phases] == pytest.approx([50, 3000, 19_999], rel=0.1)
    assert (phases[0].start, phases[-1].end) == (0, 19_999)


@given(st.lists(st.floats(1, 1000), min_size=4, max_size=30))
def test_phases_follow_one_another_and_alternate(rankme):
    phases = phases_of(rankme, rankme[::-1], range(len(rankme)))
    for phase, following in zip(phases, [*phases[1:], None], strict=False):
        assert phase.start < phase.end <= (following.start if following else len(rankme) - 1)
        assert phase.start_low <= phase.start <= phase.start_high and phase.end_low <= phase.end <= phase.end_high
        assert following is None or (phase.name == "expansion") != (following.name == "expansion")


def test_a_slight_first_rise_is_no_expansion_and_a_last_plateau_is_no_phase():
    rankme = np.array([380, 390, 405, 420, 200, 60, 20, 90, 400, 800, 801, 799, 800, 802])
    phases = phases_of(rankme, x=range(14))
    assert [(p.name, p.end) for p in phases] == [("warmup", 6), ("expansion", 9)]
    assert find_plateaus(np.arange(14.0), rankme, phases)[-1] == (9, 13)


def test_a_long_plateau_on_top_belongs_to_neither_phase():
    rankme = through([100, 800, 800, 800, 300], 61)
    phases = phases_of(rankme, x=range(61))
    assert names(phases) == ["expansion", "compression"]
    assert find_plateaus(np.arange(61.0), rankme, phases) == [pytest.approx((15, 45), abs=2)]


@pytest.mark.parametrize("factor", [0.3, 0.6, 1.6, 3])
def test_one_odd_checkpoint_changes_no_phase_wherever_it_lies(factor):
    for index in range(25):
        rankme = through([400, 20, 800, 300], 25)
        rankme[index] *= factor
        assert names(phases_of(rankme)) == THREE, index


def test_a_collapse_that_one_checkpoint_caught_is_kept():
    assert names(phases_of([400, 20, 150, 400, 800, 700, 550, 430, 340, 300])) == THREE


@pytest.mark.parametrize("seed", range(5))
def test_a_compression_of_a_tenth_is_found_in_a_quiet_curve(seed):
    levels = np.interp(range(25), [0, 9, 17, 24], np.log([20, 2.5, 8, 7.2]))
    assert names(phases_of(np.exp(levels + correlated_noise(np.random.default_rng(seed), 25, 0, 0.01)))) == THREE


@pytest.mark.parametrize(
    ("rankme", "expected"),
    [
        ([670, 760, 820, 860, 885, 900, 912, 920, 926, 930], ["expansion"]),
        ([5.891, 5.635, 5.456, 5.389, 5.336, 5.246, 5.205, 5.178, 5.168, 5.168, 5.169, 5.171, 5.172], FALL),
        ([20, 19, 10, 4, 2.2, 2, 2.6, 4, 5.5, 6.6, 7.1, 7.2, 7.15, 7.0, 6.85, 6.7, 6.6], THREE),
    ],
)
def test_a_smooth_bend_is_not_taken_for_noise(rankme, expected):
    assert names(phases_of(rankme)) == expected


@pytest.mark.parametrize(
    ("rankme", "expected", "odd"),
    [
        ([300, 303, 298, 600, 301, 299], [], [3]),
        ([300, 303, 298, 301, 380], [], [4]),
        ([100, 130, 600, 210, 270, 340], ["expansion"], [2]),
        ([400, 20, 500, 800, 900], ["warmup", "expansion"], []),
        ([400, 20, 300, 800, 300], THREE, []),
    ],
)
def test_one_odd_checkpoint_of_a_few_makes_no_phase(rankme, expected, odd):
    phases, outliers = detect_phases(np.arange(len(rankme)), np.array(rankme, float), None, from_init=True)
    assert (names(phases), outliers) == (expected, odd)


def test_a_steady_rise_over_five_uncertain_checkpoints_is_found():
    assert names(phases_of([13.87, 7.98, 9.24, 11.17, 11.46], uncertainty=0.04)) == ["warmup", "expansion"]


def test_the_step_at_which_a_training_began_is_no_outlier():
    level, falling = ([900, *through([300, end], 20)] for end in (300, 200))
    assert phases_of(level) == []
    assert [(p.name, p.start, p.end) for p in phases_of(level, x=range(21), first_is_sound=True)] == [("warmup", 0, 1)]
    assert [(p.name, p.rankme_start) for p in phases_of(falling)] == [("warmup", 900)]


@pytest.mark.parametrize("rankme", [[66, 27, 24, 49], [207, 355, 151, 129], [29, 33, 167, 57], [54, 34, 54, 55]])
@pytest.mark.parametrize("from_init", [False, True])
def test_a_phase_does_not_take_in_a_doubtful_move_the_other_way(rankme, from_init):
    for phase in phases_of(rankme, from_init=from_init, uncertainty=0.05):
        assert (phase.rankme_end > phase.rankme_start) == (phase.name == "expansion")


def test_a_rise_that_slows_down_is_no_plateau():
    rankme = [7.605, 3.615, 1.918, 2.246, 2.307, 3.941, 4.657, 5.099, 5.408, 5.401, 5.748, 5.852, 5.891]
    assert phases_of(rankme, uncertainty=0.04)[1].rankme_end > 5


@pytest.mark.parametrize(("fall", "noise"), [(0.08, 0.003), (0.17, 0.01)])
def test_a_slight_compression_after_a_deep_collapse_is_found(fall, noise):
    assert slight_compression_rate(np.random.default_rng(0), 40, fall, noise) >= 0.9


@pytest.mark.parametrize(("size", "too_few"), [(3, True), (9, True), (10, False)])
def test_a_short_series_without_a_phase_is_too_few_to_tell(size, too_few):
    assert too_few_to_tell(np.arange(float(size)), through([300, 300], size)) is too_few


FLAT_OR_FALLING = [shape for shape, (_, phases) in SHAPES.items() if phases != THREE]
PAPERS = [shape for shape in SHAPES if shape not in FLAT_OR_FALLING]


def pooled_rates(shapes, size, rho, trials):
    rng = np.random.default_rng(0)
    return np.mean([phase_rates(rng, trials, shape, size, rho, odd) for shape in shapes for odd in OUTLIERS], axis=0)


@pytest.mark.parametrize("rho", [0, 0.8])
@pytest.mark.parametrize("size", [10, 25])
def test_a_flat_or_falling_curve_rarely_gets_a_false_phase(size, rho):
    assert pooled_rates(FLAT_OR_FALLING, size, rho, 4)[0] <= 0.05


@pytest.mark.parametrize("rho", [0, 0.8])
def test_the_papers_shape_gets_exactly_its_three(rho):
    assert pooled_rates(PAPERS, 25, rho, 4)[1] >= 0.9


def test_a_steady_fall_over_many_even_steps_is_one_phase():
    assert phase_rates(np.random.default_rng(0), 10, "falls in a line over steps", 1500, 0.8, "anywhere") == (0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("shape", FLAT_OR_FALLING)
@pytest.mark.parametrize(("size", "trials"), [(10, 100), (25, 100), (60, 50), (154, 25), (1500, 25), (15_000, 25)])
def test_no_flat_or_falling_shape_gets_false_phases_at_any_length(shape, size, trials):
    assert pooled_rates([shape], size, 0.8, trials)[0] <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize("shape", PAPERS)
def test_each_form_of_the_papers_shape_gets_exactly_its_three(shape):
    assert pooled_rates([shape], 25, 0.8, 50)[1] >= 0.9
