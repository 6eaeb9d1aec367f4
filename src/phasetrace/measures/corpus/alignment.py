"""`Alignment`, or Mem∞: whether a model and a corpus's ∞-gram find the same answers likely."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from phasetrace.console import amount, join_and, log, plural
from phasetrace.data.sources import name_of
from phasetrace.errors import CheckpointError, InputError
from phasetrace.measures.corpus import web_contamination
from phasetrace.measures.corpus.ngram_scores import NgramScores
from phasetrace.models.lm import LM
from phasetrace.models.tokenization import tokens
from phasetrace.models.tokenization.tokens import Tokens
from phasetrace.ngram import web
from phasetrace.ngram.index import NgramIndex
from phasetrace.ngram.queries import Matches
from phasetrace.ngram.text.contamination import find_overlaps
from phasetrace.ngram.text.overlap import Question
from phasetrace.runs.records import METHOD, Measurement, digest
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.runs.storage.response_cache import ResponseCache
from phasetrace.settings import Count, ValidatedSettings
from phasetrace.stats.spearman import correlation_estimate, resampled_spearman
from phasetrace.tasks.builtin.registry import TRIVIAQA
from phasetrace.tasks.continuations import WORD, Continuation, encode_continuations, read_continuations

MIN_ROWS = 10
_MAX_NAMED_ROWS = 40
_PASSAGE_WORDS = 13


@dataclass(eq=False)
class Alignment(ValidatedSettings):
    """Measures Mem∞: Spearman's correlation between the log-probabilities that a model and a corpus's ∞-gram give.

    Rows that the corpus holds are left out, and named. docs/methods/corpus.md explains the variants.

    Args:
        index: The corpus: one or more folders made by `build_index`, an `NgramIndex`, or an `InfiniGramAPI`.
        data: Questions with answers, prompts with completions, or texts. By default it is TriviaQA, from the hub.
        limit: The most rows to take.
        prompt: A template with `{question}`, which makes a question into a context.
        columns: The names of the data's columns, where they are not the usual ones.
        context_words: How many of a text's first words are its context.
        continuation_words: How many words after those are scored.
        name: What its rows are called in a run.
    """

    index: Any
    data: Any = None
    _: KW_ONLY
    limit: Count = 20_000
    prompt: str | None = None
    columns: Mapping[str, str] | None = None
    context_words: Count = 32
    continuation_words: Count = 4
    name: str = "alignment"

    runs_on_every_process = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.index, str | os.PathLike | Sequence):
            self.index = NgramIndex.open(self.index)
        if isinstance(self.index, NgramIndex):
            about = self.index.describe()
        elif isinstance(self.index, web.InfiniGramAPI):
            about = {"index": self.index.index, "tokenizer": str(self.index.tokenizer)}
        else:
            raise InputError(f"The index is a folder, an NgramIndex or an InfiniGramAPI; not {self.index!r:.60}.")
        self._opening = about.pop("opening", None)
        source = TRIVIAQA if self.data is None else self.data
        options = {name: getattr(self, name) for name in ("columns", "prompt", "context_words", "continuation_words")}
        self._pairs, kind = read_continuations(source, self.limit, **options)
        if len(self._pairs) < MIN_ROWS:
            raise InputError(
                f"Alignment needs at least {MIN_ROWS} rows, but {name_of(source)} gave {len(self._pairs)}."
            )
        self._about = {**about, "data": name_of(source), "items": kind}
        self._ids = encode_continuations(self.index.encode, self._pairs)
        for pair, ids in zip(self._pairs, self._ids[1], strict=True):
            if not ids:
                raise InputError(f"The index's tokenizer has no tokens for {pair.text!r:.60}.")
        self._kept: list[int] = []
        self._in_corpus: list[dict[str, Any]] = []
        self._scores: NgramScores | None = None
        self._encoded: tuple[object, list[Tokens], int] | None = None

    def prepare(self, inputs: Inputs) -> Mapping[str, Any]:
        """Query the corpus, and return the settings of the series. The web API's answers are cached in the run."""
        about, texts = self._about, digest([[pair.context, pair.text] for pair in self._pairs])
        data = {"data": texts, "rows": len(self._pairs), **METHOD}
        log.info("%s", f"Alignment: {len(self._pairs):,} {about['items']} from {about['data']}, with {about['index']}.")
        if isinstance(self.index, web.InfiniGramAPI):
            # Not before there is a run to keep the answers in, and so never in a dry run.
            inputs.after_save(lambda run: self._ngram_scores(ResponseCache(run.path / "cache" / "infini-gram")))
            return data | self.index.describe()
        log.info("  Its %s tokens begin %r.", amount(about["tokens"]), self._opening)
        return data | {"ngram": digest([self._ngram_scores().digest(), self._kept])}

    def __call__(self, lm: LM) -> Measurement:
        """Measure a model."""
        scores, (sequences, shortened) = self._ngram_scores(), self._encode(lm)
        logprobs = lm.score_with_edits(sequences, [None])[0]
        sums, sizes = np.array([row.sum() for row in logprobs]), np.array([len(row) for row in logprobs])
        arrays = {
            "model/logprobs": sums,
            "model/tokens": sizes,
            "model/places": np.array(self._kept),
            **scores.arrays(),
        }
        held = self._in_corpus
        result = Measurement([], arrays, {"kind": "alignment", **self._about, "in_corpus": held})
        lengths = [sizes, scores.sizes]
        for variant, metric, model, ngram, controls in (
            ("zeros-last", "mem", sums, scores.with_zeros_last(), lengths),
            ("length-controlled", "mem", sums, scores.sums, lengths),
            ("paper", "mem", sums, scores.sums, []),
            # The paper's rule for a model that finds every token equally likely.
            ("length-only", "baseline", -sizes, scores.sums, []),
        ):
            value, resampled = resampled_spearman(model, ngram, controls)
            if not math.isnan(value):
                estimate = correlation_estimate(value, resampled, len(sums))
                result.rows.append({"variant": variant, "metric": metric, **estimate})
                result.arrays[f"{variant}/resampled"] = resampled
            elif metric == "mem":
                reason = "once lengths are held fixed" if controls else "at all"
                result.notes.append(f"It has no {variant} value: one side's log-probabilities do not vary {reason}.")
        result.rows += scores.rows()
        if held:
            places = join_and([row["place"] for row in held], _MAX_NAMED_ROWS)
            result.notes.append(
                f"{plural(len(held), 'row')} of {self._about['data']} left out, which the corpus holds: {places}. "
                f"The first is {held[0]['text']!r}, and the run's details list all under in_corpus."
            )
        if shortened:
            result.notes.append(f"{plural(shortened, 'context')} cut at the start to fit the model.")
        return result

    def _ngram_scores(self, cache: ResponseCache | None = None) -> NgramScores:
        """Return the ∞-gram's scores of the rows that the corpus does not hold. On the others it would only recite."""
        if self._scores is None:
            matches = partial(self.index.matches, cache=cache) if cache else self.index.matches
            questions = list(map(_to_look_for, self._pairs))
            if isinstance(self.index, NgramIndex):
                # Of a text, only an excerpt is looked for, and a part of that says too little.
                overlaps = [
                    overlap if overlap and (question.prompt or overlap.share == 1) else None
                    for question, overlap in zip(questions, find_overlaps(self.index, questions), strict=True)
                ]
                found, about = list(map(bool, overlaps)), [asdict(overlap) for overlap in overlaps if overlap]
            else:
                found = web_contamination.in_corpus(questions, self.index.encode, partial(_occur_on_the_web, matches))
                about = [{}] * sum(found)
            self._kept = [index for index, is_held in enumerate(found) if not is_held]
            held = zip(compress(self._pairs, found), about, strict=True)
            self._in_corpus = [{"place": pair.place, "text": _excerpt(pair), **overlap} for pair, overlap in held]
            if len(self._kept) < MIN_ROWS:
                raise InputError(
                    f"Alignment needs at least {MIN_ROWS} rows that the corpus does not hold, but "
                    f"{len(self._in_corpus):,} of the {len(found):,} from {self._about['data']} are in the corpus, "
                    f"such as {self._in_corpus[0]['text']!r}. Use other data."
                )
            contexts, continuations = ([ids[index] for index in self._kept] for ids in self._ids)
            self._scores = NgramScores(matches(contexts, continuations), self._about["items"])
        return self._scores

    def _encode(self, lm: LM) -> tuple[list[Tokens], int]:
        """Return the rows in the model's tokens, and how many were cut. They are kept for the next checkpoint."""
        tokenizer, limit = lm.text_tokenizer, lm.shared_token_limit(10**9)
        identity = (tokens.tokenizer_digest(tokenizer) or object(), limit)
        if self._encoded is None or self._encoded[0] != identity:
            pairs = [self._pairs[index] for index in self._kept]
            contexts, rests = encode_continuations(lambda texts: tokens.tokenize(tokenizer, texts)["input_ids"], pairs)
            starts = [ids or lm.renderer().prompts([""])[0] for ids in tokens.add_prefix(tokenizer, contexts)]
            if unfit := [pair.text for pair, rest in zip(pairs, rests, strict=True) if not 0 < len(rest) <= limit]:
                raise CheckpointError(f"{unfit[0]!r:.60} has no tokens, or more than its context of {limit:,}.")
            wholes = [Tokens(a + b, range(len(a), len(a) + len(b))) for a, b in zip(starts, rests, strict=True)]
            shortened = sum(len(whole.ids) > limit + 1 for whole in wholes)
            self._encoded = identity, [lm.fit_to_context(whole, limit) for whole in wholes], shortened
        return self._encoded[1:]


def _to_look_for(pair: Continuation) -> Question:
    """Return a row's question, or for a text the last words of its context."""
    if pair.question is not None:
        return Question(pair.question, [pair.text], pair.context)
    whole = pair.context + pair.text
    passage = list(WORD.finditer(whole))[max(0, len(WORD.findall(pair.context)) - _PASSAGE_WORDS) :][:_PASSAGE_WORDS]
    return Question(whole[passage[0].start() : passage[-1].end()])


def _occur_on_the_web(matches: Callable[..., list[Matches]], ngrams: list[list[int]]) -> list[bool]:
    ngrams = [ids[-web.MAX_QUERY_TOKENS :] for ids in ngrams]
    found = matches([ids[:-1] for ids in ngrams], [ids[-1:] for ids in ngrams])
    return [
        bool(match.counts[0] and match.suffix_lengths[0] == len(ids) - 1)
        for match, ids in zip(found, ngrams, strict=True)
    ]


def _excerpt(pair: Continuation) -> str:
    return (pair.question or pair.context)[:200]
