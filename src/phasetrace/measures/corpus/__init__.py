"""Measures that compare a model with a corpus."""
