"""Putting a conversation into the form that one chat template can write.

Templates differ in what they take, and most drop the rest in silence. Each is tried on a few small conversations to see
what comes through.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any

from phasetrace.data.messages import Messages, parsed_cell
from phasetrace.errors import InputError
from phasetrace.grading.reasoning import OPENING, reasoning_end
from phasetrace.runs.records import digest

Message = dict[str, Any]

# Words that no template holds itself.
ASKED, SAID, THOUGHT, ARGUMENT, RESULT = "Qzq", "Azq", "Rzq", "Vzq", "Tzq"
QUESTION: Message = {"role": "user", "content": ASKED}
REPLY: Message = {"role": "assistant", "content": SAID}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "look_up",
            "description": "Dzq",
            "parameters": {
                "type": "object",
                "properties": {"word": {"type": "string", "description": "A word."}},
                "required": ["word"],
            },
        },
    }
]
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_USUAL_ROLES = {"developer": "system"} | dict.fromkeys(
    ("function", "ipython", "observation", "function_response", "tool_response", "environment"), "tool"
)


def calling(count: int = 1, *, ids: bool = True) -> Messages:
    """An assistant's message with this many tool calls, and their results."""
    calls = [
        {"type": "function", "function": {"name": "look_up", "arguments": {"word": f"{ARGUMENT}{at}"}}}
        | ({"id": f"call0000{at}"} if ids else {})
        for at in range(count)
    ]
    results = [
        {"role": "tool", "content": RESULT} | ({"name": "look_up", "tool_call_id": call["id"]} if ids else {})
        for call in calls
    ]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]


def reasoning_of(message: Message) -> str:
    """From a field of its own, or from the start of the content, with its tags."""
    if given := next((message[name] for name in _REASONING_FIELDS if isinstance(message.get(name), str)), ""):
        return str(given).strip()
    content = message["content"] if isinstance(message["content"], str) else ""
    reasoning = content[: reasoning_end(content) or 0]
    # Tags that open in the middle of a sentence are only spoken of.
    return "" if OPENING.search(reasoning) and not OPENING.match(reasoning.lstrip()) else reasoning


class MessageForm:
    """`attempt` gives the template's text for some messages and options, or nothing where the template raises."""

    def __init__(self, attempt: Callable[..., str], tell: Callable[[str], None]) -> None:
        self._attempt, self._tell = attempt, tell
        self._takes_parts = SAID not in attempt([QUESTION, REPLY]) and SAID in attempt(_in_parts([QUESTION, REPLY]))
        # A template that takes none of the trials is left to speak for itself.
        self._is_known = SAID in self._shown([QUESTION, REPLY])
        self._writes = cache(self._writes_role)

    def adapted(self, messages: Messages, tools: Any = None) -> Messages:
        """Messages in which the template loses as little as it can. `spelled` gives what it is then handed."""
        messages = [self._usual(message) for message in messages]
        if not self._is_known:
            return messages
        if any(message.get("tool_calls") or message["role"] == "tool" for message in messages) or tools:
            messages = self._with_tools(messages, tools)
        if messages[0]["role"] == "system" and not self._writes("system"):
            system, *messages = messages
            first = messages.pop(0)["content"] if messages and messages[0]["role"] == "user" else ""
            messages = [{"role": "user", "content": f"{system['content']}\n\n{first}".strip("\n")}, *messages]
        return messages

    def spelled(self, messages: Messages) -> Messages:
        if any(message.get("tool_calls") for message in messages) and self._call_spelling:
            messages = _respelled(messages, *self._call_spelling)
        return _in_parts(messages) if self._takes_parts else messages

    @cached_property
    def reasoning_field(self) -> str | None:
        """The one that the template writes, in some kind of turn and in some mode."""
        for name in _REASONING_FIELDS:
            for message in (REPLY, calling()[0]):
                trial = self.spelled([QUESTION, message | {name: THOUGHT}])
                if THOUGHT in self._attempt(trial, tools=TOOLS, enable_thinking=True, thinking=True):
                    return name
        return None

    @property
    def writes_calls(self) -> bool:
        return self._call_spelling is not None

    def _shown(self, messages: Messages, **options: Any) -> str:
        return self._attempt(_in_parts(messages) if self._takes_parts else messages, **options)

    def _keeps(self, word: str, *messages: Message) -> bool:
        return word in self._attempt(self.spelled([QUESTION, *messages]), tools=TOOLS)

    def _writes_role(self, role: str) -> bool:
        message = {"role": role, "content": RESULT}
        if role == "tool":
            return (
                self._keeps(RESULT, *calling(), REPLY)
                if self.writes_calls
                else self._keeps(RESULT, REPLY, message, REPLY)
            )
        trials = ([message, QUESTION, REPLY], [QUESTION, REPLY, message, REPLY])
        return any(RESULT in self._shown(trial) for trial in trials[: 1 if role == "system" else 2])

    @cached_property
    def _call_spelling(self) -> tuple[bool, bool] | None:
        """Whether arguments must be JSON text, and whether the content must be null. None if no call is written."""
        for spelling in ((False, False), (True, False), (False, True), (True, True)):
            if ARGUMENT in self._shown(_respelled([QUESTION, calling()[0]], *spelling), tools=TOOLS):
                return spelling
        return None

    @cached_property
    def _takes(self) -> dict[str, bool]:
        call = calling()[0]
        both = call | {"content": SAID, self.reasoning_field or "": THOUGHT}
        return {
            "several calls": self._keeps(f"{ARGUMENT}1", calling(2)[0]),
            "any ids": self._keeps(RESULT, *calling(ids=False), REPLY) or not self._writes("tool"),
            "words beside reasoning": self._keeps(ARGUMENT, both),
            "definitions": self._keeps("Dzq", REPLY),
        }

    def _usual(self, message: Message) -> Message:
        role = message["role"]
        if role == "function_call":
            # ShareGPT's: the content is the call.
            calls = parsed_cell(message["content"])
            message = message | {"role": "assistant", "content": "", "tool_calls": calls}
        elif role not in ("system", "user", "assistant", "tool") and self._is_known and not self._writes(role):
            if role not in _USUAL_ROLES:
                raise InputError(f"The chat template does not write messages of the role {role!r:.40}. Rename it.")
            message = message | {"role": _USUAL_ROLES[role]}
        if message["role"] != "assistant":
            return message
        # Some templates ask only whether the key is there.
        own = {name: value for name, value in message.items() if name not in ("tool_calls", "function_call")}
        if calls := parsed_cell(message.get("tool_calls") or message.get("function_call")):
            own["tool_calls"] = [_usual_call(call) for call in (calls if isinstance(calls, list) else [calls])]
        if any(own.get(name) for name in _REASONING_FIELDS) and self.reasoning_field:
            own[self.reasoning_field] = own.get(self.reasoning_field) or reasoning_of(own)
        return own

    def _with_tools(self, messages: Messages, tools: Any) -> Messages:
        if not self.writes_calls and self._keeps(ARGUMENT, REPLY | {"function_calls": ARGUMENT}):
            messages = _calls_as_python(messages, tools)
        elif not self.writes_calls:
            self._tell(
                "The chat template has no form for tools. Definitions, calls and results are written as JSON in the "
                "messages' text, between tags such as <tool_call>."
            )
            messages = _calls_as_text(messages, None if self._takes["definitions"] else tools)
        else:
            if tools and not self._takes["definitions"]:
                self._tell("The chat template does not write the column tools. Describe them in a system message.")
            messages = messages if self._takes["any ids"] else list(_with_short_ids(messages))
            messages = messages if self._takes["several calls"] else list(_one_call_a_turn(messages))
            if self.reasoning_field and not self._takes["words beside reasoning"]:
                messages = [_words_into(self.reasoning_field, message) for message in messages]
        return messages if self._writes("tool") else list(_results_as_text(messages))


def _usual_call(call: Any) -> dict[str, Any]:
    """With arguments as an object, which OpenAI's format holds as JSON text."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise InputError(f"A tool call needs a function's name and its arguments; not {call!r:.80}.")
    arguments = parsed_cell(function.get("arguments", function.get("parameters"))) or {}
    own = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return own | ({"id": call["id"]} if call.get("id") else {})


def _in_parts(messages: Messages) -> Messages:
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


def _respelled(messages: Messages, arguments_as_text: bool, null_content: bool) -> Messages:
    def call_of(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if arguments_as_text and not isinstance(arguments, str):
            return call | {"function": call["function"] | {"arguments": _json(arguments)}}
        return call

    return [
        one | {"tool_calls": list(map(call_of, one["tool_calls"]))} | ({"content": None} if null_content else {})
        if one.get("tool_calls")
        else one
        for one in messages
    ]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _results_after(messages: Messages, at: int) -> Messages:
    end = next((end for end in range(at + 1, len(messages)) if messages[end]["role"] != "tool"), len(messages))
    return messages[at + 1 : end] if messages[at].get("tool_calls") else []


def _paired(calls: Sequence[dict[str, Any]], results: Messages) -> Messages:
    """The results in the order of their calls: by their ids where all have one, and otherwise as they stand."""
    places = {call.get("id"): at for at, call in enumerate(calls)}
    is_named = all(one.get("tool_call_id") and one["tool_call_id"] in places for one in results)
    return sorted(results, key=lambda one: places[one["tool_call_id"]]) if is_named else results


def _turns_with_results(messages: Messages) -> Iterator[tuple[Message, Messages]]:
    at = 0
    while at < len(messages):
        results = _results_after(messages, at)
        yield messages[at], _paired(messages[at].get("tool_calls") or [], results)
        at += 1 + len(results)


def _with_short_ids(messages: Messages) -> Iterator[Message]:
    """Mistral's templates take only ids of nine letters or digits."""
    for at, (message, results) in enumerate(_turns_with_results(messages)):
        calls = [
            call if len(given := str(call.get("id"))) == 9 else call | {"id": digest([at, place, given])[:9]}
            for place, call in enumerate(message.get("tool_calls") or [])
        ]
        yield message | {"tool_calls": calls} if calls else message
        for place, result in enumerate(results):
            call = calls[min(place, len(calls) - 1)]
            yield {"name": call["function"]["name"]} | result | {"tool_call_id": call["id"]}


def _one_call_a_turn(messages: Messages) -> Iterator[Message]:
    for message, results in _turns_with_results(messages):
        if len(calls := message.get("tool_calls") or []) < 2:
            yield from (message, *results)
            continue
        silent = {name: value for name, value in message.items() if name not in _REASONING_FIELDS} | {"content": ""}
        for at, call in enumerate(calls):
            yield (silent if at else message) | {"tool_calls": [call]}
            yield from results[at : at + 1]
        yield from results[len(calls) :]


def _words_into(field: str, message: Message) -> Message:
    """gpt-oss writes the words before a call as reasoning, and refuses a message that has both."""
    if not (message.get("tool_calls") and message.get(field) and message["content"]):
        return message
    return message | {field: f"{message[field]}\n\n{message['content']}", "content": ""}


def _calls_as_text(messages: Messages, tools: Any) -> Messages:
    """In the form of Hermes and Qwen."""
    found = []
    for message in messages:
        calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls") or []]
        own = {name: value for name, value in message.items() if name != "tool_calls"}
        found.append(own | {"content": "\n".join(filter(None, [message["content"], *calls]))})
    if tools:
        system = found.pop(0)["content"] if found[0]["role"] == "system" else ""
        listing = "\n".join(["<tools>", *map(_json, tools), "</tools>"])
        found.insert(0, {"role": "system", "content": f"{system}\n\n{listing}".lstrip("\n")})
    return found


def _calls_as_python(messages: Messages, tools: Any) -> Messages:
    """In OLMo 3's form, where a message has its `function_calls` and the first its `functions`, both as text."""

    def spelled(name: str, arguments: Any) -> str:
        named = isinstance(arguments, dict) and ", ".join(f"{key}={_json(one)}" for key, one in arguments.items())
        return f"{name}({arguments if named is False else named})"

    found = []
    for message in messages:
        calls = "\n".join(spelled(**call["function"]) for call in message.get("tool_calls") or [])
        own = {name: value for name, value in message.items() if name != "tool_calls"}
        own |= {"role": "environment"} if message["role"] == "tool" else {}
        found.append(own | {"function_calls": calls} if calls else own)
    if tools:
        found[0] = {"functions": _json(tools)} | found[0]
    return found


def _results_as_text(messages: Messages) -> Iterator[Message]:
    """As one user's message, since such templates want the two roles to alternate."""
    waiting: list[str] = []
    for message in messages:
        if message["role"] == "tool":
            waiting.append(f"<tool_response>\n{message['content']}\n</tool_response>")
            continue
        if waiting:
            joins = message["role"] == "user"
            yield {"role": "user", "content": "\n".join([*waiting, *[message["content"]] * joins])}
            waiting = []
            if joins:
                continue
        yield message
    if waiting:
        yield {"role": "user", "content": "\n".join(waiting)}
