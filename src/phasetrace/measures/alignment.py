"""Mem∞: whether a model and a corpus's ∞-gram find the same answers likely."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np

from phasetrace.console import amount, counted, log
from phasetrace.data.examples import digest_of, name_of
from phasetrace.errors import CheckpointError, InputError
from phasetrace.measures.ngram_side import NgramSide
from phasetrace.models import tokens
from phasetrace.models.lm import LM, logprobs_under, renderer_of, token_limit
from phasetrace.models.tokens import Tokens
from phasetrace.ngram import web
from phasetrace.ngram.index import NgramIndex, description_of
from phasetrace.runs.cache import Cache
from phasetrace.runs.inputs import Inputs
from phasetrace.runs.records import Measurement
from phasetrace.settings import Checked, Count
from phasetrace.stats.rank_agreement import correlation_estimate, resampled_spearman
from phasetrace.tasks.catalogue import TRIVIAQA
from phasetrace.tasks.continuations import encode_continuations, read_continuations

FEWEST_ROWS = 10
USUAL_LIMIT = 20_000


@dataclass(eq=False)
class Alignment(Checked):
    """`index` is a folder or several, an `NgramIndex`, or an `InfiniGramAPI`.

    `data` has questions with answers, prompts with completions, or texts; left out, it is TriviaQA from the hub. A
    text's first `context_words` are the context of its next `continuation_words`.
    """

    index: Any
    data: Any = None
    _: KW_ONLY
    limit: Count = USUAL_LIMIT
    prompt: str | None = None
    columns: Mapping[str, str] | None = None
    context_words: Count = 32
    continuation_words: Count = 4
    name: str = "alignment"

    _splits = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.index, str | os.PathLike | Sequence):
            self.index = NgramIndex.open(self.index)
        if not isinstance(self.index, NgramIndex | web.InfiniGramAPI):
            raise InputError(f"The index is a folder, an NgramIndex or an InfiniGramAPI; not {self.index!r:.60}.")
        about = (
            description_of(self.index)
            if isinstance(self.index, NgramIndex)
            else {"index": self.index.index, "tokenizer": str(self.index.tokenizer)}
        )
        self._opening = about.pop("opening", None)
        source = TRIVIAQA if self.data is None else self.data
        cutting = {name: getattr(self, name) for name in ("columns", "prompt", "context_words", "continuation_words")}
        self._pairs, kind = read_continuations(source, self.limit, **cutting)
        if len(self._pairs) < FEWEST_ROWS:
            raise InputError(
                f"Alignment needs at least {FEWEST_ROWS} rows, but {name_of(source)} gave {len(self._pairs)}."
            )
        self._about = {**about, "data": name_of(source), "items": kind}
        self._ids = encode_continuations(self.index.encode, self._pairs)
        if not all(self._ids[1]):
            raise InputError(
                f"The index's tokenizer has no tokens for {self._pairs[self._ids[1].index([])].text!r:.60}."
            )
        self._side: NgramSide | None = None
        self._encoded: tuple[object, list[Tokens], int] | None = None

    def prepare(self, inputs: Inputs) -> Mapping[str, Any]:
        about, data = self._about, {"data": digest_of(self._pairs), "rows": len(self._pairs)}
        log.info(
            "Alignment: %s %s from %s, with %s.", f"{len(self._pairs):,}", about["items"], about["data"], about["index"]
        )
        if isinstance(self.index, web.InfiniGramAPI):
            # Not before there is a run to keep the answers in, and so never in a dry run.
            inputs.once_saved(lambda run: self._ngram_side(Cache(run.path / "cache" / "infini-gram")))
            return data | web.settings_of(self.index)
        log.info("  Its %s tokens begin %r.", amount(about["tokens"]), self._opening)
        return data | {"ngram": self._ngram_side().digest()}

    def __call__(self, lm: LM) -> Measurement:
        side, (sequences, shortened) = self._ngram_side(), self._encode(lm)
        logprobs = logprobs_under(lm, sequences, [None])[0]
        sums, sizes = np.array([one.sum() for one in logprobs]), np.array([len(one) for one in logprobs])
        result = Measurement([], {"model/logprobs": sums, "model/tokens": sizes, **side.arrays()}, notes=side.notes())
        result.details = {"kind": "alignment", **self._about}
        lengths = [sizes, side.sizes]
        for variant, ngram, controls in (
            ("paper", side.sums, []),
            ("length-controlled", side.sums, lengths),
            ("zeros-last", side.with_zeros_last(), lengths),
        ):
            value, resampled = resampled_spearman(sums, ngram, controls)
            if math.isnan(value):
                reason = "once lengths are held fixed" if controls else "at all"
                result.notes.append(f"It has no {variant} Mem∞: one side's log-probabilities do not vary {reason}.")
                continue
            result.rows.append(
                {"variant": variant, "metric": "mem", **correlation_estimate(value, resampled, len(sums))}
            )
            result.arrays[f"{variant}/resampled"] = resampled
        result.rows += side.rows()
        result.notes += [f"{counted(shortened, 'context')} cut at the start to fit the model."] * bool(shortened)
        return result

    def _ngram_side(self, cache: Cache | None = None) -> NgramSide:
        if self._side is None:
            found = web.matches_through(self.index, *self._ids, cache) if cache else self.index.matches(*self._ids)
            self._side = NgramSide(found, [len(context) for context in self._ids[0]], self._about["items"])
        return self._side

    def _encode(self, lm: LM) -> tuple[list[Tokens], int]:
        limit = token_limit(lm, 10**9)
        identity = (tokens.identity(lm.tokenizer) or object(), limit)
        if self._encoded is None or self._encoded[0] != identity:
            contexts, rests = encode_continuations(partial(tokens.bare, lm.tokenizer), self._pairs)
            starts = [ids or renderer_of(lm).prompts([""])[0] for ids in tokens.prefixed(lm.tokenizer, contexts)]
            if unfit := [one.text for one, rest in zip(self._pairs, rests, strict=True) if not 0 < len(rest) <= limit]:
                raise CheckpointError(f"{unfit[0]!r:.60} has no tokens, or more than its context of {limit:,}.")
            wholes = [Tokens(a + b, range(len(a), len(a) + len(b))) for a, b in zip(starts, rests, strict=True)]
            # The last token is scored but not read, so one more than the context fits.
            fitted = [one.last(limit + 1) for one in wholes]
            self._encoded = identity, fitted, sum(len(one.ids) > limit + 1 for one in wholes)
        return self._encoded[1:]
