"""A task and a reward of your own, pretrained and then trained by GRPO, from Python.

python examples/own_task.py runs/sums
"""

import sys
from itertools import accumulate

from phasetrace import GRPO, NTP, Accuracy, Geometry, Problem, Scratch, Task, train


class SumOfDigits(Task):
    """The last digit of a sum. A long demonstration shows that of every running sum."""

    vocabulary = (*"0123456789=", "####")  # Leave this out, and a tokenizer is trained on the demonstrations.

    def draw(self, rng):
        digits = [rng.randrange(10) for _ in range(8)]
        *sums, last = (str(total % 10) for total in accumulate(digits))
        prompt = " ".join(map(str, digits)) + " ="
        return Problem(prompt, answer=last, long=f"{' '.join(sums)} #### {last}", short=f"#### {last}")


def one_marker(completions, **columns):
    """A reward function as TRL's GRPOTrainer takes them."""
    return [float(text.count("####") == 1) for text in completions]


if __name__ == "__main__":
    out, task = sys.argv[1], SumOfDigits()
    measures = [Geometry(task.probe()), Accuracy(task, temperatures=[0, 1])]
    pretraining = NTP(task.demonstrations(p_long=0.25))
    base = train(Scratch("mistral"), pretraining, measures=measures, steps=1500, learning_rate=2e-3, out=f"{out}/ntp")
    grpo = GRPO(task, reward=["answer", one_marker], reward_weights=[1, 0.1])
    run = train(base.checkpoints()[-1], grpo, measures=measures, steps=100, out=f"{out}/grpo")
    print(f"Open {run.path / 'report.html'}")
