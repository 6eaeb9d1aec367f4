"""Next-token prediction, the objective of pretraining. It has SFT's loss, on texts packed into blocks."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from phasetrace.data.examples import Examples
from phasetrace.errors import InputError
from phasetrace.models.lm import LM
from phasetrace.models.tokenization.renderer import Renderer
from phasetrace.models.tokenization.tokens import Tokens
from phasetrace.settings import BatchSize, Count
from phasetrace.sweep.prompt_preview import Preview
from phasetrace.training.objectives.base import Batch, BatchSource, ObjectiveDefaults, TrainingContext, preview_data
from phasetrace.training.objectives.sft import SFT

_ROWS_AT_ONCE = 2048


@dataclass(eq=False, kw_only=True)
class NTP(SFT):
    """Pretraining by next-token prediction. Texts are joined, each with its EOS, and cut into blocks.

    Demonstrations are never packed, and only their answers are scored.

    Args:
        data: The texts to train on, in any form that `Examples` takes, or `task.demonstrations(...)`.
        batch_size: The number of blocks, or of unpacked rows, in a step.
        max_tokens: Unpacked rows are cut at this length, or at the model's context.
        score_prompts: Whether the prompts of unpacked rows count in the loss too.
        block_tokens: The length of a block.
        packing: Whether texts are packed into blocks. Otherwise each row is a sequence of its own, as in `SFT`.
    """

    batch_size: BatchSize = 64
    block_tokens: Count = 128
    packing: bool = True

    defaults = ObjectiveDefaults(large_model_rate=1e-4, schedule="wsd", measure_at="log:20")

    def start(self, context: TrainingContext) -> BatchSource:
        if not self._is_packed():
            return super().start(context)
        size = self.block_tokens
        if (limit := context.lm.token_limit(size)) < size:
            raise InputError(f"block_tokens is {size:,}, but the model's context is {limit:,} tokens.")
        ids = np.concatenate(list(_token_ids(context.lm.renderer(), self.data)))
        if not (block_starts := range(0, len(ids) - size, size)):
            raise InputError(f"{self.data.source} has {len(ids):,} tokens, fewer than one block. Lower block_tokens.")
        context.lm.require_in_context([[int(ids.max())]])

        def make_batch(starts: list[int]) -> Batch:
            # A block's last target is the next block's first input, so every token is predicted once.
            blocks = [Tokens(ids[start : start + size + 1].tolist(), range(1, size + 1)) for start in starts]
            return self._batch(blocks, seen=(len(blocks), len(blocks) * size))

        return context.shuffled_batches(block_starts, self.batch_size, make_batch)

    def context_length(self, tokenizer: Any) -> int:
        return self.block_tokens if self._is_packed() else super().context_length(tokenizer)

    def preview(self, lm: LM, title: str, seed: int) -> Preview:
        if self._is_packed():
            title += f" this, joined and cut into blocks of {self.block_tokens:,} tokens"
        return preview_data(self, lm, title, seed, score_prompts=self._is_packed() or self.score_prompts)

    def _is_packed(self) -> bool:
        return self.packing and isinstance(self.data, Examples)


def _token_ids(renderer: Renderer, examples: Examples) -> Iterator[Any]:
    """Yield the ids of all rows, end to end, in arrays. Lists of Python ints for a whole corpus would fill memory."""
    for start in range(0, len(examples), _ROWS_AT_ONCE):
        rows = renderer.answers(examples.rows[start : start + _ROWS_AT_ONCE], score_prompts=True)
        yield np.fromiter(chain.from_iterable(tokens.ids for row in rows for tokens in row.chosen), np.int32)
