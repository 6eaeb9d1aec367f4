"""Direct preference optimisation (Rafailov et al., arXiv:2305.18290)."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from phasetrace.data.examples import Examples
from phasetrace.errors import InputError
from phasetrace.models.lm import LM
from phasetrace.models.tokenization.renderer import RenderedExample
from phasetrace.models.tokenization.tokens import Tokens
from phasetrace.settings import BatchSize, Count, Positive, ValidatedSettings
from phasetrace.sweep.prompt_preview import Preview
from phasetrace.training.objectives import base
from phasetrace.training.objectives.base import Batch, BatchSource, Objective, ObjectiveDefaults, TrainingContext


def dpo_losses(chosen: Tensor, rejected: Tensor) -> Tensor:
    """Return −log σ(chosen − rejected) for each pair, from the implicit rewards of its two answers."""
    return -logsigmoid(chosen - rejected)


@dataclass(eq=False)
class DPO(ValidatedSettings, Objective):
    """Direct preference optimisation, against the model as it is at step 0. Override `losses` for a variant.

    Args:
        data: The pairs to train on, in any form that `Examples` takes, with `chosen` and `rejected` in every row.
        batch_size: The number of pairs in a step.
        beta: The scale of the implicit reward, which is β log(p / p of the reference) for a whole answer.
        max_tokens: Each side of a pair is cut at this length, or at the model's context.
    """

    data: Any
    _: KW_ONLY
    batch_size: BatchSize = 8
    beta: Positive = 0.1
    max_tokens: Count = 1024

    defaults = ObjectiveDefaults(1e-4, 1e-6, dropout=False)
    progress_stats = ("loss", "reward_margin")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.data = Examples(self.data)
        if count := sum(row.rejected is None for row in self.data.rows):
            raise InputError(f"DPO needs chosen and rejected in every row; {count:,} of {self.data.source} lack them.")

    def losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        """Return a loss for each pair, by default −log σ(chosen − rejected). The step's loss is their mean.

        Args:
            chosen: The implicit reward of each pair's chosen answer, with shape (pairs,).
            rejected: That of its rejected answer.
        """
        return dpo_losses(chosen, rejected)

    def start(self, context: TrainingContext) -> BatchSource:
        context.reference.keep()
        pairs = context.tokenize(self.data, self.max_tokens, pairs=True)
        return context.shuffled_batches(pairs, self.batch_size, partial(self._batch, context))

    def preview(self, lm: LM, title: str, seed: int) -> Preview:
        return base.preview_data(self, lm, title, seed, paired=True)

    def _batch(self, context: TrainingContext, pairs: Sequence[RenderedExample]) -> Batch:
        # A pair must lie in one forward pass, so every pair is padded to the same number of sequences.
        size = max(len(pair.sequences) for pair in pairs)
        sequences: list[Tokens] = []
        side_sizes = []
        for pair in pairs:
            padding = [Tokens(pair.chosen[0].ids[:2], [1])] * (size - len(pair.sequences))
            sequences += pair.sequences + padding
            side_sizes += [len(pair.chosen), len(pair.rejected or ()), len(padding)]
        # For each sequence: 0 if it is chosen, 1 if it is rejected, and 2 if it is padding, which counts for neither.
        sides = np.repeat([0, 1, 2] * len(pairs), side_sizes)
        reference = context.score_reference(sequences, together=size)
        stats: dict[str, float] = {}

        def implicit_rewards(log_ratios: Tensor, sequence_indices: Any) -> Tensor:
            """Return (2, pairs): the chosen and the rejected answer's reward, for the pairs that have tokens here."""
            present, pair_indices = np.unique(sequence_indices // size, return_inverse=True)
            cells = torch.as_tensor(3 * pair_indices + sides[sequence_indices]).to(reference.device)
            sums = log_ratios.new_zeros(3 * len(present)).index_add(0, cells, log_ratios)
            return (self.beta * sums.view(-1, 3)[:, :2]).T

        def loss(logprobs: Tensor, tokens: base.ScoredTokens) -> Tensor:
            chosen, rejected = implicit_rewards(logprobs - tokens.select(reference), tokens.sequence_indices)
            return base.sum_losses(self.losses(chosen, rejected), chosen) / len(pairs)

        def log_rewards(logprobs: Tensor) -> None:
            sequence_indices = np.repeat(range(len(sequences)), [len(tokens.scored) for tokens in sequences])
            chosen, rejected = implicit_rewards(logprobs - reference, sequence_indices)
            by_pair = {"reward_margin": chosen - rejected, "reward_accuracy": (chosen > rejected).float()}
            by_pair |= {"reward_chosen": chosen, "reward_rejected": rejected}
            stats.update({name: float(values.mean()) for name, values in by_pair.items()})

        seen = base.count_seen([tokens for pair in pairs for tokens in pair.sequences])
        return Batch(sequences, loss, log_rewards, together=size, seen=seen, stats=stats)
