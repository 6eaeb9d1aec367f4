"""Encoding training examples, and which of their tokens are scored."""

import pytest
import transformers

from phasetrace import Examples, PhasetraceError, PhasetraceWarning
from phasetrace.models.tokenization.renderer import Renderer, truncate_examples

from support import tiny
from support import training as small

TURNS = [
    {"role": role, "content": text}
    for role, text in (("user", "w1 w2"), ("assistant", "w3"), ("user", "w4"), ("assistant", "w5 w6"))
]


@pytest.fixture(scope="module")
def pythia():
    return transformers.AutoTokenizer.from_pretrained("EleutherAI/pythia-70m")


def parts(tokenizer, row):
    """The whole text, and its scored tokens."""
    (row,) = Renderer(tokenizer, [tokenizer.eos_token_id]).answers(Examples([row]).rows)
    return tokenizer.decode(row.chosen[-1].ids), [
        tokenizer.decode(sequence.ids[index]) for sequence in row.chosen for index in sequence.scored
    ]


def test_a_trailing_space_moves_to_the_answer(pythia):
    assert parts(pythia, {"prompt": "Answer: ", "completion": "Paris"})[1] == [" Paris", "<|endoftext|>"]
    assert Renderer(pythia, [0]).prompts(["Answer: "]) == [pythia("Answer:")["input_ids"]]


@pytest.mark.parametrize(("prompt", "scored"), [("Ans", "wer"), ("The Ans", " Answer"), ("", "")])
def test_an_answer_that_merges_with_its_prompt_is_still_scored(pythia, prompt, scored):
    whole, found = parts(pythia, {"prompt": prompt, "completion": "wer"})
    assert whole.endswith(f"{prompt}wer<|endoftext|>") and "".join(found) == f"{scored or 'wer'}<|endoftext|>"


@pytest.mark.parametrize("template", ["<bos> $A", "<bos> $A <eos>"])
@pytest.mark.parametrize("chat", [small.CHAT, "{{ bos_token }} " + small.CHAT])
def test_exactly_one_bos_and_one_closing_eos(template, chat):
    tokenizer = tiny.tokenizer(template, chat_template=chat)
    rows = [
        {"text": "w1 w2"},
        {"text": "<bos> w1 w2 <eos>"},
        {"messages": TURNS[:2]},
        {"prompt": "w1", "completion": " w2"},
    ]
    for row in rows:
        words = parts(tokenizer, row)[0].split()
        assert (words.count("<bos>"), words[0], words[-1]) == (1, "<bos>", "<eos>") and words[-2] != "<eos>"
    assert [ids.count(1) for ids in Renderer(tokenizer, [0]).prompts(["w1", "<bos> w1", TURNS[:1], ""])] == [1] * 4


def test_only_the_assistants_turns_are_scored_each_with_its_eos():
    assert parts(tiny.tokenizer(chat_template=small.CHAT), {"messages": TURNS})[1] == [
        "w3",
        "<eos>",
        "w5",
        "w6",
        "<eos>",
    ]


def test_a_template_that_drops_earlier_reasoning():
    dropping = small.CHAT.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
    turns = [TURNS[0], {"role": "assistant", "content": "w8 </think> w3"}, *TURNS[2:]]
    scored = parts(tiny.tokenizer(chat_template=dropping.replace(" <eos>", "<eos>")), {"messages": turns})[1]
    assert scored == ["w8", "<unk>", "w3", "<eos>", "w5", "w6", "<eos>"]


def test_smollm_is_rendered_as_its_own_template_renders_it():
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    whole, scored = parts(tokenizer, {"messages": TURNS})
    assert whole + "\n" == tokenizer.apply_chat_template(TURNS, tokenize=False)
    assert "".join(scored) == "w3<|im_end|>w5 w6<|im_end|>"


def test_alpaca_rows_use_the_chat_template_if_there_is_one(pythia):
    row = {"instruction": "w1", "input": "w2", "output": "w3"}
    assert parts(tiny.tokenizer(chat_template=small.CHAT), row) == ("w90 w1 w2 <eos> w91 w3 <eos>", ["w3", "<eos>"])
    whole, scored = parts(pythia, row)
    assert whole.startswith("### Instruction:\nw1\n\n### Input:\nw2\n") and "".join(scored) == "w3<|endoftext|>"


def test_both_answers_of_a_pair_follow_the_same_tokens(pythia):
    (pair,) = Renderer(pythia, [0]).pairs(Examples([{"prompt": "The Ans", "chosen": "wer", "rejected": " is"}]).rows)
    assert [sequence.scored[0] for sequence in pair.sequences] == [1, 1]


def test_rows_that_are_cut_get_no_eos_and_are_counted():
    rows = [{"prompt": "w1 " * size, "completion": "w2 w3 w4"} for size in (1, 3, 5)]
    groups = Renderer(tiny.tokenizer(), [0]).answers(Examples(rows).rows)
    with pytest.warns(PhasetraceWarning) as warnings:
        kept = [row.chosen for row in truncate_examples(groups, 5, "x").values()]
    assert [sequence.ids[-1] for (sequence,) in kept] == [0, 6] and [list(sequence.scored) for (sequence,) in kept] == [
        [1, 2, 3, 4],
        [3, 4],
    ]
    assert [str(warning.message)[:17] for warning in warnings] == ["2 of 3 rows of x ", "1 row of x left o"]
    with pytest.raises(PhasetraceError, match="Raise max_tokens"):
        truncate_examples(groups, 1, "x")
