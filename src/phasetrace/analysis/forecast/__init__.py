"""Forecasts what RL will do to a model, from its graded samples alone. docs/forecast.md gives the method."""
