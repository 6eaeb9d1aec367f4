"""Loading and running language models. `LM` is the way in."""
