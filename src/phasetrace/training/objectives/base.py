"""The `Objective` protocol, and the records that pass between an objective and the training loop.

The loop calls `Objective.start` once, with a `TrainingContext`, and gets a `BatchSource`. It asks that for one `Batch`
a step, computes the log-probabilities of the batch's tokens, and follows the gradient of the batch's loss.
"""

import json
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, is_dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar, runtime_checkable

import torch
from torch import Tensor

from phasetrace.data.examples import Examples
from phasetrace.data.seeded_random import shuffled
from phasetrace.errors import InputError
from phasetrace.models.lm import LM
from phasetrace.models.scoring.prefix_sharing import Indices
from phasetrace.models.tokenization.renderer import RenderedExample, Renderer, truncate_examples
from phasetrace.models.tokenization.tokens import Tokens
from phasetrace.settings import plain_values
from phasetrace.sweep.prompt_preview import Preview, preview_of_problem, preview_of_rows
from phasetrace.tasks.task import Task
from phasetrace.training.lr_schedules import Schedule
from phasetrace.training.objectives.reference_model import ReferenceModel
from phasetrace.training.objectives.training_data import TrainingData, context_for_task, tasks_in

T = TypeVar("T")
State = dict[str, Any]


class ScoredTokens(NamedTuple):
    """Says which of a batch's scored tokens one forward pass holds. Each NumPy array has an entry for each token.

    Attributes:
        ids: The token's id in the vocabulary.
        sequence_indices: The index of its sequence in the batch.
        token_indices: Its index among all scored tokens of the batch, counted sequence after sequence.
    """

    ids: Indices
    sequence_indices: Indices
    token_indices: Indices

    def select(self, values: Tensor) -> Tensor:
        """Return this pass's entries of `values`, which has one entry for every scored token of the batch."""
        return values[torch.as_tensor(self.token_indices, device=values.device)]


LossFunction = Callable[[Tensor, ScoredTokens], Tensor]


@dataclass
class Batch:
    """The token sequences of one training step, and the loss to take on them.

    Attributes:
        sequences: Token ids, each with the positions that are scored. With none, the update is skipped.
        loss: A function of the log-probabilities of one forward pass, with shape (tokens,), and of the `ScoredTokens`
            that say which those are. A batch may take several passes, whose losses are added up, so divide by a count
            of the whole batch. The default is the mean negative log-probability.
        after_backward: A function that is given the log-probabilities of the whole batch, in order, once its gradient
            is known. It may add to `stats` and `state`.
        together: The sequences come in groups of this many, such as pairs, and no group is split between passes.
        temperature: The logits are divided by this.
        seen: How many sequences and tokens the step adds to the run's counts. The default is those of `sequences`.
        state: All that the next step needs, as JSON values. It is saved, so that a resumed training has it too.
        stats: Numbers for the step's line in the log.
        note: Why the step has nothing to learn from, if that is so.
    """

    sequences: Sequence[Tokens] = ()
    loss: LossFunction | None = None
    after_backward: Callable[[Tensor], None] = lambda _: None
    together: int = 1
    temperature: float = 1.0
    seen: tuple[int, int] | None = None
    state: State = field(default_factory=dict)
    stats: dict[str, float] = field(default_factory=dict)
    note: str | None = None


class BatchSource(NamedTuple):
    """Makes the batches of one training.

    Attributes:
        make_batch: A function from the number of steps taken and the last batch's `state` to the next `Batch`. For a
            resumed training to be exact, it may depend on nothing else but the model and the context's `seed`.
        steps_per_epoch: How many steps read the data once, or None if the data are endless.
    """

    make_batch: Callable[[int, State], Batch]
    steps_per_epoch: float | None = None


@dataclass
class TrainingContext:
    """What an objective may use of the training that it is part of.

    Only `lm` and `reference` are final when `Objective.start` is called. Read the others when a batch is made.

    Attributes:
        lm: The model that is being trained, with its tokenizer.
        reference: The model as it was at step 0. Call its `keep` in `start` if the loss needs it.
        seed: The seed for all of the objective's randomness.
        steps: How many steps the whole training takes.
        measured_steps: The steps after which the model is measured.
        micro_batch_size: The most sequences, or groups of them, in one forward pass.
        full_weights: A context manager inside which `lm` may be run. Outside it, FSDP holds the weights in shards.
    """

    lm: LM
    reference: ReferenceModel
    seed: int = 0
    steps: int = 0
    measured_steps: frozenset[int] = frozenset()
    micro_batch_size: int | None = None
    full_weights: Callable[..., AbstractContextManager[None]] = lambda **_: nullcontext()

    @cached_property
    def _renderer(self) -> Renderer:
        return self.lm.renderer()

    def tokenize(
        self, examples: Examples, max_tokens: int, *, pairs: bool = False, score_prompts: bool = False
    ) -> list[RenderedExample]:
        """Return each row's token sequences, in the model's chat format if it has one.

        Args:
            examples: The rows.
            max_tokens: Rows are cut at this length, or at the model's context. Those left with nothing to score are
                dropped, and a warning counts them.
            pairs: Whether to tokenize each row's `rejected` answer as well as its `chosen` one.
            score_prompts: Whether the prompts' tokens are scored too. It does not apply to pairs.
        """
        renderer = self._renderer
        rows = renderer.pairs(examples.rows) if pairs else renderer.answers(examples.rows, score_prompts=score_prompts)
        kept = list(truncate_examples(rows, self.lm.token_limit(max_tokens), examples.source).values())
        self.lm.require_in_context([tokens.ids for row in kept for tokens in row.sequences])
        return kept

    def shuffled_batches(self, rows: Sequence[T], size: int, make_batch: Callable[[list[T]], Batch]) -> BatchSource:
        """Return a source that calls `make_batch` with `size` of the `rows` at each step, in a new order each epoch."""

        def next_batch(step: int, _: State) -> Batch:
            return make_batch([rows[index] for index in shuffled(len(rows), step * size, size, self.seed)])

        return BatchSource(next_batch, len(rows) / size)

    def score(self, sequences: Sequence[Tokens], temperature: float = 1.0, together: int = 1) -> Tensor:
        """Return the model's log-probability of every scored token of the `sequences`, in order, with no gradient.

        `temperature` and `together` are as in `Batch`.
        """
        with self.full_weights():
            return self.lm.scorer.score(sequences, temperature, together, self.micro_batch_size)[0]

    def score_reference(self, sequences: Sequence[Tokens], temperature: float = 1.0, together: int = 1) -> Tensor:
        """Return what `score` does, for the model as it was at step 0."""
        with self.full_weights(trainable=False), self.reference.swapped_in():
            return self.score(sequences, temperature, together)

    def tensor(self, values: Any) -> Tensor:
        """Return the values as a float32 tensor on the model's device."""
        return torch.tensor(values, dtype=torch.float32, device=self.lm.model.device)


class ObjectiveDefaults(NamedTuple):
    """An objective's choices for the settings that a user leaves out of `train`.

    Attributes:
        small_model_rate: The learning rate for a model from scratch, or one with under 10M weights.
        large_model_rate: The learning rate for any other model. With LoRA it is multiplied by 10.
        schedule: How the learning rate changes.
        measure_at: The steps at which the model is measured.
        dropout: Whether the model's dropout is on.
    """

    small_model_rate: float = 1e-3
    large_model_rate: float = 2e-5
    schedule: Schedule = "linear"
    measure_at: str = "linear:10"
    dropout: bool = True


@runtime_checkable
class Objective(Protocol):
    """A training objective: where batches come from, and how their log-probabilities become a loss.

    Subclass it, set `data` and write `start`. Everything else has a default. To change only a loss, subclass `SFT` or
    `DPO` instead. docs/guides/extending.md has an example of each.

    Attributes:
        data: What it learns from: `Examples`, a task's demonstrations, or a `Task` whose problems the model answers.
            A settings file passes this as the first argument.
        learns_from: Which of those three classes `data` may be.
        defaults: Its learning rates, schedule and other defaults.
        progress_stats: The numbers of a step that the progress lines show: `loss`, or keys of `Batch.stats`.
        max_tokens: The length at which it cuts rows of data. A model from scratch gets this context for them.
        max_new_tokens: The longest answer that it samples, if it sets a limit.
    """

    data: TrainingData
    learns_from: ClassVar[tuple[type, ...]] = (Examples,)
    defaults: ClassVar[ObjectiveDefaults] = ObjectiveDefaults()
    progress_stats: ClassVar[tuple[str, ...]] = ("loss",)
    max_tokens: int = 1024
    max_new_tokens: int | None = None

    @property
    def name(self) -> str:
        """The name that runs record, and give their stage by default. It is the class's name in lower case."""
        return type(self).__name__.lower()

    @abstractmethod
    def start(self, context: TrainingContext) -> BatchSource:
        """Prepare the data for the training that `context` describes, and return the source of its batches."""

    def describe(self) -> Mapping[str, Any]:
        """Return every setting that affects the result, other than the data, as JSON values.

        A run refuses to resume if they differ. The default is every attribute whose name has no leading underscore.
        """
        return public_settings(self)

    def context_length(self, tokenizer: Any) -> int:
        """Return the context, in tokens of this `tokenizer`, that a model from scratch needs for the data."""
        lengths = [context_for_task(task, tokenizer, self.max_new_tokens or 0) for task in tasks_in(self.data)]
        return max(lengths, default=self.max_tokens)

    def preview(self, lm: LM, title: str, seed: int) -> Preview:
        """Return what `--dry-run` shows under `title`: one row as `lm` gets it, in a training with this `seed`."""
        return preview_data(self, lm, title, seed)


def public_settings(objective: Objective, *left_out: str) -> dict[str, Any]:
    """Return an objective's attributes, without its data, its private ones and those `left_out`. All must be JSON."""
    values = vars(objective) | (plain_values(objective) if is_dataclass(objective) else {})
    names = [name for name in values if name[0] != "_" and name not in left_out and values[name] is not objective.data]
    for name in names:
        try:
            json.dumps(values[name])
        except TypeError:
            raise InputError(
                f"{type(objective).__name__}.{name} cannot be recorded in the run. Make it a number, a string, or a "
                "list or dict of those. If it is not a setting, start its name with an underscore."
            ) from None
    return {name: values[name] for name in names}


def preview_data(objective: Objective, lm: LM, title: str, seed: int, **rendering: bool) -> Preview:
    """Return the objective's first problem or row as the model gets it. `rendering` is `paired` or `score_prompts`."""
    if isinstance(data := objective.data, Task):
        return preview_of_problem(lm, title, data, data.training_problems(0, 1)[0], objective.max_new_tokens)
    if isinstance(data, Examples):
        return preview_of_rows(lm, title, data.rows, objective.max_tokens, data.unused_columns, **rendering)
    rows = data.examples(0, 8, seed, bool(lm.uses_chat_template))
    return preview_of_rows(lm, title, rows, objective.max_tokens, data.task.unused_columns, **rendering)


def count_seen(sequences: Sequence[Tokens]) -> tuple[int, int]:
    """Return the number of sequences and the number of their tokens, as `Batch.seen` takes them."""
    return len(sequences), sum(len(tokens.ids) for tokens in sequences)


def mean_token_loss(sequences: Sequence[Tokens], token_losses: LossFunction = lambda logs, _: -logs) -> LossFunction:
    """Return a `Batch.loss` that averages a loss for each token, by default −log p, over all of the `sequences`."""
    # One divisor for the whole batch. A mean within each answer would all but erase the long ones.
    count = sum(len(tokens.scored) for tokens in sequences)
    return lambda logprobs, tokens: sum_losses(token_losses(logprobs, tokens), logprobs) / count


def sum_losses(losses: Tensor, inputs: Tensor) -> Tensor:
    """Add up one loss for each of the `inputs`. A mean in their place would depend on how the batch is split."""
    if losses.shape != inputs.shape:
        raise InputError("The objective must return one loss for each token or pair. Do not take their sum or mean.")
    return losses.sum()
