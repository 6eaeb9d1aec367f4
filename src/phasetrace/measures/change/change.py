"""`Change`: how far a model has moved from a reference, in its features, its predictions and its weights."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from phasetrace import keys
from phasetrace.checkpoints.series import ModelSource, one_checkpoint
from phasetrace.console import join_and
from phasetrace.errors import CheckpointError, InputError
from phasetrace.measures.base import Features, SavedReference
from phasetrace.measures.change.predictions import LinearHead, kl_by_text
from phasetrace.measures.change.weights import add_weight_change, save_weights
from phasetrace.measures.feature_request import FeatureRequest, Layers
from phasetrace.measures.feature_store import FeatureMemory, FeatureStore
from phasetrace.measures.geometry.directions import ending_of, spell
from phasetrace.measures.geometry.geometry import Geometry
from phasetrace.measures.geometry.probe_features import to_statistics_device
from phasetrace.measures.stored_probe import Texts
from phasetrace.models.features.hidden_states import FeatureSpec
from phasetrace.models.lm import LM
from phasetrace.models.precision import matmul_precision
from phasetrace.runs.records import TOKEN_IDS, Measurement, digest
from phasetrace.runs.storage.atomic_files import read_json, write_json
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.stats.arrays import on_device_of
from phasetrace.stats.geometry import similarity
from phasetrace.stats.geometry.conventions import get_convention
from phasetrace.stats.mean_intervals import nonnegative_mean_estimate

_NAMED_TEXTS = 10


class _RequestWithHeadInput(FeatureRequest):
    """Also requests the output head's input, from which the KL follows."""

    def specs(self, lm: LM) -> dict[str, FeatureSpec]:
        return super().specs(lm) | {keys.LAST: FeatureSpec()}


class Change:
    """Measures how far a model has moved from a reference: CKA and its like by layer, the KL, and the weights' update.

    It works in `trace`, `train`, `Monitor` and the callback. The reference waits on disk, and never as a second model
    in memory. docs/methods/geometry.md defines the metrics.

    Args:
        texts: The probe, in any form that `Geometry` takes; or a `Geometry`, whose probe it then shares, and any
            setting that is not given here. By default it is the geometry measured beside it, or the run's probe.
        against: The reference: the `"first"` checkpoint, the `"previous"` one, or a model's name or folder.
        limit: The most texts to take. This and the next six are as for `Geometry`.
        column: The column that holds the texts.
        max_tokens: Each text is cut to this many tokens.
        layers: The layers to compare.
        pooling: `"last"` or `"mean"`. The KL is always that of the token after each text.
        final_norm: Whether the last layer is read after the model's final norm.
        token_dtype: The type of the ids in a .bin file.
        name: What its rows are called in a run.
    """

    def __init__(
        self,
        texts: Texts | Geometry | None = None,
        *,
        against: ModelSource = "first",
        limit: int | None = None,
        column: str | None = None,
        max_tokens: int | None = None,
        layers: Layers | None = None,
        pooling: str | None = None,
        final_norm: bool | None = None,
        token_dtype: str | None = None,
        name: str = "change",
    ) -> None:
        given = {"max_tokens": max_tokens, "layers": layers, "pooling": pooling, "final_norm": final_norm}
        self._given: dict[str, Any] = {setting: value for setting, value in given.items() if value is not None}
        has_own_probe = any(option is not None for option in (limit, column, token_dtype))
        if isinstance(texts, Geometry) and has_own_probe:
            raise InputError("Change takes the probe of the Geometry that it is given. For another, give it texts.")
        if not isinstance(against, str | os.PathLike) and not hasattr(against, "address"):
            raise InputError(f'`against` is "first", "previous", or a model\'s name or folder; not {against!r:.60}.')
        self.name, self.reference_checkpoint = name, against
        self._against = against if against in ("first", "previous") else one_checkpoint(against).address
        self._shared = texts if isinstance(texts, Geometry) else None
        self._takes_runs_probe = texts is None and not has_own_probe
        # It checks the options and reads the probe, unless one is shared.
        self._own = Geometry(
            None if isinstance(texts, Geometry) else texts,
            limit=limit,
            column=column,
            token_dtype=token_dtype,
            **self._given,
        )
        self.feature_request: FeatureRequest | None = None

    def prepare(self, inputs: Inputs) -> Mapping[str, Any]:
        """Read the probe, and return the settings of the series. `inputs` is the run's store for its probes."""
        beside = inputs.measures.get("geometry") if self._takes_runs_probe else self._shared
        geometry = beside if isinstance(beside, Geometry) else self._own
        if geometry is self._own:
            geometry.prepare(inputs.of("geometry") if self._takes_runs_probe else inputs)
        elif not geometry.probe:
            geometry.prepare(inputs.of(geometry.name))
        probe, settings = (
            geometry.probe,
            {**geometry.settings, **{name: self._own.settings[name] for name in self._given}},
        )
        assert probe
        if settings["pooling"] == "tokens":
            raise InputError("Change compares one vector a text, so its pooling is last or mean, and not tokens.")
        if len(probe.texts) < similarity.MIN_TEXTS:
            raise InputError(f"Change needs at least {similarity.MIN_TEXTS} texts, and has {len(probe.texts)}.")
        options = {name: settings[name] for name in ("max_tokens", "layers", "pooling", "final_norm")}
        options["raw_cut"] = get_convention(settings["convention"]).raw_cut
        self._probe, self._options = probe, options
        self._request = self.feature_request = _RequestWithHeadInput(probe, **options)
        identity = {"probe": probe.digest, "texts": len(probe.texts), "against": self._against}
        return identity | options | (TOKEN_IDS if probe.has_token_ids else {})

    def estimate_memory(self, width: int, blocks: int, spare_bytes: int, forward_bytes: int) -> tuple[int, int]:
        """Return the bytes of memory and of scratch disk that it takes. `EstimatesMemory` explains the arguments."""
        memory, scratch = (self._shared or self._own).estimate_memory(width, blocks, spare_bytes, forward_bytes)
        if self.feature_request is None:
            return memory, scratch
        texts, layers = len(self._probe.texts), self._options["layers"]
        # Both models' features of one layer, each with a copy in float64.
        working = 32 * texts * width + FeatureMemory(texts, width, 1, False, spare_bytes, forward_bytes).memory_bytes
        return max(memory, working), scratch + 4 * texts * width * (blocks + 2 if layers == ["all"] else len(layers))

    def save_reference(self, lm: LM, folder: Path, features: Features) -> None:
        """Write into a folder what comparisons need of a reference: its features, its output head and its weights."""
        layers = []
        for layer in self._layers(lm):
            if found := _neighbours_and_directions(to_statistics_device(lm, matrix := features[layer])):
                np.savez(folder / f"{layer}.npz", features=matrix, neighbours=found[0], directions=found[1])
                layers.append(layer)
        np.save(folder / "head-input.npy", inputs := self._head_inputs(lm, features))
        with torch.no_grad(), matmul_precision(tf32=False):
            head, weights = LinearHead.of(lm, inputs), save_weights(lm, folder)
        about = {"layers": layers, "head": head and head.save(folder), "weights": weights}
        write_json(folder / "reference.json", about | self._tokenization(lm))

    def __call__(self, lm: LM, features: Features, reference: SavedReference) -> Measurement:
        """Compare a model with the reference that `save_reference` wrote. `features` are those of its request."""
        about, own = read_json(reference.folder / "reference.json"), self._tokenization(lm)
        result = Measurement(details={"kind": "change", "token_ids": own["token_ids"], "layers": self._layers(lm)})
        result.details["probe"] = self._probe.source
        self._add_layers(result, lm, features, reference.folder, about["layers"])
        with torch.no_grad(), matmul_precision(tf32=False):
            if about["token_ids"] != own["token_ids"] or len({about["vocabulary"], own["vocabulary"]} - {None}) > 1:
                result.notes.append(
                    "The reference reads the texts as other tokens. So there is no KL, and a text that is cut may end "
                    "in another place."
                )
            else:
                self._add_kl(result, lm, features, reference.folder, about["head"])
            add_weight_change(result, lm, reference.folder, about["weights"])
        if not result.rows or not all(math.isfinite(row["value"]) for row in result.rows):
            raise CheckpointError(" ".join(["It has nothing finite to compare with its reference.", *result.notes]))
        return result

    def _layers(self, lm: LM) -> list[str]:
        return list(FeatureRequest.specs(self._request, lm))

    def _tokenization(self, lm: LM) -> dict[str, str | None]:
        vocabulary = None if self._probe.has_token_ids else lm.tokenizer_settings().vocabulary
        return {"token_ids": digest(self._request.token_ids(lm)), "vocabulary": vocabulary}

    def _head_inputs(self, lm: LM, features: Features) -> NDArray[Any]:
        """Return the output head's input at each text's last token. Under mean pooling, that takes another pass."""
        if self._request.pooling == "last":
            return features[keys.LAST]
        return FeatureStore(lm, self._request.token_ids(lm), [FeatureSpec()], "last").read(FeatureSpec(), None)

    def _add_layers(self, result: Measurement, lm: LM, features: Features, folder: Path, saved: list[str]) -> None:
        count, left_out = len(self._probe.texts), []
        for layer in self._layers(lm):
            matrix = to_statistics_device(lm, features[layer])
            if layer not in saved or not (found := _neighbours_and_directions(matrix)):
                left_out.append(layer)
                continue
            with np.load(folder / f"{layer}.npz") as old:
                cka = similarity.cka_estimate(on_device_of(matrix, old["features"]), matrix)
                values = {"neighbour_overlap": similarity.neighbour_overlap(old["neighbours"], found[0])}
                if len(old["directions"]) == len(found[1]):
                    values["subspace_overlap"] = similarity.subspace_overlap(old["directions"], found[1])
            if cka:
                result.rows.append({"variant": layer, "metric": "cka", **cka})
            else:
                result.notes.append(f"There is no CKA at {layer}, where one text has all of the variance.")
            result.rows += [{"variant": layer, "metric": name, "value": values[name], "n": count} for name in values]
        if left_out:
            result.notes.append(
                f"Left out, as the reference lacks it or every text has the same features: {join_and(left_out)}."
            )

    def _add_kl(self, result: Measurement, lm: LM, features: Features, folder: Path, saved: Any) -> None:
        inputs = self._head_inputs(lm, features)
        if not (saved and (head := LinearHead.of(lm, inputs))):
            result.notes.append(
                "There is no KL, since the logits of one model are not just its output head's, scaled or capped."
            )
            return
        old_head = LinearHead.load(folder, **saved)
        if (extra := len(old_head.weight) - len(head.weight)) > 0:
            result.notes.append(f"The KL leaves out the last {extra:,} token ids, which only the reference has.")
        found = kl_by_text((old_head, np.load(folder / "head-input.npy")), (head, inputs))
        estimate, texts = nonnegative_mean_estimate(found["kl"], np.ones(len(inputs))), self._request.token_ids(lm)
        result.rows.append({"variant": keys.LAST, "metric": "kl", **estimate})
        result.arrays["last/kl"] = found["kl"]
        result.details["largest_kl"] = [
            {"place": self._probe.places[index], "text": ending_of(lm, texts[index]), "kl": float(found["kl"][index])}
            | {
                name: spell(lm, [token])
                for name, token in zip(("loses", "gains"), found["tokens"][index].tolist(), strict=True)
            }
            for index in np.argsort(-found["kl"], kind="stable")[:_NAMED_TEXTS].tolist()
        ]


def _neighbours_and_directions(matrix: Any) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """Return each text's neighbours and the top directions, or None if the features are the same for every text."""
    with suppress(InputError):
        directions = similarity.top_directions(matrix)
        return similarity.nearest_neighbours(matrix), directions
    return None
