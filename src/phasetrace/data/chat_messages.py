"""Read a cell of a row as a text or as chat messages, in OpenAI's or ShareGPT's format, also from a CSV."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from phasetrace.data.formats.text_files import replace_surrogates
from phasetrace.errors import InputError

Messages = list[dict[str, Any]]
Prompt = str | Messages

_ROLES = {"human": "user", "gpt": "assistant"}
# How trainers mark an assistant's message that is not to be learned.
_WEIGHTS = ("weight", "train", "training", "loss")
# The kinds of part that a content may be a list of.
_PARTS = {"text", "thinking"}
_MAX_LITERAL = 10**6
_QUOTED = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(\s+(?=['"]))?""")


def plain_text(messages: Messages) -> str:
    """Return the contents of messages as plain text, each ending with a line break."""
    return "".join(f"{message['content']}\n" for message in messages)


def is_learned(message: Mapping[str, Any]) -> bool:
    """Return whether training learns from a message: it is the assistant's, and has no weight of 0."""
    return message["role"] == "assistant" and all(message.get(name, 1) for name in _WEIGHTS)


def text_or_messages(value: Any, where: str, name: str) -> Prompt:
    """Return a cell as a text or a list of messages, or raise `InputError` naming the row `where` and column `name`."""
    if isinstance(value, str) or (type(value) in (int, float) and value == value):
        return replace_surrogates(str(value))
    value = [value] if isinstance(value, Mapping) and value.keys() & {"role", "from"} else value
    if isinstance(value, list | tuple) and value and all(isinstance(item, Mapping) for item in value):
        return [_message(item, where, name) for item in value]
    shown = "null or missing" if value is None else "empty" if value == [] else f"of type {type(value).__name__}"
    raise InputError(f"{where}: {name} is {shown}, not a text or a list of messages. Mend or remove it.")


def messages_in(value: Any, where: str, name: str) -> Messages | None:
    """Return the messages in a cell, which may hold them as JSON text, or None if it holds no conversation."""
    if isinstance(value, str) and not re.match(r"""\s*\[\s*\{\s*["'](role|content|from)["']""", value):
        return None
    parsed = text_or_messages(value, where, name) if isinstance(value := parsed_cell(value), list) else None
    return None if isinstance(parsed, str) else parsed


def _message(item: Mapping[str, Any], where: str, name: str) -> dict[str, Any]:
    """Return a message with a standard `role` and a text as its `content`, and its other fields that are not null."""
    role, content = item.get("role", item.get("from")), item.get("content", item.get("value"))
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.keys() & _PARTS for part in content):
        if thought := "".join(cell_text(part.get("thinking")) for part in content):
            item = {**item, "reasoning_content": thought}
        content = "".join(str(part.get("text") or "") for part in content)
    elif role == "tool" and isinstance(content, list | Mapping):
        content = json.dumps(content, ensure_ascii=False)
    elif content is None and any(map(item.get, ("tool_calls", "function_call", "function_calls"))):
        content = ""
    if odd := [item[field] for field in _WEIGHTS if item.get(field) not in (None, 0, 1)]:
        raise InputError(f"{where}: a message in {name} has the weight {odd[0]!r:.20}. Only 0 and 1 are read.")
    if not isinstance(role, str) or type(content) not in (str, int, float):
        raise InputError(f"{where}: each message in {name} needs a role and a text as its content.")
    others = {key: value for key, value in item.items() if value is not None and key not in ("from", "value")}
    role = role.strip().lower()
    return {**others, "role": _ROLES.get(role, role), "content": replace_surrogates(str(content))}


def cell_text(cell: Any) -> str:
    """Return a cell's text, or its list of texts as lines, stripped. Any other cell gives an empty string."""
    if isinstance(cell, list) and all(isinstance(line, str) for line in cell):
        cell = "\n".join(cell)
    return replace_surrogates(cell).strip() if isinstance(cell, str) else ""


def parsed_cell(value: Any) -> Any:
    """Parse a CSV cell that holds JSON, or a list or array as pandas writes it. Return any other as it is."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    if len(value) < _MAX_LITERAL and value.lstrip().startswith(("['", "[{'", "{'", '["')):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError), warnings.catch_warnings(action="ignore"):
            # An array has no commas, and Python would join its texts into one.
            return ast.literal_eval(_QUOTED.sub(lambda match: f"{match[1]}," if match[2] else match[1], value.strip()))
    return value
