"""Load a model from a checkpoint's files, check its weights, and place it on devices."""
