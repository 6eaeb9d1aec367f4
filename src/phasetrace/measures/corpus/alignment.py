"""Mem∞: whether a model and a corpus's ∞-gram find the same answers likely."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from phasetrace.console import amount, counted, listed, log
from phasetrace.data.examples import name_of
from phasetrace.errors import CheckpointError, InputError
from phasetrace.measures.corpus.contamination import in_corpus
from phasetrace.measures.corpus.ngram_scores import NgramSide
from phasetrace.models.lm import LM
from phasetrace.models.tokenization import tokens
from phasetrace.models.tokenization.tokens import Tokens
from phasetrace.ngram import web
from phasetrace.ngram.index import NgramIndex, description_of
from phasetrace.ngram.queries import Matches
from phasetrace.runs.records import METHOD, Measurement, digest
from phasetrace.runs.storage.cache import Cache
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.settings import Count, ValidatedSettings
from phasetrace.stats.rank_agreement import correlation_estimate, resampled_spearman
from phasetrace.tasks.catalogue import TRIVIAQA
from phasetrace.tasks.continuations import Continuation, encode_continuations, read_continuations

FEWEST_ROWS = 10
USUAL_LIMIT = 20_000
_MOST_NAMED = 40


@dataclass(eq=False)
class Alignment(ValidatedSettings):
    """`index` is a folder or several, an `NgramIndex`, or an `InfiniGramAPI`.

    `data` has questions with answers, prompts with completions, or texts; left out, it is TriviaQA from the hub. A
    text's first `context_words` are the context of its next `continuation_words`. Rows that the corpus holds are left
    out, and named.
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
        self._kept: list[int] = []
        self._held: list[Continuation] = []
        self._side: NgramSide | None = None
        self._encoded: tuple[object, list[Tokens], int] | None = None

    def prepare(self, inputs: Inputs) -> Mapping[str, Any]:
        about, texts = self._about, digest([[pair.context, pair.text] for pair in self._pairs])
        data = {"data": texts, "rows": len(self._pairs), **METHOD}
        log.info(
            "Alignment: %s %s from %s, with %s.", f"{len(self._pairs):,}", about["items"], about["data"], about["index"]
        )
        if isinstance(self.index, web.InfiniGramAPI):
            # Not before there is a run to keep the answers in, and so never in a dry run.
            inputs.once_saved(lambda run: self._ngram_side(Cache(run.path / "cache" / "infini-gram")))
            return data | web.settings_of(self.index)
        log.info("  Its %s tokens begin %r.", amount(about["tokens"]), self._opening)
        return data | {"ngram": digest([self._ngram_side().digest(), self._kept])}

    def __call__(self, lm: LM) -> Measurement:
        side, (sequences, shortened) = self._ngram_side(), self._encode(lm)
        logprobs = lm.score_with_edits(sequences, [None])[0]
        sums, sizes = np.array([one.sum() for one in logprobs]), np.array([len(one) for one in logprobs])
        arrays = {"model/logprobs": sums, "model/tokens": sizes, "model/places": np.array(self._kept), **side.arrays()}
        held = [{"place": pair.place, "text": _opening(pair)} for pair in self._held]
        result = Measurement([], arrays, {"kind": "alignment", **self._about, "in_corpus": held})
        lengths = [sizes, side.sizes]
        for variant, metric, model, ngram, controls in (
            ("zeros-last", "mem", sums, side.with_zeros_last(), lengths),
            ("length-controlled", "mem", sums, side.sums, lengths),
            ("paper", "mem", sums, side.sums, []),
            # The paper's rule for a model that finds every token equally likely.
            ("length-only", "baseline", -sizes, side.sums, []),
        ):
            value, resampled = resampled_spearman(model, ngram, controls)
            if not math.isnan(value):
                estimate = correlation_estimate(value, resampled, len(sums))
                result.rows.append({"variant": variant, "metric": metric, **estimate})
                result.arrays[f"{variant}/resampled"] = resampled
            elif metric == "mem":
                reason = "once lengths are held fixed" if controls else "at all"
                result.notes.append(f"It has no {variant} value: one side's log-probabilities do not vary {reason}.")
        result.rows += side.rows()
        if held:
            places = listed([row["place"] for row in held], _MOST_NAMED)
            result.notes.append(
                f"{counted(len(held), 'row')} of {self._about['data']} left out, which the corpus holds: {places}. "
                f"The first is {held[0]['text']!r}, and the run's details list all under in_corpus."
            )
        result.notes += [f"{counted(shortened, 'context')} cut at the start to fit the model."] * bool(shortened)
        return result

    def _ngram_side(self, cache: Cache | None = None) -> NgramSide:
        """Of the rows that the corpus does not hold. On the others the ∞-gram would only recite."""
        if self._side is None:
            matches = partial(web.matches_through, self.index, cache=cache) if cache else self.index.matches
            found = in_corpus(self._pairs, self.index.encode, partial(self._occur, matches))
            self._kept = [at for at, is_held in enumerate(found) if not is_held]
            self._held = list(compress(self._pairs, found))
            if len(self._kept) < FEWEST_ROWS:
                raise InputError(
                    f"Alignment needs at least {FEWEST_ROWS} rows that the corpus does not hold, but "
                    f"{len(self._held):,} of the {len(found):,} from {self._about['data']} are in the corpus, such as "
                    f"{_opening(self._held[0])!r}. Use other data."
                )
            contexts, continuations = ([ids[at] for at in self._kept] for ids in self._ids)
            self._side = NgramSide(matches(contexts, continuations), self._about["items"])
        return self._side

    def _occur(self, matches: Callable[..., list[Matches]], ngrams: list[list[int]]) -> list[bool]:
        if isinstance(self.index, NgramIndex):
            return [count > 0 for count in self.index.counts(ngrams).tolist()]
        ngrams = [ids[-web.MOST_QUERY_TOKENS :] for ids in ngrams]
        found = matches([ids[:-1] for ids in ngrams], [ids[-1:] for ids in ngrams])
        return [
            bool(match.counts[0] and match.suffix_lengths[0] == len(ids) - 1)
            for match, ids in zip(found, ngrams, strict=True)
        ]

    def _encode(self, lm: LM) -> tuple[list[Tokens], int]:
        tokenizer, limit = lm.text_tokenizer, lm.shared_token_limit(10**9)
        identity = (tokens.identity(tokenizer) or object(), limit)
        if self._encoded is None or self._encoded[0] != identity:
            pairs = [self._pairs[at] for at in self._kept]
            contexts, rests = encode_continuations(partial(tokens.bare, tokenizer), pairs)
            starts = [ids or lm.renderer().prompts([""])[0] for ids in tokens.prefixed(tokenizer, contexts)]
            if unfit := [one.text for one, rest in zip(pairs, rests, strict=True) if not 0 < len(rest) <= limit]:
                raise CheckpointError(f"{unfit[0]!r:.60} has no tokens, or more than its context of {limit:,}.")
            wholes = [Tokens(a + b, range(len(a), len(a) + len(b))) for a, b in zip(starts, rests, strict=True)]
            self._encoded = (
                identity,
                [lm.fit_to_context(one, limit) for one in wholes],
                sum(len(one.ids) > limit + 1 for one in wholes),
            )
        return self._encoded[1:]


def _opening(pair: Continuation) -> str:
    return (pair.question or pair.context)[:200]
