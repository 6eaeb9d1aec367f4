"""A problem, and the grade of one answer to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from phasetrace.data.messages import Messages, Prompt
from phasetrace.data.row_shapes import template_options
from phasetrace.errors import InputError, PhasetraceError, first_line
from phasetrace.grading.final_answer import MARKER as MARKER

FORMATS = ("short", "partial", "long")


@dataclass(frozen=True)
class Problem:
    """`long`, `short` and `partial` are demonstrations; `short` is the bare answer unless given.

    `columns` go to a reward function as keywords. With `choices`, among which is the answer, a problem is scored by
    their likelihoods. `question` is stored with its samples in place of a long prompt. A chat model is asked the
    `chat_prompt`, where there is one.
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

    def _in_chat(self) -> "Problem":
        return self if self.chat_prompt is None else replace(self, prompt=self.chat_prompt, chat_prompt=None)

    @property
    def _options(self) -> dict[str, Any]:
        """For the chat template."""
        return {} if isinstance(self.prompt, str) else template_options(self.columns, "A problem")

    def demonstration(self, format: str) -> str | None:
        given = self.answer if format == "short" and self.short is None else getattr(self, format)
        return None if given is None else str(given)


@dataclass(frozen=True)
class Grade:
    """`trace_correct` says that every step is right as well, as it is in a correct short answer.

    `given` is the answer that was found, for a majority vote. `gave_up` says that it was too costly to judge.
    `exact` is the verdict of a stricter rule, if the task has one. Rewards go by that.
    """

    correct: bool
    trace_correct: bool
    format: str
    given: str | None = None
    gave_up: bool = False
    exact: bool | None = None

    def _strictly(self) -> "Grade":
        return self if self.exact is None else replace(self, correct=self.exact)


def graded(task: Any, problem: Problem, completion: str, finished: bool) -> Grade:
    # A sampled text knows whether its prompt opened the reasoning.
    completion = getattr(completion, "opening", "") + completion
    try:
        grade = task.grade(problem, completion) if finished else task._grade_cut(problem, completion)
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
