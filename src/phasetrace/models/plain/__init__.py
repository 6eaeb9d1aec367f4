"""Run any torch module from token ids to logits as the rest of phasetrace runs a Hugging Face model."""
