"""Finding a model's context length, and keeping texts within it."""

import pytest
import transformers

from phasetrace import LM, Accuracy, load_task
from phasetrace.models.context_length import context_length
from phasetrace.models.tokenization.tokens import Tokens

from support import letters, tiny


def test_a_shortened_text_keeps_its_bos():
    lm = LM(tiny.model(), tiny.tokenizer("<bos> $A"))
    cut = lm.fit_to_context(Tokens([1, *range(3, 93)], range(89, 91)))
    assert (cut.ids, list(cut.scored)) == ([1, *range(29, 93)], [63, 64])


def test_a_question_that_is_too_long_costs_only_itself():
    rows = [{"question": "x" * length, "answer": "seven"} for length in (1, 2, 3, 600)]
    words = letters.tokenizer(words=["seven"])
    result = Accuracy(load_task("short-answer", rows), temperatures=[0])(LM(letters.saying(words, ["seven"]), words))
    found = {row["metric"]: row["value"] for row in result.rows if row["variant"] == "greedy"}
    assert (found["accuracy"], found["accuracy_at_most"]) == (0.75, 1)
    assert result.notes == ["1 prompt longer than the model's context, and so not answered."]


@pytest.mark.parametrize(
    ("architecture", "settings", "length"),
    [
        ("gpt2", {"n_positions": 48}, 48),
        ("mpt", {"max_seq_len": 48}, 48),
        ("dbrx", {"max_seq_len": 48}, 48),
        ("rwkv", {"context_length": 48}, 48),
        ("whisper", {"max_target_positions": 48}, 48),
        ("gemma3", {"text_config": {"max_position_embeddings": 48}}, 48),
        ("llama", {"max_position_embeddings": 48, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}, 96),
        ("mamba", {}, None),
    ],
)
def test_a_context_is_found_under_any_name(architecture, settings, length):
    assert context_length(transformers.AutoConfig.for_model(architecture, **settings)) == length
