"""Measures of the spectrum of a model's representations."""
