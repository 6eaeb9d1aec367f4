"""Apply a chat template: find what the model reads before each of its turns, and what it writes in that turn.

There is no table of model families. What a template does is learned by rendering small trial conversations.
"""

import re
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property
from typing import Any

from phasetrace.data.chat_messages import Messages, is_learned
from phasetrace.data.training_rows import common_length
from phasetrace.errors import InputError, first_line, warn
from phasetrace.grading.reasoning import CLOSING_TAG, OPENING_TAG, REASONING_TAGS, opening_tag_at_end, reasoning_end
from phasetrace.models.tokenization.message_conversion import (
    QUESTION,
    QUESTION_MARKER,
    REPLY,
    REPLY_MARKER,
    TRIAL_TOOLS,
    Message,
    MessageConverter,
    reasoning_of,
    trial_tool_calls,
)

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '' if loop.last and message.role == 'assistant' else "
    "'\\n\\n' }}{% endfor %}{{ 'Assistant:' if add_generation_prompt else '' }}"
)
# For templates that write today's date, so that a result does not depend on the day. It is Llama 3.1's own default.
_DATE = datetime(2024, 7, 26)
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f"|replace('%{code}', '{_DATE.strftime('%' + code)}')" for code in "YymdbBaAHIMSpj")
    + f"|replace('%-d', '{_DATE.day}')|replace('%e', '{_DATE.day}')|replace('%-m', '{_DATE.month}')"
    + f"|replace('%F', '{_DATE.date()}')|replace('%T', '{_DATE.time()}')"
    + " }}{% endmacro %}{{ '' }}"
)
# transformers drops a content that is null, and DeepSeek's templates write a tool call only beside one.
_RESTORE_NULL_CONTENT = (
    "{% set restored = namespace(messages=[]) %}{% for message in messages %}"
    "{% set restored.messages = restored.messages + [dict({'content': none}, **message)] %}{% endfor %}"
    "{% set messages = restored.messages %}{{ '' }}"
)

# Keywords for a chat template, such as `tools` and `enable_thinking`.
TemplateOptions = Mapping[str, Any]

_THINKING_SWITCHES = ("enable_thinking", "thinking")
# The tags at the end of a generation prompt that open the reasoning, close it, or do both.
_TRAILING_TAGS = re.compile(rf"(?:(?:{OPENING_TAG.pattern})\s*)?(?:(?:{CLOSING_TAG.pattern})\s*)?\Z")
_TEMPLATES: "weakref.WeakKeyDictionary[Any, dict[Any, ChatTemplate]]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Turn:
    """One turn of the assistant: the text that it has read, and what it then writes, up to the turn's last token."""

    context: str
    completion: str


@dataclass(frozen=True)
class TurnEnding:
    """How a chat template ends the assistant's turns.

    Attributes:
        after_answer: The text that closes a turn after an answer.
        after_call: The text that closes a turn after a tool call, where the template leaves that open.
        surplus: What the template writes beyond the end of the turn, such as a line break.
        tokens: The tokens at which a turn ends.
    """

    after_answer: str = ""
    after_call: str = ""
    surplus: str = ""
    tokens: tuple[str, ...] = ()


def template_of(tokenizer: Any, *, with_tools: bool = False) -> "ChatTemplate":
    """Return a tokenizer's chat template. Of several, "tool_use" is for conversations with tools, else "default"."""
    source = tokenizer.chat_template
    if isinstance(source, Mapping):
        names = ("tool_use", "default") if with_tools else ("default", "tool_use")
        source = next((source[name] for name in names if name in source), None)
    if not source:
        raise InputError(
            "The data are messages, but the tokenizer has no chat template. Give plain text (--no-chat), or in a "
            'training set chat_template to "plain" or a Jinja file.'
        )
    templates, key = _TEMPLATES.setdefault(tokenizer, {}), (source, tokenizer.eos_token, len(tokenizer))
    if key not in templates:
        templates[key] = ChatTemplate(weakref.proxy(tokenizer), source)
    return templates[key]


def turn_ends(tokenizer: Any) -> list[int]:
    """Return the ids with which the chat template, if any, ends the assistant's turns. The first follows an answer."""
    if not tokenizer.chat_template:
        return []
    ends = [end for tools in (False, True) for end in template_of(tokenizer, with_tools=tools).turn_ending.tokens]
    return list(tokenizer.convert_tokens_to_ids(list(dict.fromkeys(ends))))


class ChatTemplate:
    """A tokenizer's Jinja chat template, with what trial conversations have shown about it."""

    def __init__(self, tokenizer: Any, source: str) -> None:
        self._tokenizer, self._source = tokenizer, source
        if "is none" in source:
            self._source = _RESTORE_NULL_CONTENT + self._source
        if "strftime_now" in source:
            self._source = _FIXED_CLOCK + self._source
        self._warn_once = cache(warn)
        self._converter = MessageConverter(self._try_template, self._warn_once)
        self._reasoning_tags = next((pair for pair in REASONING_TAGS if pair[0] in source or pair[1] in source), None)

    @property
    def supports_reasoning(self) -> bool:
        """Whether this is the template of a model that can reason before it answers."""
        return bool(self._reasoning_tags or self._converter.reasoning_field)

    def prompt(self, messages: Messages, options: TemplateOptions) -> str:
        """Return the text of a conversation, followed by the generation prompt that opens the assistant's turn."""
        return self._render(self._converter.convert(messages, options.get("tools")), options, open_turn=True)

    def whole(self, messages: Messages) -> str:
        """Return the text of a finished conversation."""
        return self._render(self._converter.convert(messages), {})

    def text_before_answer(self, messages: Messages, options: TemplateOptions) -> str:
        """Return the prompt, followed by whatever the model writes before an answer that has no reasoning."""
        turn = self._split_turn(self._converter.convert(messages, options.get("tools")), REPLY, options)
        return turn.context + turn.completion.rpartition(REPLY_MARKER)[0]

    def turns(self, messages: Messages, options: TemplateOptions) -> Iterator[Turn]:
        """Yield a turn for each of the assistant's messages that is trained on, rendered as if it were the last."""
        messages = self._converter.convert(messages, options.get("tools"))
        for index, message in enumerate(messages):
            if is_learned(message):
                turn = self._split_turn(messages[:index], message, options)
                self._warn_of_dropped_text(message, turn)
                yield Turn(turn.context, self._close_turn(turn.completion, bool(message.get("tool_calls"))))

    @cached_property
    def space_before_answer(self) -> str:
        """The space that the template puts between the prompt and the answer, as Mistral's and Llama 2's do."""
        before = self._render_trial([QUESTION, REPLY]).rpartition(REPLY_MARKER)[0]
        return before[len(before.rstrip(" ")) :]

    @cached_property
    def turn_ending(self) -> TurnEnding:
        """How the template ends the assistant's turn, found by comparing a last turn with one that has a follow-up."""
        finished, continued = (self._render_trial([QUESTION, REPLY, *more]) for more in ([], [QUESTION]))
        if REPLY_MARKER not in finished:
            return TurnEnding()
        after = finished.rpartition(REPLY_MARKER)[2]
        between = continued.rpartition(REPLY_MARKER)[2].partition(QUESTION_MARKER)[0]
        tokens_after, tokens_between = self._added_token.findall(after), self._added_token.findall(between)
        if not after.strip() and tokens_between:
            # GLM's turns end with the token that opens the next one.
            last = tokens_between[0]
            closing = _up_to(between, last)
        elif tokens_after:
            # Phi's template adds an EOS to the whole text, and some of Llama's open another turn unasked.
            opens_another = after == self._render_trial([QUESTION], open_turn=True).rpartition(QUESTION_MARKER)[2]
            last = tokens_after[0 if opens_another else common_length(tokens_after, tokens_between) - 1]
            closing = _up_to(after, last)
        else:
            return TurnEnding(after)
        surplus = after[len(closing) :]
        after_call, call_tokens = self._call_ending(closing, surplus, is_open=not after.strip())
        return TurnEnding(closing, after_call, surplus, (last, *call_tokens))

    def _call_ending(self, closing: str, surplus: str, *, is_open: bool) -> tuple[str, list[str]]:
        """Return the text to add to a turn that calls a tool, and the token, if any, that then ends the turn."""
        if not self._converter.writes_calls:
            return closing, []
        trials = (trial_tool_calls()[:1], trial_tool_calls(2)[:1], trial_tool_calls())
        texts = (self._render_trial([QUESTION, *trial], tools=TRIAL_TOOLS) for trial in trials)
        single, double, answered = (text.rpartition(QUESTION_MARKER)[2].removesuffix(surplus) for text in texts)
        last = next((token for token in self._added_token.findall(single)[-1:] if single.rstrip().endswith(token)), "")
        if is_open and (following := self._added_token.findall(rest := answered.removeprefix(single))):
            added = _up_to(rest, following[0])
        elif last and double.count(last) > single.count(last):
            # It closes each call and not the turn, which DeepSeek-R1's template ends only after a second call.
            added = double.rpartition(last)[2] or closing
        else:
            return closing, [last] if last else []
        return added, self._added_token.findall(added)[-1:]

    def _close_turn(self, completion: str, has_calls: bool) -> str:
        """Make a completion end exactly with the token that ends the turn."""
        ending = self.turn_ending
        completion = completion.removesuffix(ending.surplus)
        if not ending.tokens:
            return completion
        if completion.rstrip().endswith(ending.tokens):
            return completion.rstrip()
        return completion + (ending.after_call if has_calls else ending.after_answer)

    def _split_turn(self, before: Messages, message: Message, options: TemplateOptions) -> Turn:
        """Render the assistant's `message` after those `before` it, and split the text where it starts to write."""
        reasoning = reasoning_of(message) if self.supports_reasoning else ""
        modes = [options]
        # A template may write a turn with reasoning, or one without, only in the mode that is not its default.
        if options.keys().isdisjoint(_THINKING_SWITCHES) and any(name in self._source for name in _THINKING_SWITCHES):
            modes.append({**options, **dict.fromkeys(_THINKING_SWITCHES, bool(reasoning))})
        for mode in modes:
            context, whole = self._context(before, mode), self._render([*before, message], mode)
            if whole.startswith(context) and _strip_tags(reasoning) in whole[len(context) :]:
                return Turn(context, whole[len(context) :])
        mode = modes[-1 if reasoning else 0]
        return self._rebuild_turn(self._context(before, mode), message, reasoning, mode)

    def _rebuild_turn(self, context: str, message: Message, reasoning: str, options: TemplateOptions) -> Turn:
        """Piece together a turn that the template strips of reasoning, or does not write as a sequel to its prompt."""
        header, whole = self._render([QUESTION], options, open_turn=True), self._render([QUESTION, message], options)
        header = header.removesuffix(_trailing_tags(header))
        body, prompt_tags = whole[common_length(header, whole) :], _trailing_tags(context)
        answer = body[end:].lstrip("\n") if (end := reasoning_end(body)) else body
        opening, closing = self._reasoning_tags or REASONING_TAGS[0]
        gap = "\n\n" if closing.startswith("</") else ""
        if _strip_tags(reasoning) not in body:
            closed = reasoning if CLOSING_TAG.search(reasoning) else f"\n{reasoning}\n{closing}"
            content = str(message["content"])
            rest = content[len(reasoning) :] if content.startswith(reasoning) else gap
            spaces = rest.removesuffix(rest.lstrip())
            body = ("" if OPENING_TAG.search(closed) else opening) + closed + spaces + answer.lstrip()
        if body.startswith(prompt_tags):
            return Turn(context, body[len(prompt_tags) :])
        if not (tag := opening_tag_at_end(context)):
            # The prompt has closed the reasoning, so a turn that has some begins before that.
            return Turn(context.removesuffix(prompt_tags), body) if reasoning else Turn(context, answer)
        completion = body.lstrip().removeprefix(tag) if reasoning else f"\n{closing}{gap}{answer}"
        return Turn(context, completion.lstrip() if reasoning and context[-1].isspace() else completion)

    def _context(self, before: Messages, options: TemplateOptions) -> str:
        if before:
            return self._render(before, options, open_turn=True)
        # No template opens a turn after nothing, so a first message begins where the template puts its text.
        return self._render([REPLY], options).rpartition(REPLY_MARKER)[0]

    def _warn_of_dropped_text(self, message: Message, turn: Turn) -> None:
        if not self.supports_reasoning and _strip_tags(reasoning_of(message)) not in turn.completion:
            self._warn_once(
                "The chat template is not that of a reasoning model, and leaves the messages' reasoning out. To train "
                "on it, put it at the start of the content, between <think> and </think>."
            )
        answer = message["content"][reasoning_end(message["content"]) or 0 :].strip()
        if message.get("tool_calls") and answer not in turn.completion:
            self._warn_once("The chat template writes no words beside a tool call, so those words are left out.")

    @cached_property
    def _added_token(self) -> re.Pattern[str]:
        """A pattern for any of the tokenizer's added tokens, which are those that a sampler can stop at."""
        added = sorted((token for token in self._tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, added)) or "(?!)")

    def _render(self, messages: Messages, options: TemplateOptions, *, open_turn: bool = False) -> str:
        try:
            return self._apply(self._converter.format_fields(messages), open_turn, options)
        except Exception as error:
            roles = ", ".join(str(message.get("role")) for message in messages[:8])
            raise InputError(f"The chat template refuses a conversation of {roles}: {first_line(error)}") from error

    def _render_trial(self, messages: Messages, **options: Any) -> str:
        return self._try_template(self._converter.format_fields(messages), **options)

    def _try_template(self, messages: Messages, *, open_turn: bool = False, **options: Any) -> str:
        """Apply the template to messages exactly as they are, and return "" if it raises."""
        try:
            return self._apply(messages, open_turn, options)
        except Exception:
            return ""

    def _apply(self, messages: Messages, open_turn: bool, options: TemplateOptions) -> str:
        fixed = {"chat_template": self._source, "tokenize": False, "add_generation_prompt": open_turn}
        return str(self._tokenizer.apply_chat_template(messages, **{**options, **fixed}))


def _up_to(text: str, token: str) -> str:
    """Return a text up to and including the first occurrence of a token."""
    return text[: text.index(token) + len(token)]


def _trailing_tags(context: str) -> str:
    match = _TRAILING_TAGS.search(context[-100:])
    assert match
    return match[0]


def _strip_tags(reasoning: str) -> str:
    return CLOSING_TAG.sub("", OPENING_TAG.sub("", reasoning)).strip()
