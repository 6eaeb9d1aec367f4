"""Find massive activations in the residual stream, as Sun et al. define them (arXiv:2402.17762)."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phasetrace.models.device_memory import to_device
from phasetrace.models.features.hidden_states import hook_layer
from phasetrace.models.private_apis import without_mask_syncs
from phasetrace.models.scoring.lm_head import head_input
from phasetrace.models.temporary_modes import eval_mode

_LEAST_SIZE, _LEAST_RATIO = 100, 1000


@dataclass(frozen=True)
class Activation:
    """One value in the residual stream.

    Attributes:
        coordinate: Its coordinate, counted from 0.
        width: The number of coordinates.
        layer: 0 is the embeddings, and i the output of block i.
        position: The place of its token in the text, counted from 0.
        token_id: That token's id.
        size: Its absolute value.
        ratio: That over the median absolute value in the same layer and text.
    """

    coordinate: int
    width: int
    layer: int
    position: int
    token_id: int
    size: float
    ratio: float

    @property
    def is_massive(self) -> bool:
        """Whether it is over 100, and at least 1,000 times the median."""
        return self.size > _LEAST_SIZE and self.ratio >= _LEAST_RATIO

    def prominence(self) -> tuple[bool, float]:
        """Return a sort key: those over 100 come last, by their ratio."""
        return self.size > _LEAST_SIZE, self.ratio


def largest_activations(model: Any, blocks: Any, texts: Sequence[list[int]]) -> list[Activation]:
    """Return the activation that stands out most in each coordinate that has a massive one, by falling ratio.

    If none is massive, the list has just the one that stands out most. It is empty if the blocks give no vectors.
    """
    embeddings = model.get_input_embeddings().weight
    found: list[Tensor] = []
    places: list[tuple[list[int], int]] = []

    def read(ids: list[int], layer: int, states: Tensor) -> None:
        if states.shape[:-1] == (1, len(ids)):
            sizes = states[0].float().abs()
            largest, positions = sizes.max(dim=0)
            ratios = largest / sizes.flatten().median().clamp(min=1e-12)
            found.append(torch.stack([positions.float(), largest, ratios]).to(embeddings.device))
            places.append((ids, layer))

    for ids in texts:
        with ExitStack() as hooks, torch.no_grad(), eval_mode(model), without_mask_syncs(embeddings.device):
            for layer in range(len(blocks) + 1):
                hooks.enter_context(hook_layer(model, blocks, layer, partial(read, ids, layer)))
            head_input(model, input_ids=to_device(embeddings.device, [ids]))
    if len({part.shape for part in found}) != 1:
        return []
    positions, sizes, ratios = np.nan_to_num(torch.stack(found, dim=1).cpu().numpy(), posinf=0)
    is_large = sizes > _LEAST_SIZE
    standing = ratios * is_large if is_large.any() else ratios
    activations = []
    for coordinate, place in enumerate(standing.argmax(axis=0).tolist()):
        (ids, layer), position = places[place], int(positions[place, coordinate])
        size, ratio = float(sizes[place, coordinate]), float(ratios[place, coordinate])
        activations.append(Activation(coordinate, sizes.shape[1], layer, position, ids[position], size, ratio))
    activations.sort(key=Activation.prominence, reverse=True)
    return [each for each in activations if each.is_massive] or activations[:1]
