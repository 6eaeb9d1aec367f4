"""Supervised fine-tuning: minimise the mean negative log-probability of the answers' tokens."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from phasetrace.data.examples import Examples
from phasetrace.errors import InputError
from phasetrace.measures.behaviour.answers import require_gradable
from phasetrace.models.device_memory import to_device
from phasetrace.models.lm import LM
from phasetrace.models.tokenization.renderer import RenderedExample
from phasetrace.models.tokenization.tokens import Tokens
from phasetrace.settings import BatchSize, Count, ValidatedSettings
from phasetrace.sweep.prompt_preview import Preview
from phasetrace.tasks.demonstrations import Demonstrations
from phasetrace.tasks.task import Task
from phasetrace.training.objectives import base
from phasetrace.training.objectives.base import Batch, BatchSource, Objective, State, TrainingContext


@dataclass(eq=False)
class SFT(ValidatedSettings, Objective):
    """Supervised fine-tuning on answers, or on the `chosen` side of pairs. Override `token_losses` for another loss.

    Args:
        data: The rows to train on, in any form that `Examples` takes, or `task.demonstrations(...)`.
        batch_size: The number of rows in a step.
        max_tokens: Rows are cut at this length, or at the model's context.
        score_prompts: Whether the prompts' tokens count in the loss too.
    """

    data: Any
    _: KW_ONLY
    batch_size: BatchSize = 8
    max_tokens: Count = 1024
    score_prompts: bool = False

    learns_from = (Examples, Demonstrations)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.data, Task):
            raise InputError("Give the task's demonstrations, as in task.demonstrations(p_long=0.25).")
        self.data = self.data if isinstance(self.data, Demonstrations) else Examples(self.data)

    def token_losses(self, logprobs: Tensor, ids: Tensor) -> Tensor:
        """Return a loss for each token, by default −log p. The step's loss is their mean over the whole batch.

        Args:
            logprobs: The log-probability that the model gives each scored token, with shape (tokens,).
            ids: Those tokens' ids in the vocabulary, with the same shape.
        """
        return -logprobs

    def start(self, context: TrainingContext) -> BatchSource:
        if isinstance(self.data, Demonstrations):
            return self._demonstration_batches(context, self.data)
        rows = context.tokenize(self.data, self.max_tokens, score_prompts=self.score_prompts)
        return context.shuffled_batches(rows, self.batch_size, self._batch_of_rows)

    def preview(self, lm: LM, title: str, seed: int) -> Preview:
        return base.preview_data(self, lm, title, seed, score_prompts=self.score_prompts)

    def _demonstration_batches(self, context: TrainingContext, demonstrations: Demonstrations) -> BatchSource:
        """Demonstrations may be endless, so each step draws and tokenizes its own."""
        require_gradable(context.lm, demonstrations.task)
        in_chat = bool(context.lm.uses_chat_template)

        def make_batch(step: int, _: State) -> Batch:
            rows = demonstrations.examples(step * self.batch_size, self.batch_size, context.seed, in_chat)
            examples = Examples.from_rows(rows, "a batch of demonstrations")
            return self._batch_of_rows(context.tokenize(examples, self.max_tokens, score_prompts=self.score_prompts))

        size = demonstrations.task.train_size
        return BatchSource(make_batch, size / self.batch_size if size else None)

    def _batch_of_rows(self, rows: Sequence[RenderedExample]) -> Batch:
        return self._batch([tokens for row in rows for tokens in row.chosen])

    def _batch(self, sequences: Sequence[Tokens], seen: tuple[int, int] | None = None) -> Batch:
        def token_losses(logprobs: Tensor, tokens: base.ScoredTokens) -> Tensor:
            return self.token_losses(logprobs, to_device(logprobs.device, tokens.ids))

        return Batch(sequences, base.mean_token_loss(sequences, token_losses), seen=seen)
