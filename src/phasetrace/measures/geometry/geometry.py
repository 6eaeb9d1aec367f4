"""The geometry of a model's representations of a probe."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from phasetrace.data.probes import BUILTIN, PAPER_TEXTS, Probe
from phasetrace.distributed import process_group
from phasetrace.errors import CheckpointError, InputError
from phasetrace.measures.geometry.probe_features import FeatureMemory, host_threads, row_samples, token_samples
from phasetrace.measures.stored_probe import Texts, prepare_probe, source_or_probe
from phasetrace.models.features.hidden_states import HEAD_INPUT, FeatureSpec
from phasetrace.models.lm import (
    LM,
    check_pooling,
)
from phasetrace.models.loading.device_map import ModelShape
from phasetrace.models.tokenization import tokens
from phasetrace.runs.records import METHOD, Measurement, digest
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.stats.geometry.conventions import convention_named
from phasetrace.stats.geometry.powerlaw import Window, check_window
from phasetrace.stats.geometry.samples import FeatureSample
from phasetrace.stats.geometry.summary import Summary, at_common_counts, without_intervals

Layers = int | str | Sequence[int | str]

_NAMED_TEXTS = 20
_EXCERPT = 120
_USUAL = {
    "max_tokens": 512,
    "layers": "last",
    "pooling": "last",
    "final_norm": True,
    "convention": "default",
    "alpha_window": None,
}


@dataclass(frozen=True)
class _Variant:
    """`varies` says how it differs from the headline: by `layer`, `length` or `probe`."""

    name: str
    view: FeatureSpec
    varies: str = "layer"
    probe: int = 0


class Geometry:
    """RankMe, alpha-ReQ and their companions, with intervals. docs/geometry.md explains each option.

    `texts` is a list of strings, or names a file, a folder, a hub data set or `builtin`. Left out, it is the probe
    that the run already has, or that the checkpoints' training was measured on, or else FineWeb. The settings that are
    left out too are then that training's, and otherwise 512 tokens, the `last` layer and pooling, the final norm, and
    the `default` convention.
    """

    _splits = True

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
        name: str = "geometry",
    ) -> None:
        given = {"max_tokens": max_tokens, "layers": layers, "pooling": pooling, "final_norm": final_norm}
        given |= {"convention": convention, "alpha_window": alpha_window}
        self._given = {setting: value for setting, value in given.items() if value is not None}
        self._use(_USUAL | self._given)
        if limit is not None and limit < 2:
            raise InputError(f"A spectrum needs a limit of at least 2 texts, not {limit}.")
        others = [other_texts] if isinstance(other_texts, str | os.PathLike) else list(other_texts)
        if robustness and not others and not (isinstance(texts, str) and texts == BUILTIN):
            others = [BUILTIN]
        self.name = name
        self._limit, self._column = None if limit is None else int(limit), column
        self._texts = None if texts is None else source_or_probe(texts, limit, column)
        self._others = [source_or_probe(other, limit or PAPER_TEXTS, None) for other in others]
        self._robustness = robustness
        self._probes: list[Probe] = []
        self._encoded: tuple[object, list[list[list[int]]]] | None = None

    def _use(self, settings: Mapping[str, Any]) -> None:
        self._pooling, self._convention, window = settings["pooling"], settings["convention"], settings["alpha_window"]
        check_pooling(self._pooling)
        convention_named(self._convention)
        if window:
            check_window(window)
        if settings["max_tokens"] < 1:
            raise InputError(f"A spectrum needs max_tokens of at least 1, not {settings['max_tokens']}.")
        self._max_tokens, self._layers = int(settings["max_tokens"]), _parse_layers(settings["layers"])
        self._final_norm = bool(settings["final_norm"])
        self._window = (int(window[0]), int(window[1])) if window else None

    def prepare(self, inputs: Inputs) -> Mapping[str, Any]:
        trained = inputs.settings_in_training() if self._texts is None else {}
        self._use(_USUAL | {setting: trained[setting] for setting in _USUAL if setting in trained} | self._given)
        main = prepare_probe(inputs, "probe", self._texts, self._limit, self._column)
        others = [
            prepare_probe(inputs, f"probe {at}", texts, len(main.texts), None)
            for at, texts in enumerate(self._others, start=2)
        ]
        self._probes, self._encoded = [main, *others], None
        return {
            "probe": main.digest,
            "texts": len(main.texts),
            "max_tokens": self._max_tokens,
            "layers": self._layers,
            "pooling": self._pooling,
            "final_norm": self._final_norm,
            "convention": self._convention,
            "alpha_window": list(self._window) if self._window else None,
            "robustness": self._robustness,
            "other_probes": [probe.digest for probe in others],
            **METHOD,
        }

    def __call__(self, lm: LM) -> Measurement:
        if not self._probes:
            self.prepare(Inputs(None))
        limit = lm.shared_token_limit(self._max_tokens)
        headline, variants = self._variants(lm, limit)
        encoded = self._encode(lm, limit, [variant.view.cut for variant in variants if variant.view.cut])
        result = Measurement(notes=[note for probe in self._probes for note in probe.notes()])
        if max(map(len, encoded[0])) == limit < self._max_tokens:
            whose = "the model's context length" if limit == lm.token_limit(limit + 1) else "another's context length"
            result.notes.append(f"Texts are cut at {limit} tokens, {whose}.")
        distinct = len(set(map(tuple, encoded[0])))
        if distinct == 1:
            raise CheckpointError(f"Every text has the same tokens up to the cut at {limit}. Raise --max-tokens.")
        if (repeats := len(encoded[0]) - distinct) > len(encoded[0]) / 100:
            result.notes.append(
                f"{repeats:,} of the texts repeat others up to the cut at {limit} tokens, lowering RankMe."
            )
        result.details = {
            "headline": headline.name,
            "probe": self._probes[0].source,
            "probe_tokens": sum(map(len, encoded[0])),
            "token_ids": digest(encoded[0]),
            "vocabulary": len(lm.model.get_input_embeddings().weight),
            "cut": limit,
            "device": lm.model.device.type,
            "variants": {},
        }
        processes, on_gpu = process_group(), lm.model.device.type != "cpu"
        with host_threads(), ThreadPoolExecutor(1) as host:
            unfinished: list[Future[None]] = []

            def summarise(variant: _Variant, sample_of: Callable[[], FeatureSample]) -> None:
                rest = self._summarised(result, variant, sample_of)
                # The host finishes one layer's intervals while the device goes on to the next layer or pass.
                unfinished.append(host.submit(rest)) if on_gpu else rest()

            for probe, ids in enumerate(encoded):
                own = {one.view: one for one in variants if one.probe == probe}
                for view, sample in self._samples(lm, ids, list(own)):
                    processes.on_main_process("statistics", partial(summarise, own[view], sample))
                    wait(unfinished[:-1])
            processes.on_main_process("intervals", lambda: [one.result() for one in unfinished])
        return result

    def _summarised(
        self, result: Measurement, variant: _Variant, sample_of: Callable[[], FeatureSample]
    ) -> Callable[[], None]:
        """Does what needs the features, and gives the rest of the work, which adds the variant to the result."""
        sample, is_headline = sample_of(), variant.name == result.details["headline"]
        try:
            summary, add_intervals = without_intervals(sample, self._convention, self._window)
        except InputError as error:
            if is_headline:
                raise CheckpointError(str(error)) from error
            return partial(result.notes.append, f"{variant.name} is left out. {error}")
        counts, width = at_common_counts(sample, summary, self._convention) if is_headline else None, sample.width

        def rest() -> None:
            add_intervals()
            self._add(result, variant, summary, width)
            result.details |= {"common_counts": counts} if is_headline else {}

        return rest

    def _footprint(self, shape: ModelShape, spare: int, passing: int) -> tuple[int, int]:
        """The memory and the scratch space that it will take."""
        texts = len(self._probes[0].texts) if self._probes else self._limit or PAPER_TEXTS
        views = len(shape.blocks) + 1 if self._layers == ["all"] else len(self._layers) + 3 * self._robustness
        room = FeatureMemory(texts, shape.width, views + 3 * self._robustness, self._pooling, spare, passing)
        return room.memory, room.scratch

    def _variants(self, lm: LM, limit: int) -> tuple[_Variant, list[_Variant]]:
        """The variant that leads the report, which is the deepest layer asked for, and all of them."""
        wanted: list[int | str] = [*range(lm.num_layers() + 1)] if self._layers == ["all"] else list(self._layers)
        layers = {lm.resolve_layer(layer, self._final_norm) for layer in wanted}
        deepest = HEAD_INPUT if HEAD_INPUT in layers else max(layers)
        if self._robustness:
            layers |= {lm.num_layers() * quarter // 4 for quarter in (1, 2, 3)} - {0}

        def name(layer: int) -> str:
            return "last" if layer == HEAD_INPUT else "last-prenorm" if layer == lm.num_layers() else f"layer-{layer}"

        by_layer = {
            layer: _Variant(name(layer), FeatureSpec(layer)) for layer in sorted(layers, key=lambda at: (at < 0, at))
        }
        lead = by_layer[deepest]
        cuts = sorted({limit // 8, limit // 4, limit // 2} - {0}) if self._robustness else []
        return lead, [
            *by_layer.values(),
            *(_Variant(f"{lead.name}:{cut}-tokens", FeatureSpec(deepest, cut), "length") for cut in cuts),
            *(_Variant(f"{lead.name}:probe-{at + 1}", lead.view, "probe", at) for at in range(1, len(self._probes))),
        ]

    def _encode(self, lm: LM, limit: int, shorter_limits: list[int]) -> list[list[list[int]]]:
        """Once for a whole series, unless the tokenizer changes along it."""
        identity = (tokens.identity(lm.text_tokenizer) or object(), limit)
        if self._encoded is None or self._encoded[0] != identity:
            cutting = partial(
                LM.encode_texts, shorter_limits=shorter_limits, raw_cut=convention_named(self._convention).raw_cut
            )
            self._encoded = identity, [cutting(lm, probe.texts, limit) for probe in self._probes]
        return self._encoded[1]

    def _samples(
        self, lm: LM, ids: list[list[int]], views: list[FeatureSpec]
    ) -> Iterator[tuple[FeatureSpec, Callable[[], FeatureSample]]]:
        width, spare = lm.model.get_input_embeddings().weight.shape[1], lm.free_host_memory()
        spare = min(process_group().all_gather("free memory", spare))
        room = FeatureMemory(len(ids), width, len(views), self._pooling, spare, lm.forward_bytes())
        return token_samples(lm, ids, views, room) if self._pooling == "tokens" else row_samples(lm, ids, views, room)

    def _add(self, result: Measurement, variant: _Variant, summary: Summary, width: int) -> None:
        probe = self._probes[variant.probe]
        result.rows += [{"variant": variant.name, **asdict(estimate)} for estimate in summary.estimates]
        result.notes += [note for note in summary.notes if note not in result.notes]
        result.arrays[f"{variant.name}/eigenvalues"] = summary.spectrum.eigenvalues
        for metric, spread in summary.spreads.items():
            result.arrays[f"{variant.name}/{metric}_errors"] = spread.errors
        result.details["variants"][variant.name] = {
            "varies": variant.varies,
            "probe": probe.source,
            "cut": variant.view.cut,
            "width": width,
            "fit": asdict(summary.fit) if summary.fit else None,
            "freedom": next((spread.freedom for spread in summary.spreads.values()), None),
            "dominant_count": len(summary.dominant),
            "dominant_share": sum(summary.dominant.values()),
            "dominant": [
                {"index": at, "place": probe.places[at], "share": share, "text": probe.texts[at][:_EXCERPT]}
                for at, share in list(summary.dominant.items())[:_NAMED_TEXTS]
            ],
        }


def _parse_layers(layers: Layers) -> list[int | str]:
    """In one spelling, so that equal requests share a series."""
    parts = (
        layers.split(",") if isinstance(layers, str) else [layers] if isinstance(layers, int | np.integer) else layers
    )
    names = {str(part).strip().lower() for part in parts}
    try:
        numbers = sorted({int(name) for name in names - {"all", "last"}} - {-1})
    except ValueError:
        names = set()
    if not names:
        raise InputError(f"Layers are `last`, `all`, or numbers such as 0,6,-2; not {layers!r}.")
    return ["all"] if "all" in names else [*numbers, *(["last"] if names & {"last", "-1"} else [])]
