"""Finding the final answer in a completion, and deciding whether it equals a reference."""

# Raised whenever a verdict can change, so that scores by two graders never mix in one curve.
GRADER_VERSION = 2
