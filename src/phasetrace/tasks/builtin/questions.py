"""The built-in tasks that read questions from a data set: multiple choice, short answers, and mathematics."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from string import ascii_uppercase
from typing import Any, ClassVar, Self

from phasetrace.console import plural
from phasetrace.data.chat_messages import Messages
from phasetrace.data.dataset_splits import Use
from phasetrace.data.examples import digest_of
from phasetrace.data.records import Record
from phasetrace.data.seeded_random import shuffled
from phasetrace.data.sources import MAX_ROWS, name_of, records_of
from phasetrace.data.unused_columns import ColumnUse
from phasetrace.errors import InputError, warn
from phasetrace.grading import GRADER_VERSION
from phasetrace.grading.equivalence import Verdict, judge_math
from phasetrace.grading.final_answer import ANSWER_MARKER, has_box, is_bare_answer
from phasetrace.grading.multiple_choice import judge_choice
from phasetrace.grading.short_answers import judge_short_answer
from phasetrace.settings import Count, Seed, ValidatedSettings, Whole
from phasetrace.tasks.problem import Grade, Problem
from phasetrace.tasks.rows import questions
from phasetrace.tasks.rows.answer_tables import normalize_answers
from phasetrace.tasks.rows.choices import ChoiceNumbering
from phasetrace.tasks.rows.questions import Question
from phasetrace.tasks.task import Task

_PLAIN_PROMPT = "Question: {question}\nAnswer:"
_LISTED_CHOICE = re.compile(r"\([A-J]\)")
# How many rows beyond those asked for are looked at, to see how the answers are numbered.
_LOOKAHEAD_ROWS = 2000
_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")


@dataclass(kw_only=True)
class QuestionSettings(ValidatedSettings):
    """The settings of a task of questions, which are the keywords of `load_task`.

    Attributes:
        train: The source of the training questions, and of the few-shot examples.
        limit: Ask only this many questions, from the start.
        columns: The source's own names for columns, as in `{"question": "query"}`.
        shots: The number of solved examples before each question.
        chat: Whether to ask in the chat template or in plain text. By default the model decides.
        prompt: The text around a question, with `{question}` where it goes.
        stop: The string or strings that end an answer, in place of the task's usual ones.
        seed: The task's seed, as in `Task`.
    """

    train: Any = None
    limit: Count | None = None
    columns: Mapping[str, str] | None = None
    shots: Whole = 0
    chat: bool | None = None
    prompt: str | None = None
    stop: str | Sequence[str] | None = None
    seed: Seed = 0

    def __post_init__(self) -> None:
        self.stop = [self.stop] if isinstance(self.stop, str) else self.stop
        super().__post_init__()
        if self.prompt is not None and "{question}" not in self.prompt:
            raise InputError("A prompt needs {question} where the question goes.")
        if "" in (self.stop or ()):
            raise InputError("A stop string cannot be empty.")


class Questions(Task):
    """The base of the tasks that read questions from a data set. `load_task` makes them.

    A subclass sets `kind`, its name among the graders, and says how a row is read and how an answer is judged.
    """

    kind: ClassVar[str]
    _read_row: ClassVar[Callable[[Record, ChoiceNumbering | None], Question]]
    _chat_prompt: ClassVar[str] = "{question}"
    _usual_stop: ClassVar[Sequence[str]] = ("\n",)

    def __init__(self, name: str, data: Any, settings: QuestionSettings, max_new_tokens: int) -> None:
        self._configure(name, settings, max_new_tokens)
        self._test_source = name_of(data)
        # Without a training set, the few-shot examples are the file's last rows, so all of it must be read.
        borrows_shots = settings.shots and settings.train is None
        tests = self._read(data, None if borrows_shots else settings.limit, "testing")
        if borrows_shots and len(tests) <= settings.shots:
            raise InputError(f"{name_of(data)} has too few rows for {settings.shots} shots and a question to ask.")
        self._shots = tests[-settings.shots :] if borrows_shots else []
        shown = {(shot.text.strip(), shot.context) for shot in self._shots}
        tests = [test for test in tests if (test.text.strip(), test.context) not in shown][: settings.limit]
        self._test_texts = {test.text.strip() for test in tests}
        if settings.shots and not borrows_shots:
            candidates = self._read(settings.train, 4 * settings.shots + 20, "training")
            self._shots = self._without_tests(candidates)[: settings.shots]
        if len(self._shots) < settings.shots:
            raise InputError(f"{name_of(settings.train)} has too few rows of its own for {settings.shots} shots.")
        self.test_problems = [self._problem(test) for test in tests]

    def _configure(self, name: str, settings: QuestionSettings, max_new_tokens: int) -> None:
        """Set all that does not depend on the data."""
        super().__init__(seed=settings.seed)
        self.name, self._settings = name, settings
        stop = list(self._usual_stop if settings.stop is None else settings.stop)
        self.stop, self.max_new_tokens = stop, max_new_tokens  # type: ignore[misc]

    @classmethod
    def from_test_problems(cls, problems: list[Problem], record: Mapping[str, Any], max_new_tokens: int) -> Self:
        """Rebuild the task from a run's record of it and its stored test problems. It has nothing to train on."""
        stop = record["stop"] if record.get("stop_given") or record["stop"] != list(cls._usual_stop) else None
        settings = QuestionSettings(stop=stop, **{name: record[name] for name in ("shots", "chat", "prompt", "seed")})
        task = cls.__new__(cls)
        task._configure(record["name"], settings, max_new_tokens)
        task.test_problems = problems
        return task

    def stop_strings_for(self, problem: Problem) -> Sequence[str]:
        """Leave the usual ones out in a chat, where the model ends its turn and does not go on to another question."""
        return self.stop if isinstance(problem.prompt, str) or self._settings.stop is not None else ()

    def training_problems(self, start: int, count: int, seed: int = 0) -> list[Problem]:
        return [self._training[index] for index in shuffled(len(self._training), start, count, seed)]

    def grade(self, problem: Problem, completion: str) -> Grade:
        return self._grade(problem, completion, finished=True)

    def grade_truncated(self, problem: Problem, completion: str) -> Grade:
        return self._grade(problem, completion, finished=False)

    def _grade(self, problem: Problem, completion: str, *, finished: bool) -> Grade:
        verdict = self.verdict(completion, problem, finished)
        format = self.format_of(problem, completion) if finished else "truncated"
        is_known_trace = format == "short" or completion.split() == (problem.long or "").split()
        trace_correct = verdict.correct and verdict.exact is not False and is_known_trace
        return Grade(verdict.correct, trace_correct, format, verdict.answer, verdict.gave_up, verdict.exact)

    @staticmethod
    def verdict(completion: str, problem: Problem, finished: bool) -> Verdict:
        """Judge a completion, which was cut off unless `finished`. This needs no data, so `grade` uses it on files."""
        aliases = problem.answer if isinstance(problem.answer, list) else [problem.answer]
        return judge_short_answer(completion, aliases, finished=finished, question=problem.question or "")

    def format_of(self, problem: Problem, completion: str) -> str:
        return "short"

    def recorded_settings(self) -> dict[str, Any]:
        asking = {"shots": self._settings.shots, "chat": bool(self._settings.chat), "prompt": self._settings.prompt}
        asking |= {"stop_given": True} if self._settings.stop == list(self._usual_stop) else {}
        return {"name": self.name, "kind": self.kind, "grader": GRADER_VERSION, "stop": self.stop, **asking}

    @cached_property
    def _training(self) -> list[Problem]:
        """The training problems, read when first needed, without the test questions and the few-shot examples."""
        if self._settings.train is None:
            raise InputError(f"To train on {self.name}, name its training problems with `train`.")
        all_questions = self._read(self._settings.train, None, "training")
        kept = self._without_tests(all_questions)
        if shared := len(all_questions) - len(kept):
            warn(f"{plural(shared, 'training problem')} also among the test problems, and left out.")
        problems = [self._problem(question) for question in kept if question not in self._shots]
        problems = [problem for problem in problems if not self._is_held_out_by_parent(problem)]
        if not problems:
            raise InputError("Every training problem is a test problem too, so none is left to train on.")
        self.train_size = len(problems)
        return problems

    def listed_training_problems(self) -> Sequence[Problem]:
        return self._training

    def training_problems_digest(self) -> str:
        return digest_of(self._training)

    def _without_tests(self, questions: list[Question]) -> list[Question]:
        return [question for question in questions if question.text.strip() not in self._test_texts]

    def _read(self, source: Any, limit: int | None, use: Use) -> list[Question]:
        """Read up to `limit` questions that have answers. A test question that stands several times is kept once."""
        wanted, columns = list(questions.COLUMNS), self._settings.columns
        usage, numbering = ColumnUse(name_of(source), columns), None
        if isinstance(source, Iterator):
            # It may have to be read twice.
            source = list(islice(source, MAX_ROWS if limit is None else limit + _LOOKAHEAD_ROWS))

        def records(usage: ColumnUse | None) -> Iterator[Record]:
            rows = records_of(source, wanted, limit and MAX_ROWS, columns, use, usage=usage)
            return normalize_answers(rows, wanted, columns)

        if isinstance(self, MultipleChoice):
            numbering = ChoiceNumbering.of(_until_a_fault(islice(records(None), limit and limit + _LOOKAHEAD_ROWS)))
        kept, seen, copies = list[Question](), set[int](), 0
        for record in map(usage.tracked, records(usage)):
            question = type(self)._read_row(record, numbering)
            usage.check(record, [question.text, question.context, question.system, question.choices])
            # TriviaQA lists a question once for each of its sources, and their aliases may differ.
            identity = question.row.get("question_id") or question.answer
            key = hash(repr((question.text.strip(), question.context, question.system, question.choices, identity)))
            copies += key in seen
            if key not in seen or use != "testing":
                kept.append(question)
            seen.add(key)
            if len(kept) == limit:
                break
        usage.tell()
        if use == "testing":
            self._unused = tuple(name for name in usage.unused if name != "reward_model")
        if copies:
            effect = "Each is asked once." if use == "testing" else "An epoch goes through every copy."
            warn(f"{name_of(source)} repeats an earlier question in {plural(copies, 'row')}. {effect}")
        answered = [question for question in kept if question.answer is not None]
        if not answered:
            raise InputError(f"{name_of(source)} has no question with an answer.")
        if missing := len(kept) - len(answered):
            warn(f"{plural(missing, 'problem')} of {name_of(source)} left out, with no boxed answer in its solution.")
        return answered

    def _problem(self, question: Question) -> Problem:
        short, long = self._demonstrations(question)
        answer = question.answer if question.choices is None else question.choices[question.answer]
        columns = {name: cell for name, cell in question.row.items() if name not in ("prompt", "answer")}
        chat = self._settings.chat
        prompt = self._chat_messages(question) if chat else self._plain_prompt(question)
        chat_prompt = self._chat_messages(question) if chat is None else None
        return Problem(prompt, answer, long, short, None, columns, question.choices, question.text, chat_prompt)

    def _demonstrations(self, question: Question) -> tuple[str, str | None]:
        """Return a question's short demonstration, and its long one or None."""
        return question.choices[question.answer] if question.choices else question.answer[0], None

    def _plain_prompt(self, question: Question) -> str:
        """Return the prompt in plain text: any system message, the solved examples, and the question."""
        *shown, asked = self._turns(question, self._settings.prompt or _PLAIN_PROMPT)
        solved = "".join(f"{text} {answer}\n\n" for text, answer in zip(shown[::2], shown[1::2], strict=True))
        return (f"{question.system}\n\n" if question.system else "") + solved + asked

    def _chat_messages(self, question: Question) -> Messages:
        """Return the prompt as messages. A row that is a conversation already gets nothing added to its request."""
        usual = "{question}" if question.messages else self._chat_prompt
        turns = self._turns(question, self._settings.prompt or usual)
        *shown, asked = ({"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), turns))
        if question.messages and not self._settings.prompt:
            system = [message for message in question.messages[:1] if message["role"] == "system"]
            return [*system, *shown, *question.messages[len(system) :]]
        system = [{"role": "system", "content": question.system}] if question.system else []
        return [*system, *shown, asked]

    def _turns(self, question: Question, template: str) -> list[str]:
        """Return the text of each few-shot example and of its answer in turn, and last that of the question."""

        def request(asked: Question) -> str:
            context = "" if asked.context is None else f"{str(asked.context).lstrip()}\n"
            return context + template.replace("{question}", asked.text)

        turns = []
        for shot in self._shots:
            short, long = self._demonstrations(shot)
            turns += [request(shot), long or short]
        return [*turns, request(question)]


def _until_a_fault(records: Iterator[Record]) -> Iterator[Record]:
    """Yield records up to the first faulty row. That is reported later, if it is within the limit."""
    with suppress(InputError):
        yield from records


class MultipleChoice(Questions):
    """Questions with choices. A model is scored by their likelihoods, and a written answer by the choice it names."""

    kind = "multiple-choice"
    _read_row = questions.choice_question

    @staticmethod
    def verdict(completion: str, problem: Problem, finished: bool) -> Verdict:
        """Judge an answer in writing. If the problem has no choices, its answer is the right letter."""
        choices = list(problem.choices or ())
        letter = ascii_uppercase[choices.index(problem.answer) % 26] if choices else str(problem.answer)
        return judge_choice(completion, letter, choices, finished=finished)


class ShortAnswer(Questions):
    """Questions whose answer is a few words, and is right if it gives one of a list of aliases."""

    kind = "short-answer"
    _read_row = questions.short_question
    _chat_prompt = "{question}\nReply with the answer alone."


class Mathematics(Questions):
    """Questions whose answer is a number or an expression, and is compared with the reference by value."""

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
        return judge_math(completion, answer, finished=finished, question=question)

    def format_of(self, problem: Problem, completion: str) -> str:
        return "short" if is_bare_answer(completion) else "long"

    def _demonstrations(self, question: Question) -> tuple[str, str | None]:
        solution = question.solution
        if solution is None or has_box(solution):
            return f"\\boxed{{{question.answer}}}", solution
        short = f"{ANSWER_MARKER} {question.answer}"
        return short, _CALCULATOR_NOTE.sub("", solution) if ANSWER_MARKER in solution else f"{solution}\n{short}"
