"""A task whose problems are the rows of a file."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from phasetrace.console import counted, listed, log
from phasetrace.data.column_use import ColumnUse
from phasetrace.data.examples import digest_of, name_of, records_of
from phasetrace.data.messages import Messages, Prompt, messages_in, text_or_messages
from phasetrace.data.records import Record
from phasetrace.data.row_shapes import context_in, system_in, template_options
from phasetrace.data.seeding import seed_of, shuffled
from phasetrace.data.split_names import Use
from phasetrace.errors import InputError, warn
from phasetrace.settings import Count, Seed, Whole
from phasetrace.tasks.problem import FORMATS, MARKER, Problem
from phasetrace.tasks.rows.answer_tables import with_plain_answers
from phasetrace.tasks.seen_prompts import SeenPrompts, prompt_digests
from phasetrace.tasks.task import Task

_PROMPTS = ("prompt", "question", "problem", "instruction", "query")
# A prompt that has been through a chat template already.
_TEMPLATED = re.compile(r"<[|｜][\w▁]+[|｜]>|\[INST\]|<start_of_turn>|<\|turn>")
_MOST_HELD_OUT = 1000


class Problems(Task):
    """Rows with a `prompt` (or `question` or `problem`), and optionally `answer`, `long`, `short` and `partial`.

    The test problems are those of `test`, or else `test_size` of the rows: by default a tenth, and at most 1,000.
    A chat model gets a prompt that is plain text as a user's message. `chat` decides that for every model.
    """

    def __init__(
        self,
        source: Any,
        *,
        test: Any = None,
        test_size: Whole | None = None,
        limit: Count | None = None,
        columns: Mapping[str, str] | None = None,
        chat: bool | None = None,
        seed: Seed = 0,
    ) -> None:
        super().__init__(test_size=test_size, seed=seed)
        self._rows, self._is_split = self._read(source, limit, columns, chat, "training"), test is None
        self.test_problems = (
            self._held_out(self._rows) if test is None else self._read(test, None, columns, chat, "testing")[:test_size]
        )
        if test is not None and (shared := len(self._rows) - len(self._training)):
            warn(
                f"{counted(shared, 'problem')} of {name_of(source)} also in {name_of(test)}, and left out of training."
            )
        self.train_size = len(self._training)
        log.info("Problems: %s to train on, %s to test on.", f"{self.train_size:,}", f"{len(self.test_problems):,}")

    @classmethod
    def _of_tests(cls, problems: list[Problem], record: Mapping[str, Any], _: int | None) -> Self:
        """The task that a run recorded, with nothing to train on."""
        task = cls.__new__(cls)
        Task.__init__(task, seed=record["seed"])
        task._rows, task._is_split, task.test_problems = [], False, problems
        return task

    def _held_out(self, among: Sequence[Problem], first: frozenset[int] = frozenset()) -> list[Problem]:
        """Chosen by the seed, from those whose prompts have a digest in `first` as far as they go."""
        count = len({repr(problem.prompt) for problem in self._rows})
        size = min(count // 10, _MOST_HELD_OUT) if self.test_size is None else self.test_size
        distinct = {repr(problem.prompt): problem for problem in among}

        def place(key: str) -> tuple[bool, int]:
            return bool(first) and first.isdisjoint(prompt_digests(distinct[key])), seed_of(self.seed, key)

        return [distinct[key] for key in sorted(distinct, key=place)[:size]]

    def _split_anew(self, seen: SeenPrompts) -> Self | None:
        """With test problems that no earlier training saw. None if there are none, or the user chose the test set."""
        unseen = [problem for problem in self._rows if not seen.trained_on(problem)] if self._is_split else []
        return self._with(test_problems=self._held_out(unseen, seen.held_out)) if unseen else None

    def _with(self, **changes: Any) -> Self:
        changed = super()._with(**changes)
        changed.train_size = len(changed._training)
        return changed

    @cached_property
    def _training(self) -> list[Problem]:
        return [one for one in self._rows if repr(one.prompt) not in self._test_prompts and not self._is_kept_out(one)]

    def _listed_training_problems(self) -> Sequence[Problem]:
        return self._training

    def training_problems(self, start: int, count: int, seed: int = 0) -> list[Problem]:
        if not self._training:
            raise InputError("Every problem is a test problem, so none is left to train on. Lower test_size.")
        return [self._training[at] for at in shuffled(len(self._training), start, count, seed)]

    def _training_digest(self) -> str:
        return digest_of(self._training)

    def _read(
        self, source: Any, limit: int | None, columns: Mapping[str, str] | None, chat: bool | None, use: Use
    ) -> list[Problem]:
        wanted, usage = [*_PROMPTS, "answer", *FORMATS, "system", "context"], ColumnUse(name_of(source), columns)
        records, problems = records_of(source, wanted, limit, columns, use, usage=usage), []
        for record in map(usage.noted, with_plain_answers(records, wanted, columns, names=["answer"])):
            problems.append(_problem(record, chat))
            usage.check(record, problems[-1].prompt)
        if not problems:
            raise InputError(f"{name_of(source)} has no problems.")
        usage.tell()
        self._unused = tuple(name for name in usage.unused if name != "reward_model")
        return problems


def _problem(record: Record, chat: bool | None) -> Problem:
    row = record.value if isinstance(record.value, dict) else {"prompt": record.value}
    name = next((name for name in _PROMPTS if name in row), None)
    if name is None:
        found = listed([repr(key[:40]) for key in row], 12) or "no columns"
        raise InputError(f"{record.where}: a problem needs a prompt, question or problem. It has {found}.")
    prompt, chat_prompt = _prompts(record, row, name, chat)
    answer = row.get("answer")
    if "answer" in row and (answer is None or answer != answer or not str(answer).strip()):
        raise InputError(
            f"{record.where}: the answer is {'empty' if isinstance(answer, str) else 'null'}. Mend or remove it."
        )
    shown = {format: str(row[format]) for format in FORMATS if row.get(format) not in (None, "")}
    if isinstance(answer, str) and MARKER in answer:
        # As in GSM8K: the reasoning, and then the answer.
        worked, answer = answer, answer.partition(MARKER)[2].strip()
        shown = {"long": worked, "short": f"{MARKER} {answer}", **shown}
    columns = {key: cell for key, cell in row.items() if key != "prompt"}
    return Problem(prompt, answer, **shown, columns=columns, chat_prompt=chat_prompt)


def _prompts(record: Record, row: Mapping[str, Any], name: str, chat: bool | None) -> tuple[Prompt, Messages | None]:
    """The prompt, and the one for a chat model where that is left to the model."""
    given = messages_in(row[name], record.where, name) or text_or_messages(row[name], record.where, name)
    system = [{"role": "system", "content": words} for words in [system_in(row)] if words]
    if chat is not False or not isinstance(given, str):
        template_options(row, record.where)
    if not isinstance(given, str):
        return given if given[0]["role"] == "system" else [*system, *given], None
    if not given.strip():
        raise InputError(f"{record.where}: the {name} is empty. Mend or remove it.")
    before, after = context_in(row, name, given)
    request = "\n\n".join(filter(None, [before, given, after]))
    messages = [*system, {"role": "user", "content": request}]
    if chat:
        return messages, None
    plain = "\n\n".join(message["content"] for message in messages)
    return plain, messages if chat is None and not _TEMPLATED.search(request) else None
