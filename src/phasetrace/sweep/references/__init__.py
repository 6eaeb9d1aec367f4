"""The models that measures compare checkpoints with: choosing them, and supplying them in a sweep or a training."""
