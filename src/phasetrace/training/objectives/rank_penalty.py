"""A penalty on the RankMe of a batch's representations, which can be added to any objective."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from phasetrace.errors import PhasetraceError
from phasetrace.settings import Positive, ValidatedSettings


@dataclass
class RankPenalty(ValidatedSettings):
    """Adds `weight` × ln RankMe to the loss to drive it `down`, or subtracts that to hold it `up`.

    With a `target`, it acts only while RankMe is on the wrong side of that.
    """

    direction: Literal["up", "down"]
    weight: Positive = 0.1
    target: Annotated[float, Field(ge=1, allow_inf_nan=False)] | None = None


class Pull:
    """The penalty on one batch, as a sum over its states, so that the gradient is the same however it is split.

    With C their covariance, the penalty's derivative G shares C's eigenvectors, and tr(GC) is such a sum. Nothing is
    differentiated through the eigenvectors, which would fail where eigenvalues are close.
    """

    def __init__(self, penalty: RankPenalty, states: Sequence[Tensor]) -> None:
        device = states[0].device
        # MPS has no float64.
        rows = torch.cat([one.detach() for one in states]).to("cpu" if device.type == "mps" else device).double()
        if not rows.isfinite().all():
            raise PhasetraceError("The representations are not finite. Branch with a lower learning_rate.")
        mean = rows.mean(dim=0)
        values, vectors = _decomposed(rows - mean)
        shares = values / values.sum()
        entropy = float(-(shares * shares.log()).sum())
        sign = 1 if penalty.direction == "down" else -1
        excess = sign * (entropy - math.log(penalty.target or 1))
        weight = penalty.weight * (penalty.target is None or excess > 0)
        self.rankme, self.value = math.exp(entropy), weight * excess
        slopes = -sign * weight * (shares.log() + entropy) / values.sum()
        dtype = torch.promote_types(states[0].dtype, torch.float32)
        self._mean, self._vectors, self._slopes = (one.to(dtype).to(device) for one in (mean, vectors, slopes))

    def __call__(self, states: Tensor) -> Tensor:
        """Its gradient is these states' part of the penalty's. Its value means nothing."""
        return (((states.to(self._mean.dtype) - self._mean) @ self._vectors).square() @ self._slopes).sum()


def _decomposed(centred: Tensor) -> tuple[Tensor, Tensor]:
    """The scatter matrix's eigenvalues that are not 0, with their vectors, by way of the smaller Gram matrix."""
    is_wide = centred.shape[0] < centred.shape[1]
    values, vectors = torch.linalg.eigh(centred @ centred.T if is_wide else centred.T @ centred)
    kept = values > 1e-12 * values[-1].clamp(min=0)
    values, vectors = values[kept], vectors[:, kept]
    return values, centred.T @ vectors / values.sqrt() if is_wide else vectors
