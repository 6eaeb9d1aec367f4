"""A model's graded answers to a task's problems."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from phasetrace.console import progress_between
from phasetrace.distributed import process_group
from phasetrace.errors import InputError
from phasetrace.grading.truncation import BY_CONTEXT, BY_LIMIT
from phasetrace.models.activation_edits import Edit
from phasetrace.models.lm import LM
from phasetrace.models.tokenization import tokens
from phasetrace.models.tokenization.chat_detection import asks_in_chat
from phasetrace.models.tokenization.chat_template import template_of
from phasetrace.models.tokenization.detokenizer import StopStrings
from phasetrace.runs.records import BY_MODEL, BY_TURN
from phasetrace.tasks.builtin.questions import Questions
from phasetrace.tasks.demonstrations import every_demonstration
from phasetrace.tasks.fingerprint import describe_task
from phasetrace.tasks.problem import FORMATS, Problem, graded
from phasetrace.tasks.scores import Sample, asked, choice_sample, with_grade
from phasetrace.tasks.task import Task

_WITHOUT_DEMONSTRATIONS = 256
_FOR_A_SENTENCE, _FOR_REASONING = 128, 4096
_ENDLESS = 2**62
# A sample in the making takes about 70 bytes a token.
_TOKENS_AT_ONCE, _FEWEST_AT_ONCE, _MOST_AT_ONCE = 2**22, 2**10, 2**14


def posed(lm: LM, problems: Sequence[Problem]) -> list[Problem]:
    """The problems as this model is asked them."""
    in_chat = any(one.chat_prompt for one in problems) and asks_in_chat(lm)
    return [one._in_chat() if in_chat else one for one in problems]


def format_settings(problems: Sequence[Problem]) -> dict[str, Any]:
    """What a measure's settings say of how its problems are asked."""
    return BY_MODEL if problems[0].chat_prompt else {} if isinstance(problems[0].prompt, str) else BY_TURN


def prompts_of(lm: LM, problems: Sequence[Problem]) -> list[list[int]]:
    return lm.renderer().prompts([one.prompt for one in problems], [one._options for one in problems])


def stops_of(task: Task, problem: Problem) -> StopStrings:
    return StopStrings(task._stops(problem), after_reasoning=True)


def chosen_answers(lm: LM, problems: Sequence[Problem], edits: Sequence[Edit | None] = (None,)) -> list[list[Sample]]:
    """For each edit of the head's input, each problem's likeliest choice."""
    each = [(problem, choice) for problem in posed(lm, problems) for choice in problem.choices or ()]
    wholes = lm.renderer().choices([(one.prompt, text) for one, text in each], [one._options for one, _ in each])
    # As in lm-eval, a passage that is too long loses its beginning.
    sequences = [lm.fit_to_context(one) for one in wholes]
    are_cut = iter(len(one.ids) < len(whole.ids) for one, whole in zip(sequences, wholes, strict=True))
    marks = [{"shortened": True} if sum(islice(are_cut, len(one.choices or ()))) else {} for one in problems]
    found = []
    for logprobs in lm.score_with_edits(sequences, edits):
        sums = iter(float(one.sum()) for one in logprobs)
        scored = [choice_sample(problem, [next(sums) for _ in problem.choices or ()]) for problem in problems]
        found.append([{"problem": at, **sample, **marks[at]} for at, sample in enumerate(scored)])
    return found


def written_answers(
    lm: LM,
    task: Task,
    problems: Sequence[Problem],
    *,
    temperature: float,
    draws: range,
    limit: int,
    seed: int = 0,
    edits: Sequence[Edit | None] = (None,),
) -> Iterator[tuple[int, Sample]]:
    """These draws of each problem in turn, each with the place of its edit of the head's input.

    A draw is the same whatever others are made, so they are made a part at a time. A prompt that is longer than the
    model's context gets an empty answer that the context has cut off.
    """
    asked_so = posed(lm, problems)
    prompts, stops = prompts_of(lm, asked_so), stops_of(task, asked_so[0])
    if not any(lm.token_limit(len(one)) == len(one) for one in prompts):
        lm.require_in_context(prompts)
    size = max(_FEWEST_AT_ONCE, min(_MOST_AT_ONCE, _TOKENS_AT_ONCE // limit)) * process_group().world_size
    together = max(1, size // (len(draws) * len(edits)))
    parts = [
        (at, draws[cut : cut + size]) for at in range(0, len(prompts), together) for cut in range(0, len(draws), size)
    ]
    for done, (start, own) in enumerate(parts):
        how: dict[str, Any] = {"stop": stops, "first": own.start, "first_prompt": start, "edits": edits}
        with progress_between(done / len(parts), (done + 1) / len(parts)):
            groups = lm.sample_from_ids(prompts[start : start + together], len(own), temperature, limit, seed, **how)
        for at, group in enumerate(groups, start):
            for place, text in enumerate(group):
                sample = {"problem": at, "draw": own[place % len(own)], **asked(problems[at])}
                sample |= {"completion": text.opening + text, "length": text.length, "finished": text.finished}
                sample |= {"reasoning_length": text.reasoning_length} if text.reasoning_length else {}
                sample |= {"too_long": True} if lm.token_limit(len(prompts[at])) < len(prompts[at]) else {}
                if not text.finished:
                    sample["cut_by"] = cut_cause(lm, prompts[at], limit)
                yield place // len(own), with_grade(task, problems[at], sample)
        del groups


def context_of(lm: LM) -> int | None:
    """The most tokens that the model can read at once, or None if its config sets no limit."""
    context = lm.token_limit(_ENDLESS)
    return None if context == _ENDLESS else context


def cut_cause(lm: LM, prompt: Sequence[int], max_new_tokens: int) -> str:
    """What cuts an answer to this prompt that does not end. Where both limits fall together, it is the context."""
    context = context_of(lm)
    # The last token drawn is never read, so an answer can run one token past the context.
    return BY_CONTEXT if context and len(prompt) + max_new_tokens > context else BY_LIMIT


def test_problems_of(task: Task, limit: int | None) -> list[Problem]:
    describe_task(task, training=False)
    if not (problems := task.test_problems[:limit]):
        raise InputError("The task has no test problems. Set its test_size.")
    if len({bool(problem.choices) for problem in problems}) > 1:
        raise InputError("Either all of a task's problems have choices, or none.")
    if any(problem.choices and problem.answer not in problem.choices for problem in problems):
        raise InputError("A problem's answer must be one of its choices.")
    graded(task, problems[0], "", finished=True)
    return problems


def answer_room(lm: LM, task: Task) -> int:
    """New tokens enough for the task's long demonstrations and an eighth more, and for a chat model's own habits."""
    problems = posed(lm, task.test_problems[:200] or task.training_problems(0, 200))
    room = task.max_new_tokens or _WITHOUT_DEMONSTRATIONS
    if not task.max_new_tokens and any(problem.long for problem in problems):
        rows = lm.renderer().answers(every_demonstration(task, problems))
        longest = max(len(one.scored) for row in rows for one in row.chosen)
        room = longest + max(2, longest // 8)
    if isinstance(problems[0].prompt, str):
        return room
    return max(room, _FOR_A_SENTENCE if isinstance(task, Questions) else 0) + reasoning_room(lm)


def reasoning_room(lm: LM) -> int:
    return _FOR_REASONING if template_of(lm.tokenizer).reasons else 0


def require_gradable(lm: LM, task: Task) -> None:
    """A vocabulary of single digits turns `42` into `4 2`, which would then be wrong for ever."""
    problems = [one for one in task.test_problems[:8] or task.training_problems(0, 8) if one.answer is not None]
    shown = [(one, text) for one in problems for format in FORMATS if (text := one.demonstration(format))]
    for problem, text in shown if task.vocabulary else ():
        spoken = lm.tokenizer.decode(tokens.encode(lm.tokenizer, [text], None)[0], skip_special_tokens=True)
        if graded(task, problem, text, True).correct and not graded(task, problem, spoken, True).correct:
            raise InputError(
                f"In this vocabulary, the answer {text[-40:]!r} can only be written as {spoken[-40:]!r}, which is "
                "graded as wrong. Put a space between all words of its answers, or leave its vocabulary out."
            )
