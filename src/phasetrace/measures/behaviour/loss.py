"""The loss on held-out examples, and on preference pairs the margin too."""

import copy
import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from phasetrace.data.examples import digest_of, held_out_examples
from phasetrace.errors import CheckpointError, InputError
from phasetrace.models.lm import LM
from phasetrace.models.tokenization import tokens
from phasetrace.models.tokenization.renderer import Rendered, within
from phasetrace.models.tokenization.tokens import Tokens
from phasetrace.runs.records import BY_TURN, METHOD, Measurement, digest
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.settings import Count, ValidatedSettings
from phasetrace.stats.means import mean_estimate, share_estimate
from phasetrace.tasks.demonstrations import Demonstrations
from phasetrace.tasks.splits import for_measuring


@dataclass(frozen=True)
class _Encoded:
    """The rows in one tokenizer's ids. `places` are those of the rows kept, and `sizes` the bytes scored in each."""

    rows: list[Rendered]
    places: list[int]
    sizes: list[int]
    digest: str


@dataclass(eq=False)
class Loss(ValidatedSettings):
    """The loss in nats a scored token, and in bits a byte of scored text, which holds across tokenizers.

    `data` is what `Examples` takes, or a task's demonstrations, meaning its test problems.
    """

    data: Any
    _: KW_ONLY
    limit: Count | None = None
    max_tokens: Count = 1024
    name: str = "loss"

    _splits = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._unused = list[str]()
        if isinstance(self.data, Demonstrations):
            self._source, self.rows = "the test problems", self.data.held_out()[: self.limit]
        else:
            examples = held_out_examples(self.data, self.limit)
            self._source, self.rows = f"{examples.source} (held out)", examples.rows[: self.limit]
            self._unused = examples._unused
        if not self.rows:
            raise InputError("A held-out loss needs a task with test problems: set its test_size.")
        self._paired = all(row.rejected is not None for row in self.rows)
        self._encoded: tuple[object, _Encoded] | None = None

    @property
    def _rows(self) -> Any:  # TEMP: use `rows`
        return self.rows

    def prepare(self, inputs: Inputs) -> Mapping[str, Any]:
        if isinstance(self.data, Demonstrations):
            shown = copy.copy(self.data)
            shown.task = for_measuring(self.data.task, inputs)
            self.rows, self._encoded = shown.held_out(inputs.chat)[: self.limit], None
        settings = {"data": digest_of(self.rows), "rows": len(self.rows), "max_tokens": self.max_tokens, **METHOD}
        return settings | (BY_TURN if any(not isinstance(row.completion, str) for row in self.rows) else {})

    def __call__(self, lm: LM) -> Measurement:
        encoded = self._encode(lm)
        sequences = [one for row in encoded.rows for one in row.sequences]
        # A pair of two sequences shares its prompt's part of a pass.
        together = 2 if self._paired and len(sequences) == 2 * len(encoded.rows) else 1
        totals = iter(scored.sum() for scored in lm.score_tokens(sequences, together=together))
        sides = ((row.chosen, row.rejected) for row in encoded.rows)
        sums = np.array([[sum(next(totals) for _ in side) for side in both if side] for both in sides])
        if not np.isfinite(sums).all():
            raise CheckpointError("Its loss is NaN or infinite. Its weights may have diverged, or its dtype overflow.")
        counts = np.array([sum(len(one.scored) for one in row.chosen) for row in encoded.rows])
        found = {"loss": mean_estimate(-sums[:, 0], counts)}
        if any(encoded.sizes):
            found["bits_per_byte"] = mean_estimate(-sums[:, 0] / math.log(2), encoded.sizes)
        if self._paired:
            margins, ones = sums[:, 0] - sums[:, 1], np.ones(len(sums))
            found |= {"margin": mean_estimate(margins, ones), "preferred": share_estimate(margins > 0, ones)}
        rows = [{"variant": "held-out", "metric": metric, **estimate} for metric, estimate in found.items()]
        arrays = {"logprobs": sums, "tokens": counts, "bytes": encoded.sizes, "places": encoded.places}
        named = {f"held-out/{name}": np.asarray(array) for name, array in arrays.items()}
        return Measurement(rows, named, {"kind": "loss", "token_ids": encoded.digest})

    def _encode(self, lm: LM) -> _Encoded:
        limit, stops = lm.shared_token_limit(self.max_tokens), tokens.stop_ids(lm.model, lm.tokenizer)
        tokenizers = [tokens.identity(tokenizer) or object() for tokenizer in {lm.tokenizer, lm.text_tokenizer}]
        identity = (set(tokenizers), lm.tokenizer.chat_template, stops, limit)
        if self._encoded is None or self._encoded[0] != identity:
            renderer = lm.renderer()
            kept = within((renderer.pairs if self._paired else renderer.answers)(self.rows), limit, self._source)
            sizes = [sum(_scored_bytes(lm.tokenizer, one) for one in row.chosen) for row in kept.values()]
            ids = digest([[one.ids, list(one.scored)] for row in kept.values() for one in row.sequences])
            self._encoded = identity, _Encoded(list(kept.values()), list(kept), sizes, ids)
        return self._encoded[1]


def _scored_bytes(tokenizer: Any, sequence: Tokens) -> int:
    """The UTF-8 size of the text that the scored tokens spell. An EOS spells nothing."""

    def size(end: int) -> int:
        # From the start, since a span that is decoded alone may lose its leading space.
        text = tokenizer.decode(sequence.ids[:end], skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return len(text.encode())

    scored = set(sequence.scored)
    starts = [place for place in scored if place - 1 not in scored]
    ends = [place + 1 for place in scored if place + 1 not in scored]
    return sum(map(size, ends)) - sum(map(size, starts))
