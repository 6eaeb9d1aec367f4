import pytest
import torch

from phasetrace import NTP, Geometry, Parity, RankPenalty, Scratch, Spectrum, train
from phasetrace.training.objectives.rank_penalty import BatchRankPenalty

from support import training

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")


def gradient(penalty, states, parts=1):
    pieces = states.chunk(parts)
    pull = BatchRankPenalty(penalty, pieces)
    return pull, torch.autograd.grad(sum(map(pull, pieces)), states)[0]


@pytest.mark.parametrize("shape", [(40, 6), (5, 12)])
@pytest.mark.parametrize(("direction", "sign"), [("down", 1), ("up", -1)])
def test_the_gradient_is_that_of_the_log_of_rankme(shape, direction, sign):
    noise = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    states = (noise * torch.arange(1, shape[1] + 1) + 100).requires_grad_()
    shares = torch.linalg.svdvals(states - states.mean(dim=0))[: shape[0] - 1].square()
    entropy = torch.special.entr(shares / shares.sum()).sum()
    pull, found = gradient(RankPenalty(direction, 0.3), states, parts=3)
    assert torch.allclose(found, torch.autograd.grad(sign * 0.3 * entropy, states)[0], atol=1e-10)
    assert pull.rankme == pytest.approx(Spectrum.from_features(states.detach().numpy()).rankme())


def test_equal_eigenvalues_one_state_and_a_target_that_is_met_give_no_gradient():
    even, uneven = torch.cat([torch.eye(4), -torch.eye(4)]), torch.eye(4) * torch.arange(1, 5)
    cases = [(even, "down", None), (even[:1], "up", None), (torch.ones(9, 4), "up", None)]
    for states, direction, target in [*cases, (uneven, "up", 1.5), (uneven, "down", 3.5)]:
        assert gradient(RankPenalty(direction, target=target), states.clone().requires_grad_())[1].abs().max() < 1e-7
    assert gradient(RankPenalty("up", target=3.5), uneven.requires_grad_())[1].abs().max() > 1e-3


@pytest.mark.parametrize("name", training.NAMES)
def test_every_objective_takes_it_however_its_batch_is_split(name, tmp_path):
    def gradients(out, **settings):
        lm = training.lm()
        with training.gradients_of(lm.model) as found:
            train(lm, training.objective(name), steps=1, max_grad_norm=0, out=tmp_path / out, **settings)
        return found

    penalty = RankPenalty("up", 1.0)
    whole = gradients("whole", rank_penalty=penalty)
    training.assert_close(gradients("split", rank_penalty=penalty, micro_batch_size=2), whole)
    assert (whole[0] - gradients("plain")[0]).norm() > 0.05 * whole[0].norm()


def test_it_moves_the_rankme_of_held_out_texts(tmp_path, cli):
    task, ends = Parity(10), []
    for name, penalty in (("down", RankPenalty("down")), ("none", None), ("up", RankPenalty("up"))):
        objective, watch = NTP(task.demonstrations(), batch_size=16), Geometry(task.probe())
        settings = {"steps": 60, "measure_at": [], "save_at": [], "rank_penalty": penalty, "out": tmp_path / name}
        run = train(Scratch(width=32), objective, measures=watch, **settings)
        ends.append([row["value"] for row in run.rows() if row["metric"] == "rankme"][-1])
    assert 1.2 * ends[0] < ends[1] < ends[2] / 1.2 and run.steps()[-1]["batch_rankme"] > run.steps()[0]["batch_rankme"]
    (tmp_path / "ntp.toml").write_text('steps = 1\n[rank_penalty]\ndirection = "sideways"\n[task]\nname = "parity"')
    assert "'up' or 'down'" in cli("train", tmp_path / "ntp.toml", "--out", tmp_path / "run").err
