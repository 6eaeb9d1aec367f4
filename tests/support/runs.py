"""Runs whose features are simulated, for tests that need a known geometry and no model."""

import numpy as np

from phasetrace import Checkpoint, Geometry
from phasetrace.measures.geometry.geometry import _Variant
from phasetrace.models.features.hidden_states import FeatureSpec
from phasetrace.runs import manifest_updates
from phasetrace.runs.records import Measurement, Series, Weights
from phasetrace.runs.run import open_or_create, store_measurement
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.stats.geometry.feature_samples import RowSample
from phasetrace.stats.geometry.summary import summarise

STEPS = [0, 4, 16, 64, 256, 1000, 4000, 16000, 64000]
THREE_PHASES = [0.8, 1.3, 2.0, 1.4, 0.81, 0.4, 0.405, 0.82, 1.1]
ACCURACY_SETTINGS = {"task": "sums", "problems": 80, "max_new_tokens": 8, "seed": 0, "temperatures": [1], "samples": 16}
NOISE = np.random.default_rng(0).standard_normal((400, 24))


def features(alpha, noise=NOISE):
    return noise * np.arange(1, noise.shape[1] + 1) ** (-alpha / 2)


def simulated_run(path, measured, texts=None, digests=None, **options):
    """`measured` pairs each checkpoint with its features."""
    run, geometry = (
        open_or_create(path),
        Geometry(texts or [f"text {number}" for number in range(len(NOISE))], **options),
    )
    series = Series("geometry", {**geometry.prepare(Inputs(None)), "dtype": "float32"})
    manifest_updates.begin_command(run, [checkpoint for checkpoint, _ in measured], [series], {})
    for index, (checkpoint, matrix) in enumerate(measured):
        digest = digests[index] if digests else checkpoint.address
        weights = Weights(digest, {"model.safetensors": digest})
        details = {"headline": "last", "probe": "a simulation", "vocabulary": 50_000, "device": "cpu", "variants": {}}
        result = Measurement(details={**details, "token_ids": "the same"})
        geometry._add(result, _Variant("last", FeatureSpec()), summarise(RowSample(matrix)), matrix.shape[1])
        manifest_updates.record_checkpoints(run, {checkpoint.address: weights})
        store_measurement(run, series, checkpoint, weights, result)
    manifest_updates.end_command(run, "finished")
    return run


def pretraining(alphas=THREE_PHASES, steps=STEPS, stage="pretrain", repo="lab/model"):
    return [
        (Checkpoint(repo, f"{stage}-step{step}", stage, step), features(alpha))
        for step, alpha in zip(steps, alphas, strict=False)
    ]
