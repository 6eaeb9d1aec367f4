"""The data and trainings that the RL recipes import. None of these is a recipe."""
