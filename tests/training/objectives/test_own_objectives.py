"""Objectives that users write, against their definitions with the plain forward pass."""

import json
import re
from pathlib import Path

import pytest
import torch

from phasetrace import DPO, SFT, Batch, BatchSource, Examples, Objective, PhasetraceError, Run, train

from support import tiny
from support import training as small

MANUAL = (Path(__file__).parents[3] / "docs" / "guides" / "extending.md").read_text().partition("## An objective")[2]
# The manual's classes, without its call of `train`.
SOURCE = "\n".join(block.partition("\ntrain(")[0] for block in re.findall(r"```python\n(.*?)```", MANUAL, re.S))
ROWS = small.answers(8)


def from_manual(name):
    names = {"__name__": __name__}
    exec(SOURCE, names)
    return names[name]


def answer_logprobs(lm, prompt, answer):
    start, ids = lm.tokenizer(prompt)["input_ids"], [*lm.tokenizer(answer)["input_ids"], 0]
    logits = lm.model(torch.tensor([start + ids])).logits[0, len(start) - 1 : -1]
    return logits.log_softmax(-1)[range(len(ids)), ids]


def assert_gradient(tmp_path, objective, loss_of, **settings):
    lm = small.lm()
    expected = torch.autograd.grad(loss_of(lm), list(lm.model.parameters()))
    with small.gradients_of(lm.model) as found:
        train(lm, objective, out=tmp_path / "run", steps=1, max_grad_norm=0, **settings)
    small.assert_close(found, [torch.cat([part.flatten() for part in expected])])


def all_logprobs(lm):
    return torch.cat([answer_logprobs(lm, row["prompt"], row["completion"]) for row in ROWS])


@pytest.mark.parametrize("micro_batch_size", [None, 3])
def test_a_new_objective_has_the_gradient_of_its_definition(tmp_path, micro_batch_size):
    def loss(lm):
        return -(1 + 1e-6 - all_logprobs(lm).exp()).log().mean()

    assert_gradient(tmp_path, from_manual("Unlikelihood")(ROWS), loss, micro_batch_size=micro_batch_size)


def test_a_subclass_of_sft_changes_the_loss_of_each_token(tmp_path):
    class Focal(SFT):
        def token_losses(self, logprobs, ids):
            return -((1 - logprobs.exp()) ** 2) * logprobs

    def loss(lm):
        logprobs = all_logprobs(lm)
        return -((1 - logprobs.exp()) ** 2 * logprobs).mean()

    assert_gradient(tmp_path, Focal(ROWS), loss, micro_batch_size=3)


def test_a_subclass_of_dpo_changes_the_loss_of_each_pair(tmp_path):
    def loss(lm):
        sides = [
            [answer_logprobs(lm, row["prompt"], row[side]).sum() for side in ("chosen", "rejected")] for row in pairs
        ]
        margins = torch.stack([chosen - rejected for chosen, rejected in sides])
        return ((margins - margins.detach() - 5) ** 2).mean()

    pairs = small.pairs(8)
    assert_gradient(tmp_path, from_manual("IPO")(pairs), loss, micro_batch_size=3)


def test_a_mean_in_place_of_one_loss_each_is_refused(tmp_path):
    class Averaged(DPO):
        def losses(self, chosen, rejected):
            return (rejected - chosen).mean()

    with pytest.raises(PhasetraceError, match="one loss for each"):
        train(small.lm(), Averaged(small.pairs()), steps=1, out=tmp_path / "run")


class Counting(Objective):
    def __init__(self, rows, stride=1):
        self.data, self.stride, self._crash_at = Examples(rows), stride, None

    def start(self, context):
        rows = context.tokenize(self.data, self.max_tokens)

        def make_batch(step, state):
            if step == self._crash_at:
                raise KeyboardInterrupt
            position = state.get("position", 0) + self.stride
            return Batch(rows[position].chosen, state={"position": position}, stats={"position": position})

        return BatchSource(make_batch)


def test_its_state_survives_a_stop_and_other_settings_do_not_resume(tmp_path):
    model, settings = tiny.save(tmp_path / "model"), {"steps": 4, "save_at": [2, 4], "out": tmp_path / "run"}
    stopping = Counting(ROWS)
    stopping._crash_at = 2
    with pytest.raises(KeyboardInterrupt):
        train(model, stopping, **settings)
    with pytest.raises(PhasetraceError, match="stride"):
        train(model, Counting(ROWS, stride=2), **settings)
    assert [step["position"] for step in train(model, Counting(ROWS), **settings).steps()] == [1, 2, 3, 4]


def test_a_settings_file_names_it_by_its_file(tmp_path, cli):
    (tmp_path / "mine.py").write_text(SOURCE)
    (tmp_path / "rows.json").write_text(json.dumps(small.answers(30)))
    tables = '[objective]\nname = "mine.py:Unlikelihood"\nbatch_size = 3\n[data]\nsource = "rows.json"\n'
    (tmp_path / "job.toml").write_text(f"steps = 2\n{tables}")
    words = ["train", tmp_path / "job.toml", "--from", tiny.save(tmp_path / "model"), "--out", tmp_path / "run"]
    assert (cli(*words, "--dry-run").status, cli(*words).status) == (0, 0)
    run = Run.open(tmp_path / "run")
    assert run.checkpoints()[-1].stage == "unlikelihood" and run.steps()[-1]["sequences"] == 6
