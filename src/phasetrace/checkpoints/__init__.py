"""Finding checkpoints and their files, on disk or on the hub, without loading a model."""
