"""Reading hidden states from a model."""
