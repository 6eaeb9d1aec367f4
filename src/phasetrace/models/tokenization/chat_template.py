"""What a model sees before each of its turns under a chat template, and what it writes in that turn."""

import re
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from phasetrace.data.messages import Messages, is_learned
from phasetrace.data.row_shapes import common_length
from phasetrace.errors import InputError, first_line, warn
from phasetrace.grading.reasoning import CLOSING, OPENING, TAGS, opening_at_end, reasoning_end
from phasetrace.models.tokenization.message_conversion import (
    ASKED,
    QUESTION,
    REPLY,
    SAID,
    TOOLS,
    Message,
    MessageForm,
    calling,
    reasoning_of,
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
_NULL_CONTENT = (
    "{% set restored = namespace(messages=[]) %}{% for one in messages %}"
    "{% set restored.messages = restored.messages + [dict({'content': none}, **one)] %}{% endfor %}"
    "{% set messages = restored.messages %}{{ '' }}"
)

Options = Mapping[str, Any]

_SWITCHES = ("enable_thinking", "thinking")
# The reasoning that a generation prompt opens, closes, or opens and closes.
_PREFILL = re.compile(rf"(?:(?:{OPENING.pattern})\s*)?(?:(?:{CLOSING.pattern})\s*)?\Z")
_KNOWN: "weakref.WeakKeyDictionary[Any, dict[Any, ChatTemplate]]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Turn:
    """`context` is all that the model has read when it begins to write. `written` ends with the turn's last token."""

    context: str
    written: str


@dataclass(frozen=True)
class _Ending:
    """`closing` follows a turn's words, and `after_call` a call that the template leaves open.

    `surplus` is what the template writes beyond the turn's end. `tokens` are those at which a turn ends.
    """

    closing: str = ""
    after_call: str = ""
    surplus: str = ""
    tokens: tuple[str, ...] = ()


def template_of(tokenizer: Any, *, with_tools: bool = False) -> "ChatTemplate":
    """Of a tokenizer's named templates, `tool_use` is for conversations with tools, and `default` for the others."""
    source = tokenizer.chat_template
    if isinstance(source, Mapping):
        names = ("tool_use", "default") if with_tools else ("default", "tool_use")
        source = next((source[name] for name in names if name in source), None)
    if not source:
        raise InputError(
            "The data are messages, but the tokenizer has no chat template. Give plain text (--no-chat), or in a "
            'training set chat_template to "plain" or a Jinja file.'
        )
    known, key = _KNOWN.setdefault(tokenizer, {}), (source, tokenizer.eos_token, len(tokenizer))
    if key not in known:
        known[key] = ChatTemplate(weakref.proxy(tokenizer), source)
    return known[key]


def turn_ends(tokenizer: Any) -> list[int]:
    """The tokens with which the model ends a turn, if it has a chat template. The first is the one after words."""
    if not tokenizer.chat_template:
        return []
    ends = [one for tools in (False, True) for one in template_of(tokenizer, with_tools=tools).ending.tokens]
    return list(tokenizer.convert_tokens_to_ids(list(dict.fromkeys(ends))))


class ChatTemplate:
    """`options` are keywords of the template, such as `tools` and `enable_thinking`."""

    def __init__(self, tokenizer: Any, source: str) -> None:
        self._tokenizer = tokenizer
        self._source = _FIXED_CLOCK * ("strftime_now" in source) + _NULL_CONTENT * ("is none" in source) + source
        self._told: set[str] = set()
        self._form = MessageForm(self._attempt, self._tell)
        self._tags = next((pair for pair in TAGS if pair[0] in source or pair[1] in source), None)

    @property
    def reasons(self) -> bool:
        """Whether it is the template of a model that can reason before it answers."""
        return bool(self._tags or self._form.reasoning_field)

    def prompt(self, messages: Messages, options: Options) -> str:
        return self._text(self._form.adapted(messages, options.get("tools")), options, open_turn=True)

    def whole(self, messages: Messages) -> str:
        return self._text(self._form.adapted(messages), {})

    def before_words(self, messages: Messages, options: Options) -> str:
        """The prompt, and then whatever the model writes before the words of an answer that has no reasoning."""
        turn = self._turn(self._form.adapted(messages, options.get("tools")), REPLY, options)
        return turn.context + turn.written.rpartition(SAID)[0]

    def turns(self, messages: Messages, options: Options) -> Iterator[Turn]:
        """Those of the assistant's messages that are learned from. Each is rendered as if it were the last."""
        messages = self._form.adapted(messages, options.get("tools"))
        for at, message in enumerate(messages):
            if is_learned(message):
                turn = self._turn(messages[:at], message, options)
                self._tell_of_losses(message, turn)
                yield Turn(turn.context, self._ended(turn.written, bool(message.get("tool_calls"))))

    @cached_property
    def space_before_words(self) -> str:
        """The space that the template puts between the prompt and the words, as Mistral's and Llama 2's do."""
        before = self._attempt(self._form.spelled([QUESTION, REPLY])).rpartition(SAID)[0]
        return before[len(before.rstrip(" ")) :]

    @cached_property
    def ending(self) -> _Ending:
        whole, longer = (self._trial([QUESTION, REPLY, *more]) for more in ([], [QUESTION]))
        if SAID not in whole:
            return _Ending()
        after, between = whole.rpartition(SAID)[2], longer.rpartition(SAID)[2].partition(ASKED)[0]
        own, onward = self._marks(after), self._marks(between)
        if not after.strip() and onward:
            # GLM's turns end with the token that opens the next one.
            last, closing = onward[0], between[: between.index(onward[0]) + len(onward[0])]
        elif own:
            # Phi's template adds an EOS to the whole text, and some of Llama's open another turn unasked.
            opens_another = after == self._trial([QUESTION], open_turn=True).rpartition(ASKED)[2]
            last = own[0 if opens_another else common_length(own, onward) - 1]
            closing = after[: after.index(last) + len(last)]
        else:
            return _Ending(after)
        surplus = after[len(closing) :]
        after_call, ends_call = self._call_ending(closing, surplus, is_open=not after.strip())
        return _Ending(closing, after_call, surplus, (last, *ends_call))

    def _call_ending(self, closing: str, surplus: str, *, is_open: bool) -> tuple[str, list[str]]:
        """What must be added to a turn that calls a tool, and the token that then ends it."""
        if not self._form.writes_calls:
            return closing, []
        one, two, answered = (
            self._trial([QUESTION, *turns], tools=TOOLS).rpartition(ASKED)[2].removesuffix(surplus)
            for turns in (calling()[:1], calling(2)[:1], calling())
        )
        last = next((mark for mark in self._marks(one)[-1:] if one.rstrip().endswith(mark)), None)
        if is_open and (onward := self._marks(rest := answered.removeprefix(one))):
            added = rest[: rest.index(onward[0]) + len(onward[0])]
        elif last and two.count(last) > one.count(last):
            # It closes each call and not the turn, which DeepSeek-R1's template ends only after a second call.
            added = two.rpartition(last)[2] or closing
        else:
            return closing, [last] if last else []
        return added, self._marks(added)[-1:]

    def _ended(self, written: str, has_calls: bool) -> str:
        ending = self.ending
        written = written.removesuffix(ending.surplus)
        if not ending.tokens:
            return written
        if written.rstrip().endswith(ending.tokens):
            return written.rstrip()
        return written + (ending.after_call if has_calls else ending.closing)

    def _turn(self, before: Messages, message: Message, options: Options) -> Turn:
        reasoning = reasoning_of(message) if self.reasons else ""
        modes = [options]
        # A template may write a turn with reasoning, or one without, only in the mode that is not its default.
        if options.keys().isdisjoint(_SWITCHES) and any(name in self._source for name in _SWITCHES):
            modes.append({**options, **dict.fromkeys(_SWITCHES, bool(reasoning))})
        for mode in modes:
            context, whole = self._context(before, mode), self._text([*before, message], mode)
            if whole.startswith(context) and _untagged(reasoning) in whole[len(context) :]:
                return Turn(context, whole[len(context) :])
        mode = modes[-1 if reasoning else 0]
        return self._rebuilt(self._context(before, mode), message, reasoning, mode)

    def _rebuilt(self, context: str, message: Message, reasoning: str, options: Options) -> Turn:
        """For a turn that the template does not write as a continuation of its own prompt, or strips of reasoning."""
        header, whole = self._text([QUESTION], options, open_turn=True), self._text([QUESTION, message], options)
        header = header.removesuffix(_prefill(header))
        body, prefill = whole[common_length(header, whole) :], _prefill(context)
        words = body[end:].lstrip("\n") if (end := reasoning_end(body)) else body
        opening, closing = self._tags or TAGS[0]
        gap = "\n\n" if closing.startswith("</") else ""
        if _untagged(reasoning) not in body:
            own = reasoning if CLOSING.search(reasoning) else f"\n{reasoning}\n{closing}"
            content = str(message["content"])
            spaces = re.match(r"\s*", content[len(reasoning) :] if content.startswith(reasoning) else gap)
            assert spaces
            body = ("" if OPENING.search(own) else opening) + own + spaces[0] + words.lstrip()
        if body.startswith(prefill):
            return Turn(context, body[len(prefill) :])
        if not (tag := opening_at_end(context)):
            # The prompt has closed the reasoning, so a turn that has some begins before that.
            return Turn(context.removesuffix(prefill), body) if reasoning else Turn(context, words)
        thought = body.lstrip().removeprefix(tag) if reasoning else f"\n{closing}{gap}{words}"
        return Turn(context, thought.lstrip() if reasoning and context[-1].isspace() else thought)

    def _context(self, before: Messages, options: Options) -> str:
        """No template opens a turn after nothing, so a first message begins where the template puts its words."""
        return (
            self._text(before, options, open_turn=True) if before else self._text([REPLY], options).rpartition(SAID)[0]
        )

    def _tell_of_losses(self, message: Message, turn: Turn) -> None:
        if not self.reasons and _untagged(reasoning_of(message)) not in turn.written:
            self._tell(
                "The chat template is not that of a reasoning model, and leaves the messages' reasoning out. To train "
                "on it, put it at the start of the content, between <think> and </think>."
            )
        words = message["content"][reasoning_end(message["content"]) or 0 :].strip()
        if message.get("tool_calls") and words not in turn.written:
            self._tell("The chat template writes no words beside a tool call, so those words are left out.")

    def _marks(self, text: str) -> list[str]:
        """The added tokens in a text, which are those that a sampler can stop at."""
        return self._mark.findall(text)

    @cached_property
    def _mark(self) -> re.Pattern[str]:
        added = sorted((one for one in self._tokenizer.get_added_vocab() if one.strip()), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, added)) or "(?!)")

    def _tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            warn(message)

    def _text(self, messages: Messages, options: Options, *, open_turn: bool = False) -> str:
        try:
            return self._applied(self._form.spelled(messages), open_turn, options)
        except Exception as error:
            roles = ", ".join(str(message.get("role")) for message in messages[:8])
            raise InputError(f"The chat template refuses a conversation of {roles}: {first_line(error)}") from error

    def _trial(self, messages: Messages, **options: Any) -> str:
        return self._attempt(self._form.spelled(messages), **options)

    def _attempt(self, messages: Messages, *, open_turn: bool = False, **options: Any) -> str:
        try:
            return self._applied(messages, open_turn, options)
        except Exception:
            return ""

    def _applied(self, messages: Messages, open_turn: bool, options: Options) -> str:
        own = {"chat_template": self._source, "tokenize": False, "add_generation_prompt": open_turn}
        return str(self._tokenizer.apply_chat_template(messages, **{**options, **own}))


def _prefill(context: str) -> str:
    found = _PREFILL.search(context[-100:])
    assert found
    return found[0]


def _untagged(reasoning: str) -> str:
    return CLOSING.sub("", OPENING.sub("", reasoning)).strip()
