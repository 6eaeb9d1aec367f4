"""Sample completions from a model in memory."""
