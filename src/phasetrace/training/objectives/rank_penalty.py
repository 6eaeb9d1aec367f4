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
    """A term in the loss that drives the RankMe of each batch's last hidden states down, or holds it up.

    Args:
        direction: `"down"` adds `weight` × ln RankMe to the loss, and `"up"` subtracts it.
        weight: The strength of the penalty.
        target: If given, the penalty acts only while RankMe is on the wrong side of this.
    """

    direction: Literal["up", "down"]
    weight: Positive = 0.1
    target: Annotated[float, Field(ge=1, allow_inf_nan=False)] | None = None


class BatchRankPenalty:
    """The rank penalty of one batch, as a sum over hidden states, whose gradient is the same for any split.

    With C the states' covariance, the penalty's derivative G shares C's eigenvectors, and tr(GC) is such a sum.
    Nothing is differentiated through the eigenvectors, which would fail where eigenvalues are close.
    """

    def __init__(self, penalty: RankPenalty, states: Sequence[Tensor]) -> None:
        device = states[0].device
        # MPS has no float64.
        rows = torch.cat([part.detach() for part in states]).to("cpu" if device.type == "mps" else device).double()
        if not rows.isfinite().all():
            raise PhasetraceError("The representations are not finite. Start a new run with a lower learning_rate.")
        mean = rows.mean(dim=0)
        values, vectors = _scatter_eigenpairs(rows - mean)
        shares = values / values.sum()
        entropy = float(-(shares * shares.log()).sum())
        sign = 1 if penalty.direction == "down" else -1
        excess = sign * (entropy - math.log(penalty.target or 1))
        weight = penalty.weight if penalty.target is None or excess > 0 else 0.0
        self.rankme, self.value = math.exp(entropy), weight * excess
        slopes = -sign * weight * (shares.log() + entropy) / values.sum()
        dtype = torch.promote_types(states[0].dtype, torch.float32)
        self._mean, self._vectors, self._slopes = (part.to(dtype).to(device) for part in (mean, vectors, slopes))

    def __call__(self, states: Tensor) -> Tensor:
        """Return a scalar whose gradient is these states' part of the penalty's gradient. Its value means nothing."""
        return (((states.to(self._mean.dtype) - self._mean) @ self._vectors).square() @ self._slopes).sum()


def _scatter_eigenpairs(centred: Tensor) -> tuple[Tensor, Tensor]:
    """Return the nonzero eigenvalues of XᵀX with their eigenvectors, by way of XXᵀ where that is smaller."""
    is_wide = centred.shape[0] < centred.shape[1]
    values, vectors = torch.linalg.eigh(centred @ centred.T if is_wide else centred.T @ centred)
    kept = values > 1e-12 * values[-1].clamp(min=0)
    values, vectors = values[kept], vectors[:, kept]
    return values, centred.T @ vectors / values.sqrt() if is_wide else vectors
