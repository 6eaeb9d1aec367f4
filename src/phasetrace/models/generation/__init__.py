"""Sampling completions from a model in memory."""
