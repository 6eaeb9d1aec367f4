"""`Problems`, a task whose problems are the rows of a file and whose answers are compared as text."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from phasetrace.console import log, plural
from phasetrace.data.chat_messages import Messages, Prompt, messages_in, text_or_messages
from phasetrace.data.dataset_splits import Use
from phasetrace.data.examples import digest_of
from phasetrace.data.records import Record
from phasetrace.data.seeded_random import seed_of, shuffled
from phasetrace.data.sources import name_of, records_of
from phasetrace.data.training_rows import context_in, system_in, template_options
from phasetrace.data.unused_columns import ColumnUse
from phasetrace.errors import InputError, warn
from phasetrace.grading.final_answer import ANSWER_MARKER
from phasetrace.settings import Count, Seed, Whole
from phasetrace.tasks.problem import FORMATS, Problem
from phasetrace.tasks.rows.answer_tables import normalize_answers
from phasetrace.tasks.rows.cells import find_cell
from phasetrace.tasks.seen_prompts import SeenPrompts, prompt_digests
from phasetrace.tasks.task import Task

_PROMPT_COLUMNS = ("prompt", "question", "problem", "instruction", "query")
# A prompt that has been through a chat template already.
_TEMPLATED = re.compile(r"<[|｜][\w▁]+[|｜]>|\[INST\]|<start_of_turn>|<\|turn>")
_MAX_HELD_OUT = 1000


class Problems(Task):
    """A task whose problems are the rows of a file.

    A row has a `prompt` (or `question` or `problem`), and optionally `answer`, `long`, `short` and `partial`.

    Args:
        source: A file, a folder, a hub data set, or rows in memory.
        test: Another such source, with the test problems. By default some rows of `source` are held out.
        test_size: The number of test problems: by default all of `test`, or a tenth of the rows and at most 1,000.
        limit: The most rows to read from `source`.
        columns: The source's own names for columns, as in `{"prompt": "query"}`.
        chat: Whether a prompt in plain text becomes a user's message. By default it does for chat models only.
        seed: Chooses the rows that are held out.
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
        self._test_source = name_of(source if test is None else test)
        if test is None:
            self.test_problems = self._choose_tests(self._rows)
        else:
            self.test_problems = self._read(test, None, columns, chat, "testing")[:test_size]
            if shared := len(self._rows) - len(self._training):
                count = plural(shared, "problem")
                warn(f"{count} of {name_of(source)} also in {name_of(test)}, and left out of training.")
        self.train_size = len(self._training)
        log.info("Problems: %s to train on, %s to test on.", f"{self.train_size:,}", f"{len(self.test_problems):,}")

    @classmethod
    def from_test_problems(cls, problems: list[Problem], record: Mapping[str, Any], _: int | None) -> Self:
        """Rebuild the task from a run's record of it and its stored test problems. It has nothing to train on."""
        task = cls.__new__(cls)
        Task.__init__(task, seed=record["seed"])
        task._rows, task._is_split, task.test_problems = [], False, problems
        return task

    def _choose_tests(self, problems: Sequence[Problem], preferred: frozenset[int] = frozenset()) -> list[Problem]:
        """Choose the test problems by the seed, taking first those whose prompts have a digest in `preferred`."""
        count = len({repr(problem.prompt) for problem in self._rows})
        size = min(count // 10, _MAX_HELD_OUT) if self.test_size is None else self.test_size
        distinct = {repr(problem.prompt): problem for problem in problems}

        def sort_key(key: str) -> tuple[bool, int]:
            return bool(preferred) and preferred.isdisjoint(prompt_digests(distinct[key])), seed_of(self.seed, key)

        return [distinct[key] for key in sorted(distinct, key=sort_key)[:size]]

    def split_again(self, seen: SeenPrompts) -> Self | None:
        """Return a copy whose test problems no earlier training saw; or None if none is left, or `test` was given."""
        unseen = [problem for problem in self._rows if not seen.trained_on(problem)] if self._is_split else []
        return self.copy_with_attributes(test_problems=self._choose_tests(unseen, seen.held_out)) if unseen else None

    def copy_with_attributes(self, **changes: Any) -> Self:
        changed = super().copy_with_attributes(**changes)
        changed.train_size = len(changed._training)
        return changed

    @cached_property
    def _training(self) -> list[Problem]:
        return list(filter(self._may_train_on, self._rows))

    def listed_training_problems(self) -> Sequence[Problem]:
        return self._training

    def training_problems(self, start: int, count: int, seed: int = 0) -> list[Problem]:
        if not self._training:
            raise InputError("Every problem is a test problem, so none is left to train on. Lower test_size.")
        return [self._training[index] for index in shuffled(len(self._training), start, count, seed)]

    def training_problems_digest(self) -> str:
        return digest_of(self._training)

    def _read(
        self, source: Any, limit: int | None, columns: Mapping[str, str] | None, chat: bool | None, use: Use
    ) -> list[Problem]:
        """Read a source's rows as problems, and warn of columns that seem to belong in the prompts but are left out."""
        wanted, usage = [*_PROMPT_COLUMNS, "answer", *FORMATS, "system", "context"], ColumnUse(name_of(source), columns)
        records, problems = records_of(source, wanted, limit, columns, use, usage=usage), []
        for record in map(usage.tracked, normalize_answers(records, wanted, columns, names=["answer"])):
            problems.append(_read_problem(record, chat))
            usage.check(record, problems[-1].prompt)
        if not problems:
            raise InputError(f"{name_of(source)} has no problems.")
        usage.tell()
        self._unused = tuple(name for name in usage.unused if name != "reward_model")
        return problems


def _read_problem(record: Record, chat: bool | None) -> Problem:
    row = record.value if isinstance(record.value, dict) else {"prompt": record.value}
    name, _ = find_cell(replace(record, value=row), _PROMPT_COLUMNS)
    prompt, chat_prompt = _read_prompts(record, row, name, chat)
    answer = row.get("answer")
    if "answer" in row and (answer is None or answer != answer or not str(answer).strip()):
        fault = "empty" if isinstance(answer, str) else "null"
        raise InputError(f"{record.where}: the answer is {fault}. Mend or remove it.")
    demonstrations = {format: str(row[format]) for format in FORMATS if row.get(format) not in (None, "")}
    if isinstance(answer, str) and ANSWER_MARKER in answer:
        # As in GSM8K: the reasoning, and then the answer.
        worked, answer = answer, answer.partition(ANSWER_MARKER)[2].strip()
        demonstrations = {"long": worked, "short": f"{ANSWER_MARKER} {answer}", **demonstrations}
    columns = {key: cell for key, cell in row.items() if key != "prompt"}
    return Problem(prompt, answer, **demonstrations, columns=columns, chat_prompt=chat_prompt)


def _read_prompts(record: Record, row: dict[str, Any], name: str, chat: bool | None) -> tuple[Prompt, Messages | None]:
    """Return a row's `prompt` and `chat_prompt`. It has the second only where the model decides how it is asked."""
    given = messages_in(row[name], record.where, name) or text_or_messages(row[name], record.where, name)
    system = [{"role": "system", "content": words}] if (words := system_in(row)) else []
    if chat is not False or not isinstance(given, str):
        # Called for its checks, so that bad options are refused with their row's place.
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
