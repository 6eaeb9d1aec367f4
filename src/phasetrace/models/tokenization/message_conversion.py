"""Convert a conversation's roles, reasoning and tool calls into the form that one chat template can write.

Templates differ in what they accept, and most drop the rest in silence. Each is tried on a few small conversations, to
see which marker words come through.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from itertools import takewhile
from typing import Any

from phasetrace.data.chat_messages import Messages, parsed_cell
from phasetrace.errors import InputError
from phasetrace.grading.reasoning import OPENING_TAG, reasoning_end
from phasetrace.runs.records import digest

Message = dict[str, Any]

# Words that no template holds itself.
QUESTION_MARKER, REPLY_MARKER = "Qzq", "Azq"
_REASONING_MARKER, _ARGUMENT_MARKER, _RESULT_MARKER, _DEFINITION_MARKER = "Rzq", "Vzq", "Tzq", "Dzq"
QUESTION: Message = {"role": "user", "content": QUESTION_MARKER}
REPLY: Message = {"role": "assistant", "content": REPLY_MARKER}
TRIAL_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "look_up",
            "description": _DEFINITION_MARKER,
            "parameters": {
                "type": "object",
                "properties": {"word": {"type": "string", "description": "A word."}},
                "required": ["word"],
            },
        },
    }
]
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_THINKING = {"enable_thinking": True, "thinking": True}
_STANDARD_ROLES = {"developer": "system"} | dict.fromkeys(
    ("function", "ipython", "observation", "function_response", "tool_response", "environment"), "tool"
)


def trial_tool_calls(count: int = 1, *, ids: bool = True) -> Messages:
    """Return an assistant's message that makes `count` tool calls, followed by a message with each call's result."""
    calls = [
        {"type": "function", "function": {"name": "look_up", "arguments": {"word": f"{_ARGUMENT_MARKER}{index}"}}}
        | ({"id": f"call0000{index}"} if ids else {})
        for index in range(count)
    ]
    results = [
        {"role": "tool", "content": _RESULT_MARKER} | ({"name": "look_up", "tool_call_id": call["id"]} if ids else {})
        for call in calls
    ]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]


def reasoning_of(message: Message) -> str:
    """Return a message's reasoning: from a field of its own, or else from the start of its content, with its tags."""
    if field := next((message[name] for name in _REASONING_FIELDS if isinstance(message.get(name), str)), ""):
        return str(field).strip()
    content = message["content"] if isinstance(message["content"], str) else ""
    reasoning = content[: reasoning_end(content) or 0]
    # Tags that open in the middle of a sentence are only being talked about.
    return "" if OPENING_TAG.search(reasoning) and not OPENING_TAG.match(reasoning.lstrip()) else reasoning


class MessageConverter:
    """Finds out which kinds of message a chat template writes, and rewrites conversations to suit it.

    `try_template` returns the template's text for messages and options, or "" if the template raises. `warn` is called
    when something cannot be kept as it is.
    """

    def __init__(self, try_template: Callable[..., str], warn: Callable[[str], None]) -> None:
        self._try_template, self._warn = try_template, warn
        takes_text = REPLY_MARKER in try_template([QUESTION, REPLY])
        self._needs_parts = not takes_text and REPLY_MARKER in try_template(_as_content_parts([QUESTION, REPLY]))
        # A template that takes neither trial gets conversations unconverted, so that its own error is shown.
        self._passes_trial = takes_text or self._needs_parts
        self._writes_role = cache(self._try_role)

    def convert(self, messages: Messages, tools: Any = None) -> Messages:
        """Rewrite a conversation so that the template drops as little as possible. `format_fields` is the last step."""
        messages = [self._standardize(message) for message in messages]
        if not self._passes_trial:
            return messages
        if any(message.get("tool_calls") or message["role"] == "tool" for message in messages) or tools:
            messages = self._convert_tool_use(messages, tools)
        if messages[0]["role"] == "system" and not self._writes_role("system"):
            system, *messages = messages
            first = messages.pop(0)["content"] if messages and messages[0]["role"] == "user" else ""
            messages = [{"role": "user", "content": f"{system['content']}\n\n{first}".strip("\n")}, *messages]
        return messages

    def format_fields(self, messages: Messages) -> Messages:
        """Give contents and tool arguments the types that the template expects: text, JSON, null or a list of parts."""
        if any(message.get("tool_calls") for message in messages) and self._call_format:
            messages = [_format_calls(message, *self._call_format) for message in messages]
        return _as_content_parts(messages) if self._needs_parts else messages

    @cached_property
    def reasoning_field(self) -> str | None:
        """The message field from which the template writes reasoning, in some kind of turn or mode, or None."""
        for name in _REASONING_FIELDS:
            for message in (REPLY, trial_tool_calls()[0]):
                if self._keeps(_REASONING_MARKER, message | {name: _REASONING_MARKER}, **_THINKING):
                    return name
        return None

    @property
    def writes_calls(self) -> bool:
        """Whether the template writes a message's `tool_calls`."""
        return self._call_format is not None

    def _try_messages(self, messages: Messages, **options: Any) -> str:
        return self._try_template(_as_content_parts(messages) if self._needs_parts else messages, **options)

    def _keeps(self, marker: str, *messages: Message, **options: Any) -> bool:
        """Return whether a marker comes through when these messages follow a question, with a tool defined."""
        return marker in self._try_template(self.format_fields([QUESTION, *messages]), tools=TRIAL_TOOLS, **options)

    def _try_role(self, role: str) -> bool:
        """Return whether the template writes messages of this role."""
        message = {"role": role, "content": _RESULT_MARKER}
        if role == "tool":
            return self._keeps(_RESULT_MARKER, *(trial_tool_calls() if self.writes_calls else [REPLY, message]), REPLY)
        trials = ([message, QUESTION, REPLY], [QUESTION, REPLY, message, REPLY])
        return any(_RESULT_MARKER in self._try_messages(trial) for trial in trials[: 1 if role == "system" else 2])

    @cached_property
    def _call_format(self) -> tuple[bool, bool] | None:
        """Whether a call's arguments must be JSON text, and its content null. None if the template writes no calls."""
        for call_format in ((False, False), (True, False), (False, True), (True, True)):
            call = _format_calls(trial_tool_calls()[0], *call_format)
            if _ARGUMENT_MARKER in self._try_messages([QUESTION, call], tools=TRIAL_TOOLS):
                return call_format
        return None

    @cached_property
    def _supports(self) -> dict[str, bool]:
        """Which uses of tools the template writes."""
        crowded = trial_tool_calls()[0] | {"content": REPLY_MARKER, self.reasoning_field or "": _REASONING_MARKER}
        return {
            "several calls": self._keeps(f"{_ARGUMENT_MARKER}1", trial_tool_calls(2)[0]),
            "any ids": self._keeps(_RESULT_MARKER, *trial_tool_calls(ids=False), REPLY)
            or not self._writes_role("tool"),
            "content beside reasoning": self._keeps(_ARGUMENT_MARKER, crowded),
            "definitions": self._keeps(_DEFINITION_MARKER, REPLY),
        }

    def _standardize(self, message: Message) -> Message:
        """Return a message with a role that the template knows, and with its tool calls in transformers' form."""
        role = message["role"]
        if role == "function_call":
            # In ShareGPT's format the content is the call.
            message = message | {"role": "assistant", "content": "", "tool_calls": parsed_cell(message["content"])}
        elif role not in ("system", "user", "assistant", "tool") and self._passes_trial and not self._writes_role(role):
            if role not in _STANDARD_ROLES:
                raise InputError(f"The chat template does not write messages of the role {role!r:.40}. Rename it.")
            message = message | {"role": _STANDARD_ROLES[role]}
        if message["role"] != "assistant":
            return message
        # Some templates ask only whether the key is there.
        standard = _without(message, "tool_calls", "function_call")
        if calls := parsed_cell(message.get("tool_calls") or message.get("function_call")):
            standard["tool_calls"] = [_standard_call(call) for call in (calls if isinstance(calls, list) else [calls])]
        if any(standard.get(name) for name in _REASONING_FIELDS) and self.reasoning_field:
            standard[self.reasoning_field] = standard.get(self.reasoning_field) or reasoning_of(standard)
        return standard

    def _convert_tool_use(self, messages: Messages, tools: Any) -> Messages:
        if not self.writes_calls and self._keeps(_ARGUMENT_MARKER, REPLY | {"function_calls": _ARGUMENT_MARKER}):
            messages = _calls_as_python(messages, tools)
        elif not self.writes_calls:
            self._warn(
                "The chat template has no form for tools. Definitions, calls and results are written as JSON in the "
                "messages' text, between tags such as <tool_call>."
            )
            messages = _calls_as_text(messages, None if self._supports["definitions"] else tools)
        else:
            if tools and not self._supports["definitions"]:
                self._warn("The chat template does not write the column tools. Describe them in a system message.")
            messages = messages if self._supports["any ids"] else list(_with_short_ids(messages))
            messages = messages if self._supports["several calls"] else list(_one_call_per_turn(messages))
            if self.reasoning_field and not self._supports["content beside reasoning"]:
                messages = [_move_content_into(self.reasoning_field, message) for message in messages]
        return messages if self._writes_role("tool") else list(_results_as_text(messages))


def _standard_call(call: Any) -> dict[str, Any]:
    """Return a tool call with its arguments as an object. OpenAI's format holds them as JSON text."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise InputError(f"A tool call needs a function's name and its arguments; not {call!r:.80}.")
    arguments = parsed_cell(function.get("arguments", function.get("parameters"))) or {}
    standard = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return standard | ({"id": call["id"]} if call.get("id") else {})


def _as_content_parts(messages: Messages) -> Messages:
    """Return messages whose content is a list of typed parts, as multimodal templates expect."""
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


def _format_calls(message: Message, arguments_as_text: bool, null_content: bool) -> Message:
    def format_call(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if arguments_as_text and not isinstance(arguments, str):
            return call | {"function": call["function"] | {"arguments": _json(arguments)}}
        return call

    if not message.get("tool_calls"):
        return message
    message = message | {"tool_calls": list(map(format_call, message["tool_calls"]))}
    return message | {"content": None} if null_content else message


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _without(message: Message, *fields: str) -> Message:
    return {name: value for name, value in message.items() if name not in fields}


def _in_call_order(calls: Sequence[dict[str, Any]], results: Messages) -> Messages:
    """Return tool results in the order of their calls: by their ids if all have one, and otherwise as they stand."""
    indices = {call.get("id"): index for index, call in enumerate(calls)}
    have_ids = all(result.get("tool_call_id") and result["tool_call_id"] in indices for result in results)
    return sorted(results, key=lambda result: indices[result["tool_call_id"]]) if have_ids else results


def _with_their_results(messages: Messages) -> Iterator[tuple[Message, Messages]]:
    """Yield each message together with the results of its tool calls, which follow it."""
    index = 0
    while index < len(messages):
        calls = messages[index].get("tool_calls") or []
        results = list(takewhile(lambda message: message["role"] == "tool", messages[index + 1 :])) if calls else []
        yield messages[index], _in_call_order(calls, results)
        index += 1 + len(results)


def _with_short_ids(messages: Messages) -> Iterator[Message]:
    """Give every tool call an id of nine letters or digits, which is all that Mistral's templates accept."""
    for turn, (message, results) in enumerate(_with_their_results(messages)):
        calls = [
            call if len(given := str(call.get("id"))) == 9 else call | {"id": digest([turn, index, given])[:9]}
            for index, call in enumerate(message.get("tool_calls") or [])
        ]
        yield message | {"tool_calls": calls} if calls else message
        for index, result in enumerate(results):
            call = calls[min(index, len(calls) - 1)]
            yield {"name": call["function"]["name"]} | result | {"tool_call_id": call["id"]}


def _one_call_per_turn(messages: Messages) -> Iterator[Message]:
    """Split each message with several tool calls into one message a call, each followed by its result."""
    for message, results in _with_their_results(messages):
        if len(calls := message.get("tool_calls") or []) < 2:
            yield from (message, *results)
            continue
        silent = _without(message, *_REASONING_FIELDS) | {"content": ""}
        for index, call in enumerate(calls):
            yield (silent if index else message) | {"tool_calls": [call]}
            yield from results[index : index + 1]
        yield from results[len(calls) :]


def _move_content_into(field: str, message: Message) -> Message:
    """Append the text before a tool call to the reasoning. gpt-oss writes it there, and refuses a message with both."""
    if not (message.get("tool_calls") and message.get(field) and message["content"]):
        return message
    return message | {field: f"{message[field]}\n\n{message['content']}", "content": ""}


def _calls_as_text(messages: Messages, tools: Any) -> Messages:
    """Write tool calls and definitions into the messages' content, as JSON between tags, as Hermes and Qwen do."""
    converted = []
    for message in messages:
        calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls") or []]
        content = "\n".join(filter(None, [message["content"], *calls]))
        converted.append(_without(message, "tool_calls") | {"content": content})
    if tools:
        system = converted.pop(0)["content"] if converted[0]["role"] == "system" else ""
        listing = "\n".join(["<tools>", *map(_json, tools), "</tools>"])
        converted.insert(0, {"role": "system", "content": f"{system}\n\n{listing}".lstrip("\n")})
    return converted


def _calls_as_python(messages: Messages, tools: Any) -> Messages:
    """Write tool use as OLMo 3 does: Python calls in `function_calls`, and JSON in the first message's `functions`."""

    def as_python(name: str, arguments: Any) -> str:
        if isinstance(arguments, dict):
            arguments = ", ".join(f"{key}={_json(value)}" for key, value in arguments.items())
        return f"{name}({arguments})"

    converted = []
    for message in messages:
        calls = "\n".join(as_python(**call["function"]) for call in message.get("tool_calls") or [])
        fields = _without(message, "tool_calls") | ({"role": "environment"} if message["role"] == "tool" else {})
        converted.append(fields | {"function_calls": calls} if calls else fields)
    if tools:
        converted[0] = {"functions": _json(tools)} | converted[0]
    return converted


def _results_as_text(messages: Messages) -> Iterator[Message]:
    """Write each run of tool results as one user's message, since such templates want the two roles to alternate."""
    pending: list[str] = []
    for message in messages:
        if message["role"] == "tool":
            pending.append(f"<tool_response>\n{message['content']}\n</tool_response>")
            continue
        if pending and message["role"] == "user":
            message = {"role": "user", "content": "\n".join([*pending, message["content"]])}
        elif pending:
            yield {"role": "user", "content": "\n".join(pending)}
        pending = []
        yield message
    if pending:
        yield {"role": "user", "content": "\n".join(pending)}
