"""Which prompts a training trained on and which it held out, so that later work keeps to the same split."""

import json
from collections.abc import Iterable
from functools import cached_property

from phasetrace.data.row_shapes import Example
from phasetrace.data.seeding import seed_of
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.tasks.problem import Problem

PARENTS_SETS = "what the parent held out (inherit = false lifts this)"
_TRAINED, _HELD_OUT = "prompts trained on", "prompts held out"


class SeenPrompts:
    """Digests of the prompts in the finite training sets, and in the held-out sets, of the trainings behind a model."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs

    def trained_on(self, row: Problem | Example) -> bool:
        return bool(self._trained) and not self._trained.isdisjoint(prompt_digests(row))

    @cached_property
    def held_out(self) -> frozenset[int]:
        return frozenset(self._read(_HELD_OUT) - self._trained)

    @cached_property
    def _trained(self) -> set[int]:
        return self._read(_TRAINED)

    def _read(self, request: str) -> set[int]:
        return {digest for content in self._inputs.in_trainings(request) for digest in json.loads(content)}


def prompt_digests(row: Problem | Example) -> set[int]:
    """The same for a question as plain text and as a user's message. A row with no prompt goes by its whole text."""
    if isinstance(row, Problem):
        prompts = [row.prompt, row.question, row.chat_prompt]
    else:
        prompts = [row.prompt or row.completion, row.plain_prompt]
    texts = [
        one if isinstance(one, str) else " ".join(str(turn.get("content")) for turn in one if turn["role"] != "system")
        for one in prompts
        if one
    ]
    return {seed_of(" ".join(text.split())) >> 10 for text in texts}


def keep_trained(inputs: Inputs, rows: Iterable[Problem | Example]) -> None:
    _keep(inputs, _TRAINED, _digests(row for row in rows if row.prompt))


def keep_held_out(inputs: Inputs, rows: Iterable[Problem | Example], trained: Iterable[Problem | Example]) -> None:
    """A loss may be measured on the training set itself, whose rows are then not held out."""
    if measured := _digests(rows):
        _keep(inputs, _HELD_OUT, measured - _digests(trained))


def _digests(rows: Iterable[Problem | Example]) -> set[int]:
    return {digest for row in rows for digest in prompt_digests(row)}


def _keep(inputs: Inputs, request: str, digests: set[int]) -> None:
    inputs.put(request, (json.dumps(sorted(digests), separators=(",", ":")) + "\n").encode(), {})
