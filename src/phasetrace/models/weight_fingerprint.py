"""Fingerprint a model's weights in memory, without the minutes that hashing billions of them would take."""

import hashlib
from typing import Any

import torch

from phasetrace.runs.records import Weights

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SAMPLE_SIZE = 1024


def fingerprint_weights(model: Any) -> Weights:
    """Return a fingerprint from the exact sum and a sample of each tensor's bits. It is the same on every device."""
    hasher = hashlib.sha256()
    for weight in model.parameters():
        bits = weight.detach().reshape(-1).view(_INTEGERS[weight.element_size()])
        total = sum(int(part.sum(dtype=torch.int64)) for part in bits.split(2**22))
        hasher.update(b"%d " % total + bits[:: len(bits) // _SAMPLE_SIZE + 1].cpu().numpy().tobytes())
    fingerprint = hasher.hexdigest()[:16]
    return Weights(fingerprint, {"memory": fingerprint}, adapter=hasattr(model, "peft_config"))
