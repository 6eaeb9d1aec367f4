"""Recording which prompts a training trained on and which it held out, so that its branches keep to the same split."""

import json
from collections.abc import Iterable
from functools import cached_property

from phasetrace.data.chat_messages import Prompt
from phasetrace.data.seeded_random import seed_of
from phasetrace.data.training_rows import Example
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.tasks.problem import Problem

# How warnings name the rows that a branch may not train on.
HELD_OUT_BY_PARENT = "what the parent held out (inherit = false lifts this)"
# The names under which the two sets of digests are stored among a run's inputs.
_TRAINED, _HELD_OUT = "prompts trained on", "prompts held out"


Rows = Iterable[Problem | Example]


class SeenPrompts:
    """The prompts that the trainings behind a model trained on or held out, as digests. Endless sets are not listed."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs

    def trained_on(self, row: Problem | Example) -> bool:
        """Whether any of the trainings trained on this row's prompt."""
        return bool(self._trained) and not self._trained.isdisjoint(prompt_digests(row))

    @cached_property
    def held_out(self) -> frozenset[int]:
        """The digests of the prompts that some training held out and none trained on."""
        return frozenset(self._read(_HELD_OUT) - self._trained)

    @cached_property
    def _trained(self) -> set[int]:
        return self._read(_TRAINED)

    def _read(self, request: str) -> set[int]:
        return {digest for content in self._inputs.get_from_trainings(request) for digest in json.loads(content)}


def prompt_digests(row: Problem | Example) -> set[int]:
    """Return a digest for each form of a row's prompt. A row with no prompt goes by its whole text.

    A question has the same digest as plain text and as a user's message.
    """
    if isinstance(row, Problem):
        prompts = [row.prompt, row.question, row.chat_prompt]
    else:
        prompts = [row.prompt or row.completion, row.plain_prompt]
    return {seed_of(" ".join(_text_of(prompt).split())) >> 10 for prompt in prompts if prompt}


def _text_of(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    return " ".join(str(turn.get("content")) for turn in prompt if turn["role"] != "system")


def store_trained_prompts(inputs: Inputs, rows: Rows) -> None:
    """Store the digests of the prompts that a training trains on among its run's inputs."""
    _store(inputs, _TRAINED, _digests(row for row in rows if row.prompt))


def store_held_out_prompts(inputs: Inputs, rows: Rows, trained: Rows) -> None:
    """Store the digests of the prompts that a training is measured on, and does not train on, among its run's inputs.

    A loss may be measured on the training set itself, whose rows are then not held out.
    """
    if measured := _digests(rows):
        _store(inputs, _HELD_OUT, measured - _digests(trained))


def _digests(rows: Rows) -> set[int]:
    return {digest for row in rows for digest in prompt_digests(row)}


def _store(inputs: Inputs, request: str, digests: set[int]) -> None:
    inputs.put(request, (json.dumps(sorted(digests), separators=(",", ":")) + "\n").encode(), {})
