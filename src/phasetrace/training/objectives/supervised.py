"""Next-token prediction and SFT: the mean, over a batch's scored tokens, of their negative log-probability."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import chain
from typing import Any, ClassVar

import numpy as np

from phasetrace.data.examples import Examples, examples_of
from phasetrace.data.seeding import shuffled
from phasetrace.errors import InputError
from phasetrace.measures.behaviour.answers import require_gradable
from phasetrace.models.tokenization.chat_template import turn_ends
from phasetrace.models.tokenization.renderer import Rendered, Renderer, within
from phasetrace.models.tokenization.tokens import Tokens
from phasetrace.settings import BatchSize, Count, ValidatedSettings, plain_values
from phasetrace.tasks.demonstrations import Demonstrations, every_demonstration
from phasetrace.tasks.fingerprint import describe_task
from phasetrace.tasks.task import Task
from phasetrace.training.objectives.base import (
    Batch,
    BatchSource,
    ObjectiveDefaults,
    TrainingContext,
    TrainingData,
    size_of,
)

_ROWS_AT_ONCE = 2048
_PROBLEMS_FOR_A_TOKENIZER = 2000


def likelihood_batch(sequences: Sequence[Tokens]) -> Batch:
    # One divisor for the whole batch. A mean within each answer would all but erase the long ones.
    scored = sum(len(one.scored) for one in sequences)
    return Batch(sequences, lambda logprobs, _: -logprobs.sum() / scored, seen=size_of(sequences))


def _sequences(rows: Iterable[Rendered]) -> list[Tokens]:
    return [one for row in rows for one in row.chosen]


def task_material(task: Task, room: int = 0) -> TrainingData:
    examples = every_demonstration(task, task.training_problems(0, _PROBLEMS_FOR_A_TOKENIZER))

    def context(tokenizer: Any) -> int:
        renderer = Renderer(tokenizer, [tokenizer.eos_token_id, *turn_ends(tokenizer)])
        prompts = renderer.prompts([problem.prompt for problem in task.training_problems(0, 200)])
        longest = max(
            [len(one.ids) for one in _sequences(renderer.answers(examples))] + [max(map(len, prompts)) + room]
        )
        # Room for answers that run on, and for problems longer than those seen here.
        return max(longest + longest // 4 + 2, 0 if task.vocabulary else 512)

    return TrainingData(task.vocabulary, lambda: (example.text() for example in examples), context)


def _together(parts: Sequence[TrainingData]) -> TrainingData:
    words = [word for part in parts for word in part.words or ()] if all(part.words for part in parts) else None
    return TrainingData(
        words,
        lambda: chain.from_iterable(part.texts() for part in parts),
        lambda tokenizer: max(part.context(tokenizer) for part in parts),
    )


@dataclass(eq=False)
class _Supervised(ValidatedSettings):
    data: Any
    _: KW_ONLY
    batch_size: BatchSize = 8
    max_tokens: Count = 1024
    score_prompts: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.data, Task):
            raise InputError("Give the task's demonstrations, as in task.demonstrations(p_long=0.25).")
        self.data = self.data if isinstance(self.data, Demonstrations) else examples_of(self.data)

    def describe(self) -> Mapping[str, Any]:
        if isinstance(self.data, Demonstrations):
            data = {"task": describe_task(self.data.task, training=True), **self.data.flaws()}
            data |= {"p_long": self.data.p_long, "p_partial": self.data.p_partial}
            data |= {"other_task": describe_task(other, training=True)} if (other := self.data.other_task) else {}
        else:
            data = self.data._described()
        return {**plain_values(self, "data"), **data}

    def material(self) -> TrainingData:
        if isinstance(self.data, Demonstrations):
            return _together([task_material(task) for task in (self.data.task, self.data.other_task) if task])
        return TrainingData(None, lambda: (row.text() for row in self.data.rows), lambda _: self.max_tokens)

    def start(self, session: TrainingContext) -> BatchSource:
        if isinstance(self.data, Demonstrations):
            return self._demonstrating(session, self.data)
        rendered = session.lm.renderer().answers(self.data.rows, score_prompts=self.score_prompts)
        limit = session.lm.token_limit(self.max_tokens)
        rows = list(within(rendered, limit, self.data.source).values())
        session.lm.require_in_context([one.ids for one in _sequences(rows)])

        def batch(done: int, _: Any) -> Batch:
            order = shuffled(len(rows), done * self.batch_size, self.batch_size, session.seed)
            return likelihood_batch(_sequences(rows[at] for at in order))

        return BatchSource(batch, len(rows) / self.batch_size)

    def _demonstrating(self, session: TrainingContext, demonstrations: Demonstrations) -> BatchSource:
        renderer = session.lm.renderer()
        require_gradable(session.lm, demonstrations.task)
        chat = bool(session.lm.uses_chat_template)

        def batch(done: int, _: Any) -> Batch:
            examples = demonstrations.examples(done * self.batch_size, self.batch_size, session.seed, chat)
            rows = renderer.answers(examples, score_prompts=self.score_prompts)
            rendered = _sequences(rows)
            if any(len(one.ids) > limit for one in rendered):
                rendered = _sequences(within(rows, limit, "a batch of demonstrations").values())
            session.lm.require_in_context([one.ids for one in rendered])
            return likelihood_batch(rendered)

        limit, size = session.lm.token_limit(self.max_tokens), demonstrations.task.train_size
        return BatchSource(batch, size / self.batch_size if size else None)


@dataclass(eq=False)
class SFT(_Supervised):
    """Fine-tuning on answers, or on a pair's `chosen`. `data` is what `Examples` takes, or demonstrations."""

    name: ClassVar[str] = "sft"
    defaults: ClassVar[ObjectiveDefaults] = ObjectiveDefaults(1e-3, 2e-5, "linear", "linear:10", dropout=True)


@dataclass(eq=False, kw_only=True)
class NTP(_Supervised):
    """Pretraining. Texts are joined, each with its EOS, and cut into blocks of `block_tokens`.

    Demonstrations are never packed, and only their answers are scored.
    """

    batch_size: BatchSize = 64
    block_tokens: Count = 128
    packing: bool = True

    name: ClassVar[str] = "ntp"
    defaults: ClassVar[ObjectiveDefaults] = ObjectiveDefaults(1e-3, 1e-4, "wsd", "log:20", dropout=True)

    def material(self) -> TrainingData:
        usual = super().material()
        return TrainingData(None, usual.texts, lambda _: self.block_tokens) if self._packs() else usual

    def start(self, session: TrainingContext) -> BatchSource:
        if not self._packs():
            return super().start(session)
        size = self.block_tokens
        if (context := session.lm.token_limit(size)) < size:
            raise InputError(f"block_tokens is {size:,}, but the model's context is {context:,} tokens.")
        stream = np.concatenate(list(_joined(session.lm.renderer(), self.data)))
        if not (blocks := (len(stream) - 1) // size):
            raise InputError(
                f"{self.data.source} has {len(stream):,} tokens, fewer than one block. Lower block_tokens."
            )
        session.lm.require_in_context([[int(stream.max())]])

        def batch(done: int, _: Any) -> Batch:
            # A block's last target is the next block's first input, so every token is predicted once.
            starts = [at * size for at in shuffled(blocks, done * self.batch_size, self.batch_size, session.seed)]
            found = likelihood_batch([Tokens(stream[at : at + size + 1].tolist(), range(1, size + 1)) for at in starts])
            found.seen = (self.batch_size, self.batch_size * size)
            return found

        return BatchSource(batch, blocks / self.batch_size)

    def _packs(self) -> bool:
        return self.packing and isinstance(self.data, Examples)


def _joined(renderer: Renderer, examples: Examples) -> Iterator[Any]:
    for start in range(0, len(examples), _ROWS_AT_ONCE):
        rendered = _sequences(renderer.answers(examples.rows[start : start + _ROWS_AT_ONCE], score_prompts=True))
        yield np.fromiter(chain.from_iterable(one.ids for one in rendered), np.int32)
