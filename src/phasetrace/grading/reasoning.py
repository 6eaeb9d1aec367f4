"""Telling a model's reasoning from the answer that follows it."""

import re

# How families of models open and close their reasoning.
TAGS = (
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
OPENING = re.compile("|".join(re.escape(opening) for opening, _ in TAGS))
# A sampler that drops special tokens leaves this word of gpt-oss's closing tag.
CLOSING = re.compile("|".join([*(re.escape(closing) for _, closing in TAGS), "assistantfinal"]))
END_OF_TEXT = re.compile(r"</s>|<end_of_turn>|<turn\|>|<\|(?:endoftext|im_end|eot_id|end_of_text|end|return)\|>")
_SPECIAL_TOKEN = re.compile(r"<[|｜][\w▁]{1,40}[|｜]>")
_TAGGED = re.compile(r"<answer>((?:(?!</?answer>).)*)</answer>", re.DOTALL)


def reasoning_end(text: str) -> int | None:
    """Where the answer begins: 0 if there is no reasoning, and None if the text ends inside it.

    A closing tag counts by itself, since a chat template may have written the opening one.
    """
    end = max((found.end() for found in CLOSING.finditer(text)), default=0)
    return None if OPENING.search(text, end) else end


def after_reasoning(text: str) -> str | None:
    """What a reader is meant to see, without special tokens. None if the text ends inside its reasoning."""
    if (end := reasoning_end(text)) is None:
        return None
    return _SPECIAL_TOKEN.sub("", END_OF_TEXT.split(text[end:], maxsplit=1)[0])


def opening_at_end(prompt: str) -> str:
    """The tag with which a prompt ends, if the completion begins inside the reasoning. Otherwise nothing."""
    return next((opening for opening, _ in TAGS if prompt.rstrip().endswith(opening)), "")


def tagged_answers(text: str) -> list[str]:
    """What stands between each `<answer>` and its `</answer>`, without repeats."""
    return list(dict.fromkeys(found.strip() for found in _TAGGED.findall(text) if found.strip()))
