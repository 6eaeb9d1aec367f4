"""What the loop asks of an objective: where batches come from, and how log-probabilities become a loss."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from phasetrace.models.lm import LM
from phasetrace.models.scoring.prefix_sharing import Pass
from phasetrace.models.tokenization.tokens import Tokens
from phasetrace.training.objectives.reference_model import Reference

State = dict[str, Any]


@dataclass
class Batch:
    """One update. With no sequences it is skipped, and `note` says why.

    `loss` gives one pass's part of the batch's loss. `review` is shown all log-probabilities afterwards, in order,
    and may add to `stats` and `state`. `state` is JSON, and all that the next step needs. `seen` counts the new
    sequences and their tokens.
    """

    sequences: Sequence[Tokens] = ()
    loss: Callable[[Tensor, Pass], Tensor] = lambda logprobs, _: logprobs.sum()
    review: Callable[[Tensor], None] = lambda _: None
    together: int = 1
    temperature: float = 1.0
    seen: tuple[int, int] = (0, 0)
    state: State = field(default_factory=dict)
    stats: dict[str, float] = field(default_factory=dict)
    note: str | None = None


@dataclass
class TrainingContext:
    """What an objective may use of the training that it is part of. `measured` are the steps that are measured."""

    lm: LM
    reference: Reference
    seed: int = 0
    steps: int = 0
    measured: frozenset[int] = frozenset()
    micro_batch_size: int | None = None
    # `lm` may be run only inside this, since FSDP otherwise holds its weights in shards.
    whole: Callable[..., AbstractContextManager[None]] = lambda **_: nullcontext()

    def score(self, batch: Batch) -> Tensor:
        with self.whole():
            scorer = self.lm.scorer
            return scorer.score(batch.sequences, batch.temperature, batch.together, self.micro_batch_size)[0]

    def score_reference(self, batch: Batch) -> Tensor:
        with self.whole(trained=False), self.reference.in_place():
            return self.score(batch)

    def tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.lm.model.device)


@dataclass(frozen=True)
class BatchSource:
    """An objective bound to one training. `batch` takes the number of steps done, and the last batch's state."""

    batch: Callable[[int, State], Batch]
    steps_an_epoch: float | None
    on_own_samples: bool = False


@dataclass(frozen=True)
class TrainingData:
    """What a model from scratch must be able to read: a task's `words`, or else `texts`, up to `context` tokens."""

    words: Sequence[str] | None
    texts: Callable[[], Iterable[str]]
    context: Callable[[Any], int]


@dataclass(frozen=True)
class ObjectiveDefaults:
    """The rates are for a small model or one from scratch, and for a pretrained one."""

    small_rate: float
    large_rate: float
    schedule: str
    measure_at: str
    dropout: bool


class Objective(Protocol):
    name: ClassVar[str]
    defaults: ClassVar[ObjectiveDefaults]

    def describe(self) -> Mapping[str, Any]:
        """Every setting that affects the result. `code` is a digest of users' functions."""

    def material(self) -> TrainingData: ...

    def start(self, session: TrainingContext) -> BatchSource: ...


def size_of(sequences: Sequence[Tokens]) -> tuple[int, int]:
    return len(sequences), sum(len(one.ids) for one in sequences)


def at_places(values: Tensor, one: Pass) -> Tensor:
    """From a value for each scored token of the batch, those of this pass."""
    return values[torch.as_tensor(one.places, device=values.device)]
