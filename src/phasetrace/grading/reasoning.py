"""Separating a model's reasoning, in tags such as `<think>`, from the answer that follows it."""

import re

# How families of models open and close their reasoning.
REASONING_TAGS = (
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<reasoning>", "</reasoning>"),
    ("<thought>", "</thought>"),
    ("<seed:think>", "</seed:think>"),
    ("◁think▷", "◁/think▷"),
    ("[THINK]", "[/THINK]"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
    ("<|content_thinking|>", "<|content_text|>"),
    ("to=self<|message|>", "to=user<|message|>"),
)
OPENING_TAG = re.compile("|".join(re.escape(opening) for opening, _ in REASONING_TAGS))
# A sampler that drops special tokens leaves this word of gpt-oss's closing tag.
CLOSING_TAG = re.compile("|".join([*(re.escape(closing) for _, closing in REASONING_TAGS), "assistantfinal"]))
END_OF_TEXT = re.compile(r"</s>|<end_of_turn>|<turn\|>|<\|(?:endoftext|im_end|eot_id|end_of_text|end|return)\|>")
_SPECIAL_TOKEN = re.compile(r"<[|｜][\w▁]{1,40}[|｜]>")
_TAGGED = re.compile(r"<answer>((?:(?!</?answer>).)*)</answer>", re.DOTALL)


def reasoning_end(text: str) -> int | None:
    """Return the index at which the answer begins: 0 if there is no reasoning, and None if the text ends inside it.

    A closing tag counts by itself, since a chat template may have written the opening one.
    """
    end = max((match.end() for match in CLOSING_TAG.finditer(text)), default=0)
    return None if OPENING_TAG.search(text, end) else end


def after_reasoning(text: str) -> str | None:
    """Return the text that follows the reasoning, without special tokens; or None if the reasoning never ends."""
    if (end := reasoning_end(text)) is None:
        return None
    return _SPECIAL_TOKEN.sub("", END_OF_TEXT.split(text[end:], maxsplit=1)[0])


def opening_tag_at_end(prompt: str) -> str:
    """Return the opening tag that a prompt ends with, or "". After such a tag the completion begins as reasoning."""
    return next((opening for opening, _ in REASONING_TAGS if prompt.rstrip().endswith(opening)), "")


def tagged_answers(text: str) -> list[str]:
    """Return the distinct texts that stand between `<answer>` and `</answer>`."""
    return list(dict.fromkeys(answer.strip() for answer in _TAGGED.findall(text) if answer.strip()))
