"""Numbers about training runs: their losses and headline figures, and medians over seeds."""
