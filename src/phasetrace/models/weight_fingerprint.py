"""Telling weights in memory apart, without the minutes that hashing billions of them would take."""

import hashlib
from typing import Any

import torch

from phasetrace.runs.records import Weights

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SAMPLED = 1024


def weights_in_memory(model: Any) -> Weights:
    """From each tensor's bits: their exact sum, and a sample. It is the same on every device."""
    found = hashlib.sha256()
    for weight in model.parameters():
        bits = weight.detach().reshape(-1).view(_INTEGERS[weight.element_size()])
        total = sum(int(part.sum(dtype=torch.int64)) for part in bits.split(2**22))
        found.update(b"%d " % total + bits[:: len(bits) // _SAMPLED + 1].cpu().numpy().tobytes())
    fingerprint = found.hexdigest()[:16]
    return Weights(fingerprint, {"memory": fingerprint}, adapter=hasattr(model, "peft_config"))
