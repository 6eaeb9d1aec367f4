"""Describe what lies behind a spectrum: its top directions, with their texts and tokens, and massive activations."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from phasetrace.models.device_memory import to_device
from phasetrace.models.features.massive_activations import Activation, largest_activations
from phasetrace.models.lm import LM
from phasetrace.stats.arrays import Floats
from phasetrace.stats.geometry.feature_samples import FeatureSample, RowSample
from phasetrace.stats.geometry.summary import Summary

_TEXTS_AT_AN_END, _TOKENS_AT_AN_END = 3, 6
_EXCERPT_TOKENS, _EXCERPT_LENGTH = 24, 80
_LENGTH_GROUPS = 12
_MOST_SEARCHED = 8


def describe_directions(
    lm: LM, sample: FeatureSample, summary: Summary, texts: Sequence[list[int]], places: Sequence[str], *, at_head: bool
) -> list[dict[str, Any]]:
    """Describe each of a summary's top directions, in JSON values. docs/methods/geometry.md lists the keys.

    Args:
        lm: The model.
        sample: Its features at one layer.
        summary: Their summary.
        texts: The token ids of each text.
        places: Where each text is in its source.
        at_head: Whether the features are the output head's input, so that a direction's effect on tokens is known.
    """
    assert summary.spectrum.mean is not None and summary.top_directions is not None
    eigenvalues, scores = summary.spectrum.eigenvalues, sample.scores(summary.spectrum.mean, summary.top_directions)
    # An eigenvector has no sign of its own. The end with the rarer and further texts is called the high one.
    signs = np.where((scores**3).sum(axis=0) < 0, -1, 1)
    basis, scores = summary.top_directions * signs, scores * signs
    last_tokens, lengths = np.array([[ids[-1], len(ids)] for ids in texts]).T
    length_groups = np.digitize(lengths, np.quantile(lengths, np.linspace(0, 1, _LENGTH_GROUPS + 1)))
    tokens = _tokens_moved(lm, summary.spectrum.mean, basis * eigenvalues[: basis.shape[1]] ** 0.5) if at_head else None

    def excerpt(index: int) -> dict[str, str]:
        return {"place": places[index], "text": ending_of(lm, texts[index])}

    directions = []
    for rank, (vector, along) in enumerate(zip(basis.T, scores.T, strict=True)):
        order = np.argsort(-along, kind="stable").tolist()
        direction: dict[str, Any] = {
            "share": float(eigenvalues[rank] / eigenvalues.sum()),
            "coordinate": int(np.argmax(vector**2)),
            "coordinate_share": float(np.max(vector**2)),
            "high": list(map(excerpt, order[:_TEXTS_AT_AN_END])),
            "low": list(map(excerpt, order[::-1][:_TEXTS_AT_AN_END])),
        }
        # Where every token is a sample, a text's last token and its length are not those of the samples.
        if isinstance(sample, RowSample):
            token, token_share = _leading_group(along, last_tokens)
            direction |= {"fires_on": spell(lm, [token]), "fires_on_r2": token_share}
            direction["last_token_r2"] = _predicted_share(along, last_tokens)
            direction["length_r2"] = _predicted_share(along, length_groups)
        directions.append(direction | (tokens[rank] if tokens else {}))
    return directions


class ActivationSearch:
    """A search for a model's massive activations. They are on first tokens and delimiters, so a few texts show them.

    Attributes:
        searched: The indices of the texts that have been read.
    """

    def __init__(self, lm: LM, texts: Sequence[list[int]]) -> None:
        self._lm, self._texts = lm, texts
        self.searched: list[int] = []
        self._found: list[Activation] = []

    def read_some(self, features: NDArray[Any] | None) -> None:
        """Read the first few texts, and as many whose `features` have the most extreme value, as a rare token gives."""
        count = min(_MOST_SEARCHED, max(2, len(self._texts) // 32)) // 2
        peaks = [] if features is None else np.abs(features - features.mean(axis=0)).max(axis=1)
        self.read([*range(count), *np.argsort(peaks)[-count:].tolist()])

    def read(self, indices: Sequence[int]) -> None:
        """Read those of these texts that have not been read yet."""
        new = [index for index in dict.fromkeys(indices) if index not in self.searched]
        if new and (blocks := self._lm.extractor.blocks) is not None:
            self.searched += new
            self._found += largest_activations(self._lm.model, blocks, [self._texts[index] for index in new])

    def coordinates(self, width: int) -> list[int]:
        """Return the coordinates that hold massive activations, if the residual stream has this width."""
        return sorted({each.coordinate for each in self._found if each.is_massive and each.width == width})

    def described(self) -> list[dict[str, Any]]:
        """Return the massive activations as JSON values, one a coordinate, or else the one that comes nearest."""
        ranked = sorted(self._found, key=Activation.prominence, reverse=True)
        massive = {each.coordinate: each for each in reversed(ranked) if each.is_massive}.values()
        return [
            asdict(each) | {"on": spell(self._lm, [each.token_id]), "massive": each.is_massive}
            for each in [each for each in ranked if each in massive] or ranked[:1]
        ]


def ending_of(lm: LM, ids: Sequence[int]) -> str:
    """Return the last words of a text, since its features are read at its end."""
    return spell(lm, ids[-_EXCERPT_TOKENS:])[-_EXCERPT_LENGTH:]


def spell(lm: LM, ids: Sequence[int]) -> str:
    """Return the text of some token ids, or their numbers if the model has no tokenizer."""
    if lm.has_tokenizer:
        return str(lm.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))
    return " ".join(map(str, ids))


def _predicted_share(scores: Floats, groups: NDArray[Any]) -> float:
    """Return the share of centred scores' variance that the mean of the other texts in each one's group predicts.

    With the text itself in the mean, any grouping with many rare groups would seem to explain much.
    """
    _, group, counts = np.unique(groups, return_inverse=True, return_counts=True)
    others = (np.bincount(group, scores)[group] - scores) / np.maximum(1, counts[group] - 1)
    return max(0.0, 1 - float(((scores - others) ** 2).sum() / max((scores**2).sum(), 1e-300)))


def _leading_group(scores: Floats, groups: NDArray[Any]) -> tuple[int, float]:
    """Return the group that stands out most at the high end, and the share of the variance that it alone predicts."""
    names, group, counts = np.unique(groups, return_inverse=True, return_counts=True)
    leader = names[np.argmax(np.bincount(group, scores) / np.sqrt(counts))]
    return int(leader), _predicted_share(scores, groups == leader)


def _tokens_moved(lm: LM, mean: Floats, steps: Floats) -> list[dict[str, list[str]]]:
    """Return for each column of `steps` the tokens whose probability it raises and lowers most, about the mean.

    By their logits, the tokens that move most are often ones that the model never predicts.
    """
    if (head := lm.scorer.head) is None:
        return []
    embeddings = lm.model.get_input_embeddings().weight
    inputs = to_device(embeddings.device, np.float32(mean + np.stack([steps.T, -steps.T]))).to(lm.model.dtype)
    with torch.no_grad():
        high, low = head(inputs).float().softmax(dim=-1)
    count = min(_TOKENS_AT_AN_END, high.shape[-1] // 2)
    moved = torch.stack([high - low, low - high], dim=1).topk(count).indices.cpu().tolist()
    return [
        {
            name: [spell(lm, [token]) for token in tokens]
            for name, tokens in zip(("raises", "lowers"), ends, strict=True)
        }
        for ends in moved
    ]
