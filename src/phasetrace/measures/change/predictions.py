"""Compute the exact KL between two models' next tokens from their features and output heads, with no second model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from phasetrace.measures.change.tensor_files import load_tensor, save_tensor
from phasetrace.models.device_memory import to_device
from phasetrace.models.lm import LM
from phasetrace.models.scoring.lm_head import SeparateHead

_LOGITS_AT_ONCE, _LOGITS_AT_ONCE_ON_GPU = 2**21, 2**25
_WEIGHTS_AT_ONCE = 2**22
_ROWS_AT_ONCE = 32
# A large input keeps the weights' digits from being lost beside the bias. As a power of two, it rounds nothing.
_PROBE_SIZE = 256


@dataclass(frozen=True)
class LinearHead:
    """An output head as tensors: logits are `scale` · (weight · features + bias), held within any `cap` by a tanh."""

    weight: Tensor
    bias: Tensor
    scale: float
    cap: float | None

    @classmethod
    def of(cls, lm: LM, features: NDArray[Any]) -> Self | None:
        """Return a model's head, or None if it is not of this form on the first of these inputs."""
        if not isinstance(head := lm.scorer.head, SeparateHead):
            return None
        inputs = to_device(lm.model.get_input_embeddings().weight.device, features[:4]).to(lm.model.dtype)
        module, width = head.module, inputs.shape[1]
        bias = module(inputs.new_zeros(1, width))[0]
        if type(module) is nn.Linear and not module.weight.is_meta:
            weight = module.weight.detach()
        else:
            # Under an adapter, offloaded or no module at all, a head still shows its weights in what it returns.
            units = (_PROBE_SIZE * torch.eye(width, dtype=inputs.dtype, device=inputs.device)).split(256)
            weight = torch.cat([(module(part) - bias).T / _PROBE_SIZE for part in units], dim=1)
        found, expected = cls(weight, bias, head.scale, head.cap), head(inputs).float()
        error = (found.logits(inputs.float()).to(expected.device) - expected).abs().max()
        return found if error <= 0.02 * expected.abs().max() else None

    @classmethod
    def load(cls, folder: Path, scale: float, cap: float | None) -> Self:
        """Return the head that `save` wrote."""
        weight, bias = load_tensor(folder, "the head's weight"), load_tensor(folder, "the head's bias")
        assert weight is not None and bias is not None
        return cls(weight, bias, scale, cap)

    def save(self, folder: Path) -> dict[str, float | None]:
        """Write its tensors into a folder, and return the other arguments of `load`."""
        save_tensor(folder, "the head's weight", self.weight)
        save_tensor(folder, "the head's bias", self.bias)
        return {"scale": self.scale, "cap": self.cap}

    def logits(self, inputs: Tensor) -> Tensor:
        """Return the logits, on the device and in the type of the inputs."""
        parts = self.weight.split(max(1, _WEIGHTS_AT_ONCE // inputs.shape[1]))
        logits = torch.cat([functional.linear(inputs, part.to(inputs)) for part in parts], dim=1)
        logits = (logits + self.bias.to(inputs)) * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


def kl_by_text(reference: tuple[LinearHead, NDArray[Any]], model: tuple[LinearHead, NDArray[Any]]) -> dict[str, Any]:
    """Return for each text KL(reference ‖ model) as `kl`, and as `tokens` the ids that lose and that gain most.

    Each model is given as its head and that one's inputs. Ids that only the reference has, such as those that pad its
    vocabulary, are left out of its distribution.
    """
    shared, device = min(len(reference[0].weight), len(model[0].weight)), model[0].weight.device
    # MPS has no float64.
    device = torch.device("cpu") if device.type == "mps" else device
    size = max(_ROWS_AT_ONCE, (_LOGITS_AT_ONCE if device.type == "cpu" else _LOGITS_AT_ONCE_ON_GPU) // shared)
    # Small results that were allocated between the logits of two batches would fragment the heap.
    values = torch.empty(len(model[1]), dtype=torch.float64, device=device)
    tokens = torch.empty(len(model[1]), 2, dtype=torch.int64, device=device)
    for batch in (slice(start, start + size) for start in range(0, len(values), size)):
        old, new = (head.logits(to_device(device, rows[batch])) for head, rows in (reference, model))
        values[batch], tokens[batch] = _kl_and_tokens(old, new, shared)
    return {"kl": np.maximum(values.cpu().numpy(), 0), "tokens": tokens.cpu().numpy()}


def _kl_and_tokens(old: Tensor, new: Tensor, shared: int) -> tuple[Tensor, Tensor]:
    """Return what `kl_by_text` does for one batch of logits, of which the first `shared` are of the same tokens."""
    old, new = old[:, :shared].double().log_softmax(dim=1), new.double().log_softmax(dim=1)[:, :shared]
    probabilities = old.exp()
    # In place, since each of these is as large as the logits.
    kl, moved = old.sub_(new).mul_(probabilities).sum(dim=1), new.exp_().sub_(probabilities)
    return kl, torch.stack([moved.argmin(dim=1), moved.argmax(dim=1)], dim=1)
