"""Tasks whose problems are questions in a file: multiple choice, short answers, and mathematics."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from string import ascii_uppercase
from typing import Any, ClassVar, Self

from phasetrace.console import counted
from phasetrace.data.column_use import ColumnUse
from phasetrace.data.examples import MAX_ROWS, digest_of, name_of, records_of
from phasetrace.data.messages import Messages
from phasetrace.data.records import Record
from phasetrace.data.seeding import shuffled
from phasetrace.data.split_names import Use
from phasetrace.errors import InputError, warn
from phasetrace.grading import GRADER_VERSION
from phasetrace.grading.choices import judge_choice
from phasetrace.grading.equivalence import Verdict, judge
from phasetrace.grading.final_answer import MARKER, has_box, is_bare
from phasetrace.grading.short_answers import judge_short
from phasetrace.settings import Count, Seed, ValidatedSettings, Whole
from phasetrace.tasks.problem import Grade, Problem
from phasetrace.tasks.rows import questions
from phasetrace.tasks.rows.answer_tables import with_plain_answers
from phasetrace.tasks.rows.choices import Numbering
from phasetrace.tasks.rows.questions import Question
from phasetrace.tasks.task import Task

_PLAIN = "Question: {question}\nAnswer:"
_LISTED_CHOICE = re.compile(r"\([A-J]\)")
# How many rows beyond those asked for are looked at, to see how the answers are numbered.
_LOOKED_AT = 2000
_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")


@dataclass(kw_only=True)
class Asking(ValidatedSettings):
    """How questions are read and put. docs/evaluation.md explains each setting."""

    train: Any = None
    limit: Count | None = None
    columns: Mapping[str, str] | None = None
    shots: Whole = 0
    chat: bool | None = None
    prompt: str | None = None
    stop: Sequence[str] | None = None
    seed: Seed = 0

    def __post_init__(self) -> None:
        self.stop = [self.stop] if isinstance(self.stop, str) else self.stop
        super().__post_init__()
        if self.prompt is not None and "{question}" not in self.prompt:
            raise InputError("A prompt needs {question} where the question goes.")
        if "" in (self.stop or ()):
            raise InputError("A stop string cannot be empty.")


class Questions(Task):
    kind: ClassVar[str]
    _read_row: ClassVar[Callable[[Record, Numbering | None], Question]]
    _chat_prompt: ClassVar[str] = "{question}"
    _usual_stop: ClassVar[Sequence[str]] = ("\n",)

    def __init__(self, name: str, data: Any, asking: Asking, max_new_tokens: int) -> None:
        super().__init__(seed=asking.seed)
        self._name, self._asking, self._room = name, asking, max_new_tokens
        self._stop = list(self._usual_stop if asking.stop is None else asking.stop)
        # Without a training set, the examples are the file's last rows, so that all of it is read.
        borrowing = asking.shots and asking.train is None
        tests = self._read(data, None if borrowing else asking.limit, "testing")
        if borrowing and len(tests) <= asking.shots:
            raise InputError(f"{name_of(data)} has too few rows for {asking.shots} shots and a question to ask.")
        self._shots = tests[-asking.shots :] if borrowing else []
        shown = {(one.text.strip(), one.context) for one in self._shots}
        tests = [one for one in tests if (one.text.strip(), one.context) not in shown][: asking.limit]
        self._asked = {one.text.strip() for one in tests}
        if asking.shots and not borrowing:
            self._shots = self._unasked(self._read(asking.train, 4 * asking.shots + 20, "training"))[: asking.shots]
        if len(self._shots) < asking.shots:
            raise InputError(f"{name_of(asking.train)} has too few rows of its own for {asking.shots} shots.")
        self.test_problems = [self._problem(one) for one in tests]

    @classmethod
    def _of_tests(cls, problems: list[Problem], record: Mapping[str, Any], max_new_tokens: int) -> Self:
        """The task that a run recorded, with nothing to train on."""
        task = cls.__new__(cls)
        Task.__init__(task, seed=record["seed"])
        stop = record["stop"] if record.get("stop_given") or record["stop"] != list(cls._usual_stop) else None
        task._asking = Asking(stop=stop, **{name: record[name] for name in ("shots", "chat", "prompt", "seed")})
        task._name, task._room, task._stop, task.test_problems = (
            record["name"],
            max_new_tokens,
            record["stop"],
            problems,
        )
        return task

    @property
    def stop(self) -> Sequence[str]:  # type: ignore[override]
        return self._stop

    @property
    def max_new_tokens(self) -> int:  # type: ignore[override]
        return self._room

    def _stops(self, problem: Problem) -> Sequence[str]:
        """The usual ones keep a base model from going on to another question. A chat model ends its turn instead."""
        return self._stop if isinstance(problem.prompt, str) or self._asking.stop is not None else ()

    def training_problems(self, start: int, count: int, seed: int = 0) -> list[Problem]:
        return [self._training[at] for at in shuffled(len(self._training), start, count, seed)]

    def grade(self, problem: Problem, completion: str) -> Grade:
        return self._graded(problem, completion, finished=True)

    def _grade_cut(self, problem: Problem, completion: str) -> Grade:
        return self._graded(problem, completion, finished=False)

    def _graded(self, problem: Problem, completion: str, *, finished: bool) -> Grade:
        verdict = self.verdict(completion, problem, finished)
        format = self.format_of(problem, completion) if finished else "truncated"
        shown = format == "short" or completion.split() == (problem.long or "").split()
        is_rewarded = verdict.correct and verdict.exact is not False
        return Grade(verdict.correct, is_rewarded and shown, format, verdict.answer, verdict.gave_up, verdict.exact)

    @staticmethod
    def verdict(completion: str, problem: Problem, finished: bool) -> Verdict:
        aliases = problem.answer if isinstance(problem.answer, list) else [problem.answer]
        return judge_short(completion, aliases, finished=finished, question=problem.question or "")

    def format_of(self, problem: Problem, completion: str) -> str:
        return "short"

    def _described(self) -> dict[str, Any]:
        asking = {"shots": self._asking.shots, "chat": bool(self._asking.chat), "prompt": self._asking.prompt}
        asking |= {"stop_given": True} if self._asking.stop == list(self._usual_stop) else {}
        return {"name": self._name, "kind": self.kind, "grader": GRADER_VERSION, "stop": self._stop, **asking}

    @cached_property
    def _training(self) -> list[Problem]:
        if self._asking.train is None:
            raise InputError(f"To train on {self._name}, name its training problems with `train`.")
        every = self._read(self._asking.train, None, "training")
        own = self._unasked(every)
        if len(own) < len(every):
            warn(f"{counted(len(every) - len(own), 'training problem')} also among the test problems, and left out.")
        problems = [self._problem(one) for one in own if one not in self._shots]
        problems = [problem for problem in problems if not self._is_kept_out(problem)]
        if not problems:
            raise InputError("Every training problem is a test problem too, so none is left to train on.")
        self.train_size = len(problems)
        return problems

    def _listed_training_problems(self) -> Sequence[Problem]:
        return self._training

    def _training_digest(self) -> str:
        return digest_of(self._training)

    def _unasked(self, questions: list[Question]) -> list[Question]:
        return [one for one in questions if one.text.strip() not in self._asked]

    def _read(self, source: Any, limit: int | None, use: Use) -> list[Question]:
        """A test question that stands several times is asked once."""
        wanted, columns = list(questions.COLUMNS), self._asking.columns
        usage, numbering = ColumnUse(name_of(source), columns), None
        source = (
            list(islice(source, MAX_ROWS if limit is None else limit + _LOOKED_AT))
            if isinstance(source, Iterator)
            else source
        )

        def records(usage: ColumnUse | None) -> Iterator[Record]:
            found = records_of(source, wanted, limit and MAX_ROWS, columns, use, usage=usage)
            return with_plain_answers(found, wanted, columns)

        if isinstance(self, MultipleChoice):
            numbering = Numbering.of(_until_a_fault(islice(records(None), limit and limit + _LOOKED_AT)))
        found, seen, copies = list[Question](), set[int](), 0
        for record in map(usage.noted, records(usage)):
            one = type(self)._read_row(record, numbering)
            usage.check(record, [one.text, one.context, one.system, one.choices])
            # TriviaQA lists a question once for each of its sources, and their aliases may differ.
            identity = one.row.get("question_id") or one.answer
            key = hash(repr((one.text.strip(), one.context, one.system, one.choices, identity)))
            copies += key in seen
            found += [one] * (key not in seen or use != "testing")
            seen.add(key)
            if len(found) == limit:
                break
        usage.tell()
        if use == "testing":
            self._unused = tuple(name for name in usage.unused if name != "reward_model")
        if copies:
            effect = "Each is asked once." if use == "testing" else "An epoch goes through every copy."
            warn(f"{name_of(source)} repeats an earlier question in {counted(copies, 'row')}. {effect}")
        answered = [one for one in found if one.answer is not None]
        if not answered:
            raise InputError(f"{name_of(source)} has no question with an answer.")
        if lacking := len(found) - len(answered):
            warn(f"{counted(lacking, 'problem')} of {name_of(source)} left out, with no boxed answer in its solution.")
        return answered

    def _problem(self, question: Question) -> Problem:
        short, long = self._demonstrations(question)
        answer = question.answer if question.choices is None else question.choices[question.answer]
        columns = {name: cell for name, cell in question.row.items() if name not in ("prompt", "answer")}
        chat = self._asking.chat
        prompt = self._messages(question) if chat else self._text(question)
        chat_prompt = self._messages(question) if chat is None else None
        return Problem(prompt, answer, long, short, None, columns, question.choices, question.text, chat_prompt)

    def _demonstrations(self, question: Question) -> tuple[str, str | None]:
        """Short and long."""
        return question.choices[question.answer] if question.choices else question.answer[0], None

    def _text(self, question: Question) -> str:
        *shown, asked = self._turns(question, self._asking.prompt or _PLAIN)
        solved = "".join(f"{text} {answer}\n\n" for text, answer in zip(shown[::2], shown[1::2], strict=True))
        return f"{question.system}\n\n" * bool(question.system) + solved + asked

    def _messages(self, question: Question) -> Messages:
        """A row that is a conversation has said all that it wants to, so nothing is added to its request."""
        usual = "{question}" if question.messages else self._chat_prompt
        turns = self._turns(question, self._asking.prompt or usual)
        *shown, asked = ({"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns))
        if question.messages and not self._asking.prompt:
            system = [one for one in question.messages[:1] if one["role"] == "system"]
            return [*system, *shown, *question.messages[len(system) :]]
        return [*[{"role": "system", "content": question.system}] * bool(question.system), *shown, asked]

    def _turns(self, question: Question, template: str) -> list[str]:
        """Each shot and its answer, and then the question."""

        def asked(one: Question) -> str:
            context = "" if one.context is None else f"{str(one.context).lstrip()}\n"
            return context + template.replace("{question}", one.text)

        shown = ((asked(one), (pair := self._demonstrations(one))[1] or pair[0]) for one in self._shots)
        return [*chain.from_iterable(shown), asked(question)]


def _until_a_fault(records: Iterator[Record]) -> Iterator[Record]:
    """A faulty row is named when it is read, and one beyond the limit does no harm."""
    with suppress(InputError):
        yield from records


class MultipleChoice(Questions):
    kind = "multiple-choice"
    _read_row = questions.choice_question

    @staticmethod
    def verdict(completion: str, problem: Problem, finished: bool) -> Verdict:
        """Of an answer in writing. Without choices, the problem's answer is the letter."""
        choices = list(problem.choices or ())
        letter = ascii_uppercase[choices.index(problem.answer) % 26] if choices else str(problem.answer)
        return judge_choice(completion, letter, choices, finished=finished)


class ShortAnswer(Questions):
    kind = "short-answer"
    _read_row = questions.short_question
    _chat_prompt = "{question}\nReply with the answer alone."


class Mathematics(Questions):
    kind = "math-answer"
    _read_row = questions.math_question
    _chat_prompt = "{question}\nPut the final answer in \\boxed{}."
    _usual_stop = ("\nQuestion:",)

    @staticmethod
    def verdict(completion: str, problem: Problem, finished: bool) -> Verdict:
        answer, question = problem.answer, problem.question or ""
        if re.fullmatch("[A-J]", str(answer)) and f"({answer})" in question and "(B)" in question:
            # The question lists its choices, as AQuA's do.
            return judge_choice(completion, answer, _LISTED_CHOICE.split(question)[1:], finished=finished)
        return judge(completion, answer, finished=finished, question=question)

    def format_of(self, problem: Problem, completion: str) -> str:
        return "short" if is_bare(completion) else "long"

    def _demonstrations(self, question: Question) -> tuple[str, str | None]:
        solution = question.solution
        if solution is None or has_box(solution):
            return f"\\boxed{{{question.answer}}}", solution
        short = f"{MARKER} {question.answer}"
        return short, _CALCULATOR_NOTE.sub("", solution) if MARKER in solution else f"{solution}\n{short}"
