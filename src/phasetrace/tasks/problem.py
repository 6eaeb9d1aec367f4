"""`Problem` and `Grade`: what a task asks, and what it says of an answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from phasetrace.data.chat_messages import Messages, Prompt
from phasetrace.data.training_rows import template_options
from phasetrace.errors import InputError, PhasetraceError, first_line

FORMATS = ("short", "partial", "long")


@dataclass(frozen=True)
class Problem:
    """One question of a task, with its answer and its demonstrations, which are worked answers to train on.

    Attributes:
        prompt: What the model is given: a text, or a list of messages.
        answer: The right final answer. None leaves the grading to a reward function.
        long: A demonstration that shows every step.
        short: A demonstration with no steps. By default it is the bare answer.
        partial: A demonstration that shows some of the steps.
        columns: Further values, which a reward function gets as keywords.
        choices: The possible answers, among which is `answer`. With these, a model is scored by their likelihoods.
        question: The question alone, which is stored with samples in place of a long prompt.
        chat_prompt: The messages that a chat model is given in place of `prompt`.
    """

    prompt: Prompt
    answer: Any = None
    long: str | None = None
    short: str | None = None
    partial: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    choices: Sequence[str] | None = None
    question: str | None = None
    chat_prompt: Messages | None = None

    def with_chat_prompt(self) -> "Problem":
        """Return the problem as a chat model is asked it: with its `chat_prompt`, if it has one, as the prompt."""
        return self if self.chat_prompt is None else replace(self, prompt=self.chat_prompt, chat_prompt=None)

    @property
    def chat_template_options(self) -> dict[str, Any]:
        """The keywords for the chat template among its columns, such as `tools`. A plain text has none."""
        return {} if isinstance(self.prompt, str) else template_options(self.columns, "A problem")

    def demonstration(self, format: str) -> str | None:
        """Return one of the problem's demonstrations.

        Args:
            format: `short`, `partial` or `long`.

        Returns:
            Its text, or None if the problem has none in that format.
        """
        given = self.answer if format == "short" and self.short is None else getattr(self, format)
        return None if given is None else str(given)


@dataclass(frozen=True)
class Grade:
    """A task's judgement of one completion.

    Attributes:
        correct: Whether the final answer is right.
        trace_correct: Whether every step is right as well, as it is in a correct short answer.
        format: The kind of answer, such as `short` or `long`, by which scores are broken down.
        given: The answer that was found, for a majority vote. None if there is none.
        gave_up: Whether the answer was too costly to compare with the reference.
        exact: Whether it is right by a stricter rule, if the task has one. Rewards go by this where it is set.
    """

    correct: bool
    trace_correct: bool
    format: str
    given: str | None = None
    gave_up: bool = False
    exact: bool | None = None

    def for_reward(self) -> "Grade":
        """Return the grade that a reward goes by, in which `correct` follows the stricter rule if there is one."""
        return self if self.exact is None else replace(self, correct=self.exact)


def require_demonstration(problem: Problem, format: str) -> str:
    """Return a problem's demonstration in this format, or raise an error that says what to change."""
    if (text := problem.demonstration(format)) is None:
        advice = "Add one." if format == "short" else f"Add one, or set p_{format} to 0."
        raise InputError(f"The problem {problem.prompt!r:.80} has no {format} demonstration. {advice}")
    return text


def grade_completion(task: Any, problem: Problem, completion: str, finished: bool) -> Grade:
    """Have a task grade a completion, which was cut off unless `finished`. Its exceptions become an `InputError`."""
    # A sampled completion carries the tag with which its prompt opened the reasoning, if it did.
    completion = getattr(completion, "opening", "") + completion
    try:
        grade = task.grade(problem, completion) if finished else task.grade_truncated(problem, completion)
    except PhasetraceError:
        raise
    except Exception as error:
        raise InputError(
            f"{type(task).__name__} raised {type(error).__name__} ({first_line(error)}) on the completion "
            f"{completion[-60:]!r}. A task must grade any text, also an empty one."
        ) from error
    if not isinstance(grade, Grade):
        raise InputError(
            f"{type(task).__name__}.grade must return a Grade(correct, trace_correct, format), not {grade!r:.40}."
        )
    return grade
