"""Extract features, which are pooled hidden states, from a model."""
