"""The training objectives, and the parts that they share."""
