"""`Loss`: the loss on held-out examples, and on preference pairs the margin too."""

import copy
import math
import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from phasetrace import keys
from phasetrace.data.examples import digest_of, held_out_examples
from phasetrace.data.probes.probe_texts import PAPER_TEXTS, Probe
from phasetrace.data.probes.token_probes import holds_token_ids, probe_of_ids, read_any_probe
from phasetrace.data.training_rows import Example
from phasetrace.errors import CheckpointError, InputError
from phasetrace.measures.feature_request import checked_token_ids
from phasetrace.models.lm import LM
from phasetrace.models.tokenization import tokens
from phasetrace.models.tokenization.renderer import RenderedExample, truncate_examples
from phasetrace.runs.records import BY_TURN, METHOD, TOKEN_IDS, Measurement, digest
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.settings import Count, ValidatedSettings
from phasetrace.stats.mean_intervals import mean_estimate, nonnegative_mean_estimate, share_estimate
from phasetrace.tasks.demonstrations import Demonstrations
from phasetrace.tasks.splits import task_for_measuring


@dataclass(eq=False)
class Loss(ValidatedSettings):
    """Measures the loss on held-out examples, in nats a scored token and in bits a byte of scored text.

    Bits a byte can be compared across tokenizers. Preference pairs also give the `margin`, which is the mean of
    log p(chosen) − log p(rejected), and `preferred`, which is how often that is positive.

    Args:
        data: Anything that `Examples` takes, or a task's `demonstrations()`, which stand for its test problems; or
            token ids, as `Geometry` takes them, of which all but each row's first are scored.
        limit: The most examples to take.
        max_tokens: Each example is cut to this many tokens.
        token_dtype: The type of the ids in a .bin file, `"uint16"` by default.
        name: What its rows are called in a run.
    """

    data: Any
    _: KW_ONLY
    limit: Count | None = None
    max_tokens: Count = 1024
    token_dtype: str | None = None
    name: str = "loss"

    runs_on_every_process = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.unused_columns, self.rows, self.is_paired = list[str](), list[Example](), False
        self._encoded_for: object = None
        self._token_probe = self._read_token_ids()
        if self._token_probe:
            return
        if isinstance(self.data, Demonstrations):
            self._source, self.rows = "the test problems", self.data.held_out()[: self.limit]
        else:
            examples = held_out_examples(self.data, self.limit)
            self._source, self.rows = f"{examples.source} (held out)", examples.rows[: self.limit]
            self.unused_columns = examples.unused_columns
        if not self.rows:
            raise InputError("A held-out loss needs a task with test problems: set its test_size.")
        self.is_paired = all(row.rejected is not None for row in self.rows)

    def _read_token_ids(self) -> Probe | None:
        limit = self.limit or PAPER_TEXTS
        if not isinstance(self.data, str | os.PathLike):
            return None if isinstance(self.data, Demonstrations) else probe_of_ids(self.data, limit, self.max_tokens)
        source = os.fspath(self.data)
        return (
            read_any_probe(source, limit, None, self.max_tokens, self.token_dtype) if holds_token_ids(source) else None
        )

    def prepare(self, inputs: Inputs) -> Mapping[str, Any]:
        """Return the settings of the series. `inputs` says which problems the checkpoints were trained on."""
        if probe := self._token_probe:
            return {"data": probe.digest, "rows": len(probe.texts), "max_tokens": self.max_tokens} | METHOD | TOKEN_IDS
        if isinstance(self.data, Demonstrations):
            demonstrations = copy.copy(self.data)
            demonstrations.task = task_for_measuring(self.data.task, inputs)
            self.rows, self._encoded_for = demonstrations.held_out(inputs.chat)[: self.limit], None
        settings = {"data": digest_of(self.rows), "rows": len(self.rows), "max_tokens": self.max_tokens, **METHOD}
        return settings | (BY_TURN if any(not isinstance(row.completion, str) for row in self.rows) else {})

    def __call__(self, lm: LM) -> Measurement:
        """Measure a model."""
        self._encode(lm)
        encoded = self._encoded.values()
        sequences = [sequence for row in encoded for sequence in row.sequences]
        # A pair of two sequences shares its prompt's part of a pass.
        together = 2 if self.is_paired and len(sequences) == 2 * len(encoded) else 1
        totals = (scored.sum() for scored in lm.score_tokens(sequences, together=together))
        sides = ((row.chosen, row.rejected) for row in encoded)
        sums = np.array([[sum(next(totals) for _ in side) for side in both if side] for both in sides])
        if not np.isfinite(sums).all():
            raise CheckpointError("Its loss is NaN or infinite. Its weights may have diverged, or its dtype overflow.")
        counts = np.array([sum(len(sequence.scored) for sequence in row.chosen) for row in encoded])
        estimates = {"loss": nonnegative_mean_estimate(-sums[:, 0], counts)}
        if any(self._sizes):
            estimates["bits_per_byte"] = nonnegative_mean_estimate(-sums[:, 0] / math.log(2), self._sizes)
        if self.is_paired:
            margins, ones = sums[:, 0] - sums[:, 1], np.ones(len(sums))
            estimates |= {"margin": mean_estimate(margins, ones), "preferred": share_estimate(margins > 0, ones)}
        rows = [{"variant": keys.HELD_OUT, "metric": metric, **estimate} for metric, estimate in estimates.items()]
        arrays = {"logprobs": sums, "tokens": counts, "bytes": self._sizes, "places": list(self._encoded)}
        named = {f"{keys.HELD_OUT}/{name}": np.asarray(array) for name, array in arrays.items()}
        source = self._token_probe.source if self._token_probe else self._source.removesuffix(" (held out)")
        return Measurement(rows, named, {"kind": "loss", "token_ids": self._ids_digest, "data": source})

    def _encode(self, lm: LM) -> None:
        """Tokenise the rows that have tokens to score, unless the last checkpoint had the same tokenizer."""
        if self._token_probe:
            # The last token is scored but not read.
            id_rows = checked_token_ids(self._token_probe, lm, min(self.max_tokens, lm.shared_token_limit(2**31) + 1))
            scored = {index: tokens.Tokens(ids, range(1, len(ids))) for index, ids in enumerate(id_rows) if ids[1:]}
            self._encoded = {index: RenderedExample([sequence]) for index, sequence in scored.items()}
            self._sizes, self._ids_digest = [0] * len(scored), digest(id_rows)
            return
        limit, stops = lm.shared_token_limit(self.max_tokens), tokens.stop_ids(lm.model, lm.tokenizer)
        tokenizers = {tokens.tokenizer_digest(tokenizer) or object() for tokenizer in {lm.tokenizer, lm.text_tokenizer}}
        if self._encoded_for != (cache_key := (tokenizers, lm.tokenizer.chat_template, stops, limit)):
            render = lm.renderer().pairs if self.is_paired else lm.renderer().answers
            self._encoded = truncate_examples(render(self.rows), limit, self._source)
            rows = self._encoded.values()
            self._sizes = [sum(_scored_bytes(lm.tokenizer, sequence) for sequence in row.chosen) for row in rows]
            self._ids_digest = digest([[part.ids, list(part.scored)] for row in rows for part in row.sequences])
            self._encoded_for = cache_key


def _scored_bytes(tokenizer: Any, sequence: tokens.Tokens) -> int:
    """Return the UTF-8 size of the text that the scored tokens spell. An EOS spells nothing."""

    def size(end: int) -> int:
        # From the start, since a span that is decoded alone may lose its leading space.
        text = tokenizer.decode(sequence.ids[:end], skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return len(text.encode())

    scored = set(sequence.scored)
    starts = [position for position in scored if position - 1 not in scored]
    ends = [position + 1 for position in scored if position + 1 not in scored]
    return sum(map(size, ends)) - sum(map(size, starts))
