"""Training: one loop for every objective, which saves and measures the model as it goes. Start with `train`."""
