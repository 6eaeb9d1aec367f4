"""Statistics of curves over checkpoints: trends, phases and correlations."""
