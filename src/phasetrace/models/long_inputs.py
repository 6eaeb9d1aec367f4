"""Detect models that change their computation for long inputs, so that a row's result could depend on its batch."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any


class LongInputs:
    """The input lengths at which one model starts to compute differently.

    Rescaled rotary embeddings follow the longest row of a batch, and chunked attention counts padding as positions.

    Attributes:
        threshold: Up to this many tokens, padding and other rows change nothing. Longer rows may share a batch only
            with rows of the same length.
        rope_switch: The length past which a LongRoPE model swaps its rotary table, so that its KV cache no longer
            fits. None for other models.
    """

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        longest = getattr(config, "max_position_embeddings", None) or getattr(config, "seq_length", None)
        lengths = [getattr(config, name, None) for name in ("attention_chunk_size", "floor_scale")]
        lengths.append(longest if getattr(config, "use_dynamic_ntk", False) else None)
        self.rope_switch: int | None = None
        for rope in _rope_settings(getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None)):
            kind, original = str(rope.get("rope_type", rope.get("type"))), rope.get("original_max_position_embeddings")
            original = original or getattr(config, "original_max_position_embeddings", None) or longest
            self.rope_switch = original if kind in ("longrope", "su") else self.rope_switch
            lengths += [self.rope_switch, longest if "dynamic" in kind else None]
            lengths.append(original if rope.get("llama_4_scaling_beta") else None)
        self.threshold = min((length for length in lengths if type(length) is int and length > 0), default=sys.maxsize)
        self._dynamic = [module for module in model.modules() if "dynamic" in str(getattr(module, "rope_type", ""))]

    def reset_rope(self) -> None:
        """Reset dynamic rotary tables, which would otherwise stay stretched for the longest input so far."""
        for module in self._dynamic:
            for name in [name for name in vars(module) if name.endswith("max_seq_len_cached")]:
                setattr(module, name, 0)


def _rope_settings(parameters: Any) -> Iterator[Mapping[str, Any]]:
    """Yield a config's rotary settings. It has one set of them, or one for each type of layer."""
    if isinstance(parameters, Mapping):
        yield parameters
        yield from (value for value in parameters.values() if isinstance(value, Mapping))
