"""Planning, running and storing measurements over a series of checkpoints."""
