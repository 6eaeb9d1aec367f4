"""Forecasts what RL will do to a model, from its graded samples alone. docs/methods/rl.md gives the method."""
