"""Direct preference optimisation (Rafailov et al., arXiv:2305.18290)."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from phasetrace.data.examples import examples_of
from phasetrace.data.seeding import shuffled
from phasetrace.errors import InputError
from phasetrace.models.scoring.prefix_sharing import Pass
from phasetrace.models.tokenization.renderer import Rendered, within
from phasetrace.models.tokenization.tokens import Tokens
from phasetrace.settings import BatchSize, Count, Positive, ValidatedSettings, plain_values
from phasetrace.training.objectives.base import (
    Batch,
    BatchSource,
    ObjectiveDefaults,
    TrainingContext,
    TrainingData,
    at_places,
    size_of,
)


def pair_losses(chosen: Tensor, rejected: Tensor) -> Tensor:
    """From each pair's implicit rewards."""
    return -logsigmoid(chosen - rejected)


def _filling(pair: Rendered, size: int) -> list[Tokens]:
    return [Tokens(pair.chosen[0].ids[:2], [1])] * (size - len(pair.sequences))


@dataclass(eq=False)
class DPO(ValidatedSettings):
    """`data` is what `Examples` takes, with `chosen` and `rejected` in every row. `batch_size` counts pairs."""

    data: Any
    _: KW_ONLY
    batch_size: BatchSize = 8
    beta: Positive = 0.1
    max_tokens: Count = 1024

    name: ClassVar[str] = "dpo"
    defaults: ClassVar[ObjectiveDefaults] = ObjectiveDefaults(1e-4, 1e-6, "linear", "linear:10", dropout=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.data = examples_of(self.data)
        if lone := sum(row.rejected is None for row in self.data.rows):
            raise InputError(f"DPO needs chosen and rejected in every row; {lone:,} of {self.data.source} lack them.")

    def describe(self) -> Mapping[str, Any]:
        return {**plain_values(self, "data"), **self.data._described()}

    def material(self) -> TrainingData:
        return TrainingData(None, lambda: (row.text() for row in self.data.rows), lambda _: self.max_tokens)

    def start(self, session: TrainingContext) -> BatchSource:
        session.reference.want(every_step=True)
        limit = session.lm.token_limit(self.max_tokens)
        pairs = list(within(session.lm.renderer().pairs(self.data.rows), limit, self.data.source).values())
        session.lm.require_in_context([one.ids for pair in pairs for one in pair.sequences])

        def batch(done: int, _: Any) -> Batch:
            order = shuffled(len(pairs), done * self.batch_size, self.batch_size, session.seed)
            return self._batch(session, [pairs[at] for at in order])

        return BatchSource(batch, len(pairs) / self.batch_size)

    def _batch(self, session: TrainingContext, pairs: Sequence[Rendered]) -> Batch:
        # A pair must lie in one pass, so all get as many sequences. Those that only fill up count for neither side.
        size = max(len(pair.sequences) for pair in pairs)
        filled = [
            (one, side)
            for pair in pairs
            for side, own in ((0, pair.chosen), (1, pair.rejected or []), (2, _filling(pair, size)))
            for one in own
        ]
        sequences, sides = [one for one, _ in filled], np.array([side for _, side in filled])
        batch = Batch(sequences, together=size, seen=size_of([one for pair in pairs for one in pair.sequences]))
        reference = session.score_reference(batch)

        def rewards(log_ratios: Tensor, owners: Any) -> Tensor:
            """A row for each pair that has tokens here: its chosen answer's implicit reward, and its rejected one's."""
            present, places = np.unique(owners // size, return_inverse=True)
            cells = torch.as_tensor(3 * places + sides[owners]).to(reference.device)
            return self.beta * log_ratios.new_zeros(3 * len(present)).index_add(0, cells, log_ratios).view(-1, 3)[:, :2]

        def loss(logprobs: Tensor, one: Pass) -> Tensor:
            chosen, rejected = rewards(logprobs - at_places(reference, one), one.owners).T
            return pair_losses(chosen, rejected).sum() / len(pairs)

        def review(logprobs: Tensor) -> None:
            owners = np.repeat(range(len(sequences)), [len(one.scored) for one in sequences])
            chosen, rejected = rewards(logprobs - reference, owners).T
            found = {"reward_margin": chosen - rejected, "reward_accuracy": (chosen > rejected).float()}
            found |= {"reward_chosen": chosen, "reward_rejected": rejected}
            batch.stats |= {name: float(values.mean()) for name, values in found.items()}

        batch.loss, batch.review = loss, review
        return batch
