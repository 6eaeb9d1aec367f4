"""Two measures of your own, traced beside the built-in geometry.

python examples/own_measure.py out/my-training held-out.txt runs/mine
"""

import sys
from pathlib import Path

import numpy as np

from phasetrace import FeatureRequest, Geometry, trace


def embedding_norm(lm):
    """The simplest measure: a function of a model that returns a number."""
    return lm.model.get_input_embeddings().weight.norm(dim=1).mean().item()


class Drift:
    """How far each text's last hidden state has turned since the first checkpoint, as 1 − cosine."""

    reference_checkpoint = "first"

    def __init__(self, texts):
        # Geometry asks for the same features, so one forward pass serves both.
        self.feature_request = FeatureRequest(texts)

    def __call__(self, lm, features, reference):
        now, then = features["last"], reference.features["last"]
        cosines = (now * then).sum(axis=1) / (np.linalg.norm(now, axis=1) * np.linalg.norm(then, axis=1))
        return {"mean": 1 - cosines.mean(), "largest": 1 - cosines.min()}


if __name__ == "__main__":
    models, text_file, out = sys.argv[1:]
    texts = [line for line in Path(text_file).read_text(encoding="utf-8").splitlines() if line.strip()]
    run = trace(models, [Geometry(texts), Drift(texts), embedding_norm], out=out)
    print(f"Open {run.path / 'report.html'}")
