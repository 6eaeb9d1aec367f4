"""Small data for every objective, and a way to see the gradients of a training."""

from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from phasetrace import DPO, GRPO, LM, NTP, REINFORCE, SFT, Problems, STaR

from support import tiny

CHAT = (
    "{% for m in messages %}{{ 'w90' if m.role == 'user' else 'w91' }} {{ m.content }} <eos> {% endfor %}"
    "{{ 'w91' if add_generation_prompt else '' }}"
)


def lm(architecture="gpt2", seed=0, template=None, **overrides):
    """Its EOS is likely enough that samples differ in length. Dropout is off unless asked for."""
    quiet = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0) if architecture == "gpt2" else {}
    model = tiny.model(architecture, seed, **quiet | overrides)
    with torch.no_grad():
        usual = model(torch.arange(96).view(12, 8), output_hidden_states=True).hidden_states[-1].mean(dim=(0, 1))
        model.get_output_embeddings().weight[0] = 3 * usual / usual.square().sum()
    return LM(model, tiny.tokenizer(template, pad_token="<eos>"))


def pairs(count=12):
    prompts, chosen, rejected = (tiny.texts(count, seed, longest) for seed, longest in ((1, 12), (2, 9), (3, 9)))
    return [
        {"prompt": p, "chosen": f" {c}", "rejected": f" {r}"} for p, c, r in zip(prompts, chosen, rejected, strict=True)
    ]


def answers(count=12):
    return [{"prompt": row["prompt"], "completion": row["chosen"]} for row in pairs(count)]


def prompts(count=12):
    return [{"prompt": row["prompt"]} for row in pairs(count)]


def low_words(completion_ids, **_):
    """1 for a completion that starts with a low id: some groups are mixed, and some are not."""
    return [float(ids[0] < 40) for ids in completion_ids]


def objective(name, **settings):
    sampled = {"reward": low_words, "max_new_tokens": 8}
    kind, data, usual = {
        "ntp": (NTP, tiny.texts(12), {"batch_size": 8, "block_tokens": 5}),
        "sft": (SFT, answers(), {"batch_size": 8}),
        "dpo": (DPO, pairs(), {"batch_size": 8}),
        "star": (STaR, None, {"prompts": 24, "round_steps": 4, "batch_size": 8, **sampled}),
        "reinforce": (REINFORCE, None, {"prompts": 8, **sampled}),
        "grpo": (GRPO, None, {"prompts": 2, "group_size": 4, "updates": 2, "beta": 0.1, **sampled}),
    }[name]
    return kind(data or Problems(prompts(), test_size=0), **usual | settings)


NAMES = ["ntp", "sft", "dpo", "star", "reinforce", "grpo"]


@contextmanager
def gradients_of(model, then_apply=None):
    """The whole gradient at each optimizer step, as one vector. The step is taken with those of `then_apply`."""
    found = []

    def keep(*_):
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        found.append(torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights]))
        if then_apply:
            for weight, part in zip(
                weights, then_apply[len(found) - 1].split([w.numel() for w in weights]), strict=True
            ):
                weight.grad.copy_(part.view_as(weight))

    with register_optimizer_step_pre_hook(keep):
        yield found


def assert_close(ours, theirs, tolerance=1e-4):
    assert len(ours) == len(theirs) and theirs[0].norm() > 0
    for tensor, other in zip(ours, theirs, strict=True):
        assert (tensor - other).norm() <= tolerance * other.norm()


def saved_weights(checkpoint):
    return safetensors.torch.load_file(next(Path(checkpoint.source).glob("*.safetensors")))


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
