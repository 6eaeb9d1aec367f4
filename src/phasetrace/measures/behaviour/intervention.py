"""`Ablation` and `Intervention`: a task's accuracy when one layer is edited along the eigendirections of a probe.

They are one measure with two lists of edits. docs/methods/behaviour.md gives the formulas.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from phasetrace import keys
from phasetrace.data.seeded_random import seed_of
from phasetrace.distributed import process_group
from phasetrace.errors import InputError
from phasetrace.measures.base import Features
from phasetrace.measures.behaviour import answers
from phasetrace.measures.feature_request import FeatureRequest
from phasetrace.measures.feature_store import SharedFeatures
from phasetrace.measures.geometry.probe_features import to_statistics_device
from phasetrace.measures.stored_probe import prepare_probe, source_or_probe
from phasetrace.models.activation_edits import Edit, apply_edit, noise_edit, projection_edit, scaling_edit
from phasetrace.models.features.hidden_states import HEAD_INPUT
from phasetrace.models.lm import LM
from phasetrace.runs.records import METHOD, Measurement, Sample
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.runs.storage.samples import SampleFile
from phasetrace.settings import Count, NotNegative, Positive, Whole
from phasetrace.stats.geometry.spectrum import Spectrum, decompose
from phasetrace.stats.mean_intervals import paired_estimate
from phasetrace.tasks.scores import score_samples

_REPORTED_METRICS = ("accuracy", "accuracy_norm", "truncated", "accuracy_at_most")


class _NamedEdit(NamedTuple):
    """An edit and its variant. The accuracies under the edits of one variant, which are its controls, are averaged.

    `moved` is its mean squared displacement on the probe over the probe's total variance, if that is reported.
    """

    variant: str
    edit: Edit | None
    moved: float | None = None


@dataclass(eq=False)
class EditedAccuracy(answers.TaskMeasure, ABC):
    """A task's accuracy under each of several edits of one layer. A subclass says which edits."""

    texts: Any = None
    _: KW_ONLY
    layer: int | str = "last"
    controls: Whole = 1
    probe_limit: Count | None = None
    max_tokens: Count = 512

    _kind: ClassVar[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._texts = (
            None if self.texts is None else source_or_probe(self.texts, self.probe_limit, None, self.max_tokens)
        )
        self._edit_settings = self._check_edit_settings()
        self.feature_request: FeatureRequest | None = None

    @abstractmethod
    def _check_edit_settings(self) -> dict[str, Any]:
        """Check the subclass's settings, and return them as a series stores them."""

    @abstractmethod
    def _edits(self, spectrum: Spectrum) -> Iterator[_NamedEdit]:
        """Yield the edits, in the order of their rows."""

    def prepare(self, inputs: Inputs) -> Mapping[str, Any]:
        """Read the probe, and return the settings of the series. `inputs` is the run's store for its probes."""
        settings = {**super().prepare(inputs), **self._edit_settings, **METHOD}
        # With no texts of its own, it shares the probe that the run's geometry has.
        owner = inputs if self._texts is not None else inputs.of("geometry")
        probe = prepare_probe(owner, "probe", self._texts, self.probe_limit, None, self.max_tokens)
        self._probe_source = probe.source
        self.feature_request = FeatureRequest(probe, max_tokens=self.max_tokens, layers=self.layer)
        settings |= {"probe": probe.digest, "texts": len(probe.texts), "max_tokens": self.max_tokens}
        return settings | {"layer": self.layer, "controls": self.controls}

    def __call__(self, lm: LM, features: Features | None = None) -> Measurement:
        """Measure a model. `features` are those of its `feature_request`, if a sweep has already computed them."""
        if self.feature_request is None:
            self.prepare(Inputs(None))
        assert self.feature_request
        layer, limit = lm.resolve_layer(self.layer, final_norm=True), self._answer_limit(lm)
        matrices = (features or SharedFeatures(lm).get(self.feature_request)).values()
        # In one process, since another machine's eigenvectors may have other signs.
        spectrum = process_group().on_main_process(
            "the spectrum", lambda: decompose(to_statistics_device(lm, *matrices), vectors=True)
        )
        edits = [_NamedEdit(keys.ORIGINAL, None), *self._edits(spectrum)]
        if layer == HEAD_INPUT and lm.has_separate_head:
            by_edit = self._answers(lm, [named.edit for named in edits], limit)
        else:
            by_edit = []
            for named in edits:
                with apply_edit(lm.model, layer, named.edit):
                    by_edit += self._answers(lm, [None], limit)
        pairs = zip(edits, by_edit, strict=True)
        samples = SampleFile({"variant": named.variant, **sample} for named, group in pairs for sample in group)
        result = score_samples(samples, limit, answers.context_limit(lm))
        result.details |= {"kind": self._kind, "data": self.task.test_source, "probe": self._probe_source}
        self._add_comparisons(result, edits, spectrum.n)
        return result

    def _answers(self, lm: LM, edits: Sequence[Edit | None], limit: int | None) -> list[Sequence[Sample]]:
        if limit is None:
            return [*answers.chosen_answers(lm, self.problems, edits)]
        by_edit = [SampleFile() for _ in edits]
        for index, sample in answers.written_answers(lm, self.task, self.problems, 0, range(1), limit, edits=edits):
            by_edit[index].append(sample)
        return [*by_edit]

    def _add_comparisons(self, result: Measurement, edits: list[_NamedEdit], texts: int | None) -> None:
        """Keep the main rows, and add each variant's paired difference from the original and from its control."""
        rows = [
            row for row in result.rows if row["metric"] in _REPORTED_METRICS and not keys.is_breakdown(row["variant"])
        ]
        scores = {name: result.arrays[f"{name}/correct"] / result.arrays[f"{name}/samples"] for name, _, _ in edits}
        original = scores.pop(keys.ORIGINAL)
        rows += [{"variant": name, "metric": "change", **paired_estimate(original, scores[name])} for name in scores]
        for name, _, moved in edits:
            if moved is not None:
                rows.append({"variant": name, "metric": "moved", "value": moved, "low": None, "high": None, "n": texts})
                if self.controls:
                    beyond = paired_estimate(scores[keys.control_variant(name)], scores[name])
                    rows.append({"variant": name, "metric": "beyond_control", **beyond})
        result.rows = rows

    def _random_bases(self, width: int, first: int, last: int) -> list[NDArray[Any]]:
        """Return, for each control, as many random orthonormal columns as there are ranks from `first` to `last`."""
        generators = [np.random.default_rng(seed_of(self.seed, first, last, index)) for index in range(self.controls)]
        return [np.linalg.qr(generator.normal(size=(width, last - first + 1)))[0] for generator in generators]


@dataclass(eq=False, kw_only=True)
class Ablation(EditedAccuracy):
    """Measures a task's accuracy when a layer keeps only, or loses, some of a probe's eigendirections.

    With μ the probe's mean and U some of its eigenvectors (width by k), a state h becomes μ + UUᵀ(h − μ) to keep them,
    and h − UUᵀ(h − μ) to remove them. Written answers are greedy.

    Args:
        task: A `Task`, such as `load_task("sciq")`.
        texts: The probe, as `Geometry` takes it. By default it is that of the run's geometry, or else FineWeb.
        top: Numbers k, for each of which the top k directions are kept, and removed.
        bands: Pairs of a first and a last rank, counted from 1, whose directions are kept, and removed.
        layer: The layer to edit. `"last"` is the input of the output head.
        controls: The number of random subspaces of the same size whose accuracies are averaged into a control.
        probe_limit: The most texts of the probe.
        max_tokens: Each text of the probe is cut to this many tokens.
        limit: Ask only this many of the first test problems.
        max_new_tokens: The most tokens of an answer. By default the task decides.
        seed: The seed of the controls.
        name: What its rows are called in a run.
    """

    top: Sequence[Count] = (10, 50)
    bands: Sequence[Sequence[Count]] = ()
    name: str = "ablation"

    _kind = "ablation"
    runs_on_every_process = True

    def _check_edit_settings(self) -> dict[str, Any]:
        if any(len(band) != 2 or band[0] > band[1] for band in self.bands) or not (self.top or self.bands):
            raise InputError("An ablation needs a top k, or a band of ranks such as 11 to 50.")
        self._ranks = sorted({(1, k) for k in self.top} | {(first, last) for first, last in self.bands})
        return {"ranks": [list(band) for band in self._ranks]}

    def _edits(self, spectrum: Spectrum) -> Iterator[_NamedEdit]:
        mean, eigenvectors = _directions(spectrum, needed=max(last for _, last in self._ranks))
        for first, last in self._ranks:
            for index, basis in enumerate(
                [eigenvectors[:, first - 1 : last], *self._random_bases(len(mean), first, last)]
            ):
                for keep in (True, False):
                    name = keys.ablation_variant(first, last, keep=keep)
                    yield _NamedEdit(
                        keys.control_variant(name) if index else name, projection_edit(mean, basis, keep=keep)
                    )


@dataclass(eq=False, kw_only=True)
class Intervention(EditedAccuracy):
    """Measures a task's accuracy when the head or the tail of a probe's spectrum is rescaled, removed or made noisy.

    With μ the probe's mean and U the part's directions (width by k), a scale s turns a state h into
    h + (s − 1) UUᵀ(h − μ). A control moves every state exactly as far, along as many random directions.

    Args:
        task: A `Task`, such as `load_task("sciq")`.
        texts: The probe, as `Geometry` takes it. By default it is that of the run's geometry, or else FineWeb.
        head: The number of top directions that make up the head. The tail is all the others.
        scales: The factors by which each part is rescaled. 0 removes it.
        noise: The levels of the noise that each part gets, as shares of the probe's total variance.
        layer: The layer to edit. `"last"` is the input of the output head.
        controls: The number of random subspaces whose accuracies are averaged into a control.
        probe_limit: The most texts of the probe.
        max_tokens: Each text of the probe is cut to this many tokens.
        limit: Ask only this many of the first test problems.
        max_new_tokens: The most tokens of an answer. By default the task decides.
        seed: The seed of the controls and the noise.
        name: What its rows are called in a run.
    """

    head: Count = 10
    scales: Sequence[NotNegative] = (0, 0.5, 2)
    noise: Sequence[Positive] = (0.25,)
    name: str = "intervention"

    _kind = "intervention"
    runs_on_every_process = True

    def _check_edit_settings(self) -> dict[str, Any]:
        self.scales, self.noise = sorted(set(map(float, self.scales))), sorted(set(map(float, self.noise)))
        if 1 in self.scales or not (self.scales or self.noise):
            raise InputError("An intervention needs a level of noise, or a scale; and a scale of 1 changes nothing.")
        return {"head": self.head, "scales": self.scales, "noise": self.noise}

    def _edits(self, spectrum: Spectrum) -> Iterator[_NamedEdit]:
        mean, eigenvectors = _directions(spectrum, needed=self.head + 1)
        total = float(spectrum.eigenvalues.sum())
        head_share = float(spectrum.eigenvalues[: self.head].sum() / spectrum.eigenvalues.sum())
        # The tail also has the directions that the probe does not span.
        complete = np.linalg.qr(eigenvectors[:, : self.head], mode="complete")[0]
        parts = [("head", 1, self.head, head_share), ("tail", self.head + 1, len(mean), 1 - head_share)]
        for part, first, last, share in parts:
            basis, controls = complete[:, first - 1 : last], self._random_bases(len(mean), first, last)
            for scale in self.scales:
                name = keys.scale_variant(part, scale)
                yield _NamedEdit(name, scaling_edit(mean, basis, basis, scale), (scale - 1) ** 2 * share)
                for control in controls:
                    yield _NamedEdit(keys.control_variant(name), scaling_edit(mean, basis, control, scale))
            for level in self.noise:
                name = keys.noise_variant(part, level)
                yield _NamedEdit(name, noise_edit(mean, total, basis, level * total, self.seed), level)
                for control in controls:
                    yield _NamedEdit(
                        keys.control_variant(name), noise_edit(mean, total, control, level * total, self.seed)
                    )


def _directions(spectrum: Spectrum, needed: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return a probe's mean and eigenvectors, after checking that it spans at least `needed` directions."""
    assert spectrum.mean is not None and spectrum.eigenvectors is not None
    rank, width = int((spectrum.eigenvalues > 1e-12 * spectrum.eigenvalues[0]).sum()), len(spectrum.mean)
    if needed > rank:
        raise InputError(f"Rank {needed} is past the {rank} directions that this probe spans, at a width of {width}.")
    return spectrum.mean, spectrum.eigenvectors
