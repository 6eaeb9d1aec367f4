"""`Task`, the base class of all that supplies problems and grades answers, for training and evaluation alike."""

import copy
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar, Self

from phasetrace.credentials import without_credentials
from phasetrace.data.examples import digest_of
from phasetrace.data.seeded_random import seed_of, shuffled
from phasetrace.errors import InputError
from phasetrace.grading.final_answer import ANSWER_MARKER
from phasetrace.grading.reasoning import after_reasoning, tagged_answers
from phasetrace.settings import Count, Seed, ValidatedSettings, Whole
from phasetrace.tasks.demonstrations import DemonstrationsMixin, example_for
from phasetrace.tasks.problem import FORMATS, Grade, Problem
from phasetrace.tasks.seen_prompts import prompt_digests

_USUAL_TEST_SIZE = 1000
# After this many draws in a row with nothing new, a task is taken to have no more problems.
_PATIENCE = 2000
# These choose among a task's problems, and `describe_task` records them where they matter.
_RECORDED_APART = ("train_size", "test_size", "parent_test_seed")


@dataclass(kw_only=True, eq=False)
class Task(DemonstrationsMixin, ValidatedSettings):
    """A source of problems, and the rule that grades answers to them.

    Subclass it and write `draw`. Override `final_answer` and `format_of`, or `grade`, if the defaults do not fit. A
    task goes as it is to `Accuracy` and to the RL objectives, and as `task.demonstrations()` to `NTP` and `SFT`.

    Args:
        train_size: The number of distinct training problems. By default they are drawn without end.
        test_size: The number of test problems: by default 1,000, but at most a quarter of all problems.
        seed: Chooses the test problems, and the training problems if they are a fixed set.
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

    # Set in a branch: the seed of the parent's test problems, and the digests of all prompts that the parent held out.
    parent_test_seed: ClassVar[int | None] = None
    parent_held_out_digests: ClassVar[frozenset[int]] = frozenset()
    # This name is part of the fingerprint of a reward that refers to a task, and so cannot change.
    _unused = tuple[str, ...]()

    @property
    def name(self) -> str:
        """The task's name in messages and reports. Unless it is set, it is the class's name in lower case."""
        return str(vars(self).get("_name", type(self).__name__.lower()))

    @name.setter
    def name(self, name: str) -> None:
        self._name = name

    def draw(self, rng: random.Random) -> Problem:
        """Make one problem. Every subclass writes this.

        Args:
            rng: The source of all randomness, so that the same seed gives the same problem.

        Returns:
            The problem, with its answer and any demonstrations.
        """
        raise InputError(f"{type(self).__name__} needs a method draw(self, rng) that returns a Problem.")

    def final_answer(self, completion: str) -> str:
        """Pick the final answer out of a completion.

        Args:
            completion: A model's text, after any reasoning in tags.

        Returns:
            By default the line after the first `####`, or else the last line.
        """
        _, marked, rest = completion.partition(ANSWER_MARKER)
        return rest.strip().partition("\n")[0] if marked else completion.strip().rpartition("\n")[2]

    def format_of(self, problem: Problem, completion: str) -> str:
        """Name the format of a completion, by which scores are broken down.

        Args:
            problem: The problem that was asked.
            completion: The model's text.

        Returns:
            By default `short` if there is nothing but a final answer, and `long` otherwise.
        """
        is_bare = completion.replace(ANSWER_MARKER, "").split() == str(self.final_answer(completion)).split()
        return "short" if is_bare else "long"

    def grade(self, problem: Problem, completion: str) -> Grade:
        """Grade a completion that ended by itself.

        By default its final answer must equal the problem's but for white space, and its trace is correct if the whole
        completion is one of the problem's demonstrations.

        Args:
            problem: The problem that was asked.
            completion: The model's text, which may be anything, or empty.

        Returns:
            Its `Grade`.
        """
        if problem.answer is None:
            raise InputError("A problem has no answer to grade by. Add answers, or use a reward function alone.")
        words = after_reasoning(completion) or ""
        # A task with a `final_answer` of its own is shown any <answer> tags as they are.
        reads_tags = type(self).final_answer is Task.final_answer and "<answer>" not in str(problem.answer)
        if reads_tags and (tagged := tagged_answers(words)):
            words = tagged[0] if len(tagged) == 1 else ""
        given = " ".join(str(self.final_answer(words)).split())
        correct = given.split() == str(problem.answer).split()
        traces = [text.split() for format in FORMATS if (text := problem.demonstration(format))]
        format = self.format_of(problem, completion)
        return Grade(correct, correct and completion.split() in traces, format, given or None)

    @cached_property
    def test_problems(self) -> list[Problem]:
        """The problems that measures ask, none of which is ever trained on."""
        wanted = 4 * _USUAL_TEST_SIZE if self.test_size is None else self.test_size + 1
        drawn = [problem for _, problem in islice(self._draw_distinct("test", set()), wanted)]
        if self.test_size is not None and len(drawn) < wanted:
            raise InputError(f"{type(self).__name__} has only about {len(drawn):,} problems. Lower its test_size.")
        return drawn[: len(drawn) // 4 if self.test_size is None else self.test_size]

    def training_problems(self, start: int, count: int, seed: int = 0) -> list[Problem]:
        """Read from the endless stream of training problems. A fixed set is shuffled anew for each epoch.

        Args:
            start: The position in the stream of the first problem.
            count: How many problems to return.
            seed: Chooses the stream.

        Returns:
            The problems, which are the same whenever the arguments are.
        """
        if self.train_size is None:
            seeds = (seed_of("endless", seed, position) for position in range(start, start + count))
            return [self._draw_for_training(random.Random(problem_seed)) for problem_seed in seeds]
        order = shuffled(self.train_size, start, count, seed)
        return [self._draw_at("train", self._fixed_draws[index]) for index in order]

    def probe(self) -> list[str]:
        """Return texts for `Geometry`: each test problem with its long demonstration, cut after a random word."""
        texts = []
        for index, problem in enumerate(self.test_problems):
            words = (problem.demonstration("long") or problem.demonstration("short") or "").split(" ")
            kept = " ".join(words[: seed_of("probe", index) % (len(words) + 1)])
            texts.append(example_for(self, problem, kept).text())
        return texts

    # Measures and objectives ask a task the following. The defaults fit any task that is written with `draw`.

    def grade_truncated(self, problem: Problem, completion: str) -> Grade:
        """Grade a completion that was cut off. By default it is wrong, whatever its last word happens to be."""
        return Grade(False, False, "truncated")

    def counts_for_pass_at_k(self, grade: Grade) -> bool:
        """Whether pass@k counts an answer with this grade as a success. By default any correct one is."""
        return grade.correct

    def stop_strings_for(self, problem: Problem) -> Sequence[str]:
        """Return the strings that end an answer to this problem. By default they are `stop`."""
        return self.stop

    @property
    def has_chat_prompts(self) -> bool:
        """Whether its problems have two prompts: messages for a chat model, and plain text for any other."""
        return (self.test_problems or self.training_problems(0, 1))[0].chat_prompt is not None

    @property
    def unused_columns(self) -> Sequence[str]:
        """The columns of the task's file that nothing read, which a dry run lists."""
        return self._unused

    @property
    def test_source(self) -> str | None:
        """The name of the file or data set that the test problems were read from, if they were read."""
        return getattr(self, "_test_source", None)

    def recorded_settings(self) -> dict[str, Any]:
        """Return the settings that tell this task from another in a run's records.

        By default they are its class's name, its stop strings, and its public attributes that are numbers or texts.
        """
        plain = {name: value for name, value in vars(self).items() if isinstance(value, bool | int | float | str)}
        settings = {name: value for name, value in plain.items() if name[0] != "_" and name not in _RECORDED_APART}
        stop = {"stop": list(self.stop)} if self.stop else {}
        return {**without_credentials(settings), "name": type(self).__name__, **stop}

    def training_problems_digest(self) -> str:
        """Return a digest that changes when the training problems do. By default it covers the first 64."""
        sample = digest_of(self.training_problems(0, 64))
        if sample != digest_of(self.training_problems(0, 64)):
            raise InputError(f"{type(self).__name__}.draw must take all of its randomness from the rng it is given.")
        return sample

    def listed_training_problems(self) -> Sequence[Problem]:
        """Return all the training problems if they were read from a file, and none if they are drawn."""
        return []

    def draws_its_problems(self) -> bool:
        """Whether its test problems and its training problems come from `draw`."""
        return type(self).training_problems is Task.training_problems

    def copy_with_attributes(self, **changes: Any) -> Self:
        """Return a copy with these attributes set, which works out its sets of problems again."""
        changed = copy.copy(self)
        cached = ["test_prompt_reprs", "_fixed_draws", "_training"]
        for name in [*cached, "test_problems"] if self.draws_its_problems() else cached:
            if isinstance(getattr(type(self), name, None), cached_property):
                vars(changed).pop(name, None)
        vars(changed).update(changes)
        return changed

    @cached_property
    def test_prompt_reprs(self) -> set[str]:
        """The `repr` of each test problem's prompt, since a prompt that is messages cannot be in a set itself."""
        return {repr(problem.prompt) for problem in self.test_problems}

    def _is_held_out_by_parent(self, problem: Problem) -> bool:
        held_out = self.parent_held_out_digests
        return bool(held_out) and not held_out.isdisjoint(prompt_digests(problem))

    def _may_train_on(self, problem: Problem) -> bool:
        return repr(problem.prompt) not in self.test_prompt_reprs and not self._is_held_out_by_parent(problem)

    @cached_property
    def _fixed_draws(self) -> list[int]:
        """The positions at which the fixed training set is drawn. A million problems would fill a gigabyte."""
        distinct = self._draw_distinct("train", set(self.test_prompt_reprs))
        allowed = (position for position, problem in distinct if not self._is_held_out_by_parent(problem))
        draws = list(islice(allowed, self.train_size))
        if len(draws) != self.train_size:
            raise InputError(
                f"{type(self).__name__} has only about {len(draws):,} problems beside its test problems. "
                "Lower its train_size."
            )
        return draws

    def _draw_at(self, stream: str, position: int) -> Problem:
        """Draw the problem at one position of the stream `test` or `train`."""
        seed = self.parent_test_seed if stream == "test" and self.parent_test_seed is not None else self.seed
        problem = self.draw(random.Random(seed_of(stream, seed, position)))
        if not isinstance(problem, Problem):
            raise InputError(f"{type(self).__name__}.draw must return a Problem, not {type(problem).__name__}.")
        return problem

    def _draw_distinct(self, stream: str, seen: set[str]) -> Iterator[tuple[int, Problem]]:
        """Yield the position and problem of each draw whose prompt is not yet in `seen`, until no new ones come."""
        position = newest = 0
        while position - newest < _PATIENCE:
            problem = self._draw_at(stream, position)
            if repr(problem.prompt) not in seen:
                seen.add(repr(problem.prompt))
                newest = position
                yield position, problem
            position += 1

    def _draw_for_training(self, rng: random.Random) -> Problem:
        for _ in range(100 * _PATIENCE):
            if self._may_train_on(problem := self.draw(rng)):
                return problem
        raise InputError(f"{type(self).__name__} draws nothing but its test problems. Lower its test_size.")
