"""How many tokens a model can read at once."""

from typing import Any

# What architectures call it. Where a config has several, the first is the one that the model goes by.
_NAMES = (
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
# These stretch the positions by a factor, and a config may give the length from before the stretch.
_STRETCHING = ("linear", "dynamic", "yarn")


def context_length(config: Any) -> int | None:
    """None if the config sets no limit."""
    text = config.get_text_config()
    lengths = (getattr(text, name, None) for name in _NAMES)
    length = next((one for one in lengths if type(one) is int and one > 0), None)
    rope = getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None)
    if length and isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) in _STRETCHING:
        return max(length, int((rope.get("original_max_position_embeddings") or length) * (rope.get("factor") or 1)))
    return length
