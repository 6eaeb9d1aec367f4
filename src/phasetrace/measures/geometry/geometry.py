"""`Geometry`: the spectrum of a model's representations of a probe, with RankMe, alpha-ReQ and related metrics."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

from phasetrace import keys
from phasetrace.data.probes.builtin_texts import BUILTIN
from phasetrace.data.probes.probe_texts import PAPER_TEXTS, Probe
from phasetrace.distributed import process_group
from phasetrace.errors import CheckpointError, InputError
from phasetrace.measures.base import Features
from phasetrace.measures.feature_request import FeatureRequest, Layers, named_layers, parse_layers
from phasetrace.measures.feature_store import FeatureMemory, FeatureStore, StoredFeatures
from phasetrace.measures.geometry.directions import ActivationSearch, describe_directions
from phasetrace.measures.geometry.probe_features import borrow_idle_cores, row_samples, token_samples
from phasetrace.measures.stored_probe import Texts, prepare_probe, source_or_probe
from phasetrace.models.features.hidden_states import FeatureSpec, check_pooling
from phasetrace.models.lm import LM
from phasetrace.runs.records import METHOD, TOKEN_IDS, Measurement, digest
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.runs.storage.spectra import add_spectrum
from phasetrace.stats.geometry.conventions import get_convention
from phasetrace.stats.geometry.feature_samples import FeatureSample, RowSample
from phasetrace.stats.geometry.powerlaw import Window, check_window
from phasetrace.stats.geometry.summary import (
    Summary,
    add_without_massive,
    metrics_at_common_counts,
    summarise_without_intervals,
)

# The settings that a sweep takes over from the checkpoints' training, with their defaults.
GEOMETRY_SETTINGS: dict[str, Any] = {
    "max_tokens": 512,
    "layers": "last",
    "pooling": "last",
    "final_norm": True,
    "convention": "default",
    "alpha_window": None,
}


@dataclass(frozen=True)
class _Variant:
    """One spectrum of a measurement: a layer and a cut of the texts, on the probe with this index."""

    name: str
    spec: FeatureSpec
    probe: int = 0


class _RobustnessRequest(FeatureRequest):
    """Also requests the layers at each quarter of the depth, and the deepest requested layer on shorter texts."""

    def specs(self, lm: LM) -> dict[str, FeatureSpec]:
        requested, limit = super().specs(lm), lm.shared_token_limit(self._max_tokens)
        name, deepest = list(requested.items())[-1]
        quarters = {lm.num_layers() * quarter // 4 for quarter in (1, 2, 3)} - {0}
        cuts = sorted({limit // 8, limit // 4, limit // 2} - {0})
        shorter = {keys.length_variant(name, cut): FeatureSpec(deepest.layer, cut) for cut in cuts}
        return named_layers(lm, {spec.layer for spec in requested.values()} | quarters) | shorter


class Geometry:
    """Measures RankMe, alpha-ReQ and related metrics of a model's representations, with 95% intervals.

    docs/methods/geometry.md defines the metrics.

    If `texts` is left out and the checkpoints' training was measured on a probe,
    the other settings that are left out are also that training's.

    Args:
        texts: The probe: a list of strings, a file, a folder, a hub data set, or `"builtin"`; or token ids, as an
            array, as lists or in a file. By default it is the probe that the run already has, or that of the
            checkpoints' training, or else FineWeb.
        limit: The most texts to take. A file or data set gives 15,000 by default, and a list all of its texts.
        column: The column that holds the texts.
        max_tokens: Each text is cut to this many tokens, 512 by default.
        layers: `"last"` (the default), `"last-prenorm"`, `"all"`, a layer's number, or a list of these. Layer 0 is
            the embeddings.
        pooling: `"last"` (the default) for each text's last token, `"mean"` over its tokens, or `"tokens"` for all.
        final_norm: Whether the last layer is read after the model's final norm, as it is by default.
        convention: The name of the rules by which the spectrum and its metrics are computed.
        alpha_window: The first and last rank of the eigenvalues to which alpha is fitted.
        robustness: Whether to also measure three inner layers, three shorter cuts of the texts, and a second probe.
        other_texts: Further probes, each measured at the deepest requested layer.
        token_dtype: The type of the ids in a .bin file, `"uint16"` by default.
        name: What its rows are called in a run.
    """

    runs_on_every_process = True

    def __init__(
        self,
        texts: Texts | None = None,
        *,
        limit: int | None = None,
        column: str | None = None,
        max_tokens: int | None = None,
        layers: Layers | None = None,
        pooling: str | None = None,
        final_norm: bool | None = None,
        convention: str | None = None,
        alpha_window: Window | None = None,
        robustness: bool = False,
        other_texts: Sequence[Texts] = (),
        token_dtype: str | None = None,
        name: str = "geometry",
    ) -> None:
        given = {"max_tokens": max_tokens, "layers": layers, "pooling": pooling, "final_norm": final_norm}
        given |= {"convention": convention, "alpha_window": alpha_window}
        self._given = {setting: value for setting, value in given.items() if value is not None}
        self._settings = _checked(GEOMETRY_SETTINGS | self._given)
        if limit is not None and limit < 2:
            raise InputError(f"A spectrum needs a limit of at least 2 texts, not {limit}.")
        others = [other_texts] if isinstance(other_texts, str | os.PathLike) else list(other_texts)
        self._adds_builtin = robustness and not others and not (isinstance(texts, str) and texts == BUILTIN)
        self.name, self._robustness = name, robustness
        self._limit, self._column = None if limit is None else int(limit), column
        self._token_dtype, window = token_dtype, self._settings["max_tokens"]
        self._texts = None if texts is None else source_or_probe(texts, limit, column, window)
        self._other_texts = [source_or_probe(other, limit or PAPER_TEXTS, None, window) for other in others]
        self._probes: list[Probe] = []
        self.feature_request: FeatureRequest | None = None

    @property
    def probe(self) -> Probe | None:
        """Its main probe, once `prepare` has read that."""
        return self._probes[0] if self._probes else None

    @property
    def settings(self) -> Mapping[str, Any]:
        """Its `max_tokens`, `layers` and the like. `prepare` may add those of the checkpoints' training."""
        return self._settings

    def prepare(self, inputs: Inputs) -> Mapping[str, Any]:
        """Read the probes, and return the settings of the series. `inputs` is the run's store for its probes."""
        trained = inputs.settings_in_training() if self._texts is None else {}
        settings = self._settings = _checked({**GEOMETRY_SETTINGS, **trained, **self._given})
        stream = settings["max_tokens"], self._token_dtype
        main = prepare_probe(inputs, "probe", self._texts, self._limit, self._column, *stream)
        # A model that is given token ids may have no tokenizer for the built-in texts.
        other_texts = [BUILTIN] if self._adds_builtin and not main.has_token_ids else self._other_texts
        others = [
            prepare_probe(inputs, f"probe {number}", texts, len(main.texts), None, *stream)
            for number, texts in enumerate(other_texts, start=2)
        ]
        options = {name: settings[name] for name in ("max_tokens", "layers", "pooling", "final_norm")}
        options["raw_cut"] = get_convention(settings["convention"]).raw_cut
        self._probes, request_class = [main, *others], _RobustnessRequest if self._robustness else FeatureRequest
        self._requests = [request_class(probe, **options) for probe in self._probes]
        # A matrix with a row for every token would not fit in memory, so those features are streamed and not shared.
        self.feature_request = None if settings["pooling"] == "tokens" else self._requests[0]
        return {
            "probe": main.digest,
            "texts": len(main.texts),
            **settings,
            "robustness": self._robustness,
            "other_probes": [probe.digest for probe in others],
            **METHOD,
            **(TOKEN_IDS if main.has_token_ids else {}),
        }

    def estimate_memory(self, width: int, blocks: int, spare_bytes: int, forward_bytes: int) -> tuple[int, int]:
        """Return the bytes of memory and of scratch disk that it takes. `EstimatesMemory` explains the arguments."""
        texts = len(self._probes[0].texts) if self._probes else self._limit or PAPER_TEXTS
        # Robustness adds three layers and three cuts.
        layers, added = self._settings["layers"], 3 if self._robustness else 0
        count = (blocks + 2 if layers == ["all"] else len(layers) + added) + added
        needs = FeatureMemory(texts, width, count, self._settings["pooling"] == "tokens", spare_bytes, forward_bytes)
        return needs.memory_bytes, needs.scratch_bytes

    def __call__(self, lm: LM, features: Features | None = None) -> Measurement:
        """Measure a model. `features` are those of its `feature_request`, if a sweep has already computed them."""
        if not self._probes:
            self.prepare(Inputs(None))
        # The report leads with the deepest layer that the user asked for, whatever robustness adds.
        headline, deepest = list(FeatureRequest.specs(self._requests[0], lm).items())[-1]
        result, processes, pooling = self._describe_probe(lm, headline), process_group(), self._settings["pooling"]
        search = ActivationSearch(lm, self._requests[0].token_ids(lm))

        def search_some(features: Features | None) -> None:
            search.read_some(None if features is None else features[headline])

        with borrow_idle_cores(), ThreadPoolExecutor(1) as host:
            unfinished: list[Future[None]] = []

            def summarise(variant: _Variant, make_sample: Callable[[], FeatureSample]) -> None:
                finish = self._start_summary(lm, search, result, variant, make_sample())
                if lm.model.device.type == "cpu":
                    finish()
                else:
                    # The host finishes one layer's intervals while the device goes on to the next layer or pass.
                    unfinished.append(host.submit(finish))

            for probe, request in enumerate(self._requests):
                specs = {keys.probe_variant(headline, probe + 1): deepest} if probe else request.specs(lm)
                if pooling == "tokens":
                    samples = token_samples(lm, request.token_ids(lm), specs)
                else:
                    if probe or features is None:
                        features = StoredFeatures(
                            FeatureStore(lm, request.token_ids(lm), [*specs.values()], pooling), specs
                        )
                    samples = row_samples(lm, features)
                if not probe:
                    processes.on_main_process("activations", partial(search_some, features))
                for name, make_sample in samples:
                    variant = _Variant(name, specs[name], probe)
                    processes.on_main_process("statistics", partial(summarise, variant, make_sample))
                    wait(unfinished[:-1])
            processes.on_main_process("intervals", lambda: [future.result() for future in unfinished])
        result.details |= {"activations": search.described(), "texts_searched": len(search.searched)}
        return result

    def _describe_probe(self, lm: LM, headline: str) -> Measurement:
        """Return a measurement with no rows yet, whose details and notes say how the model reads the main probe."""
        token_ids, max_tokens = self._requests[0].token_ids(lm), self._settings["max_tokens"]
        limit, notes = lm.shared_token_limit(max_tokens), [note for probe in self._probes for note in probe.notes()]
        if max(map(len, token_ids)) == limit < max_tokens:
            whose = "the model's" if limit == lm.token_limit(limit + 1) else "another checkpoint's"
            notes.append(f"Texts are cut at {limit} tokens, {whose} context length.")
        distinct = len(set(map(tuple, token_ids)))
        if distinct == 1:
            raise CheckpointError(f"Every text has the same tokens up to the cut at {limit}. Raise --max-tokens.")
        if (repeats := len(token_ids) - distinct) > len(token_ids) / 100:
            notes.append(f"{repeats:,} of the texts repeat others up to the cut at {limit} tokens, lowering RankMe.")
        details = {
            "headline": headline,
            "probe": self._probes[0].source,
            "probe_tokens": sum(map(len, token_ids)),
            "token_ids": digest(token_ids),
            "vocabulary": lm.vocabulary_size,
            "cut": limit,
            "device": lm.model.device.type,
            "variants": {},
        }
        return Measurement(details=details, notes=notes)

    def _start_summary(
        self, lm: LM, search: ActivationSearch, result: Measurement, variant: _Variant, sample: FeatureSample
    ) -> Callable[[], None]:
        """Do the work that needs the features, and return a function that does the rest and adds it to `result`."""
        convention, window = self._settings["convention"], self._settings["alpha_window"]
        is_headline, width = variant.name == result.details["headline"], sample.width
        try:
            summary, add_intervals = summarise_without_intervals(sample, convention, window and tuple(window))
        except InputError as error:
            if is_headline:
                raise CheckpointError(str(error)) from error
            return partial(result.notes.append, f"{variant.name} is left out. {error}")
        if is_headline:
            result.details["common_counts"] = metrics_at_common_counts(sample, summary, convention)
            texts, places = self._requests[0].token_ids(lm), self._probes[0].places
            at_head = variant.name == keys.LAST
            result.details["directions"] = describe_directions(lm, sample, summary, texts, places, at_head=at_head)
        if not (variant.probe or variant.spec.cut):
            # With a sample for every token, no features were at hand to choose the texts by.
            if not isinstance(sample, RowSample) and (mean := summary.spectrum.mean) is not None:
                search.read([int((sample.energies(mean) / sample.counts).argmax())])
            if coordinates := search.coordinates(width):
                add_without_massive(summary, sample, coordinates, convention)

        def finish() -> None:
            add_intervals()
            self._add(result, variant, summary, width)

        return finish

    def _add(self, result: Measurement, variant: _Variant, summary: Summary, width: int) -> None:
        """Add one variant's rows, arrays, notes and details to `result`."""
        probe = self._probes[variant.probe]
        varies = "probe" if variant.probe else "length" if variant.spec.cut else "layer"
        about = {"varies": varies, "probe": probe.source, "cut": variant.spec.cut, "width": width}
        add_spectrum(result, variant.name, summary, lambda row: (probe.places[row], probe.texts[row]), **about)


def _checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Check the settings named in `GEOMETRY_SETTINGS`, and return them as a series stores them."""
    check_pooling(settings["pooling"])
    get_convention(settings["convention"])
    if window := settings["alpha_window"]:
        check_window(window)
    if settings["max_tokens"] < 1:
        raise InputError(f"A spectrum needs max_tokens of at least 1, not {settings['max_tokens']}.")
    return {name: settings[name] for name in GEOMETRY_SETTINGS} | {
        "max_tokens": int(settings["max_tokens"]),
        "layers": parse_layers(settings["layers"]),
        "final_norm": bool(settings["final_norm"]),
        "alpha_window": [int(window[0]), int(window[1])] if window else None,
    }
