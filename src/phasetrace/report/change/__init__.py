"""The section on what changed: where the model moved, what moved RankMe, and what the top directions are."""
