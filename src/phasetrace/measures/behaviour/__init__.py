"""Measures of a model's answers and losses."""
