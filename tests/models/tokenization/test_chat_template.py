"""Every chat template in TRL's package, against rendering each turn as its own prompt and completion."""

import re
from datetime import datetime
from importlib.resources import files

import pytest

from phasetrace import Examples
from phasetrace.models.tokenization.chat_template import turn_ends
from phasetrace.models.tokenization.renderer import Renderer

from support import letters
from support.letters import call, say

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")

TEMPLATES = {path.name[:-6]: path for path in (files("trl") / "chat_templates").iterdir() if path.suffix == ".jinja"}
SPECIAL = re.compile(
    r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|</assistant>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call)>"
)
# From the models' own generation configs.
ENDS = re.compile(
    r"(?:<\|(?:im_end|eot_id|eot|return|call|END_OF_TURN_TOKEN|content_model_end_sampling|user|observation)\|>|<eos>|<turn\|>"
    r"|<\|tool_response>|<｜end▁of▁sentence｜>|<end_of_turn>|<end_of_utterance>|</assistant>|<\|end\|>(?!<\|start))"
)
TOOL = {"name": "tides", "description": "Tide times."}
TOOL["parameters"] = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}}
TOOLS = [{"type": "function", "function": TOOL}]


def conversation(reasoning, calls):
    def answer(index, words, **more):
        thought = f"Thought {index}."
        if reasoning == "inline":
            return say("assistant", f"<think>\n{thought}\n</think>\n\n{words}", **more)
        fields = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), thought) if reasoning else {}
        return say("assistant", words, **fields, **more)

    made = [call("tides", port=f"Harbour{index}") | {"id": f"abcdefgh{index}"} for index in range(calls)]
    results = [say("tool", "Unscored result", name="tides", tool_call_id=tool_call["id"]) for tool_call in made]
    using = [answer(1, "", tool_calls=made), *results] if calls else []
    opening = [say("system", "Unscored rule."), say("user", "Unscored request.")]
    return [*opening, *using, answer(2, "Words 2."), say("user", "Unscored again."), answer(3, "Words 3.")]


def turns_of(tokenizer, row):
    """Each run of scored tokens, with all the tokens before it."""
    (rendered,) = Renderer(tokenizer, [tokenizer.eos_token_id, *turn_ends(tokenizer)]).answers(Examples([row]).rows)
    found = []
    for sequence in rendered.chosen:
        ids, scored = sequence.ids, set(sequence.scored)
        starts, ends = ([index for index in sequence.scored if index + side not in scored] for side in (-1, 1))
        found += [(ids[:start], ids[start : end + 1]) for start, end in zip(starts, ends, strict=True)]
    return found


def reference(tokenizer, messages, tools):
    """Each turn's prompt and completion, or None for one that the template alone does not write whole."""

    def text(count, **options):
        written = tokenizer.apply_chat_template(messages[:count], tools=tools, tokenize=False, **options)
        for format in ("%Y-%m-%d", "%d %B %Y", "%d %b %Y"):
            written = written.replace(datetime.now().strftime(format), datetime(2024, 7, 26).strftime(format))
        return written

    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        prompt, whole = text(index, add_generation_prompt=True), text(index + 1)
        completion = whole[len(prompt) :]
        if not whole.startswith(prompt) or any(
            word not in completion for word in re.findall(r"Harbour\d", str(message))
        ):
            yield None
        elif end := ENDS.search(completion):
            yield prompt.rstrip(" "), prompt[len(prompt.rstrip(" ")) :] + completion[: end.end()]
        else:
            # GLM's turn ends with the token that opens the next message.
            yield prompt, completion + ("<|observation|>" if message.get("tool_calls") else "<|user|>")


@pytest.fixture(scope="module")
def spelling():
    special = {mark for path in TEMPLATES.values() for mark in SPECIAL.findall(path.read_text("utf-8"))}
    return letters.tokenizer(special=sorted(special), bos_token="<bos>")


@pytest.mark.parametrize("name", sorted(TEMPLATES))
def test_the_scored_tokens_are_what_the_model_would_write(spelling, name):
    spelling.chat_template = source = TEMPLATES[name].read_text("utf-8")
    stops = [spelling.eos_token_id, *turn_ends(spelling)]
    reasons = bool(re.search(r"</?think>|\[/THINK\]|<channel\|>|to=self|content_thinking|analysis<", source))
    for reasoning, calls in (
        (None, 0),
        ("field", 0),
        ("inline", 0),
        (None, 1),
        ("field", 1),
        ("inline", 1),
        ("field", 2),
    ):
        messages, tools = conversation(reasoning, calls), TOOLS if calls else None
        turns = turns_of(spelling, {"messages": messages, "tools": tools})
        contexts, written = ([spelling.decode(turn[part]) for turn in turns] for part in (0, 1))
        wanted = ["Words 2.", "Words 3.", *(f"Harbour{index}" for index in range(calls))]
        if reasoning == "inline" or (reasoning and reasons):
            # Llama's templates write nothing but the call in a turn that has one.
            wanted += ["Thought 2.", "Thought 3."]
            wanted += ["Thought 1."] if calls and reasons else []
        case = (reasoning, calls, written)
        assert [word for word in wanted if "".join(written).count(word) != 1] == [], case
        # A template that has a form for calls never gets the stand-in for those that have none.
        assert "<tool_call>" not in "".join(written) or "<tool_call>" in source or "function" not in source, case
        assert "Unscored" not in "".join(written) and all(ids[-1] in stops for _, ids in turns), case
        assert all(len(ENDS.findall(text)) == 1 for text in written), case
        assert all(word in contexts[-1] for word in ("rule.", "request.", "again.")), case
        assert not calls or "result" in contexts[-1], case
        try:
            slow = list(reference(spelling, messages, tools))
        except Exception:
            # The template itself refuses these messages, so there is nothing to compare with.
            continue
        if (
            len(slow) == len(turns)
            and slow[0]
            and slow[-1]
            and all(word in slow[-1][0] for word in ("rule.", "again."))
        ):
            is_whole = calls == 0 or "result" in slow[-1][0]
            for expected, *found in zip(slow, contexts, written, strict=True) if is_whole else ():
                if expected and ("Thought" in expected[1] or "Thought" not in found[1]):
                    assert tuple(found) == expected, case


def test_tags_that_an_answer_only_speaks_of_are_no_reasoning(spelling):
    spelling.chat_template, words = TEMPLATES["gptoss"].read_text("utf-8"), "Put it between <think> and </think>."
    ((_, written),) = turns_of(spelling, {"messages": [say("user", "How?"), say("assistant", words)]})
    assert spelling.decode(written) == f"<|channel|>final<|message|>{words}<|return|>"
