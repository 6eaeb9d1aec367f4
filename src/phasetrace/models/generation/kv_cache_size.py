"""How many rows can be sampled at a time."""

import sys
from typing import Any

from phasetrace.models.device_memory import free_bytes
from phasetrace.models.loading.device_map import HOST_CACHE_BYTES, ModelShape, spare_memory

_SHARE_OF_FREE = 0.8
_MOST_ROWS_ON_GPU = 4096
_HOST_LOGITS, _HOST_TOKENS = 2**25, 2**16
# A row's logits as they are, as log-probabilities, as probabilities, and summed in float64.
_BYTES_A_LOGIT = 28


class CacheRoom:
    """On a GPU it follows the free memory. `most_tokens` is lowered when memory runs out all the same."""

    def __init__(self, model: Any, memory: int | None) -> None:
        self._model, self._shape, config = model, ModelShape.of(model), model.config.get_text_config()
        self._vocabulary = len(model.get_input_embeddings().weight)
        heads = getattr(config, "num_attention_heads", None) or 1
        head_width = getattr(config, "head_dim", None) or self._shape.width / heads
        layer_bytes = 2 * head_width * self._shape.itemsize
        kept = (getattr(config, "num_hidden_layers", None) or 1) * (
            getattr(config, "num_key_value_heads", None) or heads
        )
        # Attention may repeat one layer's keys and values for every head.
        self._token_bytes = layer_bytes * (kept + heads)
        self.most_tokens = sys.maxsize
        if model.device.type != "cuda":
            # The prompts' own cache and a step's logits take as much again.
            room = spare_memory(memory) // 3 if memory and model.device.type == "cpu" else HOST_CACHE_BYTES
            self.most_tokens = min(_HOST_TOKENS, int(min(room, HOST_CACHE_BYTES) / (layer_bytes * kept)))

    def rows(self, prompt: int, new_tokens: int) -> int:
        most = _HOST_LOGITS // self._vocabulary
        if self._model.device.type == "cuda":
            gpus = {weight.device for weight in self._model.parameters() if weight.is_cuda}
            free = _SHARE_OF_FREE * len(gpus) * min(map(free_bytes, gpus))
            row = (prompt + new_tokens) * self._token_bytes + self._shape.batch_bytes(prompt)
            most = min(_MOST_ROWS_ON_GPU, int(free / (row + self._vocabulary * _BYTES_A_LOGIT)))
        return max(1, min(most, self.most_tokens // (prompt + new_tokens)))
