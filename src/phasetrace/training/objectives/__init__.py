"""The training objectives, one to a file, and the parts that they share. Start with `base`, which has the protocol."""
