"""What is decided and prepared before the first step of a training."""
