"""Asking a model a task's problems and grading its answers: the part that all measures on a task, and RL, share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from typing import Any

from phasetrace.console import progress_between
from phasetrace.distributed import process_group
from phasetrace.errors import InputError
from phasetrace.grading.truncation import BY_CONTEXT, BY_LIMIT
from phasetrace.models.activation_edits import Edit
from phasetrace.models.lm import LM
from phasetrace.models.tokenization import tokens
from phasetrace.models.tokenization.chat_detection import needs_chat_template
from phasetrace.models.tokenization.chat_template import template_of
from phasetrace.models.tokenization.detokenizer import StopStrings
from phasetrace.runs.records import BY_MODEL, BY_TURN, Sample
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.settings import Count, Seed, ValidatedSettings
from phasetrace.tasks.builtin.questions import Questions
from phasetrace.tasks.demonstrations import every_demonstration
from phasetrace.tasks.problem import FORMATS, Problem, grade_completion
from phasetrace.tasks.scores import choice_sample, grade_sample, prompt_and_answer
from phasetrace.tasks.splits import task_for_measuring
from phasetrace.tasks.stored_tasks import describe_task
from phasetrace.tasks.task import Task
from phasetrace.user_code.fingerprint import code_fingerprint

# The default numbers of new tokens: for a task with no demonstrations, a chat model's sentence, and its reasoning.
_DEFAULT_TOKENS, _SENTENCE_TOKENS, _REASONING_TOKENS = 256, 128, 4096
_UNLIMITED = 2**62
# Answers are drawn in chunks, since a sample in the making takes about 70 bytes a token.
_CHUNK_TOKENS, _MIN_CHUNK_SAMPLES, _MAX_CHUNK_SAMPLES = 2**22, 2**10, 2**14


@dataclass(eq=False)
class TaskMeasure(ValidatedSettings):
    """The base of the measures on a task's test problems. `problems` holds the first `limit` of those."""

    task: Any
    _: KW_ONLY
    limit: Count | None = None
    max_new_tokens: Count | None = None
    seed: Seed = 0
    name: str = "task"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._given_task, self.problems = self.task, _checked_test_problems(self.task, self.limit)

    def prepare(self, inputs: Inputs) -> Mapping[str, Any]:
        """Leave out the problems that the checkpoints were trained on, and return the settings of the series."""
        self.task = task_for_measuring(self._given_task, inputs)
        self.problems = _checked_test_problems(self.task, self.limit)
        first = self.problems[0]
        return {
            "task": describe_task(self.task, training=False) | {"code": code_fingerprint(type(self.task))},
            "problems": len(self.problems),
            "max_new_tokens": self.max_new_tokens,
            "seed": self.seed,
            **(BY_MODEL if first.chat_prompt else {} if isinstance(first.prompt, str) else BY_TURN),
        }

    def _answer_limit(self, lm: LM) -> int | None:
        """Return the most tokens of an answer, or None if choices are scored and no answer is written."""
        return None if self.problems[0].choices else self.max_new_tokens or default_max_new_tokens(lm, self.task)


def _checked_test_problems(task: Task, limit: int | None) -> list[Problem]:
    describe_task(task, training=False)
    if not (problems := task.test_problems[:limit]):
        raise InputError("The task has no test problems. Set its test_size.")
    if len({bool(problem.choices) for problem in problems}) > 1:
        raise InputError("Either all of a task's problems have choices, or none.")
    if any(problem.choices and problem.answer not in problem.choices for problem in problems):
        raise InputError("A problem's answer must be one of its choices.")
    # A grader that cannot take an empty answer fails now, before any model is loaded.
    grade_completion(task, problems[0], "", finished=True)
    return problems


def format_problems(lm: LM, problems: Sequence[Problem]) -> list[Problem]:
    """Return the problems as this model is asked them: as messages if it is a chat model, and else in plain text."""
    in_chat = any(problem.chat_prompt for problem in problems) and needs_chat_template(lm)
    return [problem.with_chat_prompt() if in_chat else problem for problem in problems]


def encode_prompts(lm: LM, problems: Sequence[Problem]) -> list[list[int]]:
    """Return the token ids of the prompts of problems that `format_problems` has returned."""
    options = [problem.chat_template_options for problem in problems]
    return lm.renderer().prompts([problem.prompt for problem in problems], options)


def answer_stop_strings(task: Task, problem: Problem) -> StopStrings:
    """Return the strings that end an answer. They do not count inside a model's reasoning."""
    return StopStrings(task.stop_strings_for(problem), after_reasoning=True)


def chosen_answers(lm: LM, problems: Sequence[Problem], edits: Sequence[Edit | None] = (None,)) -> list[list[Sample]]:
    """Return, for each edit of the output head's input, a sample with each problem's likeliest choice."""
    formatted = format_problems(lm, problems)
    pairs = [(problem.prompt, choice) for problem in formatted for choice in problem.choices or ()]
    wholes = lm.renderer().choices(
        pairs, [problem.chat_template_options for problem in formatted for _ in problem.choices or ()]
    )
    # As in lm-eval, a passage that is too long loses its beginning.
    sequences = [lm.fit_to_context(whole) for whole in wholes]
    are_cut = (len(kept.ids) < len(whole.ids) for kept, whole in zip(sequences, wholes, strict=True))
    flags = [{"shortened": True} if sum(islice(are_cut, len(problem.choices or ()))) else {} for problem in problems]
    by_edit = []
    for logprobs in lm.score_with_edits(sequences, edits):
        sums = (float(choice.sum()) for choice in logprobs)
        samples = [choice_sample(problem, [next(sums) for _ in problem.choices or ()]) for problem in problems]
        by_edit.append([{"problem": index, **sample, **flags[index]} for index, sample in enumerate(samples)])
    return by_edit


def written_answers(
    lm: LM,
    task: Task,
    problems: Sequence[Problem],
    temperature: float,
    draws: range,
    limit: int,
    seed: int = 0,
    edits: Sequence[Edit | None] = (None,),
) -> Iterator[tuple[int, Sample]]:
    """Yield these draws of each problem in turn as graded samples, each after the index of its edit.

    A draw does not depend on which others are made. A prompt that is longer than the model's context gets an empty
    answer that the context has cut off.
    """
    formatted = format_problems(lm, problems)
    prompts, stop = encode_prompts(lm, formatted), answer_stop_strings(task, formatted[0])
    fits = [lm.token_limit(len(prompt)) == len(prompt) for prompt in prompts]
    if not any(fits):
        lm.require_in_context(prompts)
    size = max(_MIN_CHUNK_SAMPLES, min(_MAX_CHUNK_SAMPLES, _CHUNK_TOKENS // limit)) * process_group().world_size
    together = max(1, size // (len(draws) * len(edits)))
    draw_chunks = [draws[start : start + size] for start in range(0, len(draws), size)]
    chunks = [(start, chunk) for start in range(0, len(prompts), together) for chunk in draw_chunks]
    for done, (start, chunk) in enumerate(chunks):
        options: dict[str, Any] = {"stop": stop, "first": chunk.start, "first_prompt": start, "edits": edits}
        with progress_between(done / len(chunks), (done + 1) / len(chunks)):
            groups = lm.sample_from_ids(
                prompts[start : start + together], len(chunk), temperature, limit, seed, **options
            )
        for index, group in enumerate(groups, start):
            for position, text in enumerate(group):
                sample = {"problem": index, "draw": chunk[position % len(chunk)], **prompt_and_answer(problems[index])}
                sample |= {"completion": text.opening + text, "length": text.length, "finished": text.finished}
                sample |= {"reasoning_length": text.reasoning_length} if text.reasoning_length else {}
                sample |= {} if fits[index] else {"too_long": True}
                sample |= {} if text.finished else {"cut_by": truncation_cause(lm, prompts[index], limit)}
                yield position // len(chunk), grade_sample(task, problems[index], sample)
        del groups


def context_limit(lm: LM) -> int | None:
    """Return the most tokens that the model can read at once, or None if its config sets no limit."""
    context = lm.token_limit(_UNLIMITED)
    return None if context == _UNLIMITED else context


def truncation_cause(lm: LM, prompt: Sequence[int], max_new_tokens: int) -> str:
    """Return which limit cuts an answer to this prompt that does not end. If both fall together, it is the context."""
    context = context_limit(lm)
    # The last token drawn is never read, so an answer can run one token past the context.
    return BY_CONTEXT if context and len(prompt) + max_new_tokens > context else BY_LIMIT


def default_max_new_tokens(lm: LM, task: Task) -> int:
    """Return enough tokens for the task's long demonstrations and an eighth more, plus what a chat model adds."""
    problems = format_problems(lm, task.test_problems[:200] or task.training_problems(0, 200))
    limit = task.max_new_tokens or _DEFAULT_TOKENS
    if not task.max_new_tokens and any(problem.long for problem in problems):
        rows = lm.renderer().answers(every_demonstration(task, problems))
        longest = max(len(sequence.scored) for row in rows for sequence in row.chosen)
        limit = longest + max(2, longest // 8)
    if isinstance(problems[0].prompt, str):
        return limit
    return max(limit, _SENTENCE_TOKENS if isinstance(task, Questions) else 0) + reasoning_tokens(lm)


def reasoning_tokens(lm: LM) -> int:
    """Return the extra new tokens that a model gets for its reasoning, if its chat template has any."""
    return _REASONING_TOKENS if template_of(lm.tokenizer).supports_reasoning else 0


def require_gradable(lm: LM, task: Task) -> None:
    """Refuse a vocabulary that cannot spell a right answer, as one of single digits turns `42` into `4 2`."""
    problems = (task.test_problems[:8] or task.training_problems(0, 8)) if task.vocabulary else []
    for problem in (problem for problem in problems if problem.answer is not None):
        for text in filter(None, map(problem.demonstration, FORMATS)):
            decoded = lm.tokenizer.decode(tokens.encode(lm.tokenizer, [text], None)[0], skip_special_tokens=True)
            if (
                grade_completion(task, problem, text, True).correct
                and not grade_completion(task, problem, decoded, True).correct
            ):
                raise InputError(
                    f"In this vocabulary, the answer {text[-40:]!r} can only be written as {decoded[-40:]!r}, which is "
                    "graded as wrong. Put a space between all words of its answers, or leave its vocabulary out."
                )
