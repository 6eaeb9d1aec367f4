"""The three kinds of data that an objective can learn from, and what a training needs to know about each."""

from collections.abc import Iterator, Sequence
from typing import Any

from phasetrace.data.examples import Examples
from phasetrace.data.training_rows import Example
from phasetrace.models.tokenization.chat_template import turn_ends
from phasetrace.models.tokenization.renderer import Renderer
from phasetrace.tasks.demonstrations import Demonstrations, every_demonstration
from phasetrace.tasks.stored_tasks import describe_task
from phasetrace.tasks.task import Task

# Rows of data, a task's problems with answers to imitate, or a task's problems for the model to answer.
TrainingData = Examples | Demonstrations | Task

_PROBLEMS_FOR_A_TOKENIZER = 2000


def task_of(data: TrainingData) -> Task | None:
    """Return the task whose problems are trained on, or None for rows of data."""
    return next(iter(tasks_in(data)), None)


def tasks_in(data: TrainingData) -> list[Task]:
    """Return every task that the data come from: the main one, then any whose demonstrations are mixed in."""
    if isinstance(data, Demonstrations):
        return [task for task in (data.task, data.other_task) if task]
    return [data] if isinstance(data, Task) else []


def describe_data(data: TrainingData) -> dict[str, Any]:
    """Return what a run records of its training data, so that it refuses to resume on other data."""
    if isinstance(data, Examples):
        return data.recorded_settings()
    tasks = zip(("task", "other_task"), tasks_in(data), strict=False)
    record: dict[str, Any] = {key: describe_task(task, training=True) for key, task in tasks}
    if isinstance(data, Demonstrations):
        record |= {**data.flaws(), "p_long": data.p_long, "p_partial": data.p_partial}
    return record


def fixed_vocabulary(data: TrainingData) -> list[str]:
    """Return the words that the data's tasks declare. The list is empty if a tokenizer has to be trained instead."""
    vocabularies = [task.vocabulary or () for task in tasks_in(data)]
    return [word for words in vocabularies for word in words] if all(vocabularies) else []


def tokenizer_texts(data: TrainingData) -> Iterator[str]:
    """Yield the texts on which to train a new tokenizer."""
    parts = [data.rows] if isinstance(data, Examples) else map(_sample_demonstrations, tasks_in(data))
    return (row.text() for rows in parts for row in rows)


def context_for_task(task: Task, tokenizer: Any, max_new_tokens: int) -> int:
    """Return a context length that holds the task's demonstrations, and its prompts with `max_new_tokens` more."""
    renderer = Renderer(tokenizer, [tokenizer.eos_token_id, *turn_ends(tokenizer)])
    prompts = renderer.prompts([problem.prompt for problem in task.training_problems(0, 200)])
    lengths = [len(tokens.ids) for row in renderer.answers(_sample_demonstrations(task)) for tokens in row.chosen]
    longest = max([*lengths, max(map(len, prompts)) + max_new_tokens])
    # Leave room for answers that run on, and for problems longer than those seen here.
    return max(longest + longest // 4 + 2, 0 if task.vocabulary else 512)


def _sample_demonstrations(task: Task) -> Sequence[Example]:
    return every_demonstration(task, task.training_problems(0, _PROBLEMS_FOR_A_TOKENIZER))
