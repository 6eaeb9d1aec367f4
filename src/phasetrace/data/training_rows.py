"""Parse one row of training data, in any of TRL's formats or Alpaca's, into an `Example`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from phasetrace.data.chat_messages import (
    Messages,
    Prompt,
    cell_text,
    messages_in,
    parsed_cell,
    plain_text,
    text_or_messages,
)
from phasetrace.data.records import TEXT_COLUMNS, Record, quoted_columns
from phasetrace.errors import InputError

SHAPES = (
    ("prompt", "completion"),
    ("prompt", "chosen", "rejected"),
    ("messages", "tools"),
    ("conversations",),
    ("instruction", "input", "output"),
    ("text",),
)
COLUMNS = tuple(dict.fromkeys(column for shape in SHAPES for column in shape))
_REQUESTS = ("prompt", "question", "instruction", "query", "problem", "input")
_CONTEXTS = ("instruction", "context", "passage", "paragraph", "article", "story", "body", "premise", "narrative")
_LAST_TURN = "\n\nAssistant:"


@dataclass(frozen=True)
class Example:
    """One row of training data: a text, a conversation, a prompt with its completion, or a preference pair.

    With no `prompt`, `completion` is a plain text or a whole conversation. With one, the parts are all texts or all
    lists of messages, and `rejected` is the worse answer of a pair. `plain_prompt` replaces the prompt for a model with
    no chat template. `tools` and `template_kwargs` go to that template.
    """

    prompt: Prompt | None
    completion: Prompt
    rejected: Prompt | None = None
    plain_prompt: str | None = None
    tools: Any = None
    template_kwargs: Mapping[str, Any] | None = None

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments for the chat template."""
        return {"tools": self.tools, **(self.template_kwargs or {})}

    def text(self, *, indented: bool = False) -> str:
        """Return the prompt and completion as plain text. With `indented`, a text keeps its leading white space."""
        parts = [self.plain_prompt or self.prompt or "", self.completion]
        text = "".join(part if isinstance(part, str) else plain_text(part) for part in parts)
        return text.rstrip() if indented and self.prompt is None else text.strip()


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the length of the longest common prefix of two sequences."""
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:
        return shorter
    return next(index for index in range(shorter) if first[index] != second[index])


def example_of(record: Record) -> Example:
    """Parse a record, or raise `InputError` if its columns fit no known format."""
    row = record.value
    if not isinstance(row, Mapping):
        return Example(None, text_or_messages(row, record.where, "text"))
    example = _parse_row(row, record.where)
    if example.prompt is None and isinstance(example.completion, str):
        return example
    options = template_options(row, record.where)
    if (system := system_in(row)) or options:
        example = _with_system(as_conversation(example), system)
    return replace(example, tools=options.pop("tools", None), template_kwargs=options or None)


def template_options(row: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Return a row's keyword arguments for the chat template: its `tools`, and TRL's `chat_template_kwargs`."""
    tools, others = (parsed_cell(row.get(name)) or None for name in ("tools", "chat_template_kwargs"))
    if not (isinstance(tools, list | None) and isinstance(others, Mapping | None)):
        raise InputError(f"{where}: tools should be a list of definitions, and chat_template_kwargs an object.")
    return {**(others or {}), **({"tools": list(map(parsed_cell, tools))} if tools else {})}


def system_in(row: Mapping[str, Any]) -> str:
    """Return a row's system prompt, or an empty string."""
    texts = (cell_text(row[name]) for name in ("system", "system_prompt") if name in row)
    return next(filter(None, texts), "")


def context_in(row: Mapping[str, Any], name: str, request: str) -> tuple[str, str]:
    """Return the text of other columns that goes before and after `request`, which is from the column `name`.

    A column named `prompt` is taken to be complete.
    """

    def joined(names: Sequence[str]) -> str:
        texts = (cell_text(row[column]) for column in names if column in row and column != name and name != "prompt")
        return "\n".join(dict.fromkeys(text for text in texts if text and text not in request))

    return joined(_CONTEXTS), joined(["input"] if name == "instruction" else [])


def _parse_row(row: Mapping[str, Any], where: str) -> Example:
    def cell(name: str) -> Prompt:
        return messages_in(row.get(name), where, name) or text_or_messages(row.get(name), where, name)

    # In a table of several shapes, each row has nulls for the others' columns.
    filled = {name for name, value in row.items() if value is not None}
    columns = filled if any(filled >= set(shape[:2]) - {"tools", "input"} for shape in SHAPES) else set(row)
    if columns & {"chosen", "rejected"}:
        name = next((key for key in _REQUESTS if key in columns and row[key] not in ("", [])), None)
        pair = cell("chosen"), cell("rejected")
        if name is None and (earlier := next((key for key in ("messages", "conversations") if key in columns), None)):
            name = earlier if isinstance(pair[0], str) or pair[0][0]["role"] == "assistant" else None
        if name in (None, "prompt") or not isinstance(request := cell(name), str):
            return _preference_pair(cell(name) if name else None, *pair)
        if isinstance(pair[0], list) and pair[0][0]["role"] != "assistant":
            return _preference_pair(None, *pair)
        return _request_example(row, name, request, list(pair))
    if columns >= {"prompt", "completion"}:
        if str(row.get("label")).strip().lower() in ("false", "0"):
            raise InputError(f"{where}: its label is false, and such rows are not learned from. Remove them.")
        return _same_kind_example(cell("prompt"), [cell("completion")])
    if name := next((name for name in ("messages", "conversations") if name in columns), None):
        if isinstance(messages := text_or_messages(parsed_cell(row[name]), where, name), str):
            raise InputError(f"{where}: {name} should be a list of messages, each with a role and a content.")
        return Example(None, messages)
    if "instruction" in columns and (name := next((key for key in ("output", "response") if key in row), None)):
        context = "" if row.get("input") is None else str(cell("input")).strip()
        context = "\n".join(filter(None, [context_in(row, "instruction", context)[0], context]))
        example = _alpaca(str(cell("instruction")), context, str(cell(name)))
        return _with_history(example, parsed_cell(row.get("history")))
    if name := next((name for name in TEXT_COLUMNS if name in columns), None):
        return Example(None, cell(name))
    raise InputError(
        f"{where}: a row needs text; messages; prompt and completion; chosen and rejected; or instruction and "
        f"output. It has {quoted_columns(row) or 'no columns'}. Name them with `columns` or --column."
    )


def _request_example(row: Mapping[str, Any], name: str, request: str, answers: list[Prompt]) -> Example:
    """Return an example whose request is one user turn, or without a chat template a line before the answer."""
    if all(isinstance(answer, str) and answer.startswith(request.strip()) for answer in answers):
        return _preference_pair(None, *answers)
    before, after = context_in(row, name, request)
    request = "\n\n".join(filter(None, [before, request, after]))
    example = _same_kind_example(_as_messages(request, "user"), answers)
    return replace(example, plain_prompt=request if request[-1:].isspace() else f"{request}\n")


def as_conversation(example: Example) -> Example:
    """Return the example with a text prompt turned into a user's turn, and its answers into the assistant's."""
    if not isinstance(example.prompt, str):
        return example
    answers = [example.completion, *([] if example.rejected is None else [example.rejected])]
    return replace(_same_kind_example(_as_messages(example.prompt, "user"), answers), plain_prompt=example.prompt)


def _with_system(example: Example, system: str) -> Example:
    part = "completion" if example.prompt is None else "prompt"
    messages = getattr(example, part)
    if not system or (messages and messages[0]["role"] == "system"):
        return example
    changes: dict[str, Any] = {part: [{"role": "system", "content": system}, *messages]}
    return replace(example, **changes, plain_prompt=example.plain_prompt and f"{system}\n\n{example.plain_prompt}")


def _with_history(example: Example, history: Any) -> Example:
    """Put LLaMA-Factory's `history`, which is pairs of a request and its answer, before the prompt."""
    pairs = history if isinstance(history, list) else []
    if not pairs or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        return example
    earlier = [_alpaca(str(request), "", str(answer)) for request, answer in pairs]
    turns: list[Any] = [turn for exchange in earlier for turn in (*(exchange.prompt or ()), *exchange.completion)]
    plain = "".join(f"{exchange.text()}\n\n" for exchange in earlier) + str(example.plain_prompt)
    return replace(example, prompt=[*turns, *(example.prompt or ())], plain_prompt=plain)


def _preference_pair(prompt: Prompt | None, chosen: Prompt, rejected: Prompt) -> Example:
    """Return a pair. If there is no prompt, or the answers repeat it, their common start becomes the prompt."""
    repeats_prompt = isinstance(chosen, list) and chosen[0]["role"] != "assistant"
    if prompt is not None and not repeats_prompt:
        return _same_kind_example(prompt, [chosen, rejected])
    shared = common_length(chosen, rejected) if type(chosen) is type(rejected) else 0
    if not isinstance(chosen, str):
        shared = min(shared, len(chosen) - 1, len(rejected) - 1)
    elif _LAST_TURN in chosen[:shared]:
        shared = chosen.rindex(_LAST_TURN, 0, shared) + len(_LAST_TURN)
    else:
        # Back to the edge of a word: two answers often begin with the same letters.
        shared -= len(re.split(r"\s", chosen[:shared])[-1])
    return _same_kind_example(chosen[:shared], [chosen[shared:], rejected[shared:]])


def _same_kind_example(prompt: Prompt, answers: list[Prompt]) -> Example:
    """Return an example whose parts are all texts, or else all lists of messages."""
    if not all(isinstance(part, str) for part in [prompt, *answers]):
        prompt = _as_messages(prompt, "user")
        answers = [_as_messages(answer, "assistant") for answer in answers]
    return Example(prompt, answers[0], answers[1] if answers[1:] else None)


def _as_messages(part: Prompt, role: str) -> Messages:
    return [{"role": role, "content": part}] if isinstance(part, str) else part


def _alpaca(instruction: str, context: str, output: str) -> Example:
    input_part = f"### Input:\n{context}\n\n" if context else ""
    plain = f"### Instruction:\n{instruction}\n\n{input_part}### Response:\n"
    request = f"{instruction}\n\n{context}" if context else instruction
    return Example(_as_messages(request, "user"), _as_messages(output, "assistant"), plain_prompt=plain)
