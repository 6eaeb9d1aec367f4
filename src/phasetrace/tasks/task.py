"""A task: problems, their demonstrations and their grading, for supervised training, RL and evaluation alike."""

import copy
import random
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar, Self

from phasetrace.credentials import without_credentials
from phasetrace.data.examples import digest_of
from phasetrace.data.seeding import seed_of, shuffled
from phasetrace.errors import InputError
from phasetrace.grading.reasoning import after_reasoning, tagged_answers
from phasetrace.settings import Count, Seed, ValidatedSettings, Whole
from phasetrace.tasks.demonstrations import Demonstrations, example_for
from phasetrace.tasks.problem import FORMATS, MARKER, Grade, Problem
from phasetrace.tasks.seen_prompts import prompt_digests

_USUAL_TEST_SIZE = 1000
# After this many draws in a row with nothing new, a task is taken to have no more problems.
_PATIENCE = 2000


@dataclass(kw_only=True, eq=False)
class Task(ValidatedSettings):
    """Subclass it and write `draw`. Override `final_answer` and `format_of`, or `grade`, if the defaults do not fit.

    `train_size` fixes the training set, which is otherwise endless. `seed` chooses that set and the test problems.
    """

    train_size: Count | None = None
    test_size: Whole | None = None
    seed: Seed = 0

    # The words of a model from scratch. Without them, a tokenizer is trained on the demonstrations.
    vocabulary: ClassVar[Sequence[str] | None] = None
    # Goes between a prompt and a demonstration, unless either brings its own white space.
    separator: ClassVar[str] = " "
    # Strings that end an answer, as an EOS does.
    stop: ClassVar[Sequence[str]] = ()
    # The longest answer. Without it, the long demonstrations say.
    max_new_tokens: ClassVar[int | None] = None

    # In a branch: the seed of the parent's test problems, and the digests of all prompts that the parent held out.
    _test_seed: ClassVar[int | None] = None
    _kept_out: ClassVar[frozenset[int]] = frozenset()
    # The columns of its file that nothing read.
    _unused = tuple[str, ...]()

    @property
    def name(self) -> str:
        return str(vars(self).get("_name", type(self).__name__.lower()))

    @name.setter
    def name(self, name: str) -> None:
        self._name = name

    def draw(self, rng: random.Random) -> Problem:
        """One problem, with all randomness taken from `rng`."""
        raise InputError(f"{type(self).__name__} needs a method draw(self, rng) that returns a Problem.")

    def final_answer(self, completion: str) -> str:
        """The line after the first `####`, or else the last line."""
        _, marked, rest = completion.partition(MARKER)
        return rest.strip().partition("\n")[0] if marked else completion.strip().rpartition("\n")[2]

    def format_of(self, problem: Problem, completion: str) -> str:
        """`short` if there is nothing but a final answer, and `long` otherwise."""
        return (
            "short" if completion.replace(MARKER, "").split() == str(self.final_answer(completion)).split() else "long"
        )

    def grade(self, problem: Problem, completion: str) -> Grade:
        if problem.answer is None:
            raise InputError("A problem has no answer to grade by. Add answers, or use a reward function alone.")
        words = after_reasoning(completion) or ""
        if (tagged := tagged_answers(words)) and "<answer>" not in str(problem.answer) and self._reads_as_usual():
            words = tagged[0] if len(tagged) == 1 else ""
        given = " ".join(str(self.final_answer(words)).split())
        correct = given.split() == str(problem.answer).split()
        traces = [text.split() for format in FORMATS if (text := problem.demonstration(format))]
        format = self.format_of(problem, completion)
        return Grade(correct, correct and completion.split() in traces, format, given or None)

    def _reads_as_usual(self) -> bool:
        return type(self).final_answer is Task.final_answer

    def _stops(self, problem: Problem) -> Sequence[str]:
        return self.stop

    @property
    def _follows_the_model(self) -> bool:
        """Whether a chat model is asked in its template, and any other in plain text."""
        return (self.test_problems or self.training_problems(0, 1))[0].chat_prompt is not None

    @cached_property
    def test_problems(self) -> list[Problem]:
        """1,000 unless `test_size` says, and then at most a quarter of all problems. None is ever trained on."""
        wanted = 4 * _USUAL_TEST_SIZE if self.test_size is None else self.test_size + 1
        found = [problem for _, problem in islice(self._distinct("test", set()), wanted)]
        if self.test_size is not None and len(found) < wanted:
            raise InputError(f"{type(self).__name__} has only about {len(found):,} problems. Lower its test_size.")
        return found[: len(found) // 4 if self.test_size is None else self.test_size]

    def training_problems(self, start: int, count: int, seed: int = 0) -> list[Problem]:
        """Places `start` onwards in the stream of training problems that `seed` chooses."""
        if self.train_size is None:
            return [self._unseen(random.Random(seed_of("endless", seed, at))) for at in range(start, start + count)]
        return [self._drawn("train", self._fixed_draws[at]) for at in shuffled(self.train_size, start, count, seed)]

    def demonstrations(
        self,
        p_long: float = 1.0,
        p_partial: float = 0.0,
        *,
        slips: float = 0.0,
        carried_slips: float = 0.0,
        mismatched: float = 0.0,
        other_task: Any = None,
    ) -> Demonstrations:
        """Each is long with chance `p_long`, partial with chance `p_partial`, and otherwise short.

        The others are shares of the long ones: those with one wrong step, those that go on from such a step, and
        those that are `other_task`'s.
        """
        return Demonstrations(self, p_long, p_partial, slips, carried_slips, mismatched, other_task)

    def with_slip(self, problem: Problem, rng: random.Random, carried: bool) -> str:
        """The long demonstration with one wrong step. Override it to say how a slip is `carried` into later steps.

        Here, one digit before the final answer is changed.
        """
        if carried:
            raise InputError(f"For carried_slips, {type(self).__name__} needs a with_slip that works on from a slip.")
        text = problem.long or ""
        end = max(text.rfind(mark) for mark in (MARKER, "\\boxed"))
        end = end if end >= 0 else text.rstrip().rfind("\n")
        if not (digits := [at for at in range(end) if text[at] in string.digits]):
            return text
        at = rng.choice(digits)
        return text[:at] + rng.choice(string.digits.replace(text[at], "")) + text[at + 1 :]

    def probe(self) -> list[str]:
        """Texts for `Geometry`: each test problem with its long demonstration, cut after a random word."""
        texts = []
        for at, problem in enumerate(self.test_problems):
            words = (problem.demonstration("long") or problem.demonstration("short") or "").split(" ")
            kept = " ".join(words[: seed_of("probe", at) % (len(words) + 1)])
            texts.append(example_for(self, problem, kept).text())
        return texts

    def _grade_cut(self, problem: Problem, completion: str) -> Grade:
        """A completion that was cut off gave no final answer, whatever its last word happens to be."""
        return Grade(False, False, "truncated")

    def _passes(self, grade: Grade) -> bool:
        """What pass@k counts."""
        return grade.correct

    def _described(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if isinstance(value, bool | int | float | str)}
        own = {name: value for name, value in own.items() if name[0] != "_" and name not in ("train_size", "test_size")}
        return {
            **without_credentials(own),
            "name": type(self).__name__,
            **({"stop": list(self.stop)} if self.stop else {}),
        }

    def _is_drawn(self) -> bool:
        """Whether its test problems and its training problems come from `draw`."""
        return type(self).training_problems is Task.training_problems

    def _listed_training_problems(self) -> Sequence[Problem]:
        """Those that were read from a file."""
        return []

    def _with(self, **changes: Any) -> Self:
        """A copy, which works out again whatever follows from the changes."""
        changed = copy.copy(self)
        for name in ("_test_prompts", "_fixed_draws", "_training", *["test_problems"] * self._is_drawn()):
            if isinstance(getattr(type(self), name, None), cached_property):
                vars(changed).pop(name, None)
        vars(changed).update(changes)
        return changed

    def _is_kept_out(self, problem: Problem) -> bool:
        return bool(self._kept_out) and not self._kept_out.isdisjoint(prompt_digests(problem))

    @cached_property
    def _test_prompts(self) -> set[str]:
        return {repr(problem.prompt) for problem in self.test_problems}

    @cached_property
    def _fixed_draws(self) -> list[int]:
        """Numbers of draws rather than problems: a million traces would fill a gigabyte."""
        allowed = (at for at, one in self._distinct("train", set(self._test_prompts)) if not self._is_kept_out(one))
        draws = list(islice(allowed, self.train_size))
        if len(draws) != self.train_size:
            raise InputError(
                f"{type(self).__name__} has only about {len(draws):,} problems beside its test problems. "
                "Lower its train_size."
            )
        return draws

    def _drawn(self, stream: str, at: int) -> Problem:
        seed = self._test_seed if stream == "test" and self._test_seed is not None else self.seed
        problem = self.draw(random.Random(seed_of(stream, seed, at)))
        if not isinstance(problem, Problem):
            raise InputError(f"{type(self).__name__}.draw must return a Problem, not {type(problem).__name__}.")
        return problem

    def _distinct(self, stream: str, seen: set[str]) -> Iterator[tuple[int, Problem]]:
        at = newest = 0
        while at - newest < _PATIENCE:
            problem = self._drawn(stream, at)
            if repr(problem.prompt) not in seen:
                seen.add(repr(problem.prompt))
                newest = at
                yield at, problem
            at += 1

    def _unseen(self, rng: random.Random) -> Problem:
        for _ in range(100 * _PATIENCE):
            if repr((problem := self.draw(rng)).prompt) not in self._test_prompts and not self._is_kept_out(problem):
                return problem
        raise InputError(f"{type(self).__name__} draws nothing but its test problems. Lower its test_size.")

    def _training_digest(self) -> str:
        sample = digest_of(self.training_problems(0, 64))
        if sample != digest_of(self.training_problems(0, 64)):
            raise InputError(f"{type(self).__name__}.draw must take all of its randomness from the rng it is given.")
        return sample
