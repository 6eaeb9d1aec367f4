"""Estimate the memory of the KV cache, to decide how many completions to sample in one batch."""

import sys
from typing import Any

from phasetrace.models.device_memory import free_bytes
from phasetrace.models.loading.device_map import HOST_CACHE_BYTES, ModelShape, spare_memory

_SHARE_OF_FREE_MEMORY = 0.8
_MAX_ROWS_ON_GPU = 4096
_MAX_LOGITS_ON_HOST, _MAX_TOKENS_ON_HOST = 2**25, 2**16
# A row's logits as they are, as log-probabilities, as probabilities, and summed in float64.
_BYTES_PER_LOGIT = 28


class KVCacheBudget:
    """Sizes one model's sampling batches: on a GPU from its free memory, and elsewhere within `memory` bytes.

    Attributes:
        max_tokens: The most tokens in a batch's KV cache. The sampler lowers it if memory runs out all the same.
    """

    def __init__(self, model: Any, memory: int | None) -> None:
        self._model, self._shape, config = model, ModelShape.of(model), model.config.get_text_config()
        self._vocabulary = len(model.get_input_embeddings().weight)
        heads = getattr(config, "num_attention_heads", None) or 1
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        cached_heads = kv_heads * (getattr(config, "num_hidden_layers", None) or 1)
        head_bytes = 2 * (getattr(config, "head_dim", None) or self._shape.width / heads) * self._shape.itemsize
        # Attention may repeat one layer's keys and values for every head.
        self._token_bytes = head_bytes * (cached_heads + heads)
        self.max_tokens = sys.maxsize
        if model.device.type != "cuda":
            # The prefill's own cache and a step's logits take as much again.
            spare = spare_memory(memory) // 3 if memory and model.device.type == "cpu" else HOST_CACHE_BYTES
            self.max_tokens = min(_MAX_TOKENS_ON_HOST, int(min(spare, HOST_CACHE_BYTES) / (head_bytes * cached_heads)))

    def rows(self, prompt_tokens: int, new_tokens: int) -> int:
        """Return how many rows of this size fit in a batch, which is at least one."""
        max_rows = _MAX_LOGITS_ON_HOST // self._vocabulary
        if self._model.device.type == "cuda":
            gpus = {weight.device for weight in self._model.parameters() if weight.is_cuda}
            free = _SHARE_OF_FREE_MEMORY * len(gpus) * min(map(free_bytes, gpus))
            row_bytes = (prompt_tokens + new_tokens) * self._token_bytes + self._shape.batch_bytes(prompt_tokens)
            max_rows = min(_MAX_ROWS_ON_GPU, int(free / (row_bytes + self._vocabulary * _BYTES_PER_LOGIT)))
        return max(1, min(max_rows, self.max_tokens // (prompt_tokens + new_tokens)))
