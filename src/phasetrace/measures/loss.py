"""The loss on held-out examples, and on preference pairs the margin too."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from phasetrace.data.examples import digest_of, examples_of
from phasetrace.errors import CheckpointError, InputError
from phasetrace.models import tokens
from phasetrace.models.lm import LM, logprobs_of, renderer_of, token_limit
from phasetrace.models.rendering import within
from phasetrace.models.tokens import Tokens
from phasetrace.runs.inputs import Inputs
from phasetrace.runs.records import Measurement
from phasetrace.settings import Checked, Count
from phasetrace.stats.means import mean_estimate, share_estimate
from phasetrace.tasks.demonstrations import Demonstrations


@dataclass(eq=False)
class Loss(Checked):
    """Nats a scored token. `data` is what `Examples` takes, or a task's demonstrations, meaning its test problems."""

    data: Any
    _: KW_ONLY
    limit: Count | None = None
    max_tokens: Count = 1024
    name: str = "loss"

    _splits = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.data, Demonstrations):
            self._source, self._rows = "the test problems", self.data.held_out()[: self.limit]
        else:
            examples = examples_of(self.data, self.limit)
            self._source, self._rows = f"{examples.source} (held out)", examples.rows[: self.limit]
        if not self._rows:
            raise InputError("A held-out loss needs a task with test problems: set its test_size.")
        self._paired = all(row.rejected is not None for row in self._rows)
        self._encoded: tuple[object, list[Tokens]] | None = None

    def prepare(self, inputs: Inputs) -> Mapping[str, Any]:
        return {"data": digest_of(self._rows), "rows": len(self._rows), "max_tokens": self.max_tokens}

    def __call__(self, lm: LM) -> Measurement:
        size = 1 + self._paired
        logprobs = logprobs_of(lm, self._encode(lm), together=size)
        sums = np.array([one.sum() for one in logprobs]).reshape(-1, size)
        if not np.isfinite(sums).all():
            raise CheckpointError("Its loss is NaN or infinite. Its weights may have diverged, or its dtype overflow.")
        sizes = np.array([len(one) for one in logprobs[::size]])
        found = {"loss": mean_estimate(-sums[:, 0], sizes)}
        if self._paired:
            margins, ones = sums[:, 0] - sums[:, 1], np.ones(len(sums))
            found |= {"margin": mean_estimate(margins, ones), "preferred": share_estimate(margins > 0, ones)}
        rows = [{"variant": "held-out", "metric": metric, **estimate} for metric, estimate in found.items()]
        return Measurement(rows, {"held-out/logprobs": sums, "held-out/tokens": sizes}, {"kind": "loss"})

    def _encode(self, lm: LM) -> list[Tokens]:
        limit, stops = token_limit(lm, self.max_tokens), tokens.stop_ids(lm.model, lm.tokenizer)
        identity = (tokens.identity(lm.tokenizer) or object(), lm.tokenizer.chat_template, stops, limit)
        if self._encoded is None or self._encoded[0] != identity:
            renderer = renderer_of(lm)
            groups = renderer.pairs(self._rows) if self._paired else [(one,) for one in renderer.answers(self._rows)]
            self._encoded = identity, [one for group in within(groups, limit, self._source) for one in group]
        return self._encoded[1]
