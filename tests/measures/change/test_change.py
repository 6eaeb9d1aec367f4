"""`Change` on planted changes, beside plain computations with two models."""

import numpy as np
import peft
import pytest
import torch

from phasetrace import LM, Change, Geometry, PhasetraceError, PhasetraceWarning, compare_stages, trace
from phasetrace.models.effective_weights import effective_weights
from phasetrace.runs.run import every_series

from support import tiny
from support.adapters import edit_json

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")

TEXTS = tiny.texts(120)


def traced(tmp_path, before, after, texts=TEXTS, **options):
    folders = [tiny.save(tmp_path / f"checkpoint-{step}", built=model) for step, model in enumerate((before, after))]
    geometry = Geometry(texts, **options)
    run = trace(folders, [geometry, Change(geometry)], tmp_path / "run")
    assert not run.failures()
    return run


def values(run, metric, step=1):
    return {row["variant"]: row["value"] for row in run.rows() if row["metric"] == metric and row["step"] == step}


@torch.no_grad()
def plain_kl(before, after):
    texts = [torch.tensor([tiny.tokenizer()(text)["input_ids"]]) for text in TEXTS]
    old, new = (torch.stack([model(ids).logits[0, -1] for ids in texts]).log_softmax(1) for model in (before, after))
    return (old.exp() * (old - new[:, : old.shape[1]])).sum(dim=1).numpy()


@pytest.mark.parametrize(
    ("architecture", "settings", "options"),
    [
        ("gpt2", {}, {}),
        ("gemma2", {"final_logit_softcapping": 1.5}, {"layers": 1}),
        ("opt", {}, {"pooling": "mean"}),
        ("mixtral", {}, {"final_norm": False}),
    ],
)
def test_the_kl_is_that_of_two_whole_models(tmp_path, architecture, settings, options):
    models = [tiny.model(architecture, seed, **settings) for seed in (0, 1)]
    run, expected = traced(tmp_path, *models, **options), plain_kl(*models)
    assert values(run, "kl") == {"last": pytest.approx(expected.mean(), abs=1e-4)}
    assert np.sort(run.arrays(run.checkpoints()[1], "change")["last/kl"]) == pytest.approx(np.sort(expected), abs=1e-4)
    largest = (run.path / "report.html").read_text().partition("Largest KL")[2].partition("<td>")[2]
    assert largest.startswith(f"text {expected.argmax() + 1}<")
    itself = [values(run, metric, 0) for metric in ("cka", "neighbour_overlap", "subspace_overlap", "kl")]
    assert [list(found.values()) for found in itself] == [[pytest.approx(value, abs=1e-9)] for value in (1, 1, 1, 0)]
    assert set(values(run, "weight_change", 0).values()) == {0}


def test_an_edit_of_one_block_is_found_there_and_no_earlier(tmp_path, cli):
    edited = tiny.model("llama")
    weight = edited.model.layers[1].mlp.down_proj.weight.data
    size, update = weight.norm(), 0.1 * torch.randn_like(weight) * (torch.arange(48) < 12)
    weight += update
    run = traced(tmp_path, tiny.model("llama"), edited, layers="all")
    for metric in ("cka", "neighbour_overlap", "subspace_overlap"):
        moved = [layer for layer, value in values(run, metric).items() if value < 1 - 1e-9]
        assert moved == ["layer-2", "last-prenorm", "last"]
    change = {variant: value for variant, value in values(run, "weight_change").items() if value}
    assert list(change) == ["all", "block-2", "kind:mlp.down_proj"]
    rank = (update.norm() / torch.linalg.matrix_norm(update, 2)) ** 2
    found = run.arrays(run.checkpoints()[1], "change")["weights/model.layers.1.mlp.down_proj.weight"]
    assert found == pytest.approx([float(update.norm() / size), float(rank), 0.75], rel=1e-3)
    page = (run.path / "report.html").read_text()
    assert (
        "first differ at layer-2" in page
        and "only block-2 moved. Of the kinds of matrix, only mlp.down_proj moved" in page
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_lora_of_rank_four(tmp_path, dtype):
    base = tiny.save(tmp_path / "base")
    config = peft.LoraConfig(r=4, target_modules=["query_key_value"], init_lora_weights=False)
    peft.get_peft_model(tiny.model(), config).save_pretrained(tmp_path / "tuned", save_embedding_layers=False)
    edit_json(tmp_path / "tuned" / "adapter_config.json", base_model_name_or_path=str(base))
    run = trace(tmp_path / "tuned", Change(TEXTS, against=base), tmp_path / "run", dtype=dtype)
    ranks = values(run, "update_rank", None)
    assert list(ranks) == ["all", "block-1", "block-2", "block-3", "kind:attention.query_key_value"]
    assert all(1.5 < rank <= 4 for rank in ranks.values())


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"use_dora": True}),
        ("llama", {"modules_to_save": ["lm_head"]}),
        ("mixtral", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
)
def test_an_adapted_models_weights_are_its_merged_ones(architecture, settings):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **settings)
    adapted = peft.get_peft_model(tiny.model(architecture), config)
    for weight in adapted.parameters():
        weight.data += 0.1 * weight.requires_grad
    found = {weight.name: weight.values.clone() for weight in effective_weights(adapted, None)}
    torch.testing.assert_close(found, {name: each.data for name, each in adapted.merge_and_unload().named_parameters()})


def test_one_coordinate_scaled_by_a_hundred_is_named(tmp_path):
    edited = tiny.model("llama")
    edited.model.norm.weight.data[7] *= 100
    run = traced(tmp_path, tiny.model("llama"), edited, layers="all")
    rankme = compare_stages(run)[0]
    assert sum(rankme.parts.values()) == pytest.approx(rankme.after - rankme.before)
    assert rankme.parts["top"] == pytest.approx(rankme.after - rankme.before, rel=0.05)
    page = (run.path / "report.html").read_text()
    assert "of that is one direction, which at checkpoint-1 is coordinate 7" in page
    assert "It fell after the final norm" in page and "did not clearly move before it" in page


def test_a_rotation_that_the_head_undoes(tmp_path):
    rotated = tiny.model("llama")
    rotation = torch.linalg.qr(torch.randn(32, 32))[0]
    for name, weight in rotated.named_parameters():
        if weight.ndim == 2:
            weight.data = rotation.T @ weight if "o_proj" in name or "down_proj" in name else weight @ rotation
    run = traced(tmp_path, tiny.model("llama"), rotated)
    found = [values(run, metric)["last"] for metric in ("cka", "neighbour_overlap", "kl")]
    assert found == pytest.approx([1, 1, 0], abs=1e-6) and values(run, "subspace_overlap")["last"] < 0.5
    assert not compare_stages(run)[0].significant


def test_models_of_different_width(tmp_path):
    models = tiny.model(), tiny.model(hidden_size=16, vocab_size=100)
    run = traced(tmp_path, *models)
    metrics = [row["metric"] for row in run.rows() if row["measure"] == "change" and row["step"]]
    assert metrics == ["cka", "neighbour_overlap", "kl"]
    assert values(run, "kl")["last"] == pytest.approx(plain_kl(*models).mean(), abs=1e-4)


@pytest.mark.parametrize("edit", ["added tokens", "untied"])
def test_an_edited_head_counts_however_it_is_stored(tmp_path, edit):
    before, after = tiny.model("gpt2"), tiny.model("gpt2", tie_word_embeddings=edit != "untied")
    after.load_state_dict(before.state_dict())
    after.resize_token_embeddings(96 + 2 * (edit == "added tokens"))
    after.lm_head.weight.data *= 1.5
    moved = {kind: value for kind, value in values(traced(tmp_path, before, after), "weight_change").items() if value}
    assert (
        moved["kind:lm_head" if edit == "untied" else "kind:transformer.wte"] == pytest.approx(0.5) and len(moved) == 2
    )


def test_settings_that_are_not_given_are_the_geometrys(tmp_path):
    measures = [Change(layers=1), Geometry(TEXTS, max_tokens=4, pooling="mean")]
    settings = every_series(trace(tiny.save(tmp_path / "model"), measures, tmp_path / "run"))[0].settings
    assert [settings[name] for name in ("texts", "max_tokens", "pooling", "layers")] == [120, 4, "mean", [1]]


def test_another_vocabulary_has_no_kl(tmp_path, monkeypatch):
    base = tiny.save(tmp_path / "base")
    monkeypatch.setattr(tiny, "WORDS", tiny.WORDS[::-1])
    with pytest.warns(PhasetraceWarning, match="there is no KL"):
        run = trace(tiny.save(tmp_path / "other"), Change(TEXTS, against=base), tmp_path / "run")
    assert values(run, "cka", None) and not values(run, "kl", None)


def test_a_massive_activation_is_found_and_rankme_given_without_it(tmp_path):
    edited = tiny.model("llama")
    edited.model.embed_tokens.weight.data[tiny.tokenizer().convert_tokens_to_ids("w5"), 9] = 20_000
    texts = [f"{text} w5" if number % 12 == 5 else text for number, text in enumerate(TEXTS)]
    run = traced(tmp_path, tiny.model("llama"), edited, texts, layers=[1, "last"])
    expected = [np.delete(LM(edited, tiny.tokenizer()).features(texts, layer=layer), 9, 1) for layer in (1, "last")]
    spectra = [np.linalg.eigvalsh(np.cov(matrix.T)) for matrix in expected]
    rankmes = [np.exp(-np.sum(each / each.sum() * np.log(each / each.sum()))) for each in spectra]
    assert list(values(run, "rankme_without_massive").values()) == pytest.approx(rankmes, rel=1e-4)
    assert not values(run, "rankme_without_massive", 0) and values(run, "rankme")["layer-1"] < 1.1
    page = (run.path / "report.html").read_text()
    assert "massive activations in coordinate 9" in page and "on the token &#39;w5" in page
    rare = [*(text.replace("w5 ", "w6 ").removesuffix("w5") for text in TEXTS), "w1 w5 w2"]
    by_token = trace(run.checkpoints()[1], Geometry(rare, layers=1, pooling="tokens"), tmp_path / "tokens")
    assert values(by_token, "rankme_without_massive")["layer-1"] > 10
    inner = trace(run.checkpoints()[1], Geometry(texts, layers=1), tmp_path / "inner")
    assert "It is coordinate 9 and fires on the token &#39;w5" in (inner.path / "report.html").read_text()


def test_a_direction_that_follows_the_length_and_its_tokens(tmp_path):
    model = tiny.model("gpt2", tie_word_embeddings=False)
    direction = torch.tensor([1.0, -1.0] * 16)
    model.transformer.wpe.weight.data += 2 * (torch.arange(64.0)[:, None] - 10) * direction
    model.lm_head.weight.data[8] = 0.2 * direction
    run = trace(tiny.save(tmp_path / "model", built=model), Geometry(TEXTS), tmp_path / "run")
    page = (run.path / "report.html").read_text()
    assert "It follows the text&#39;s length." in page and ">&#39;w5&#39; " in page


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (TEXTS[:5], {}, "at least 20"),
        (TEXTS, {"pooling": "tokens"}, "one vector a text"),
        (TEXTS, {"against": 3}, "first"),
    ],
)
def test_what_cannot_be_compared_is_refused(tmp_path, texts, options, message):
    with pytest.raises(PhasetraceError, match=message):
        trace(tiny.save(tmp_path / "model"), Change(texts, **options), tmp_path / "run")
