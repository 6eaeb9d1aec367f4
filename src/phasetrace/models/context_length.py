"""Find a model's context length in its config, under whichever name its architecture uses."""

from typing import Any

# Where a config has several, the first is the one that the model goes by.
CONTEXT_NAMES = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "max_sequence_length",
    "max_seq_length",
    "seq_length",
    "seq_len",
    "max_target_positions",
    "context_length",
    "max_context_length",
    "model_max_length",
    "n_ctx",
)
# These kinds of RoPE scaling stretch positions by a factor, and a config may give the length before the stretch.
_SCALED_ROPE = ("linear", "dynamic", "yarn")


def context_length(config: Any) -> int | None:
    """Return the most tokens that a model can read at once, or None if its config sets no limit."""
    config = config.get_text_config()
    lengths = (getattr(config, name, None) for name in CONTEXT_NAMES)
    length = next((value for value in lengths if type(value) is int and value > 0), None)
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None)
    if length and isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) in _SCALED_ROPE:
        return max(length, int((rope.get("original_max_position_embeddings") or length) * (rope.get("factor") or 1)))
    return length
