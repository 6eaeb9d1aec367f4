"""`FeatureRequest`: a measure's declaration of the texts and layers whose hidden states it needs."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phasetrace import keys
from phasetrace.data.formats.text_files import replace_surrogates
from phasetrace.data.probes.probe_texts import Probe, as_token_ids
from phasetrace.data.seeded_random import random_order
from phasetrace.errors import InputError
from phasetrace.models.features.hidden_states import HEAD_INPUT, FeatureSpec, check_pooling
from phasetrace.models.lm import LM
from phasetrace.models.tokenization import tokens
from phasetrace.runs.records import TOKEN_IDS, digest

Layers = int | str | Sequence[int | str]


class FeatureRequest:
    """The hidden states that a measure needs. Set it as the measure's `feature_request`, and a sweep supplies them.

    The measure is then called with `features`, which maps each layer's name (`last`, `last-prenorm`, `layer-3`) to
    a matrix with one row a text, in the order given, or with `pooling="tokens"` one row a token. Requests that
    differ only in `layers` and `final_norm` share one forward pass, with each other and with `Geometry`.

    Args:
        texts: A list of strings; or token ids, as lists or as an array with a row for each text.
        max_tokens: Each text is cut to this many tokens.
        layers: `"last"`, `"last-prenorm"`, `"all"`, a layer's number, or a list of these. Layer 0 is the embeddings.
        pooling: `"last"` for each text's last token, `"mean"` for the mean over its tokens, or `"tokens"` for all.
        final_norm: Whether the last layer is read after the model's final norm.
        raw_cut: Whether to cut at exactly `max_tokens`, even inside a character.
    """

    def __init__(
        self,
        texts: Iterable[Any] | Probe,
        *,
        max_tokens: int = 512,
        layers: Layers = "last",
        pooling: str = "last",
        final_norm: bool = True,
        raw_cut: bool = False,
    ) -> None:
        check_pooling(pooling)
        if max_tokens < 1:
            raise InputError(f"max_tokens must be at least 1, not {max_tokens}.")
        self.pooling, self._layers = pooling, parse_layers(layers)
        self._max_tokens, self._final_norm, self._raw_cut = int(max_tokens), bool(final_norm), bool(raw_cut)
        self._encoded: tuple[object, list[list[int]]] | None = None
        # For each text in the order given, its position in the forward pass. None if the two orders are the same.
        self.positions: NDArray[Any] | None = None
        # What the request adds to the settings of its measure's series. A measure on a `Probe` records all that itself.
        self.settings: dict[str, Any] = {}
        if isinstance(texts, Probe):
            self._probe = texts
            return
        given = [] if isinstance(texts, str) else list(texts)
        if has_ids := not any(isinstance(text, str) for text in given):
            given = [as_token_ids(row, f"The request's text {number}") for number, row in enumerate(given, 1)]
        if not given or not all(text if has_ids else isinstance(text, str) and text.strip() for text in given):
            raise InputError(f"A FeatureRequest needs strings or rows of token ids, none empty; not {texts!r:.60}.")
        # A probe shuffles its texts this way. With the same order, and so the same batches, both can share a pass.
        order = list(random_order(len(given)))
        shuffled = tuple(given[index] if has_ids else replace_surrogates(given[index]) for index in order)
        self._probe = Probe("the request", shuffled, tuple(f"text {index + 1}" for index in order))
        self.positions = np.argsort(order)
        options = [self._max_tokens, self._layers, pooling, self._final_norm, self._raw_cut]
        self.settings = {"feature_request": digest([given, options]), **(TOKEN_IDS if has_ids else {})}

    def specs(self, lm: LM) -> dict[str, FeatureSpec]:
        """Return the requested layers of this model by name, from the shallowest to the deepest."""
        wanted: list[Any] = (
            [*range(lm.num_layers() + 1), keys.LAST_PRENORM] if self._layers == ["all"] else self._layers
        )
        layers = {lm.resolve_layer(layer, self._final_norm) for layer in wanted if layer != keys.LAST_PRENORM}
        return named_layers(lm, layers | ({lm.num_layers()} if keys.LAST_PRENORM in wanted else set()))

    def pass_key(self, lm: LM) -> tuple[Any, ...]:
        """Return a key that is equal for the requests that one forward pass of this model can serve."""
        return self._probe.texts, lm.shared_token_limit(self._max_tokens), self._raw_cut, self.pooling

    def token_ids(self, lm: LM) -> list[list[int]]:
        """Return each text's token ids, which are kept for the next checkpoint unless its tokenizer differs."""
        limit = lm.shared_token_limit(self._max_tokens)
        if self._probe.has_token_ids:
            return checked_token_ids(self._probe, lm, limit)
        cache_key = (tokens.tokenizer_digest(lm.text_tokenizer) or object(), limit)
        if self._encoded is None or self._encoded[0] != cache_key:
            cuts = [spec.cut for spec in self.specs(lm).values() if spec.cut]
            ids = lm.encode_texts(self._probe.texts, limit, shorter_limits=cuts, raw_cut=self._raw_cut)
            self._encoded = cache_key, ids
        return self._encoded[1]


def checked_token_ids(probe: Probe, lm: LM, limit: int) -> list[list[int]]:
    """Return a probe's rows of ids, cut at `limit`. An id that the model has no embedding for is refused by name."""
    rows, vocabulary = [list(row[:limit]) for row in probe.texts], lm.vocabulary_size
    for row, place in zip(rows, probe.places, strict=True):
        if max(row) >= vocabulary:
            raise InputError(
                f"{probe.source}, {place}: the id {max(row)} is outside the model's vocabulary of {vocabulary:,}. The "
                "ids are another tokenizer's, or a .bin file needs another --token-dtype."
            )
    return rows


def named_layers(lm: LM, layers: set[int]) -> dict[str, FeatureSpec]:
    """Return these layers of a model under the names that rows use for them, from the shallowest to the deepest."""
    specs = {}
    for layer in sorted(layers - {HEAD_INPUT}):
        specs[keys.LAST_PRENORM if layer == lm.num_layers() else keys.layer_variant(layer)] = FeatureSpec(layer)
    if HEAD_INPUT in layers:
        specs[keys.LAST] = FeatureSpec(HEAD_INPUT)
    return specs


def parse_layers(layers: Layers) -> list[int | str]:
    """Return a choice of layers in one standard spelling, so that equal choices share a series."""
    if isinstance(layers, str | int | np.integer):
        layers = str(layers).split(",")
    names = {str(part).strip().lower() for part in layers}
    try:
        numbers = sorted({int(name) for name in names - {"all", "last", keys.LAST_PRENORM}} - {-1})
    except ValueError:
        names = set()
    if not names:
        given = ",".join(map(str, layers))
        raise InputError(f"Layers are `last`, `last-prenorm`, `all`, or numbers such as 0,6,-2; not {given!r}.")
    if "all" in names:
        return ["all"]
    named = [keys.LAST_PRENORM] * (keys.LAST_PRENORM in names) + [keys.LAST] * bool(names & {"last", "-1"})
    return [*numbers, *named]
