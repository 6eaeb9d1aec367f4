"""Any module gives the features, losses and samples of its own plain forward pass."""

import numpy as np
import pytest
import torch
from torch import nn

from phasetrace import LM, Geometry, Loss, PhasetraceError
from phasetrace.models.plain.adapter import PlainModel

from support import plain, tiny

RAGGED = [row[: 1 + index % 10].tolist() for index, row in enumerate(plain.IDS)]


@pytest.mark.parametrize("style", plain.STYLES)
def test_features_and_the_loss_are_those_of_the_plain_pass(style):
    model, ids = plain.model(style), torch.as_tensor(plain.IDS)
    lm, inputs = LM(model), plain.head_inputs(model).numpy()
    assert (lm.num_layers(), lm.vocabulary_size, lm.token_limit(99)) == (2, plain.SIZE, plain.CONTEXT)
    last = np.stack([inputs[index, len(row) - 1] for index, row in enumerate(RAGGED)])
    assert lm.features(RAGGED) == pytest.approx(last, abs=1e-5)
    assert lm.features(ids, pooling="mean") == pytest.approx(inputs.mean(axis=1), abs=1e-5)
    with torch.no_grad():
        for layer in (0, 1):
            assert lm.features(ids, layer=layer) == pytest.approx(model.states(ids)[layer][:, -1].numpy(), abs=1e-5)
        logits = model.logits(torch.as_tensor(inputs))[:, :-1]
    expected = nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()).item()
    assert Loss(plain.IDS)(lm).rows[0]["value"] == pytest.approx(expected, rel=1e-5)
    assert lm.self_checks.outcomes["batches of texts"] == "used"
    assert lm.self_checks.outcomes["logits in chunks"] == "used" or style == "einsum"


def test_a_head_of_zeros_is_told_from_a_second_head():
    class TwoHeads(plain.Model):
        def forward(self, ids):
            states = self.states(ids)
            return self.head(self.norm(states[-1])), self.layers["0"].qkv(states[0])

    nn.init.zeros_((model := TwoHeads()).head.weight)
    assert LM(model).features(plain.IDS) == pytest.approx(plain.head_inputs(model)[:, -1].numpy(), abs=1e-5)


def test_a_head_on_the_last_position_keeps_the_trimmed_block():
    lm = LM(plain.model("last only"))
    lm.features(RAGGED)
    assert lm.self_checks.outcomes["a trimmed last block"] == "used"


class Encoder(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first)
        self.embed, self.positions, self.out = nn.Embedding(30, 16), nn.Embedding(10, 16), nn.Linear(16, 30)
        self.encoder, self.batch_first = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False), batch_first

    def states(self, ids):
        x, mask = (
            self.embed(ids) + self.positions(torch.arange(ids.shape[1])),
            nn.Transformer.generate_square_subsequent_mask(ids.shape[1]),
        )
        return self.encoder(x, mask) if self.batch_first else self.encoder(x.transpose(0, 1), mask).transpose(0, 1)

    def forward(self, ids):
        return self.out(self.states(ids))


@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_own_transformer_has_layers_only_if_its_rows_come_first(batch_first):
    model = Encoder(batch_first).eval()
    lm, expected = LM(model), model.states(torch.as_tensor(plain.IDS))[:, -1].detach().numpy()
    assert lm.features(plain.IDS) == pytest.approx(expected, abs=1e-5) and lm.token_limit(99) == 10
    if batch_first:
        assert lm.num_layers() == 3
    else:
        with pytest.raises(PhasetraceError, match="blocks= or --blocks"):
            lm.features(plain.IDS, layer=1)


def test_a_head_that_torch_does_not_multiply_by_must_be_named():
    class Kernel(nn.Linear):
        def forward(self, x):
            return (x[..., None, :] * self.weight).sum(-1)

    model = plain.model()
    model.head = Kernel(plain.SIZE, plain.SIZE)
    with pytest.raises(PhasetraceError, match="head was not found"):
        LM(model)
    expected = plain.head_inputs(model)[:, -1].numpy()
    for head, blocks in [("head", "layers"), (model.head, model.layers)]:
        assert LM(PlainModel(model, head, blocks)).features(plain.IDS) == pytest.approx(expected, abs=1e-5)
    with pytest.raises(PhasetraceError, match="no module 'lm_head'"):
        PlainModel(model, "lm_head")


def test_a_hugging_face_model_inside_a_module_gives_its_own_numbers_and_samples():
    class Wrapper(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, ids):
            return self.inner(ids)

    direct, texts = LM(tiny.model(), tiny.tokenizer()), tiny.texts(12)
    wrapped = LM(Wrapper(direct.model), direct.tokenizer)
    for layer in (1, "last"):
        assert wrapped.features(texts, layer=layer) == pytest.approx(direct.features(texts, layer=layer), abs=1e-4)
    assert wrapped.sample(texts[:2], 2, max_new_tokens=4) == direct.sample(texts[:2], 2, max_new_tokens=4)


def test_half_precision_keeps_its_shortcuts():
    lm = LM(plain.model().bfloat16())
    assert lm.features(RAGGED).shape == (60, plain.SIZE) and set(lm.self_checks.outcomes.values()) == {"used"}


def test_what_cannot_work_is_refused_by_its_cause():
    class NeedsTargets(plain.Model):
        def forward(self, ids, targets):
            return super().forward(ids)

    class OnlyLoss(plain.Model):
        def forward(self, ids):
            return super().forward(ids).sum()

    for model, cause in [
        (NeedsTargets(), "with token ids alone"),
        (OnlyLoss(), "must return logits"),
        ("gpt", "Module"),
    ]:
        with pytest.raises(PhasetraceError, match=cause):
            LM(model)
    with pytest.raises(PhasetraceError, match="no tokenizer"):
        Geometry(["a b", "c d"])(LM(plain.model()))
