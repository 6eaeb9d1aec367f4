"""A run's rows as curves."""

import pytest

from phasetrace import GRPO, Accuracy, Parity, Scratch, train
from phasetrace.recipes.framework.curves import read_curves


@pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")
def test_rl_that_never_moves_the_weights_still_has_its_accuracies(tmp_path):
    task = Parity(bits=6, test_size=8)
    objective = GRPO(task, reward=lambda completions: [0.0] * len(completions), prompts=2, group_size=2)
    measure = Accuracy(task, temperatures=[0])
    run = train(Scratch(layers=1, width=16), objective, measures=measure, steps=3, measure_at=1, out=tmp_path)
    accuracies = read_curves(run).curve("greedy")
    assert 0 <= accuracies[0] <= 1 and accuracies == accuracies[:1] * 4
