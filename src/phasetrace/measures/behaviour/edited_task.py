"""A task's accuracy under edits of one layer, which are made from a probe's spectrum there."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from phasetrace.data.probes import Probe
from phasetrace.data.seeding import seed_of
from phasetrace.distributed import process_group
from phasetrace.errors import InputError
from phasetrace.measures.behaviour.answers import (
    answer_room,
    chosen_answers,
    context_of,
    format_settings,
    test_problems_of,
    written_answers,
)
from phasetrace.measures.geometry.probe_features import for_statistics
from phasetrace.measures.stored_probe import prepare_probe, source_or_probe
from phasetrace.models.activation_edits import Edit, edited
from phasetrace.models.features.hidden_states import HEAD_INPUT
from phasetrace.models.lm import LM
from phasetrace.runs.records import METHOD, Measurement, Row, Sample
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.runs.storage.samples import SampleFile
from phasetrace.settings import Count, Seed, ValidatedSettings, Whole
from phasetrace.stats.geometry.spectrum import Spectrum, decompose
from phasetrace.stats.means import paired_estimate
from phasetrace.tasks.code_fingerprint import code_fingerprint
from phasetrace.tasks.fingerprint import describe_task
from phasetrace.tasks.scores import measurement_of
from phasetrace.tasks.splits import for_measuring

CONTROL = "-random"
_REPORTED = ("accuracy", "accuracy_norm", "truncated", "accuracy_at_most")


@dataclass(eq=False)
class EditedTask(ValidatedSettings):
    task: Any
    texts: Any = None
    _: KW_ONLY
    layer: int | str = "last"
    controls: Whole = 1
    probe_limit: Count | None = None
    max_tokens: Count = 512
    limit: Count | None = None
    max_new_tokens: Count | None = None
    seed: Seed = 0

    _kind: ClassVar[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._given, self._problems = self.task, test_problems_of(self.task, self.limit)
        self._texts = None if self.texts is None else source_or_probe(self.texts, self.probe_limit, None)
        self._probe: Probe | None = None

    def _settings(self) -> dict[str, Any]:
        raise NotImplementedError

    def _edits(self, spectrum: Spectrum) -> list[tuple[str, Edit]]:
        """Those of one name are averaged."""
        raise NotImplementedError

    def _more_rows(self, spectrum: Spectrum, scores: Mapping[str, NDArray[Any]]) -> list[Row]:
        return []

    def prepare(self, inputs: Inputs) -> Mapping[str, Any]:
        self.task = for_measuring(self._given, inputs)
        self._problems = test_problems_of(self.task, self.limit)
        # With no texts of its own, it shares the probe that the run's geometry has.
        holder = inputs if self._texts is not None else inputs.of("geometry")
        self._probe = prepare_probe(holder, "probe", self._texts, self.probe_limit, None)
        return {
            "task": describe_task(self.task, training=False) | {"code": code_fingerprint(type(self.task))},
            "problems": len(self._problems),
            "probe": self._probe.digest,
            "texts": len(self._probe.texts),
            **self._settings(),
            **{name: getattr(self, name) for name in ("max_tokens", "layer", "controls", "max_new_tokens", "seed")},
            **METHOD,
            **format_settings(self._problems),
        }

    def __call__(self, lm: LM) -> Measurement:
        if self._probe is None:
            self.prepare(Inputs(None))
        assert self._probe
        features = lm.features(self._probe.texts, self.max_tokens, layer=self.layer)
        # Once, since another machine's eigenvectors may have other signs.
        spectrum = process_group().on_main_process(
            "the spectrum", lambda: decompose(for_statistics(lm, features), vectors=True)
        )
        variants: list[tuple[str, Edit | None]] = [("original", None), *self._edits(spectrum)]
        edits, layer = [edit for _, edit in variants], lm.resolve_layer(self.layer, final_norm=True)
        if layer == HEAD_INPUT and lm.has_separate_head:
            answers = self._answers(lm, edits)
        else:
            answers = []
            for edit in edits:
                with edited(lm.model, layer, edit):
                    answers += self._answers(lm, [None])
        named = ({"variant": name, **one} for (name, _), own in zip(variants, answers, strict=True) for one in own)
        result = measurement_of(SampleFile(named), self._answer_limit(lm), context_of(lm))
        result.rows = [row for row in result.rows if row["metric"] in _REPORTED and ":" not in row["variant"]]
        scores = {name: result.arrays[f"{name}/correct"] / result.arrays[f"{name}/samples"] for name, _ in variants}
        original = scores.pop("original")
        result.rows += [
            {"variant": name, "metric": "change", **paired_estimate(original, one)} for name, one in scores.items()
        ]
        result.rows += self._more_rows(spectrum, scores)
        result.details["kind"] = self._kind
        return result

    def _random_bases(self, width: int, first: int, last: int) -> list[NDArray[Any]]:
        """For each control, as many orthonormal columns as there are ranks."""
        generators = [np.random.default_rng(seed_of(self.seed, first, last, at)) for at in range(self.controls)]
        return [np.linalg.qr(one.normal(size=(width, last - first + 1)))[0] for one in generators]

    def _answer_limit(self, lm: LM) -> int | None:
        """None where choices are scored, and no answer is written."""
        return None if self._problems[0].choices else self.max_new_tokens or answer_room(lm, self.task)

    def _answers(self, lm: LM, edits: Sequence[Edit | None]) -> list[Sequence[Sample]]:
        if (limit := self._answer_limit(lm)) is None:
            return [*chosen_answers(lm, self._problems, edits)]
        found, how = [SampleFile() for _ in edits], dict[str, Any](temperature=0, draws=range(1), limit=limit)
        for edit, sample in written_answers(lm, self.task, self._problems, edits=edits, **how):
            found[edit].append(sample)
        return [*found]


def spanned(spectrum: Spectrum, needed: int) -> int:
    """The number of directions that the probe spans."""
    assert spectrum.mean is not None
    rank = int((spectrum.eigenvalues > 1e-12 * spectrum.eigenvalues[0]).sum())
    if needed > rank:
        raise InputError(
            f"Rank {needed} is past the {rank} directions that this probe spans, at a width of {len(spectrum.mean)}."
        )
    return rank
