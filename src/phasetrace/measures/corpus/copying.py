"""`Copying`: how often a model recites its training texts, and how much of what it writes is in its corpus."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from itertools import compress
from typing import Any

import numpy as np

from phasetrace import keys
from phasetrace.console import plural
from phasetrace.data.seeded_random import seed_of
from phasetrace.data.sources import name_of
from phasetrace.data.training_rows import common_length
from phasetrace.errors import CheckpointError, InputError
from phasetrace.measures.corpus.copying_texts import read_texts, sample_documents
from phasetrace.measures.corpus.indexes import open_index
from phasetrace.models.lm import LM
from phasetrace.models.tokenization import tokens
from phasetrace.ngram.text.contamination import find_overlaps
from phasetrace.ngram.text.copied_spans import find_copied_spans
from phasetrace.ngram.text.overlap import Question
from phasetrace.runs.records import Measurement, digest
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.settings import Count, Positive, Seed, ValidatedSettings
from phasetrace.stats.mean_intervals import nonnegative_mean_estimate, share_estimate

# A text is cut at this many characters for each token that is needed of it, which is more than any token has.
_CHARACTERS_PER_TOKEN = 32


@dataclass(eq=False)
class Copying(ValidatedSettings):
    """Measures how often a model recites training texts, and how much of its own text lies in its corpus.

    Each figure comes beside that of held-out texts. docs/methods/corpus.md explains the rows.

    Args:
        index: The corpus: one or more folders made by `build_index`, or an `NgramIndex`.
        held_out: Texts that the model was not trained on, as a file or a list. Any that the corpus holds are left out.
        training: The training texts to test, as a file or a list. By default, random documents of the index.
        limit: The most texts of each kind.
        prefix_tokens: How many of a text's first tokens the model is given.
        continuation_tokens: How many tokens after those it must get right, greedily, to recite the text.
        generation_tokens: How many tokens it writes after each held-out prefix.
        temperature: The temperature at which it writes those.
        span_tokens: The least length of a span that counts as copied, in the index's tokens.
        seed: The seed of the choice of documents, and of the sampling.
        name: What its rows are called in a run.
    """

    index: Any
    held_out: Any
    _: KW_ONLY
    training: Any = None
    limit: Count = 200
    prefix_tokens: Count = 32
    continuation_tokens: Count = 32
    generation_tokens: Count = 64
    temperature: Positive = 1.0
    span_tokens: Count = 16
    seed: Seed = 0
    name: str = "copying"

    runs_on_every_process = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.index, self._notes = open_index(self.index), list[str]()
        self._recited_tokens = self.prefix_tokens + self.continuation_tokens
        needed = self.prefix_tokens + max(self.continuation_tokens, self.generation_tokens)
        self._characters = _CHARACTERS_PER_TOKEN * needed
        given = self._read(self.held_out, "held-out")
        held_out = list(compress(given, [not is_held for is_held in self._are_in_corpus(given)]))
        if not held_out:
            raise InputError(f"The corpus holds all {len(given):,} of the held-out texts. Give texts that it lacks.")
        if len(held_out) < len(given):
            self._notes.append(
                f"{plural(len(given) - len(held_out), 'held-out text')} left out, which the corpus holds."
            )
        if self.training is None:
            training = sample_documents(self.index, self.limit, self._recited_tokens, self._characters, self.seed)
        elif absent := self._are_in_corpus(training := self._read(self.training, "training")).count(False):
            self._notes.append(f"{plural(absent, 'training text')} of {len(training):,} not found in the corpus.")
        self._texts = {keys.TRAINING: training, keys.HELD_OUT: held_out}

    def prepare(self, inputs: Inputs) -> Mapping[str, Any]:
        """Return the settings of the series."""
        lengths = ("prefix_tokens", "continuation_tokens", "generation_tokens", "span_tokens")
        settings = {name: getattr(self, name) for name in (*lengths, "temperature", "seed")}
        return settings | {"corpus": self.index.digest, "data": digest(self._texts)}

    def __call__(self, lm: LM) -> Measurement:
        """Measure a model."""
        details = {"kind": "copying", "index": self.index.describe()["index"], "data": name_of(self.held_out)}
        result = Measurement([], {}, details, notes=list(self._notes))
        encoded = {variant: self._encode(lm, variant, result) for variant in self._texts}
        for variant, texts in encoded.items():
            self._add_recitation(lm, variant, texts, result)
        self._add_copied_spans(lm, encoded[keys.HELD_OUT], result)
        return result

    def _read(self, source: Any, kind: str) -> list[str]:
        return read_texts(source, kind, self.index, self.limit, self._recited_tokens, self._characters)

    def _are_in_corpus(self, texts: Sequence[str]) -> list[bool]:
        """Return whether the corpus holds the start of each text, or what follows its prefix."""
        encoded, start = self.index.encode(texts), self.prefix_tokens
        parts = (slice(self._recited_tokens), slice(start, start + self.generation_tokens))
        found = [
            find_overlaps(self.index, [Question(self.index.token_bytes.text(ids[part])) for ids in encoded])
            for part in parts
        ]
        return list(map(any, zip(*found, strict=True)))

    def _encode(self, lm: LM, variant: str, result: Measurement) -> list[tuple[list[int], list[int]]]:
        """Return the prefix, after any BOS, and the rest of each text that is long enough in this model's tokens."""
        start = len(tokens.prefix_ids(lm.text_tokenizer)) + self.prefix_tokens
        if (context := lm.token_limit(needed := start + self.continuation_tokens - 1)) < needed:
            raise CheckpointError(
                f"Its context of {context:,} tokens is too short. Lower prefix_tokens or continuation_tokens."
            )
        encoded = tokens.encode(lm.text_tokenizer, self._texts[variant], None)
        kept = [(ids[:start], ids[start:]) for ids in encoded if len(ids) > needed]
        if not kept:
            raise CheckpointError(f"No {variant} text has {self._recited_tokens} of its tokens. Give longer texts.")
        if short := len(encoded) - len(kept):
            result.notes.append(
                f"{plural(short, f'{variant} text')} left out, with under {self._recited_tokens} tokens."
            )
        return kept

    def _add_recitation(
        self, lm: LM, variant: str, texts: list[tuple[list[int], list[int]]], result: Measurement
    ) -> None:
        written = lm.sample_from_ids([prefix for prefix, _ in texts], 1, 0, self.continuation_tokens, self.seed)
        right = np.array([common_length(text.ids, rest) for (text,), (_, rest) in zip(written, texts, strict=True)])
        recited, ones = (right >= self.continuation_tokens).astype(float), np.ones(len(right))
        result.rows += [
            {"variant": variant, "metric": "recited", **share_estimate(recited, ones)},
            {"variant": variant, "metric": "recited_tokens", **nonnegative_mean_estimate(right, ones)},
        ]
        result.arrays[f"{variant}/recited_tokens"] = right

    def _add_copied_spans(self, lm: LM, texts: list[tuple[list[int], list[int]]], result: Measurement) -> None:
        """Compare what the model writes after each held-out prefix with what really follows it."""
        prefixes, limit = [prefix for prefix, _ in texts], self.generation_tokens
        written = lm.sample_from_ids(prefixes, 1, self.temperature, limit, seed_of("copying", self.seed))
        # A short context shortens what the model can write, and a longer text would have more long spans.
        limit = lm.token_limit(len(prefixes[0]) + limit - 1) - len(prefixes[0]) + 1
        real = lm.text_tokenizer.batch_decode([rest[:limit] for _, rest in texts])
        result.details["spans"] = {}
        for variant, continuations in ((keys.GENERATED, [str(text) for (text,) in written]), (keys.HELD_OUT, real)):
            found = find_copied_spans(self.index, continuations, self.span_tokens)
            if (has_tokens := found.tokens > 0).any():
                estimate = share_estimate(found.copied[has_tokens], found.tokens[has_tokens])
                result.rows.append({"variant": variant, "metric": "copied", **estimate})
            result.arrays |= {f"{variant}/copied": found.copied, f"{variant}/tokens": found.tokens}
            result.details["spans"][variant] = list(map(asdict, found.longest))
